"""A dataset whose samples are read once on a node, by whichever process needs each first."""

import contextlib
import copy
import itertools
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
from shmd_client.cache.opening import Opening, note_for
from shmd_client.client import Client
from shmd_client.inputs.samples import Reader
from shmd_client.inputs.snapshot import Snapshot
from shmd_client.process import libc
from shmd_protos.advice import removal
from shmd_protos.errors import InvalidRequest, Mismatch, NotFound, ShmdError

_ABSENT = object()
# Each sample of a batch is stored with the stamps of all the files that the batch opened. A dataset
# that opens more is asked for one sample at a time.
_FILES_PER_BATCH = 8


class CachedDataset(torch.utils.data.Dataset[Any]):
    """A map-style dataset whose item `i` is `transform(cache.get(i, lambda: dataset[i]))`.

    Each sample is what `dataset` would give. It shares a cache only with datasets of the same code,
    attributes and files, and otherwise starts another, with a StaleWarning that names the input. A
    sample whose own file has changed is read again. To tell, it reads a few samples twice when it
    is made. With `check=False` it takes whatever cache has that name and version.

    Random augmentation belongs in `transform`. If the dataset has `__getitems__`, that is called
    once a batch, with the missing indices. An index is a key, so it cannot be a slice or a list.

    `name`, `capacity`, `version` and `keep` are those of `Client.cache`, and `client` is a new
    `Client()` by default. The attributes `dataset`, `transform` and `cache` hold those three,
    and any other is the dataset's, to read or set. A pickled or copied one opens its cache again
    at first use, by name, on this process's daemon if the original's has gone.

    Raises InvalidRequest for a dataset that is random. Raises Mismatch if its cache has another
    capacity, or with `check=False`, is of a dataset of another length.

    A tensor of one element reaches the dataset as an int. `-1` and the last index are stored
    separately. If `__getitems__` does not return a list of the samples, they are read one by one.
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
        check: bool = True,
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
        self._reads_batches = _reads_batches(dataset)
        self._name, self._capacity, self._version, self._keep = name, capacity, version, keep
        self._checks, self._reads_singly = bool(check), False
        self._opening: Opening | None = None
        self.cache = self._open(client := client or Client())
        # Pickled, since unpickling a client looks for its daemon.
        self._name, self._client = self.cache.name, pickle.dumps(client)
        self._opener = self.cache.opener

    def __len__(self) -> int:
        self._follow_edits()  # a sampler asks before each epoch
        return len(self.dataset)

    def __getitem__(self, index: Key) -> Any:
        sample = self._checked((index,)).get_noted(index, partial(self._read, index))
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
        samples = (cache := self._checked(keys)).get_stored(keys, _ABSENT)
        if places := [place for place, sample in enumerate(samples) if sample is _ABSENT]:
            readers = self._readers([_plain(indices[place]) for place in places])
            for place, read in zip(places, readers, strict=True):
                samples[place] = cache.get_noted(keys[place], read)
        return samples if self.transform is None else [self.transform(s) for s in samples]

    def __getattr__(self, name: str) -> Any:
        """The dataset's public attributes, such as `classes`. A copy opens `cache` at first use."""
        if name.startswith("_") or "dataset" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name == "cache":
            return vars(self).setdefault(name, self._reopen())
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets the dataset's own attributes there, and whatever a worker_init_fn adds."""
        is_open = "_opener" in vars(self)
        is_own = name.startswith("_") or name in ("dataset", "transform", "cache")
        may_pass_on = is_open and not is_own and type(self) is CachedDataset
        if may_pass_on and (hasattr(self.dataset, name) or torch.utils.data.get_worker_info()):
            with contextlib.suppress(AttributeError):
                return setattr(self.dataset, name, value)
        if is_open and name == "dataset":
            self._reads_batches = _reads_batches(value)
            if self._checks:
                self._forget_cache()
        return super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Without the cache, since the pickle may be stored, as among a checkpoint's arguments."""
        self._follow_edits()
        state = {name: value for name, value in vars(self).items() if name != "cache"}
        if "cache" not in vars(self) and self._opening and self._opening.edits(between_epochs=True):
            state["_opening"] = None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._opening:
            # A shallow copy would otherwise share its original's.
            self._opening = copy.copy(self._opening)
            self._opening.snapshot = Snapshot([self.dataset])

    def _gather_from_cache(self, indices: Sequence[Key], join: Callable[..., Any]) -> Any:
        """For shmd's loader: `Cache.gather`, or None unless the stored samples are the batch's."""
        kind = type(self)
        inherits = kind.__getitem__ is CachedDataset.__getitem__
        inherits &= kind.__getitems__ is CachedDataset.__getitems__
        own_keys = self._reads_batches and _overrides_getitem_alone(type(self.dataset))
        if self.transform is None and inherits and not own_keys:
            return self._checked(indices).gather(indices, join)
        return None

    def _open(self, client: Client) -> Cache:
        length, inputs, opening = len(self.dataset), None, None
        if self._checks:
            inputs, snapshot = (reader := Reader(self.dataset)).examine()
            opening = Opening(length, reader, snapshot)
        cache = client._cache(self._name, self._capacity, self._version, self._keep, inputs)
        _agree_on_length(cache, length)
        self._opening, self._segment = opening, cache.mapping.segment.id
        return cache

    def _join(self, client: Client) -> Cache:
        """The original's cache, while that is open. A worker need not read all the inputs again."""
        opening = self._opening
        if opening and not opening.edits(between_epochs=True) and opening.join():
            with contextlib.suppress(NotFound):
                return Cache.by_id(client._link, self._segment, client.timeout)
        return self._open(client)

    def _checked(self, keys: Sequence[Key], between_epochs: bool = False) -> Cache:
        """The cache, once it has nothing under these keys that the dataset would not give now."""
        cache, opening = self.cache, self._opening
        if opening and (edits := opening.edits(between_epochs)):
            earlier, segment = opening, self._segment
            self._forget_cache()
            cache, opening = self.cache, self._opening
            if opening and segment == self._segment:
                opening.note_false_alarm(earlier, edits)
        if opening:
            opening.check(cache, keys)
        return cache

    def _follow_edits(self) -> None:
        """For the workers' parent. A cache that only its workers held would end with the epoch."""
        if "cache" in vars(self):
            self._checked((), between_epochs=True)

    def _forget_cache(self) -> None:
        self._opening = None
        vars(self).pop("cache", None)

    def _reopen(self) -> "Cache | _NoCache":
        """On the original's daemon, else on this process's own, else not at all."""
        for find_client in (partial(pickle.loads, self._client), Client):
            try:
                cache = self._join(find_client())
            except ShmdError as error:
                reason = str(error)
            else:
                cache.opener = self._opener
                return cache
        self._opening = None
        problem = f'cache "{self._name}" cannot be opened, so samples will be read each time'
        warnings.warn(f"{problem}: {reason}", CacheFullWarning, stacklevel=4)
        return _NoCache()

    def _read(self, index: Key) -> tuple[Any, bytes]:
        """The dataset's sample, and the note to store it with."""
        read = partial(operator.getitem, self.dataset, index := _plain(index))
        sample, stamps = self._opening.read(read, [index]) if self._opening else (read(), {})
        return sample, note_for(stamps)

    def _readers(self, indices: list[Key]) -> list[Callable[[], tuple[Any, bytes]]]:
        """For each index, a function that gives what `_read` does."""
        size = 1 if self._reads_singly else len(indices)
        noted: list[tuple[Any, bytes]] = []
        for part in (indices[at : at + size] for at in range(0, len(indices), size)):
            if not self._reads_batches:
                break
            read = partial(self.dataset.__getitems__, part)
            samples, stamps = self._opening.read(read, part) if self._opening else (read(), {})
            # If it has collated them, there is no telling which part of that is which sample.
            self._reads_batches = isinstance(samples, list) and len(samples) == len(part)
            if len(part) > 1 and len(stamps) > _FILES_PER_BATCH:
                self._reads_singly = True
                return self._readers(indices)
            if self._reads_batches:
                noted += zip(samples, itertools.repeat(note_for(stamps)))
        if self._reads_batches:
            return [partial(noted.__getitem__, place) for place in range(len(noted))]
        return [partial(self._read, index) for index in indices]


class _NoCache:
    """Takes the place of a cache that cannot be opened."""

    def get(self, key: Key, build: Callable[[], Any]) -> Any:
        return build()

    def get_noted(self, key: Key, build: Callable[[], tuple[Any, bytes]]) -> Any:
        return build()[0]

    def get_stored(self, keys: Sequence[Key], default: Any) -> list[Any]:
        return [default] * len(keys)

    def gather(self, keys: Sequence[Key], join: Callable[..., Any]) -> None:
        return None


def _reads_batches(dataset: Any) -> bool:
    """A Subset has the method whether or not its dataset does."""
    while type(dataset) is torch.utils.data.Subset:
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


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
