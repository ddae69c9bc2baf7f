"""NumPy arrays by name, and the whole core in a Python that has no torch."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import shmd
from tests.harness.environment import borrowing_environment
from tests.harness.programs import ROOT, run


@pytest.mark.parametrize("shape", [(), 0, (2, 3)])
@pytest.mark.parametrize("dtype", ["float32", np.uint16, np.dtype("c8"), bool, torch.int64])
def test_an_array_and_a_tensor_of_one_name_are_the_same_bytes(client, shape, dtype):
    array = client.acquire_array("x", shape, dtype, init=lambda array: array.fill(1))
    tensor = client.acquire("x", shape, dtype)
    assert (type(array), array.dtype, array.shape) == (
        np.ndarray,
        tensor.numpy().dtype,
        tensor.shape,
    )
    assert (tensor == 1).all()
    tensor.zero_()
    assert not array.any() and not client.attach_array("x").any()


def test_an_array_holds_its_name_and_a_read_only_one_is_not_writeable(client):
    row = client.acquire_array("x", (2, 2))[1]
    for reader in (
        client.attach_array("x", readonly=True),
        client.acquire_array("x", (2, 2), readonly=True),
    ):
        with pytest.raises(ValueError, match="read-only"):
            reader[0] = 1
    row += 5
    assert reader.tolist() == [[0, 0], [5, 5]]
    del row, reader
    assert client.list("x") == []


@pytest.mark.parametrize("dtype", ["datetime64[s]", ">i4", "U3", "S5"])
def test_a_dtype_that_only_numpy_has(client, dtype):
    array = client.acquire_array("x", 2, dtype)
    assert array.dtype == client.attach_array("x").dtype == np.dtype(dtype)
    with pytest.raises(shmd.Mismatch, match=r"which torch lacks"):
        client.attach("x")


def test_a_dtype_that_only_torch_has(client):
    tensor = client.acquire("x", 2, torch.bfloat16)
    with pytest.raises(shmd.Mismatch, match="bfloat16, which NumPy lacks") as kept:
        client.attach_array("x")
    for dtype in ("bfloat16", torch.float8_e4m3fn):
        with pytest.raises(shmd.Mismatch, match="NumPy has no"):
            client.acquire_array("y", 2, dtype)
    del tensor
    assert client.list("x") == [], kept


@pytest.mark.parametrize(
    "dtype", [object, None, "float33", str, [("a", "i4")], "(2,)i4", "i4,,", 4]
)
def test_a_dtype_that_cannot_be_shared_by_name(client, dtype):
    with pytest.raises(shmd.InvalidRequest, match="a dtype is"):
        client.acquire_array("x", 1, dtype)


@pytest.mark.cuda
def test_an_array_cannot_be_on_a_gpu(gpus):
    def attach(me):
        with pytest.raises(shmd.Mismatch, match="on a GPU"):
            me.client.attach_array("x")

    gpus.rank().hold("x", 1, device="cuda").run(attach)


PROGRAM = """
import importlib.util, multiprocessing, sys
import numpy as np, shmd

def work(shared, rows, done):
    shared["a"] += rows[2]["n"]
    done.put(np.arange(1 << 20))

assert not importlib.util.find_spec("torch")
client = shmd.Client()
client.attach_array("from torch")[:] += 1
shared = client.share({"a": np.ones(2), "m": np.ma.array([1, 2], mask=[0, 1])})
rows = client.records("rows", lambda: ({"n": np.full(2, n)} for n in range(3)))
done = client.queue("done")
worker = multiprocessing.get_context("fork").Process(target=work, args=(shared, rows, done))
worker.start()
assert done.get()[-1] == (1 << 20) - 1 and shared["a"].tolist() == [3, 3]
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map(shmd.private_bytes, [shared, rows]) == [0, 0]
with client.lock("lock"):
    client.counter("counter").add()
    client.event("event").set()
    client.barrier("barrier", 1).wait()
client.load("table", lambda: {"ids": np.arange(3)}, keep=60)
client.channel("channel", keep=60).publish([np.eye(2)])
assert client.pools()[0].used and client.list()
for needs_torch in (
    lambda: client.acquire("tensor", 1),
    lambda: client.load("model"),
    lambda: client.queue("tensors").get(),
):
    try:
        needs_torch()
    except shmd.InvalidRequest as error:
        print(error)
"""


def test_the_core_works_with_no_torch_and_a_torch_process_sees_the_same_bytes(daemon, tmp_path):
    packages = borrowing_environment(tmp_path)
    subprocess.run("rm borrowed/torch borrowed/torch-*", shell=True, check=True, cwd=tmp_path)
    (packages / "shmd.pth").write_text(f"{ROOT}\n{ROOT}/client\n{ROOT}/protos\n")
    client = daemon.client()
    tensor, model = client.acquire("from torch", 2), client.load("model", lambda: torch.ones(1))
    client.queue("tensors").put(model + 1)
    command = [tmp_path / "bin/python", "-Wignore", "-c", PROGRAM]
    lines = run(command, daemon.env).splitlines()
    assert [bool(re.search("need torch|No module named 'torch", x)) for x in lines] == [True] * 3
    assert tensor.tolist() == [1, 1]
    assert client.load("table")["ids"].tolist() == [0, 1, 2]
    assert client.channel("channel").latest()[1][0].tolist() == [[1, 0], [0, 1]]
    assert client.queue("tensors").get_nowait().item() == 2


def test_a_program_that_uses_only_arrays_never_imports_torch(daemon):
    program = PROGRAM.replace('assert not importlib.util.find_spec("torch")', "")
    program = program.partition("for needs_torch")[0] + 'print("torch" in sys.modules)'
    held = daemon.client().acquire("from torch", 2)
    assert run([sys.executable, "-c", program], daemon.env) == "False\n"
    assert held.all()


@pytest.mark.parametrize("first", ["import torch", "pass"])
def test_torch_leaves_a_shared_array_where_it_is_whichever_is_imported_first(daemon, first):
    program = f"""{first}
import shmd
array = shmd.Client().acquire_array("x", 2)
import torch
torch.from_numpy(array).share_memory_().add_(1)
print(array)
"""
    assert run([sys.executable, "-c", program], daemon.env) == "[1. 1.]\n"
