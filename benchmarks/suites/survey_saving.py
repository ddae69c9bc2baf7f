"""`Checkpoints`, buckets and `shmd export`, on a small and a large model with AdamW."""

import functools
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_map_only

import shmd
from benchmarks import llamas
from benchmarks.measure import Row, faster, in_turns, listed, medians, seconds_of
from benchmarks.suites.checkpoints import BEST, DEFAULTS, STAGING, Contest
from benchmarks.tensors import check_equal
from tests.harness.daemon import Daemon
from tests.harness.group import World
from tests.harness.s3 import S3

ROUNDS = 3


def rows() -> Iterator[Row]:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    for title in (llamas.SMALL, llamas.MEDIUM):
        with (
            Daemon() as daemon,
            tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
            World([daemon], "gloo", timeout=300) as world,
        ):
            yield from world[0].run(listed, on_disk, title, folder)
            yield export(daemon, title, folder)
            if shutil.which("weed"):
                (server := S3(Path(tempfile.mkdtemp(dir=folder)))).start()
                try:
                    yield from world[0].run(listed, in_a_bucket, title, server.options)
                finally:
                    server.kill()
            world[0].exit()  # which ends dcp's process too


def plain_state(me: Any) -> dict[str, Any]:
    return {name: part.state_dict() for name, part in me.state.items()}


def restore(me: Any, saved: dict[str, Any]) -> None:
    for name, part in me.state.items():
        part.load_state_dict(saved[name])


def on_disk(me: Any, title: str, folder: str) -> Iterator[Row]:
    me.state = dict(zip(("model", "optimizer"), llamas.with_optimizer(title), strict=True))
    contest, path = Contest(me, folder, me.state), f"{folder}/plain.pt"
    ours = contest.checkpoints = shmd.Checkpoints(contest.ours, keep_last=1)
    contest.warm_up_ours()
    ours.wait()
    contest.warm_up_theirs()
    for step in range(10, 10 + 2 * ROUNDS, 2):
        contest.save_ours(step)
        contest.timed("overlap", functools.partial(ours.save, step + 1, me.state, overlap=True))
        ours.wait()
        for peer in contest.options:
            contest.save_theirs(peer)
            contest.delete(contest.theirs)
        contest.timed("`torch.save`", lambda: torch.save(plain_state(me), path))
        os.sync()
    times = {name: statistics.median(samples) for name, samples in contest.samples.items()}
    for work, mine, peers in (
        ("Pause to save", "save", (BEST, DEFAULTS, "`torch.save`")),
        ("Pause with `overlap` to save", "overlap", (STAGING, DEFAULTS, "`torch.save`")),
        ("A job's first pause to save", "first", (DEFAULTS,)),
        ("A job's first pause to save", "first", ("`torch.save`",)),
    ):
        best = min(peers, key=times.__getitem__)
        yield faster(f"{work} {title}", times[mine], best, times[best], None)

    def from_disk() -> float:
        for segment in me.client.list("/shmd.checkpoints/"):
            me.client.remove(segment.name)
        return seconds_of(lambda: ours.load(me.state))

    def load_mapped() -> None:
        saved = torch.load(path, mmap=True)
        # The optimizer would otherwise keep the file's pages, and copy each at its next step.
        restore(
            me, saved | {"optimizer": tree_map_only(torch.Tensor, torch.clone, saved["optimizer"])}
        )

    def mapped() -> float:
        return seconds_of(load_mapped)

    def plain() -> float:
        return seconds_of(lambda: restore(me, torch.load(path)))

    def from_memory() -> float:
        return seconds_of(lambda: ours.load(me.state))

    for where, load in (("memory", from_memory), ("the page cache", from_disk)):
        mine, *theirs = in_turns(load, plain, mapped, rounds=ROUNDS)
        peer = "`torch.load`, with or without `mmap`"
        yield faster(f"Load {title} from {where}", mine, peer, min(theirs), None)
    check_equal(torch.load(path)["model"], me.state["model"].state_dict())


def export(daemon: Daemon, title: str, folder: str) -> Row:
    def ours() -> None:
        Path(folder, "out.safetensors").unlink(missing_ok=True)
        done = daemon.run("export", f"{folder}/ours", f"{folder}/out.safetensors")
        assert done.returncode == 0, done.stderr

    (step,) = Path(folder, "ours").glob("step-*")
    module = "torch.distributed.checkpoint.format_utils"
    command = [sys.executable, "-m", module, "dcp_to_torch", step, f"{folder}/out.pt"]
    theirs = functools.partial(subprocess.run, command, check=True, capture_output=True)
    mine, other = medians(ours, theirs, rounds=1)
    check_equal(load_file(f"{folder}/out.safetensors"), torch.load(f"{folder}/plain.pt")["model"])
    peer = "dcp's `format_utils`, which also converts the optimizer"
    return faster(f"`shmd export` of {title}", mine, peer, other, None)


def in_a_bucket(me: Any, title: str, options: dict[str, Any]) -> Iterator[Row]:
    import s3fs

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    ours = shmd.Checkpoints("s3://bucket/ours", keep_last=1, storage_options=options)
    bucket, steps = s3fs.S3FileSystem(**options), itertools.count()

    def save() -> None:
        ours.save(next(steps), me.state)
        ours.wait()

    def save_plain() -> None:
        with bucket.open("bucket/plain.pt", "wb") as file:
            torch.save(plain_state(me), file)

    def load() -> None:
        for segment in me.client.list("/shmd.checkpoints/"):
            me.client.remove(segment.name)
        ours.load(me.state)

    def load_plain() -> None:
        with bucket.open("bucket/plain.pt", "rb") as file:
            restore(me, torch.load(file))

    mine, theirs = medians(save, save_plain, rounds=1)
    yield faster(f"Until {title} is in a bucket", mine, "`torch.save` through s3fs", theirs, None)
    mine, theirs = medians(load, load_plain, rounds=ROUNDS)
    yield faster(f"Load {title} from a bucket", mine, "`torch.load` through s3fs", theirs, None)
