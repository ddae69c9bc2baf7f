"""What the daemon and the command say about a step that has yet to reach the disk."""

import re
import shlex

import pytest
import torch

import shmd
from tests.harness import training
from tests.harness.waiting import wait_for

MIB = 1 << 20


def save(me, folder, step, keep):
    me.checkpoints = getattr(me, "checkpoints", None) or shmd.Checkpoints(folder, keep=keep)
    me.checkpoints.save(step, {"x": torch.full((4 * MIB,), step, dtype=torch.uint8)})


def large_rows(daemon):
    return [row for row in daemon.run("top", "--once").stdout.splitlines() if " 4.1 MiB " in row]


@pytest.mark.parametrize(("keep", "way_out"), [(0, "rm"), (600, "wait")])
def test_a_pending_step_is_called_that_and_each_way_out_frees_it(
    start_daemon, rank, folder, stop_writer, keep, way_out
):
    daemon = start_daemon("--capacity", "16MiB")
    trainer, client = rank(daemon), daemon.client()

    def create():
        return client.acquire_array("large", 14 * MIB, "uint8")

    def refusal():
        with pytest.raises(shmd.OutOfMemory) as caught:
            create()
        assert "in transit" not in str(caught.value)
        return str(caught.value)

    trainer.run(save, folder, 1, keep)
    trainer.run(lambda me: me.checkpoints.wait())
    assert "lower history=" in refusal()
    writer = stop_writer(trainer.pid)
    trainer.run(save, folder, 2, keep)
    trainer.kill()
    # First the descriptor that was passed to the writer holds the step, and then only a ticket.
    pending = r"largest: .* 4\.1 MiB \(a checkpoint that is still to be written to disk\)"
    assert re.search(pending, refusal())
    training.kill(writer)
    wait_for(lambda: not any(info.holders for info in client.list()))
    assert re.search(pending, refusal())
    reasons = sorted(row.split("  ")[-1] for row in large_rows(daemon) if "(unnamed" in row)
    assert reasons == ["checkpoint kept in memory"] * bool(keep) + [
        "checkpoint waiting for the disk"
    ]

    if way_out == "wait":
        assert "call wait()" in refusal()
        shmd.Checkpoints(folder, client=client).wait()
        assert (folder / "step-2").is_dir()
    else:
        command = shlex.split(re.search("`shmd (rm .*?)`", refusal())[1])
        assert daemon.run(*command).returncode == 0
    assert not create().any()
