"""After a SIGKILL: resuming from memory, and getting the dead job's memory back."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

import shmd
from benchmarks.measure import Row, faster, in_turns, seconds_of
from shmd_protos.units import format_size
from tests.harness.daemon import Daemon
from tests.harness.rank import Rank

STATE, TENSORS, HELD, ROUNDS = 1 << 30, 256, 512 << 20, 3
# How long a killed job's memory has to come back, before what remains counts as left behind.
GRACE_SECONDS = 2
NAMED = "`shared_memory`, with its resource tracker"
UNNAMED = "torch's `share_memory_`, which has no name to attach by"
# By contender, a program that holds `size` bytes in `held`.
HOLDERS = {
    "shmd": "import shmd; held = shmd.Client().acquire_array(name, size, 'uint8'); held.fill(1)",
    NAMED: (
        "import numpy; from multiprocessing.shared_memory import SharedMemory; "
        "held = SharedMemory(name, True, size); numpy.frombuffer(held.buf, 'uint8').fill(1)"
    ),
    UNNAMED: "import torch; held = torch.ones(size, dtype=torch.uint8).share_memory_()",
}

State = dict[str, torch.Tensor]


def rows() -> Iterator[Row]:
    # Not in /tmp, which is often memory.
    with Daemon() as daemon, tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield from resume(daemon, Path(folder))
    with Daemon() as daemon:
        yield from memory_back(daemon)


def resume(daemon: Daemon, folder: Path) -> Iterator[Row]:
    """Each load is the first in a new process. shmd's step was never written to disk."""
    with contextlib.closing(Rank(daemon.address)) as job:
        job.run(save_every_way, folder, STATE)
    os.sync()

    def in_new_process(load: Callable[[State, Path], object]) -> float:
        with contextlib.closing(Rank(daemon.address)) as job:
            return job.run(time_load, load, folder, STATE)

    def from_disk() -> float:
        for path in (folder / "dcp").iterdir():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return in_new_process(load_with_dcp)

    # The load from disk leaves the files in the page cache for the next.
    cold, cached, mapped, ours = in_turns(
        from_disk,
        *(functools.partial(in_new_process, f) for f in (load_with_dcp, load_mapped, load_ours)),
        rounds=ROUNDS,
        warm_up=0,
    )
    work = "Resume 1 GiB from memory, in a new process"
    yield faster(work, ours, "`dcp.load`, from the disk", cold, None)
    yield faster(work, ours, "`dcp.load`, from the page cache", cached, None)
    yield faster(
        work, ours, "`torch.load(mmap=True)` and `copy_`, from the page cache", mapped, None
    )


def save_every_way(me: Any, folder: Path, size: int) -> None:
    state = {f"layer {n}": torch.full((size // 4 // TENSORS,), n + 1.0) for n in range(TENSORS)}
    with without_a_group():
        dcp.save(state, checkpoint_id=folder / "dcp", no_dist=True)
    torch.save(state, folder / "state.pt")
    me.checkpoints = shmd.Checkpoints(folder / "shmd")
    me.checkpoints.save(1, state, persist=False)


def time_load(me: Any, load: Callable[[State, Path], object], folder: Path, size: int) -> float:
    state = {f"layer {n}": torch.zeros(size // 4 // TENSORS) for n in range(TENSORS)}
    shmd.Checkpoints  # noqa: B018 - imports it, as this module has imported dcp
    with without_a_group():
        seconds = seconds_of(lambda: load(state, folder))
    for n, tensor in enumerate(state.values()):
        assert tensor.min() == tensor.max() == n + 1, f"{load.__name__} loaded something else"
    return seconds


def load_ours(state: State, folder: Path) -> None:
    shmd.Checkpoints(folder / "shmd").load(state)


def load_with_dcp(state: State, folder: Path) -> None:
    dcp.load(state, checkpoint_id=folder / "dcp", no_dist=True)


def load_mapped(state: State, folder: Path) -> None:
    for name, tensor in torch.load(folder / "state.pt", mmap=True).items():
        state[name].copy_(tensor)


@contextlib.contextmanager
def without_a_group() -> Iterator[None]:
    """dcp warns at each call that it is in a single process."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield


def memory_back(daemon: Daemon) -> Iterator[Row]:
    """Both rows read the kernel's count of shared memory, and nothing that a contender reports."""

    def time_to_return(contender: str) -> float:
        seconds, left = kill_holder(daemon, contender, os.kill)
        assert left < HELD // 2, f"{contender} left {format_size(left)}"
        return seconds

    turns = [functools.partial(time_to_return, contender) for contender in HOLDERS]
    ours, *others = in_turns(*turns, rounds=ROUNDS, warm_up=0)
    work = "512 MiB come back after their holder's SIGKILL"
    for peer, theirs in zip((NAMED, UNNAMED), others, strict=True):
        yield faster(work, ours, peer, theirs, None)

    ours, *others = (round(kill_holder(daemon, c, os.killpg)[1] / 2**20) for c in HOLDERS)
    work = "Left of 512 MiB after a whole job's SIGKILL"
    for peer, theirs in zip((NAMED, UNNAMED), others, strict=True):
        result = f"{abs(theirs - ours)} MiB {'less' if ours < theirs else 'more'}"
        result = "the same" if ours == theirs else result
        yield Row(work, f"{ours} MiB", peer, result, "", None, f"{theirs} MiB")


def kill_holder(
    daemon: Daemon, contender: str, kill: Callable[[int, int], None]
) -> tuple[float, int]:
    """The seconds until 99% of its memory is back, and the bytes that did not come back."""
    name = f"benchmark-{uuid.uuid4().hex}"
    script = f"name, size = {name!r}, {HELD}; {HOLDERS[contender]}; print(flush=True); input()"
    # The resource tracker reports on stderr each segment that it frees.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-c", script]
    try:
        with subprocess.Popen(command, env=daemon.env, start_new_session=True, **pipes) as job:
            assert job.stdout.readline(), f"the holder for {contender} failed"
            without_it, began = shared_bytes() - HELD, time.perf_counter()
            kill(job.pid, signal.SIGKILL)
            while shared_bytes() > without_it + HELD // 100:
                if time.perf_counter() > began + GRACE_SECONDS:
                    break
                time.sleep(0.0005)
            seconds = time.perf_counter() - began
        time.sleep(0.1)  # for the last 1%
        return seconds, max(shared_bytes() - without_it, 0)
    finally:
        Path("/dev/shm", name).unlink(missing_ok=True)


def shared_bytes() -> int:
    return int(re.findall(r"Shmem:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) << 10
