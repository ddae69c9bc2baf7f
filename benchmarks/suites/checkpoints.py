"""Saving and loading state, beside torch.distributed.checkpoint at its defaults and at its best."""

import collections
import contextlib
import functools
import os
import resource
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import shmd
from benchmarks.measure import Row, faster, memory, seconds_of, within
from benchmarks.tensors import check_equal
from shmd_protos.units import format_size
from tests.harness.daemon import Daemon
from tests.harness.group import World
from tests.harness.memory import memory_of
from tests.harness.training import writers_of

SIZE, TENSORS, HISTORY, ROUNDS = 1 << 30, 256, 2, 3
# Each has a weight and a bias, and AdamW keeps three tensors for each of those.
SMALL_LAYERS = 250
LOADED = 5000
COPY = "one `copy_` into warm memory"
DEFAULTS = "`dcp.async_save`, at its defaults"
BEST = "`dcp.async_save` in a process, with one shared-memory stager and plan caching"
STAGING = f"{BEST}, and `use_async_staging`, until the call returns"


def rows() -> Iterator[Row]:
    for ranks in (1, 2):
        yield from large_rows(ranks)
    times, _ = run(measure_replicated, 2, SIZE)
    work = "Pause to save 1 GiB that 2 ranks both have"
    yield within(work, times["save"], COPY, times[COPY], 2)
    times, (share,) = run(measure_small, 1, SMALL_LAYERS)
    work = f"Pause to save a model and AdamW of {8 * SMALL_LAYERS:,} small tensors"
    yield within(work, times["save"], COPY, times[COPY], None)
    for peer, target in ((DEFAULTS, 3), (BEST, 3), (STAGING, None)):
        yield faster(work, times["save"], peer, times[peer], target)
    work, (pool, values) = "Pool for each step of those", share
    ours, theirs, result = (
        format_size(pool),
        format_size(values),
        f"{pool / values:.2f}x the memory",
    )
    yield Row(work, ours, "the values", result, "<= 2x", pool <= 2 * values, theirs)
    times, _ = run(measure_loads, 1, LOADED)
    work, more = (f"Load {count:,} small tensors from disk" for count in (LOADED, 10 * LOADED))
    yield faster(work, times["load"], "`dcp.load`, from the page cache", times["dcp.load"], 2)
    yield within(more, times["load more"], f"{LOADED:,} tensors", times["load"], 13)


def large_rows(ranks: int) -> Iterator[Row]:
    times, sizes = run(measure_large, ranks, SIZE)
    size = f"1 GiB, {ranks} rank{'s' * (ranks > 1)}"
    yield within(f"Pause to save {size}", times["save"], COPY, times[COPY], 1.15)
    for peer, target in ((DEFAULTS, 5), (BEST, 1)):
        yield faster(f"Pause to save {size}", times["save"], peer, times[peer], target)
    work = f"Pause to save {size}, with `overlap`"
    yield within(work, times["overlap"], COPY, times[COPY], 0.1)
    yield faster(work, times["overlap"], STAGING, times[STAGING], 3)
    for which in ("second", "third"):
        work = f"Pause for the {which} save of {size}, a second after the last"
        yield within(work, times[which], "a later save", times["save"], 1.5)
    peer = "`dcp.load`, from the page cache"
    yield faster(f"Load {size}", times["load"], peer, times["dcp.load"], 4)
    peer = "`dcp.save`, at its defaults"
    yield within(f"Until on disk, {size}", times["disk"], peer, times["dcp.save"], 1.2)
    pool, private = sizes[0][0], sum(private for _, private in sizes)
    work, copies = f"Pool for checkpoints of {size}", pool / SIZE
    met = round(copies, 1) <= HISTORY + 1
    yield Row(work, format_size(pool), "", f"{copies:.2f} copies", f"<= {HISTORY + 1}", met)
    yield memory(f"Private memory for checkpoints of {size}", private, "one copy", SIZE, under=0.1)


def run(measure: Callable[..., Any], ranks: int, size: int) -> tuple[dict[str, float], list[Any]]:
    """The median of the slowest rank's times, and whatever else each rank returned."""
    # Not in /tmp, which is often memory.
    with (
        Daemon() as daemon,
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        World([daemon] * ranks, "gloo", timeout=300) as world,
    ):
        results = [rank.result(600) for rank in world.start(measure, folder, size).ranks]
        for rank in world.ranks:
            rank.exit()  # which ends dcp's process too
    samples, others = zip(*results, strict=True)
    times = {
        name: statistics.median(map(max, zip(*(each[name] for each in samples), strict=True)))
        for name in samples[0]
    }
    return times, list(others)


class Contest:
    """One rank's ways to save a state. Each save is on disk before the next one starts."""

    def __init__(self, me: Any, folder: str, state: dict[str, Any]) -> None:
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // me.size, 1))
        # dcp's processes meet at this address, and keep a descriptor open for each staged tensor.
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.state, self.ours, self.theirs = state, f"{folder}/ours", f"{folder}/theirs"
        self.samples: dict[str, list[float]] = collections.defaultdict(list)
        self.checkpoints = shmd.Checkpoints(self.ours, history=HISTORY)
        self.options = {DEFAULTS: {}, BEST: best_options(False), STAGING: best_options(True)}

    def timed(self, name: str, work: Callable[[], Any]) -> Any:
        dist.barrier()
        began = time.perf_counter()
        result = work()
        self.samples[name].append(time.perf_counter() - began)
        return result

    def warm_up_ours(self, apart: float = 0) -> None:
        for step, name in enumerate(("first", "second", "third")):
            self.timed(name, lambda: self.checkpoints.save(step, self.state, persist=not step))  # noqa: B023
            time.sleep(apart)

    def warm_up_theirs(self) -> None:
        """The first save with a stager makes its memory, and the first of all starts a process."""
        for peer in (BEST, STAGING):
            with stderr_discarded():
                self.save_theirs(peer)
            self.delete(self.theirs)
            del self.samples[peer]

    def save_ours(self, step: int) -> None:
        def until_on_disk() -> None:
            self.timed("save", lambda: self.checkpoints.save(step, self.state))
            self.checkpoints.wait()

        self.timed("disk", until_on_disk)

    def save_theirs(self, peer: str) -> None:
        options = {"checkpoint_id": self.theirs, **self.options[peer]}
        pending = self.timed(peer, lambda: dcp.async_save(self.state, **options))
        (pending.upload_completion if peer == STAGING else pending).result()

    def delete(self, path: str) -> None:
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(path)
        dist.barrier()


@contextlib.contextmanager
def stderr_discarded() -> Iterator[None]:
    """dcp's process logs three lines a save to the stderr that it inherits."""
    with open(os.dup(2), "w") as original, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


def best_options(use_async_staging: bool) -> dict[str, Any]:
    """Pinning and non-blocking copies need a GPU."""
    staging = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=True,
        use_async_staging=use_async_staging,
        use_non_blocking_copy=False,
    )
    return {
        "async_checkpointer_type": AsyncCheckpointerType.PROCESS,
        "async_stager": DefaultStager(staging),
        "planner": dcp.DefaultSavePlanner(enable_plan_caching=True),
    }


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def measure_large(me: Any, folder: str, size: int) -> tuple[dict[str, list[float]], Any]:
    """The state is sharded. Also returns the bytes in the pool, and this rank's private bytes."""
    shards = [torch.full((size // 4 // TENSORS // me.size,), float(n)) for n in range(TENSORS)]
    warm = [shard.clone() for shard in shards]
    mesh = init_device_mesh("cpu", (me.size,))
    state = {
        f"layer {n}": DTensor.from_local(shard, mesh, [Shard(0)]) if me.size > 1 else shard
        for n, shard in enumerate(shards)
    }

    def check_load(name: str, load: Callable[[], object]) -> None:
        for shard in shards:
            shard.zero_()
        contest.timed(name, load)
        assert all(map(torch.equal, shards, warm)), f"{name} gave another state"

    before = memory_of()["Anonymous"]
    contest = Contest(me, folder, state)
    contest.warm_up_ours(apart=1)
    private = memory_of()["Anonymous"] - before
    private += sum(memory_of(pid)["Anonymous"] for pid in writers_of(os.getpid()))
    contest.checkpoints.wait()
    contest.checkpoints.save(3, state, persist=False, overlap=True)
    contest.checkpoints.wait()
    contest.warm_up_theirs()
    pool = 0
    for turn in range(ROUNDS):
        for shard in shards:
            shard.add_(1)
        contest.save_ours(step := 10 + turn)
        pool = max(pool, me.client.pools()[0].used)
        for _ in range(2):
            contest.timed(COPY, lambda: copy_all(warm, shards))
            check_load("load", lambda: contest.checkpoints.load(state))
        contest.delete(f"{contest.ours}/step-{step}")
        contest.timed(
            "overlap", lambda: contest.checkpoints.save(3, state, persist=False, overlap=True)
        )
        contest.checkpoints.wait()
        check_load("after overlap", lambda: contest.checkpoints.load(state, step=3))
        contest.timed("dcp.save", lambda: dcp.save(state, checkpoint_id=contest.theirs))
        contest.delete(contest.theirs)
        for place, peer in enumerate(contest.options):
            contest.save_theirs(peer)
            # Each turn loads what another of the peers saved.
            if place == turn % len(contest.options):
                check_load("dcp.load", lambda: dcp.load(state, checkpoint_id=contest.theirs))
            contest.delete(contest.theirs)
    return contest.samples, (pool, private)


def measure_replicated(me: Any, folder: str, size: int) -> tuple[dict[str, list[float]], None]:
    """Each rank has the whole state, as under DDP, and each copies all of it for the comparison."""
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.rand(size // 4 // TENSORS, generator=generator) for _ in range(TENSORS)]
    warm = [tensor.clone() for tensor in tensors]
    contest = Contest(me, folder, {f"layer {n}": tensor for n, tensor in enumerate(tensors)})
    contest.warm_up_ours()
    contest.checkpoints.wait()
    for turn in range(ROUNDS):
        for tensor in tensors:
            tensor.add_(1)
        contest.save_ours(step := 10 + turn)
        for _ in range(2):
            contest.timed(COPY, lambda: copy_all(warm, tensors))
        if turn < ROUNDS - 1:
            contest.delete(f"{contest.ours}/step-{step}")
    assert me.client.pools()[0].used < (HISTORY + 1.1) * size, "it was stored twice"
    for tensor in tensors:
        tensor.zero_()
    contest.checkpoints.load(contest.state)
    assert all(map(torch.equal, tensors, warm)), "load gave another state"
    return contest.samples, None


def measure_small(me: Any, folder: str, layers: int) -> tuple[dict[str, list[float]], Any]:
    """Also returns the bytes in the pool for each step, and those of the values."""
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())

    def train() -> None:
        model(torch.ones(32)).sum().backward()
        optimizer.step()

    def check_saved(path: str) -> None:
        saved = {name: torch.empty_like(tensor) for name, tensor in model.state_dict().items()}
        dcp.load({"model": saved}, checkpoint_id=path)
        check_equal(saved, model.state_dict())

    train()
    tensors = [*model.state_dict().values()]
    tensors += [tensor for kept in optimizer.state.values() for tensor in kept.values()]
    assert len(tensors) == 8 * layers
    warm = [tensor.clone() for tensor in tensors]
    contest = Contest(me, folder, {"model": model, "optimizer": optimizer})
    contest.warm_up_ours()
    contest.checkpoints.wait()
    contest.warm_up_theirs()
    for turn in range(ROUNDS):
        train()
        contest.save_ours(step := 10 + turn)
        contest.timed(COPY, lambda: copy_all(warm, tensors))
        for place, peer in enumerate(contest.options):
            contest.save_theirs(peer)
            if place == turn % len(contest.options):
                check_saved(contest.theirs)
            contest.delete(contest.theirs)
    check_saved(f"{contest.ours}/step-{step}")
    # Two steps, and the image that the next will fill, which has no metadata yet.
    metadata = os.path.getsize(f"{contest.ours}/step-{step}/.metadata")
    pool = (me.client.pools()[0].used + metadata) // (HISTORY + 1)
    return contest.samples, (pool, sum(tensor.nbytes for tensor in tensors))


def measure_loads(me: Any, folder: str, count: int) -> tuple[dict[str, list[float]], None]:
    """Each contender reads what it has saved itself."""
    samples = collections.defaultdict(list)
    for name, number, rounds in (("load", count, ROUNDS), ("load more", 10 * count, 1)):
        values, path = torch.rand(number, 256), f"{folder}/{number}"
        state = {f"tensor {n}": row.clone() for n, row in enumerate(values)}
        (checkpoints := shmd.Checkpoints(path)).save(1, state)
        checkpoints.wait()
        for segment in me.client.list("/shmd.checkpoints/"):
            me.client.remove(segment.name)
        loads = {name: functools.partial(checkpoints.load, state)}
        if number == count:
            dcp.save(state, checkpoint_id=f"{folder}/theirs")
            loads["dcp.load"] = functools.partial(dcp.load, state, checkpoint_id=f"{folder}/theirs")
        for contender, load in [*loads.items()] * rounds:
            for tensor in state.values():
                tensor.zero_()
            samples[contender].append(seconds_of(load))
            assert torch.stack([*state.values()]).equal(values), f"{contender} gave another state"
    return samples, None
