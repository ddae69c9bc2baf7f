"""A dataset whose samples are read once on a node, by whichever process needs each first."""

import operator
import pickle
import reprlib
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.utils.data

from shmd_client import native
from shmd_client.cache.cache import Cache, CacheFullWarning, Key
from shmd_client.cache.layout import DATASET_LENGTH
from shmd_client.client import Client
from shmd_client.process import libc
from shmd_protos.advice import removal
from shmd_protos.errors import InvalidRequest, Mismatch, ShmdError

_ABSENT = object()
_READERS = ("__getitem__", "__getitems__")


class CachedDataset(torch.utils.data.Dataset[Any]):
    """A map-style dataset whose item `i` is `transform(cache.get(i, lambda: dataset[i]))`.

    `dataset` must give the same sample for an index every time and in every job, so random
    augmentation belongs in `transform`. If it has `__getitems__`, that is called once a batch,
    with the missing indices. An index is a key of the cache, so it cannot be a slice or a list.

    `name`, `capacity`, `version` and `keep` are those of `Client.cache`, and `client` is a new
    `Client()` by default. The attributes `dataset`, `transform` and `cache` hold those three,
    and any other is the dataset's. A pickled or copied one opens its cache again at first use, by
    name, on this process's daemon if the original's has gone.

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
        self.dataset, self.transform = dataset, transform
        self._reads_batches = callable(getattr(dataset, "__getitems__", None))
        self._name, self._capacity, self._version, self._keep = name, capacity, version, keep
        self.cache = self._open(client := client or Client())
        # Pickled, since unpickling a client looks for its daemon.
        self._name, self._client = self.cache.name, pickle.dumps(client)
        self._opener = self.cache.opener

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
        if _overrides_getitem_alone(type(self)):
            return [self[index] for index in indices]
        keys = indices = list(indices)
        if self._reads_batches and _overrides_getitem_alone(type(self.dataset)):
            # Its two methods may give different samples for one index.
            keys = [(b"batch", *(key if isinstance(key, tuple) else (key,))) for key in keys]
        samples = self.cache.get_stored(keys, _ABSENT)
        if places := [place for place, sample in enumerate(samples) if sample is _ABSENT]:
            readers = self._readers([_plain(indices[place]) for place in places])
            for place, read in zip(places, readers, strict=True):
                samples[place] = self.cache.get(keys[place], read)
        return samples if self.transform is None else [self.transform(s) for s in samples]

    def __getattr__(self, name: str) -> Any:
        """The dataset's public attributes, such as `classes`. A copy opens `cache` at first use."""
        if name.startswith("_") or "dataset" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name == "cache":
            return vars(self).setdefault(name, self._reopen())
        return getattr(self.dataset, name)

    def __getstate__(self) -> dict[str, Any]:
        """Without the cache, since the pickle may be stored, as among a checkpoint's arguments."""
        return {name: value for name, value in vars(self).items() if name != "cache"}

    def _gather_from_cache(self, indices: Sequence[Key], join: Callable[..., Any]) -> Any:
        """For shmd's loader: `Cache.gather`, or None unless the stored samples are the batch's."""
        kind = type(self)
        inherits = all(getattr(kind, name) is getattr(CachedDataset, name) for name in _READERS)
        own_keys = self._reads_batches and _overrides_getitem_alone(type(self.dataset))
        if self.transform is None and inherits and not own_keys and isinstance(self.cache, Cache):
            return self.cache.gather(indices, join)
        return None

    def _open(self, client: Client) -> Cache:
        length = len(self.dataset)
        cache = client.cache(self._name, self._capacity, version=self._version, keep=self._keep)
        _agree_on_length(cache, length)
        return cache

    def _reopen(self) -> "Cache | _NoCache":
        """On the original's daemon, else on this process's own, else not at all."""
        for find_client in (partial(pickle.loads, self._client), Client):
            try:
                cache = self._open(find_client())
            except ShmdError as error:
                reason = str(error)
            else:
                cache.opener = self._opener
                return cache
        problem = f'cache "{self._name}" cannot be opened, so samples will be read each time'
        warnings.warn(f"{problem}: {reason}", CacheFullWarning, stacklevel=4)
        return _NoCache()

    def _readers(self, indices: list[Key]) -> list[Callable[[], Any]]:
        """For each index, a function that gives the dataset's sample."""
        if self._reads_batches:
            samples = self.dataset.__getitems__(indices)
            # If it has collated them, there is no telling which part of that is which sample.
            self._reads_batches = isinstance(samples, list) and len(samples) == len(indices)
            if self._reads_batches:
                return [partial(samples.__getitem__, place) for place in range(len(samples))]
        return [partial(operator.getitem, self.dataset, index) for index in indices]


class _NoCache:
    """Takes the place of a cache that cannot be opened."""

    def get(self, key: Key, build: Callable[[], Any]) -> Any:
        return build()

    def get_stored(self, keys: Sequence[Key], default: Any) -> list[Any]:
        return [default] * len(keys)


def _overrides_getitem_alone(kind: type) -> bool:
    """Whether the class's `__getitem__` is from a subclass of the one with its `__getitems__`."""
    for base in kind.__mro__:
        if "__getitems__" in vars(base) or "__getitem__" in vars(base):
            return "__getitems__" not in vars(base)
    return False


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
