"""share and private_bytes."""

import contextlib
import mmap
import sqlite3
import threading

import numpy as np
import pytest
import torch

import shmd
from shmd_client.memory import copying
from tests.harness.memory import memory_of
from tests.harness.needs import need_library
from tests.harness.rank import context

MIB = 1 << 20


def test_the_copy_is_shared_and_the_original_untouched(daemon):
    original = {"w": torch.ones(1000), "a": np.ones(10)}
    shared = daemon.client().share(original)
    shared["w"] += 1
    shared["a"] += 1
    assert original["w"].eq(1).all() and (original["a"] == 1).all()
    assert shared["w"].eq(2).all() and (shared["a"] == 2).all()
    assert shared["w"].is_shared() and shmd.private_bytes(shared) == 0
    (info,) = daemon.client().list()
    assert (info.name, info.kind) == ("", "object")
    again = daemon.client().share(shared)
    assert again["w"].data_ptr() != shared["w"].data_ptr()
    del shared, again
    daemon.wait_until_empty()


def test_an_object_with_no_arrays_needs_no_segment(daemon):
    original = {"a": [1], "none": torch.empty(0)}
    result = daemon.client().share(original)
    assert result["a"] == [1]
    assert result["a"] is not original["a"]
    assert daemon.used() == 0


@pytest.mark.parametrize("readonly", [False, True])
def test_a_child_gets_tensors_and_arrays_by_reference(client, readonly):
    shared = client.share((torch.nn.Linear(2, 2), np.zeros((3, 4))[::-1]), readonly=readonly)
    # A read-only object hides the child's writes, as a copy would, so the child looks for itself.
    code = (
        "import shmd; assert shmd.private_bytes([model, array]) == 0\n"
        "model.bias.data.fill_(7); array[0] = 7; assert private.sum() == 3"
    )
    names = {"model": shared[0], "array": shared[1], "private": np.ones(3)}
    child = context.Process(target=exec, args=(code, names))
    child.start()
    child.join(30)
    assert child.exitcode == 0
    assert shared[0].bias.eq(7).tolist() == [not readonly] * 2
    assert shared[1][:, 0].tolist() == [0 if readonly else 7, 0, 0]


def test_sharing_needs_only_the_object_and_its_copy(rank):
    def peak(me):
        def high_water():
            with open("/proc/self/status") as status:
                return int(status.read().split("VmHWM:")[1].split()[0]) << 10

        me.client.share(torch.ones(20 * MIB, dtype=torch.uint8))
        obj = [torch.ones(4096, 4096).t(), np.ones(8 * MIB)[::-1]]
        before = high_water()
        me.shared = me.client.share(obj)
        return high_water() - before

    assert 120 * MIB < rank().run(peak) < 136 * MIB


def test_ctrl_c_while_copying_leaves_nothing_even_if_the_traceback_is_kept(daemon, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(copying.ctypes, "memmove", interrupt)
    client, data = daemon.client(), torch.ones(3 * MIB)
    calls = [
        lambda: client.share(data),
        lambda: client.load("x", lambda: data),
        lambda: client.records("x", lambda: [data]),
    ]
    for call in calls:
        with pytest.raises(KeyboardInterrupt) as kept:
            call()
        daemon.wait_until_empty()
        assert kept.tb


def test_what_does_not_fit_is_an_error(start_daemon):
    client = start_daemon("--capacity", "4MiB").client()
    with pytest.raises(shmd.OutOfMemory, match=r"8\.0 MiB"):
        client.share(torch.ones(2 * MIB))


def test_private_bytes_shows_what_a_conversion_or_a_backward_pass_copied(client):
    model = torch.nn.Sequential(torch.nn.Linear(100, 100, bias=False), torch.nn.ReLU())
    assert shmd.private_bytes([model, model.state_dict()]) == 40_000
    shared = client.share(model)
    shared.register_forward_hook(lambda *_: None)
    shared.lock = threading.Lock()
    assert shmd.private_bytes(shared) == 0
    shared(torch.ones(100)).sum().backward()
    assert shmd.private_bytes(shared) == 40_000
    shared.zero_grad()
    assert shmd.private_bytes(shared.half()) == 20_000


def test_private_bytes_counts_the_pages_that_a_reader_wrote_to(client):
    tensor = client.share(torch.ones(8 * MIB, dtype=torch.uint8), readonly=True)
    assert tensor.all()
    assert shmd.private_bytes(tensor) == 0
    before = memory_of()["Anonymous"]
    tensor[5 * MIB] = tensor[3] = 2
    assert shmd.private_bytes(tensor) == 2 * mmap.PAGESIZE
    assert shmd.private_bytes(tensor[1:10]) == 9
    assert memory_of()["Anonymous"] - before < MIB


def test_private_bytes_counts_python_objects_in_bulk_but_not_as_records(client):
    paths = [f"train/{number:020}.jpg" for number in range(50_000)]
    assert shmd.private_bytes(client.share(paths)) > 30 * len(paths)
    assert shmd.private_bytes(client.records("paths", lambda: paths)) == 0


def test_private_bytes_measures_what_is_held_not_what_would_be_pickled(client):
    class Cached:
        def __getstate__(self):
            return {"data": self.data.clone()}

    dataset = Cached()
    dataset.data, dataset.cache = client.share(torch.ones(1000)), torch.ones(10)
    assert shmd.private_bytes(dataset) == 40


def test_private_bytes_takes_what_pickle_does_not_and_leaves_no_ticket(daemon):
    model = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(10, 10, bias=False))
    model.cycle = [model, (n for n in "ab"), np, daemon.client()]
    with daemon.client().channel("c") as model.channel:
        assert shmd.private_bytes(model) == 440
    daemon.wait_until_empty()


def test_private_bytes_counts_or_refuses_what_native_code_holds(client):
    need_library("faiss", "polars")
    import faiss
    import polars

    for rows in (100, 10_000):
        index = faiss.IndexFlatL2(64)
        index.add(np.ones((rows, 64), "f"))
        for obj in (index, polars.DataFrame({"a": np.arange(32.0 * rows)})):
            assert 256 * rows <= shmd.private_bytes({"held": obj}) < 300 * rows
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        for opaque in (index.this, database):
            with pytest.raises(shmd.InvalidRequest, match="cannot measure"):
                shmd.private_bytes([torch.ones(1), opaque])


def test_a_handle_stays_usable_in_the_copy_and_a_failure_leaves_no_ticket(start_daemon):
    daemon = start_daemon("--capacity", "1MiB")
    client = daemon.client()
    counter = client.counter("n")
    (copied,) = client.share([counter])
    assert (copied.add(), counter.add()) == (1, 2)
    copied.close()
    with pytest.raises(shmd.OutOfMemory):
        client.share([counter, torch.ones(1 << 20)])
    counter.close()
    daemon.wait_until_empty()


@pytest.mark.parametrize(("pinned", "waited"), [(True, [1, 3]), (False, [])])
def test_a_pinned_source_waits_for_each_gpu_in_use(client, monkeypatch, pinned, waited):
    found = []
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: pinned)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: index % 2)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: found.append(int(device[-1])))
    assert client.share(torch.ones(1)).item() == 1
    assert sorted(found) == waited


def test_private_bytes_sees_into_futures_and_array_iterators():
    (future := torch.futures.Future()).set_result(torch.ones(200))
    for holder in (future, np.ones(100).flat, np.nditer(np.ones(100))):
        assert shmd.private_bytes(holder) == 800
    assert shmd.private_bytes(torch.futures.Future()) == 0
