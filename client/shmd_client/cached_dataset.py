"""A dataset whose samples are read once on a node, by whichever process needs each first."""

import operator
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import torch.utils.data

from shmd_client.cache.cache import Key
from shmd_client.client import Client
from shmd_client.process import libc
from shmd_protos.errors import InvalidRequest, Mismatch

_MISSING = object()


class CachedDataset(torch.utils.data.Dataset[Any]):
    """Item `i` is `transform(cache.get(i, lambda: dataset[i]))`.

    `dataset` must give the same sample each time. Random augmentation belongs in `transform`.
    """

    def __init__(
        self,
        dataset: Any,
        name: str,
        capacity: int | str,
        *,
        transform: Callable[[Any], Any] | None = None,
        version: str | int = "",
        keep: float | str | None = None,
        client: Client | None = None,
    ) -> None:
        streams = isinstance(dataset, torch.utils.data.IterableDataset)
        if streams or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InvalidRequest(
                f"a dataset to cache has __len__ and __getitem__, unlike {reprlib.repr(dataset)}. "
                "Within a stream, use client.cache() with keys of your own."
            )
        if transform is not None and not callable(transform):
            raise InvalidRequest(
                f"transform is a function of one sample, not {reprlib.repr(transform)}"
            )
        self.dataset, self.transform, length = dataset, transform, len(dataset)
        self._reads_batches = callable(getattr(dataset, "__getitems__", None))
        self.cache = (client or Client()).cache(name, capacity, version=version, keep=keep)
        try:
            self.cache._agree_on_length(length)
        except Mismatch:
            self.cache.close()
            raise

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Key) -> Any:
        sample = self.cache.get(index, lambda: self.dataset[_plain(index)])
        return sample if self.transform is None else self.transform(sample)

    def __getitems__(self, indices: Sequence[Key]) -> list[Any]:
        """What a loader calls for a batch. The dataset is asked once, for the missing samples."""
        # A batch's copies are freed together. If their pages went back to the kernel each time,
        # faulting them in again would take longer than all the rest of a hit.
        libc.let_heap_keep_batches()
        if not self._reads_batches:
            return [self[index] for index in indices]
        indices = list(indices)
        samples = [self.cache._find(index, _MISSING) for index in indices]
        if missing := [place for place, sample in enumerate(samples) if sample is _MISSING]:
            built = self._read([_plain(indices[place]) for place in missing])
            for place, sample in zip(missing, built, strict=True):
                self.cache._store(indices[place], sample)
                samples[place] = sample
        return samples if self.transform is None else [self.transform(s) for s in samples]

    def _read(self, indices: list[Key]) -> list[Any]:
        samples = self.dataset.__getitems__(indices)
        if isinstance(samples, list) and len(samples) == len(indices):
            return samples
        # It has collated them, and there is no telling which part of that is which sample.
        self._reads_batches = False
        return [self.dataset[index] for index in indices]


def _plain(index: Key) -> Key:
    """Indices that are one key must get one sample, and `tensor([5])` would add a dimension."""
    if isinstance(index, torch.Tensor):
        return operator.index(index)
    return index
