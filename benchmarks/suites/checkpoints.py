"""Saving and loading 1 GiB of state, beside torch.distributed.checkpoint."""

import collections
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import shmd
from benchmarks.measure import Row, faster, within
from shmd_protos.units import format_size
from tests.harness.daemon import Daemon
from tests.harness.group import World
from tests.harness.memory import memory_of
from tests.harness.training import writers_of

SIZE, TENSORS, HISTORY = 1 << 30, 256, 2


def rows() -> Iterator[Row]:
    for ranks in (1, 2):
        # Not in /tmp, which is often memory.
        with (
            Daemon() as daemon,
            tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
            World([daemon] * ranks, "gloo", timeout=300) as world,
        ):
            results = [rank.result(600) for rank in world.start(measure, folder).ranks]
        times, pool, _ = results[0]
        size = f"1 GiB, {ranks} rank{'s' * (ranks > 1)}"
        yield within(f"Pause to save {size}", times["save"], "one copy_", times["copy"], 1.5)
        yield faster(f"Pause to save {size}", times["save"], "dcp.async_save", times["async"], 5)
        yield faster(f"Load {size}", times["load"], "dcp.load, cached", times["dcp.load"], 4)
        yield within(f"Until on disk, {size}", times["disk"], "dcp.save", times["dcp.save"], 1.2)
        copies, private = pool / SIZE, sum(result[2] for result in results)
        work, target = f"Pool for checkpoints of {size}", f"<= {HISTORY + 1}"
        met = round(copies, 1) <= HISTORY + 1
        yield Row(work, format_size(pool), "", f"{copies:.2f} copies", target, met)
        work, copies = f"Private memory for checkpoints of {size}", private / SIZE
        yield Row(work, format_size(private), "", f"{copies:.2f} copies", "< 0.1", copies < 0.1)


def measure(me, folder):
    """The state is sharded. A time runs from one barrier to the next, so is the slowest rank's."""
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // me.size, 1))
    shards = [torch.ones(SIZE // 4 // TENSORS // me.size) for _ in range(TENSORS)]
    warm = [shard.clone() for shard in shards]
    mesh = init_device_mesh("cpu", (me.size,))
    state = {
        f"layer {n}": DTensor.from_local(shard, mesh, [Shard(0)]) if me.size > 1 else shard
        for n, shard in enumerate(shards)
    }
    samples = collections.defaultdict(list)

    def timed(name, work):
        dist.barrier()
        began = time.perf_counter()
        result = work()
        dist.barrier()
        samples[name].append(time.perf_counter() - began)
        return result

    def delete(path):
        if me.rank == 0:
            shutil.rmtree(path)

    before = memory_of()["Anonymous"]
    checkpoints = shmd.Checkpoints(f"{folder}/ours", history=HISTORY)
    for step in range(HISTORY + 1):
        checkpoints.save(step, state, persist=not step)
    private = memory_of()["Anonymous"] - before
    private += sum(memory_of(pid)["Anonymous"] for pid in writers_of(os.getpid()))
    checkpoints.wait()
    pool, theirs = 0, f"{folder}/theirs"
    for step in range(10, 13):
        # The pause is that of a save that persists, while the writers start on the same cores.
        timed(
            "disk",
            lambda n=step: (timed("save", lambda: checkpoints.save(n, state)), checkpoints.wait()),
        )
        pool = max(pool, me.client.pools()[0].used)
        delete(f"{folder}/ours/step-{step}")
        for _ in range(2):
            timed("copy", lambda: [to.copy_(shard) for to, shard in zip(warm, shards, strict=True)])
            timed("load", lambda: checkpoints.load(state))
        timed("dcp.save", lambda: dcp.save(state, checkpoint_id=theirs))
        timed("dcp.load", lambda: dcp.load(state, checkpoint_id=theirs))
        delete(theirs)
        timed("async", lambda: dcp.async_save(state, checkpoint_id=theirs)).result()
        delete(theirs)
    return {name: statistics.median(times) for name, times in samples.items()}, pool, private
