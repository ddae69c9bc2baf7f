"""New weights for running workers: a channel, beside files on a tmpfs and a copy in place."""

import contextlib
import functools
import multiprocessing
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import shmd
from benchmarks.measure import Row, faster, in_turns, within
from benchmarks.peers import tmpfs_folders
from benchmarks.tensors import read_each_page
from tests.harness.daemon import Daemon
from tests.harness.rank import Rank

WORKERS, LAYERS, WIDTH, ROUNDS, CALLS = 4, 64, 1024, 9, 5000
WORK = f"Swap {LAYERS * WIDTH**2 * 4 >> 20} MiB of weights in {WORKERS} running workers"
FILES = "safetensors on a tmpfs, renamed into place and mapped"
IN_PLACE = "`copy_` into shared tensors, which a worker can see half done"


def make_model() -> torch.nn.Module:
    layers = (torch.nn.Linear(WIDTH, WIDTH, bias=False, device="meta") for _ in range(LAYERS))
    return torch.nn.Sequential(*layers)


def map_weights(path: Path) -> dict[str, torch.Tensor]:
    """Every process that maps the file sees the others' writes."""
    whole = torch.from_file(str(path), shared=True, size=LAYERS * WIDTH**2)
    return dict(zip(make_model().state_dict(), whole.view(LAYERS, WIDTH, WIDTH), strict=True))


def rows() -> Iterator[Row]:
    yield from swapping()
    yield from polling()


def polling() -> Iterator[Row]:
    """Statements and not functions, whose call would take longer than the flag's read."""
    poll = "try: channel.latest(after=1, timeout=0)\nexcept Timeout: pass"
    with Daemon() as daemon, daemon.client().channel("weights") as channel:
        channel.publish({"weight": torch.ones(WIDTH)})
        names = {"channel": channel, "Timeout": shmd.Timeout}
        names |= {"raw": multiprocessing.RawValue("q"), "flag": multiprocessing.Event()}

        def seconds_of(statement: str) -> float:
            return timeit.timeit(statement, globals=names, number=CALLS) / CALLS

        statements = "channel.current()", poll, "raw.value", "flag.is_set()"
        current, latest, raw, event = in_turns(
            *(functools.partial(seconds_of, statement) for statement in statements), rounds=31
        )
    yield within("`current()` with no news", current, "a `multiprocessing.RawValue`", raw, 10)
    yield within("`latest(timeout=0)` with no news", latest, "a `multiprocessing.Event`", event, 10)


def swapping() -> Iterator[Row]:
    """A time runs from the trainer's call until every worker has read each new page."""
    weights = {name: torch.rand(WIDTH, WIDTH) for name in make_model().state_dict()}
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon())
        folders = stack.enter_context(tmpfs_folders())
        channel = stack.enter_context(daemon.client().channel("weights"))
        shared = map_weights(folders[-1] / "in-place")
        workers = [
            stack.enter_context(contextlib.closing(Rank(daemon.address))) for _ in range(WORKERS)
        ]
        for worker in [worker.start(prepare, folders[-1] / "in-place") for worker in workers]:
            worker.result()

        def swap(write: Callable[[], object], *read: Any) -> float:
            for tensor in weights.values():
                tensor[:, 0] += 1
            began = time.perf_counter()
            write()
            sums = {worker.result() for worker in [worker.start(*read) for worker in workers]}
            seconds = time.perf_counter() - began
            assert sums == {read_each_page(weights.values())}, "a worker has other weights"
            return seconds

        def through_file(folder: Path) -> float:
            def write() -> None:
                safetensors.torch.save_file(weights, folder / "next")
                (folder / "next").replace(folder / "weights")

            return swap(write, read_file, folder / "weights")

        def copy_in_place() -> None:
            for name, tensor in weights.items():
                shared[name].copy_(tensor)

        ours, in_place, *files = in_turns(
            lambda: swap(lambda: channel.publish(weights), read_channel),
            lambda: swap(copy_in_place, read_in_place),
            *(functools.partial(through_file, folder) for folder in folders),
            rounds=ROUNDS,
            warm_up=3,  # a channel's first versions get new pages, and later ones reuse them
        )
    yield faster(WORK, ours, FILES, min(files), None)
    yield faster(WORK, ours, IN_PLACE, in_place, None)


def prepare(me: Any, in_place: Path) -> None:
    """Each contender has a model of its own, so it pays for letting go of its own old weights."""
    torch.set_num_threads(1)
    me.channel, me.models = me.client.channel("weights"), {}
    me.in_place = make_model()
    me.in_place.load_state_dict(map_weights(in_place), assign=True)


def assign(me: Any, contender: object, weights: dict[str, torch.Tensor]) -> int:
    if contender not in me.models:
        me.models[contender] = make_model()
    me.models[contender].load_state_dict(weights, assign=True)
    return read_each_page(me.models[contender].parameters())


def read_channel(me: Any) -> int:
    return assign(me, "channel", me.channel.latest()[1])


def read_file(me: Any, path: Path) -> int:
    return assign(me, path, safetensors.torch.load_file(path))


def read_in_place(me: Any) -> int:
    return read_each_page(me.in_place.parameters())
