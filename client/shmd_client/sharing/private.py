"""Measures how much of an object this process has for itself."""

import mmap
import os
import types
from typing import Any

import numpy as np
import torch

from shmd_client.memory.cpu import CpuMapping
from shmd_client.memory.mapping import containing
from shmd_client.sharing import spans
from shmd_client.sharing.pickler import PROTOCOL, ArrayPickler, take_apart
from shmd_client.sync.handle import Handle

# Every process has the structure around the arrays. Up to this size, that is no news.
_STRUCTURE = 1 << 20
# In an entry of /proc/PID/pagemap.
_PRESENT, _SWAPPED, _FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
_PAGES_AT_ONCE = 1 << 18


def private_bytes(obj: object) -> int:
    """How much of `obj` is not shared after all.

    That is its arrays and gradients outside shmd's memory, the pages of read-only arrays that this
    process has written to, and its other contents if they pickle to more than 1 MiB.
    """
    parts = take_apart(obj, "The object", _Surveyor)
    structure = sum(memoryview(chunk).nbytes for chunk in parts.chunks)
    total = 0
    for region in spans.regions_of(parts.spans):
        mapping = containing(region.start)
        if mapping is None:
            total += len(region)
        elif mapping.readonly and isinstance(mapping, CpuMapping):
            total += _written(region.start, region.stop)
    return total + (structure if structure > _STRUCTURE else 0)


class _Surveyor(ArrayPickler):
    """Visits what a pickler would, and steps over whatever would stop one."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is _visit:
            return NotImplemented
        if isinstance(obj, (type, types.FunctionType, types.BuiltinFunctionType, Handle)):
            return _visit, ()  # pickling a handle would make a ticket
        try:
            reduced = super().reducer_override(obj)
            if reduced is NotImplemented:
                reduced = _contents(obj)
        except Exception:
            plain = not isinstance(obj, types.ModuleType)
            reduced = None, (), getattr(obj, "__dict__", None) if plain else None
        if isinstance(reduced, str):
            return _visit, ()
        _, arguments, state, items, entries = (*reduced, None, None, None)[:5]
        if isinstance(obj, torch.Tensor) and obj.is_leaf:
            state = state, obj.grad
        # As state, which is visited once the object is in the memo, so that cycles end.
        return _visit, (), (arguments, state), items, entries


def _contents(obj: Any) -> Any:
    kind = type(obj)
    by_state = all(getattr(kind, n) is getattr(object, n) for n in ("__reduce__", "__reduce_ex__"))
    # __getstate__ may drop a cache, or make a temporary copy of what is in fact shared.
    plain = by_state and not isinstance(obj, (dict, list, tuple, types.ModuleType))
    slotted = any(vars(base).get("__slots__") for base in kind.__mro__)
    if plain and not slotted and getattr(obj, "__dict__", None):
        return None, (), vars(obj)
    return obj.__reduce_ex__(PROTOCOL)


def _visit() -> None:
    """Stands for every constructor in a pickle that nobody will load."""


def _written(start: int, stop: int) -> int:
    """A write to a copy-on-write mapping replaces the file's page with an anonymous one."""
    first, last = start // mmap.PAGESIZE, -(-stop // mmap.PAGESIZE)
    total = 0
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for page in range(first, last, _PAGES_AT_ONCE):
            count = min(_PAGES_AT_ONCE, last - page)
            entries = np.frombuffer(os.pread(pagemap.fileno(), 8 * count, 8 * page), np.uint64)
            own = (entries & (_PRESENT | _SWAPPED) != 0) & (entries & _FILE == 0)
            starts = (np.flatnonzero(own) + page) * mmap.PAGESIZE
            total += int((np.minimum(starts + mmap.PAGESIZE, stop) - starts.clip(start)).sum())
    return total
