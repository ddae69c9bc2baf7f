"""Collates a batch of cached samples with one copy, straight from the cache into its tensors.

The result is what `default_collate` gives. Any batch that is not the usual kind is left to torch.
"""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate

from shmd_client import native
from shmd_client.pickling import values
from shmd_client.pickling.slots import Form
from shmd_client.torch_glue import private as torch_private
from shmd_client.torch_glue.tensors import dtype_of, tensor_over

# Gives a batch's tensors their memory, unless that is to be torch's own.
Allocate = Callable[[int], torch.UntypedStorage] | None

_OWN_COLLATION = {default_collate.__module__, "shmd_client.loader.worker_main"}


@dataclass(eq=False)
class _Column:
    """One array of each sample. It stands for that array until the samples are collated."""

    offset: int
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class Fetcher:
    """Takes the place of torch's in a loader with no workers."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)

    def fetch(self, indices: Any) -> Any:
        return fetch(None, type(self._theirs).fetch, self._theirs, indices)


def fetch(allocate: Allocate, theirs: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    """In place of `theirs`, the method of torch's fetcher."""
    is_cached = cached_in(fetcher.dataset) is not None
    if is_cached and fetcher.auto_collation and _is_default(fetcher.collate_fn):
        dataset, keys = fetcher.dataset, (indices := list(indices))
        while type(dataset) is Subset:
            keys = [dataset.indices[key] for key in keys]
            dataset = dataset.dataset
        if keys and (batch := dataset._gather_from_cache(keys, functools.partial(_join, allocate))):
            return batch[0]
    return theirs(fetcher, indices)


def cached_in(dataset: Any) -> Any:
    """The CachedDataset that this is, or is a Subset of. Otherwise None."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset if hasattr(type(dataset), "_gather_from_cache") else None


def is_large(count: int, nbytes: int) -> bool:
    """Whether so many samples overflow a core's cache, so that writing past it is faster."""
    return nbytes >= 16 << 10 and count * nbytes >= 4 << 20


def _is_default(collate_fn: object) -> bool:
    """Not if the user has registered a function for any type."""
    for function in torch_private.default_collate_fn_map.values():
        if getattr(function, "__module__", "") not in _OWN_COLLATION:
            return False
    return collate_fn is default_collate


def _join(allocate: Allocate, pickles: list[bytes], addresses: list[int]) -> tuple[Any] | None:
    tail = values.tail_of(pickles[0])
    alike = all(map(bytes.endswith, pickles, itertools.repeat(tail)))
    if not (alike and (columns := _columns_in(tail))):
        return None

    def stack(found: Sequence[Any], **_: object) -> torch.Tensor:
        column, count = found[0], len(found)
        if found.count(column) < count:
            raise TypeError
        offset, nbytes, shape = column.offset, column.nbytes, (count, *column.shape)
        copy = native.core.copy_bytes
        if allocate and is_large(count, nbytes):
            copy = native.core.copy_past_cache
        if allocate:
            tensor = tensor_over(allocate(count * nbytes), column.dtype, shape)
        else:
            tensor = torch.empty(shape, dtype=column.dtype, device="cpu")
        targets = itertools.count(tensor.data_ptr(), nbytes)
        sources = [address + offset for address in addresses] if offset else addresses
        any(map(copy, targets, sources, itertools.repeat(nbytes)))  # a loop that runs in C
        return tensor

    samples = [pickle.loads(data, buffers=columns) for data in pickles]
    by_type = {_Column: stack, **torch_private.default_collate_fn_map}
    # If the samples do not go together, torch is to say why, in terms of the real ones.
    with contextlib.suppress(TypeError, ValueError, LookupError, RuntimeError):
        if set(map(type, samples)) == {tuple}:  # the usual kind, at which torch's own loop is slow
            parts = zip(*samples, strict=True)
            return ([torch_private.collate(part, collate_fn_map=by_type) for part in parts],)
        return (torch_private.collate(samples, collate_fn_map=by_type),)
    return None


@functools.lru_cache(1024)
def _columns_in(tail: bytes) -> list[_Column]:
    """Empty unless every array is contiguous, and its bytes are all there is to it."""
    columns, offset = [], 0
    for form in values.forms_in(tail):
        nbytes, _, shape, strides, *_ = form
        if not (nbytes and (dtype := _dtype_of(form))):
            return []
        step = dtype.itemsize if values.is_of_array(form) else 1
        for length, stride in zip(reversed(shape), reversed(strides), strict=True):
            if length > 1 and stride != step:
                return []
            step *= length
        columns.append(_Column(offset, nbytes, dtype, shape))
        offset += nbytes
    return columns


def _dtype_of(form: Form) -> torch.dtype | None:
    if not values.is_of_array(form):
        return dtype_of(form[1]) if len(form) == 4 else None
    with contextlib.suppress(TypeError, ValueError):
        return torch.from_numpy(np.empty(0, form[1])).dtype
    return None
