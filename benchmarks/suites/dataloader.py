"""shmd.DataLoader beside torch's and SPDL."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from spdl.pipeline import PipelineBuilder

import shmd
from benchmarks.measure import Row, faster, in_turns
from benchmarks.peers import keep_freed_pages
from benchmarks.photos import Crops, make_photos
from benchmarks.tensors import read_each_page
from tests.harness.daemon import Daemon
from tests.harness.rank import Rank

BATCH, WORKERS, ROUNDS = 64, 2, 5
TORCH = "torch's `DataLoader`, 2 persistent workers, malloc keeping its pages"
SPDL = "SPDL, 2 threads, malloc keeping its pages"
# By a sample's shape: the batches in an epoch, and how many times faster than torch to be.
READY = {
    (3, 224, 224): (60, 4),
    (3, 48, 48): (200, 2.5),
    (4096,): (200, 2.5),
    (3, 32, 32): (200, None),
    (8,): (300, 1),
}
JPEG_BATCHES = 12


class Samples(torch.utils.data.Dataset):
    """Ready in memory, so that what is measured is collation and transport."""

    def __init__(self, shape: tuple[int, ...], length: int) -> None:
        self.samples = torch.rand(2 * BATCH, *shape, generator=torch.Generator().manual_seed(0))
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.samples[index % len(self.samples)], index


class SpdlLoader:
    """A task makes a whole batch, so the pipeline's own cost is paid once a batch."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        pipeline = (
            PipelineBuilder()
            .add_source(range(0, len(self.dataset), BATCH))
            .pipe(self.batch_at, concurrency=WORKERS)
            .add_sink(WORKERS)
            .build(num_threads=WORKERS, use_thread_output_queue=True)
        )
        with pipeline.auto_stop():
            yield from pipeline.get_iterator(timeout=60)

    def batch_at(self, start: int) -> Any:
        samples = [self.dataset[index] for index in range(start, start + BATCH)]
        return torch.utils.data.default_collate(samples)


def rows() -> Iterator[Row]:
    with Daemon() as daemon, tempfile.TemporaryDirectory() as folder:
        for shape, (batches, at_least) in READY.items():
            work = f"Load a ready batch of {' x '.join(map(str, (BATCH, *shape)))}"
            yield from compare(daemon, work, functools.partial(Samples, shape), batches, at_least)
        make_photos(Path(folder))
        work = f"Load a batch of {BATCH} JPEGs, decoded and cropped"
        yield from compare(daemon, work, functools.partial(Crops, Path(folder)), JPEG_BATCHES, None)


def compare(
    daemon: Daemon, work: str, dataset_of: Callable[[int], Any], batches: int, target: float | None
) -> Iterator[Row]:
    """Each loader has a process of its own, since malloc's settings are the whole process's."""
    sums = set()

    def epoch(rank: Rank) -> float:
        seconds, total = rank.run(run_epoch)
        sums.add(total)
        return seconds / batches

    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(contextlib.closing(Rank(daemon.address))) for _ in range(3)]
        for rank, kind in zip(ranks, ("shmd", TORCH, SPDL), strict=True):
            rank.run(make_loader, kind, dataset_of, batches * BATCH)
        epochs = [functools.partial(epoch, rank) for rank in ranks]
        ours, torchs, spdls = in_turns(*epochs, rounds=ROUNDS)
        for rank in ranks:
            rank.run(delattr, "loader")  # which ends its workers
            rank.exit()
    assert len(sums) == 1, "the loaders gave different batches"
    yield faster(work, ours, TORCH, torchs, target)
    yield faster(work, ours, SPDL, spdls, None)


def make_loader(me: Any, kind: str, dataset_of: Callable[[int], Any], length: int) -> None:
    torch.set_num_threads(1)
    if kind != "shmd":
        keep_freed_pages()
    if kind == SPDL:
        me.loader = SpdlLoader(dataset_of(length))
        return
    loader = shmd.DataLoader if kind == "shmd" else torch.utils.data.DataLoader
    options = {"persistent_workers": True, "multiprocessing_context": "fork"}
    me.loader = loader(dataset_of(length), BATCH, num_workers=WORKERS, **options)


def run_epoch(me: Any) -> tuple[float, int]:
    """Its seconds, and a sum over its batches."""
    began = time.perf_counter()
    total = sum(read_each_page(batch) for batch in me.loader)
    return time.perf_counter() - began, total
