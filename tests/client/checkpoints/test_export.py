"""`shmd export`, against the model's own state."""

import contextlib
import copy
import io
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shmd
from shmd_client.checkpoints.export import export
from tests.client.checkpoints.test_one_process import forget
from tests.harness.group import World
from tests.harness.needs import need_library
from tests.harness.waiting import is_running, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
MIB = 1 << 20


@pytest.fixture
def exported(client, folder, tmp_path):
    def call(key="model", step=None, source=folder):
        with contextlib.redirect_stdout(io.StringIO()):
            export(client._link, str(source), str(tmp_path / "out"), step, key)
        return load_file(tmp_path / "out")

    return call


def plain():
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 5)
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers)


def others():
    whole = torch.arange(35.0).view(5, 7)
    kinds = torch.bfloat16, torch.bool, torch.int8, torch.float8_e4m3fn, torch.float64
    odd = {"empty": torch.zeros(0, 2), "scalar": torch.tensor(3), "turned": whole.t()}
    return (
        {"rows": whole, "columns": whole, "copies": whole, "one row": whole[:1]}
        | odd
        | {str(kind): whole.to(kind) for kind in kinds}
    )


def test_whole_tensors_from_any_ranks_and_wrappers(daemon, client, folder, exported, capsys):
    def job(me):
        model, mesh, tensors = plain(), init_device_mesh("cpu", (me.size,)), others()
        model[2] = checkpoint_wrapper(model[2])
        model = torch.compile(torch.nn.parallel.DistributedDataParallel(model))
        model.module[1].running_mean += me.rank
        ways = {"rows": Shard(0), "columns": Shard(1), "copies": Replicate(), "one row": Shard(0)}
        tensors |= {n: distribute_tensor(tensors[n], mesh, [way]) for n, way in ways.items()}
        tensors |= {f"stage {me.rank}": torch.tensor(me.rank), "text": "no tensor"}
        checkpoints = shmd.Checkpoints(folder)
        checkpoints.save(1, {"model": model, "app": {"more": tensors}, "model.ema": torch.ones(1)})
        checkpoints.wait()

    with World([daemon] * 3, "gloo") as world:
        world.run(job)
    for _ in ("memory", "disk"):
        plain().load_state_dict(found := exported())
        torch.testing.assert_close(found, dict(plain().state_dict()), rtol=0, atol=0)
        wanted = others() | {f"stage {rank}": torch.tensor(rank) for rank in range(3)}
        torch.testing.assert_close(exported("app.more"), wanted, rtol=0, atol=0)
        forget(client)
    notes = capsys.readouterr().err
    assert "running_mean" in notes and "app.more.text" in notes


def test_which_step_and_what_is_refused(client, folder, tmp_path, exported):
    dcp.save({"model": {"w": torch.ones(9)}}, checkpoint_id=folder / "step-1")
    checkpoints = shmd.Checkpoints(folder, client=client)
    checkpoints.save(
        2, {"model": {"w": torch.zeros(99)}, "sparse": {"w": torch.eye(2).to_sparse()}}
    )
    checkpoints.save(3, {"w": torch.ones(3)}, persist=False)
    checkpoints.wait()
    found = exported(""), exported("w"), exported(step=2), exported(source=folder / "step-1")
    assert [len(one["w"]) for one in found] == [3, 3, 99, 9]
    with pytest.raises(shmd.NotFound, match=r"--key one of \['w'\]"):
        exported()
    with pytest.raises(shmd.NotFound, match="no whole step 4"):
        exported(step=4)
    with pytest.raises(shmd.NotFound, match="no whole step"):
        exported(source=tmp_path / "absent")
    with pytest.raises(shmd.InvalidRequest, match="sparse"):
        exported("sparse", 2)
    checkpoints.delete(3)
    forget(client)
    good = (path := folder / "step-2/__0_0.distcp").read_bytes()
    path.write_bytes(good.replace(bytes(396), b"\1" * 396, 1))
    with pytest.raises(shmd.CheckpointError, match="checksum"):
        exported()
    assert [path.name for path in tmp_path.glob("out*")] == ["out"]
    assert len(load_file(tmp_path / "out")["w"]) == 9


@pytest.mark.parametrize("nameless", [True, False], ids=["SIGKILL", "SIGTERM on NFS"])
def test_an_export_that_is_ended_leaves_only_the_old_file(rank, folder, tmp_path, nameless):
    def job(me):
        import shmd.cli.main

        def end(*_):
            assert len(os.listdir(out.parent)) == 2 - nameless
            (tmp_path / "ended").touch()
            signal.raise_signal(signal.SIGKILL if nameless else signal.SIGTERM)

        sys.modules[export.__module__]._tensors = end
        if not nameless:
            os.O_TMPFILE = os.O_DIRECTORY
        sys.argv[1:] = "export", str(folder), str(out)
        with contextlib.suppress(SystemExit):
            shmd.cli.main.main()
        os._exit(0)

    dcp.save({"model": plain()}, checkpoint_id=folder / "step-1")
    (tmp_path / "exports").mkdir()
    (out := tmp_path / "exports/out").write_text("old")
    (exporter := rank()).start(job)
    wait_for(lambda: not is_running(exporter.pid))
    assert (tmp_path / "ended").exists()
    assert (os.listdir(out.parent), out.read_text()) == (["out"], "old")


MEASURED = """
import re, sys, shmd.cli.main, shmd_client.checkpoints.export
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
before = peak()
shmd.cli.main.main()
print(peak() - before)
"""


@pytest.mark.integration
def test_the_command_needs_no_daemon_and_little_memory(client, folder, tmp_path):
    checkpoints = shmd.Checkpoints(folder, client=client)
    checkpoints.save(1, {"model": {f"w{n}": torch.full((MIB,), n / 2) for n in range(100)}})
    checkpoints.wait()
    words = "export", folder, tmp_path / "out", "--address", tmp_path / "absent"
    said = subprocess.check_output([sys.executable, "-c", MEASURED, *words], text=True, timeout=120)
    assert "100 tensors" in said and int(said.split()[-1]) < 150 * MIB
    assert load_file(tmp_path / "out")["w99"].unique().tolist() == [49.5]


@pytest.mark.integration
def test_from_pretrained_reads_tied_weights(client, folder, tmp_path, exported):
    need_library("transformers")
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1)
    model = GPT2LMHeadModel(copy.copy(config)).eval()
    shmd.Checkpoints(folder, client=client).save(1, {"model": model}, persist=False)
    GPT2LMHeadModel(config).load_state_dict(exported())
    config.save_pretrained(tmp_path)
    (tmp_path / "out").rename(tmp_path / "model.safetensors")
    again, words = GPT2LMHeadModel.from_pretrained(tmp_path), torch.arange(5)[None]
    assert again.lm_head.weight is again.transformer.wte.weight
    assert again(words).logits.equal(model(words).logits)
