"""A dataset whose samples are read once on a node, by whichever process needs each first."""

import operator
import reprlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.utils.data

from shmd_client import native
from shmd_client.cache.cache import Cache, Key
from shmd_client.cache.layout import DATASET_LENGTH
from shmd_client.client import Client
from shmd_client.process import libc
from shmd_protos.advice import removal
from shmd_protos.errors import InvalidRequest, Mismatch


class CachedDataset(torch.utils.data.Dataset[Any]):
    """A map-style dataset whose item `i` is `transform(cache.get(i, lambda: dataset[i]))`.

    `dataset` must give the same sample for an index every time and in every job, so random
    augmentation belongs in `transform`. If it has `__getitems__`, that is called once a batch,
    with the missing indices. An index is a key of the cache, so it cannot be a slice or a list.

    `name`, `capacity`, `version` and `keep` are those of `Client.cache`, and `client` is a new
    `Client()` by default. The attributes `dataset`, `transform` and `cache` hold those three.

    Raises Mismatch if that name and version has a dataset of another length, or another capacity.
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
        _agree_on_length(self.cache, length)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Key) -> Any:
        sample = self.cache.get(index, lambda: self.dataset[_plain(index)])
        return sample if self.transform is None else self.transform(sample)

    def __getitems__(self, indices: Sequence[Key]) -> list[Any]:
        """What a loader calls for a batch. The dataset is asked once, for the missing samples."""
        # A batch's copies are freed together. If their pages went back to the kernel each time,
        # faulting them in again would take longer than all the rest of a hit.
        libc.let_heap_keep(30 << 20)
        indices = list(indices)
        if not (self._reads_batches and (read := self._read_missing(indices))):
            return [self[index] for index in indices]
        samples = [self.cache.get(index, partial(read.get, n)) for n, index in enumerate(indices)]
        return samples if self.transform is None else [self.transform(s) for s in samples]

    def _read_missing(self, indices: Sequence[Key]) -> dict[int, Any]:
        """The samples that the cache lacks, by their places in the batch."""
        if not (places := [n for n, index in enumerate(indices) if index not in self.cache]):
            return {}
        samples = self.dataset.__getitems__([_plain(indices[place]) for place in places])
        # If it has collated them, there is no telling which part of that is which sample.
        self._reads_batches = isinstance(samples, list) and len(samples) == len(places)
        return dict(zip(places, samples, strict=True)) if self._reads_batches else {}


def _agree_on_length(cache: Cache, length: int) -> None:
    """The length is none of the cache's parameters, so that `Client.cache` can open it too."""
    mapping = cache.mapping
    native.core.replace(mapping.address + DATASET_LENGTH, 0, length + 1)
    if (theirs := native.core.load(mapping.address + DATASET_LENGTH) - 1) != length:
        cache.close()
        raise Mismatch(
            f"{cache} holds samples of a dataset of {theirs:,}, and this dataset has "
            f"{length:,}, so it would get the wrong ones. Use another name or version=, or "
            f"free this one with {removal(cache.name)}."
        )


def _plain(index: Key) -> Key:
    """Indices that are one key must get one sample, and `tensor([5])` would add a dimension."""
    return operator.index(index) if isinstance(index, torch.Tensor) else index
