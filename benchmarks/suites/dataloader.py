"""shmd.DataLoader beside torch's."""

import contextlib
import os
from collections.abc import Callable, Iterator
from unittest import mock

import torch

import shmd
from benchmarks.measure import Row, faster, medians
from tests.harness.daemon import Daemon

BATCH = 64


class Samples(torch.utils.data.Dataset):
    """Ready in memory, so that what is measured is collation and transport."""

    def __init__(self, shape: tuple[int, ...], batches: int) -> None:
        self.samples = torch.rand(2 * BATCH, *shape)
        self.length = batches * BATCH

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.samples[index % len(self.samples)], index


def epoch_of(loader: torch.utils.data.DataLoader) -> Callable[[], None]:
    def epoch() -> None:
        for samples, _ in loader:
            # One read a page: whoever uses a batch pays for mapping it.
            samples.numpy().reshape(-1)[::1024].sum()

    return epoch


def compare(
    work: str, shape: tuple[int, ...], batches: int, at_least: float | None, rounds: int = 3
) -> Row:
    """Whole epochs, with the workers' start and end."""
    dataset = Samples(shape, batches)
    kinds = (shmd.DataLoader, torch.utils.data.DataLoader)
    epochs = [epoch_of(kind(dataset, BATCH, num_workers=2)) for kind in kinds]
    ours, theirs = medians(*epochs, rounds=rounds)
    return faster(f"DataLoader, {work}", ours / batches, "torch", theirs / batches, at_least)


@contextlib.contextmanager
def default_daemon() -> Iterator[None]:
    with Daemon() as daemon, mock.patch.dict(os.environ, SHMD_ADDRESS=daemon.address):
        yield


def rows() -> Iterator[Row]:
    with default_daemon():
        yield compare("batch of 64 x 3 x 224 x 224", (3, 224, 224), 100, at_least=4, rounds=7)
        yield compare("batch of 64 x 3 x 48 x 48", (3, 48, 48), 200, at_least=2.5, rounds=5)
        yield compare("batch of 64 x 4096", (4096,), 200, at_least=2.5, rounds=5)
        yield compare("batch of 64 x 3 x 32 x 32", (3, 32, 32), 300, at_least=None)
        yield compare("batch of 64 x 8", (8,), 500, at_least=1)
