"""Getting distilgpt2 with `load`, beside `from_pretrained` and a file that torch maps."""

import contextlib
import ctypes
import functools
import gc
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

import shmd
from benchmarks.measure import Row, faster, in_turns, medians, memory, seconds_of
from benchmarks.tensors import check_equal, read_each_page
from tests.harness.daemon import Daemon
from tests.harness.memory import memory_of
from tests.harness.rank import Rank

MODEL = "distilbert/distilgpt2"
PROCESSES, ROUNDS = 4, 3
# By dtype: what the rows call the model, and their peers.
TITLES = {torch.bfloat16: "distilgpt2 in bfloat16", torch.float32: "distilgpt2 as stored"}
PEERS = {
    torch.bfloat16: (
        "`from_pretrained(dtype=torch.bfloat16)`, from the page cache",
        "`torch.load(mmap=True)` of a whole model that was converted and saved beforehand",
    ),
    torch.float32: (
        "`from_pretrained`, which maps the file",
        "`torch.load(mmap=True)` of the whole model",
    ),
}
NEW_PROCESS = {torch.bfloat16: 8, torch.float32: 2}

Get = Callable[[], torch.nn.Module]


@dataclass(frozen=True)
class Source:
    """Three ways to get one model. All read local files, so no time has the network in it."""

    folder: str
    dtype: torch.dtype
    saved: Path

    def shared(self) -> torch.nn.Module:
        return shmd.Client().load(self.saved.stem, self.pretrained)

    def pretrained(self) -> torch.nn.Module:
        transformers.logging.disable_progress_bar()
        return transformers.GPT2LMHeadModel.from_pretrained(self.folder, dtype=self.dtype)

    def mapped(self) -> torch.nn.Module:
        return torch.load(self.saved, mmap=True, weights_only=False)


def rows() -> Iterator[Row]:
    huggingface_hub.utils.disable_progress_bars()
    files = ["config.json", "generation_config.json", "model.safetensors"]
    folder = huggingface_hub.snapshot_download(MODEL, allow_patterns=files)
    with Daemon() as daemon, tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        for dtype in TITLES:
            source = Source(folder, dtype, Path(scratch, str(dtype).removeprefix("torch.") + ".pt"))
            with contextlib.closing(Rank(daemon.address)) as rank:
                size = rank.run(save_and_compare, source)
                yield from already_there(rank, source)
                yield from in_a_new_process(daemon, source)
                yield from first_load(daemon, rank, source, size)
            yield from in_new_processes(daemon, source, size)


def save_and_compare(me: Any, source: Source) -> int:
    """Returns the bytes of the model's weights."""
    model = source.pretrained()
    with source.saved.open("wb") as file:
        torch.save(model, file)
    for other in (source.shared(), source.mapped()):
        check_equal(other.state_dict(), model.state_dict())
    return sum(parameter.nbytes for parameter in model.parameters())


def already_there(rank: Rank, source: Source) -> Iterator[Row]:
    def measure(me: Any) -> list[float]:
        me.model = source.shared()
        return medians(source.shared, source.pretrained, source.mapped, rounds=5 * ROUNDS)

    ours, pretrained, mapped = rank.run(measure)
    work, peers = f"Get {TITLES[source.dtype]}, already on the node", PEERS[source.dtype]
    yield faster(work, ours, peers[0], pretrained, 10 if source.dtype == torch.float32 else None)
    yield faster(work, ours, peers[1], mapped, None)


def in_a_new_process(daemon: Daemon, source: Source) -> Iterator[Row]:
    """It has imported the model's class and done nothing else. Another process holds the copy."""

    def turn(get: Get) -> float:
        with contextlib.closing(Rank(daemon.address)) as rank:
            rank.run(import_the_model)
            return rank.run(timed, get)

    turns = (functools.partial(turn, get) for get in (source.shared, source.pretrained))
    ours, theirs = in_turns(*turns, rounds=ROUNDS, warm_up=0)
    work, target = f"A new process gets {TITLES[source.dtype]}", NEW_PROCESS[source.dtype]
    yield faster(work, ours, PEERS[source.dtype][0], theirs, target)


def first_load(daemon: Daemon, rank: Rank, source: Source, size: int) -> Iterator[Row]:
    def turn(get: Get) -> float:
        rank.run(forget)
        daemon.wait_until_empty()
        seconds = rank.run(timed, get)
        rank.run(forget)
        return seconds

    def peak() -> int:
        """In a new process, since the heap that earlier turns have left would count either way."""
        daemon.wait_until_empty()
        with contextlib.closing(Rank(daemon.address)) as builder:
            builder.run(import_the_model)
            before = most = private_and_shared(builder.pid)
            builder.start(timed, source.shared)
            while not builder.has_result():
                most = max(most, private_and_shared(builder.pid))
                time.sleep(0.001)
            builder.result()
        return most - before

    turns = (functools.partial(turn, get) for get in (source.shared, source.pretrained))
    ours, theirs = in_turns(*turns, rounds=ROUNDS)
    work, peer = f"The first, building `load` of {TITLES[source.dtype]}", PEERS[source.dtype][0]
    yield faster(work, ours, peer, theirs, None)
    yield memory(f"{work}, peak memory", max(peak(), peak()), "one copy", size, under=1.25)


def timed(me: Any, get: Get) -> float:
    return seconds_of(lambda: setattr(me, "model", get()))


def private_and_shared(pid: int) -> int:
    """Resident memory, without the pages of files, which the kernel can take back."""
    text = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", text))) << 10


def forget(me: Any) -> None:
    me.model = None
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def in_new_processes(daemon: Daemon, source: Source, size: int) -> Iterator[Row]:
    """Once for each contender, since a process that has had a model keeps some of its heap."""
    ways = (source.shared, source.pretrained, source.mapped)
    starts = [start_together(daemon, get) for get in ways]
    (our_time, *times), (our_size, *sizes), sums = zip(*starts, strict=True)
    assert len(set().union(*sums)) == 1, "the processes got different weights"
    title, peers = TITLES[source.dtype], PEERS[source.dtype]
    for peer, theirs in zip(peers, times, strict=True):
        yield faster(f"{PROCESSES} processes start on {title}", our_time, peer, theirs, None)
    work = f"{PROCESSES} processes hold {title}"
    for peer, theirs in zip(peers, sizes, strict=True):
        yield memory(work, our_size, peer, theirs)
    yield memory(work, our_size, "one copy", size, under=1.1)


def start_together(daemon: Daemon, get: Get) -> tuple[float, int, set[int]]:
    """The seconds until all have read the model, the growth of their PSS, and what each read.

    The node has no copy at first, so shmd's figures include one build.
    """
    daemon.wait_until_empty()
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(contextlib.closing(Rank(daemon.address))) for _ in range(PROCESSES)
        ]
        for rank in [rank.start(import_the_model) for rank in ranks]:
            rank.result()
        before = sum(memory_of(rank.pid)["Pss"] for rank in ranks)
        began = time.perf_counter()
        sums = {rank.result() for rank in [rank.start(use, get) for rank in ranks]}
        seconds = time.perf_counter() - began
        return seconds, sum(memory_of(rank.pid)["Pss"] for rank in ranks) - before, sums


def import_the_model(me: Any) -> None:
    me.kind = transformers.GPT2LMHeadModel


def use(me: Any, get: Get) -> int:
    me.model = get()
    return read_each_page(me.model.parameters())
