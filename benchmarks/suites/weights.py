"""`weights`, beside `safetensors.torch.load_file`."""

import contextlib
import functools
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import shmd
from benchmarks.measure import Row, faster, in_turns, medians, memory
from benchmarks.tensors import check_equal, read_each_page
from shmd_protos.units import format_size
from tests.harness.daemon import Daemon
from tests.harness.memory import memory_of, with_peak
from tests.harness.rank import Rank

SIZE, LAYERS, SMALL_TENSORS, ROUNDS = 2 << 30, 128, 1000, 5
UIDS = (54321, 54322, 54323, 54324)


def rows() -> Iterator[Row]:
    with Daemon() as daemon, tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        large, small = Path(scratch, "large.safetensors"), Path(scratch, "small.safetensors")
        os.chmod(scratch, 0o755)
        with contextlib.closing(Rank(daemon.address)) as rank:
            rank.run(save, large, LAYERS, SIZE // LAYERS)
            rank.run(save, small, SMALL_TENSORS, 64 << 10)
            rank.run(save, large.with_stem("tiny"), 1, 1 << 20)
            yield from first(daemon, rank, large)
            ours, theirs = rank.run(already_there, small)
        work = f"`weights` that is there, {SMALL_TENSORS:,} tensors"
        yield faster(work, ours, "`safetensors.torch.load_file`", theirs, 2)
        if os.geteuid() == 0:
            yield public(daemon, large)


def save(me: Any, path: Path, count: int, nbytes: int) -> None:
    layer = torch.randn(nbytes // 4096, 1024)
    save_file({f"model.layers.{n}.weight": layer + n for n in range(count)}, path)
    path.chmod(0o644)
    with path.open("rb") as file:
        os.fsync(file.fileno())  # or the kernel would write it during a measurement


def shared(path: Path) -> dict[str, torch.Tensor]:
    return shmd.Client().weights(path, dtype=torch.bfloat16)


def plain(path: Path) -> dict[str, torch.Tensor]:
    return {name: tensor.to(torch.bfloat16) for name, tensor in load_file(path).items()}


def first(daemon: Daemon, rank: Rank, path: Path) -> Iterator[Row]:
    peaks: dict[Any, list[int]] = {shared: [], plain: []}

    def turn(get: Any) -> float:
        daemon.wait_until_empty()
        # A new process each time, since one that has had the tensors keeps some of its heap.
        with contextlib.closing(Rank(daemon.address)) as fresh:
            fresh.run(warm_up, get, path)
            seconds, peak = fresh.run(lambda me: with_peak(lambda: hold(me, get, path)))
            fresh.exit()
        peaks[get].append(peak)
        return seconds

    rank.run(lambda me: check_equal(shared(path), plain(path)))
    ours, theirs = in_turns(*(functools.partial(turn, get) for get in peaks), rounds=ROUNDS)
    work = f"First `weights` of {format_size(SIZE)} of float32 as bfloat16, from the page cache"
    yield faster(work, ours, "`load_file` and `.to(dtype)`", theirs, 2)
    peak, allowed = statistics.median(peaks[shared]), SIZE // 2 + (64 << 20)
    yield memory(f"{work}, peak memory", peak, "one copy and 64 MiB", allowed, under=1)


def warm_up(me: Any, get: Any, path: Path) -> None:
    """So that no figure has imports, or the start of threads and connections, in it."""
    get(path.with_stem("tiny"))


def hold(me: Any, get: Any, path: Path) -> None:
    me.weights = get(path)


def already_there(me: Any, path: Path) -> list[float]:
    me.weights = me.client.weights(path)
    check_equal(me.weights, load_file(path))
    return medians(lambda: me.client.weights(path), lambda: load_file(path), rounds=20 * ROUNDS)


def public(daemon: Daemon, path: Path) -> Row:
    """The growth of the readers' PSS, which together have every page of the copy."""
    done = daemon.run("preload", str(path), "--dtype", "bfloat16", "--public")
    assert done.returncode == 0, done.stderr
    with contextlib.ExitStack() as stack:
        started = (Rank(daemon.address, uid=uid, imports=[__name__]) for uid in UIDS)
        ranks = [stack.enter_context(contextlib.closing(rank)) for rank in started]
        for rank in ranks:
            rank.run(warm_up, shared, path)
        before = sum(memory_of(rank.pid)["Pss"] for rank in ranks)
        for rank in ranks:
            rank.run(hold, shared, path)
        sums = {rank.run(lambda me: read_each_page(me.weights.values())) for rank in ranks}
        assert len(sums) == 1, "the users got different weights"
        held = sum(memory_of(rank.pid)["Pss"] for rank in ranks) - before
    return memory(f"{len(UIDS)} users hold one public model", held, "one copy", SIZE // 2, 1.02)
