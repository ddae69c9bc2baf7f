"""Shallow copies of a dataset's attributes and variables, to undo changes or to notice them."""

import argparse
import collections
import contextlib
import functools
import io
import mmap
import operator
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from shmd_client import process
from shmd_client.inputs import code
from shmd_client.inputs.bulk import ATOMS, FEW, is_dense
from shmd_client.inputs.values import Values
from shmd_client.process.clock import Deadline

# So many containers are compared at every read, and arrays of up to so many items.
_QUICK_CONTAINERS, _QUICK_ITEMS = 200, 256
# The items of a longer container are not looked into, and nor is anything past that many.
_LONGEST, _MAX_CONTAINERS = 10_000, 50_000
# Of a larger array, only evenly spaced rows are compared.
_ARRAY_BYTES = 16 << 20
# Comparing the rest takes one part in so many of the time, and this much more between epochs.
_SHARE, _EXTRA_SECONDS = 100, 0.02

_CONTAINERS = (dict, list, set, tuple, collections.OrderedDict, collections.defaultdict)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace, threading.local)
_CACHED_FUNCTION: type = type(functools.cache(len))
_ABSENT: Any = object()

# An object's id, and a key in it or None.
Place = tuple[int, object]
# Where, what was there, and what is there now. None stands for nothing too.
Change = tuple[Place, object, object]


class Snapshot:
    """Of the datasets, transforms, user's objects, containers and arrays that `roots` lead to.

    `variables` are globals, each as its module's dict and its name. Of `functions`, only those that
    cache their results matter.
    """

    def __init__(
        self,
        roots: Iterable[object],
        variables: Iterable[tuple[dict[str, Any], str]] = (),
        functions: Iterable[Any] = (),
    ) -> None:
        self._variables = list(variables)
        self._quick, self._slow = _Copies(), _Copies()
        for scope, name in self._variables:
            self._quick.probes[id(scope), name] = functools.partial(scope.get, name)
        self._classes: dict[int, type] = {}
        cached: list[Any] = [one for one in functions if type(one) is _CACHED_FUNCTION]
        self._empty_caches = [function for function in cached if not function.cache_info().currsize]
        self._positions: list[tuple[Any, int]] = []
        pending, seen = [(root, True) for root in roots], set()
        for value, near in pending:
            if id(value) not in seen and len(self._slow.live) < _MAX_CONTAINERS:
                seen.add(id(value))
                parts = self._add(value, near)
                near &= len(parts) <= FEW
                pending += [(part, near) for part in parts if type(part) not in ATOMS]
        self._quick.take()
        self._slow.take()
        self._debt, self._cost, self._pid = Deadline(0), 0.0, process.pid
        self._slow_changes: list[Change] = []

    def changes(self, between_epochs: bool = False) -> list[Change]:
        """What is slow to compare is looked at only when that is due, or between epochs."""
        found = self._quick.changes()
        if self._slow.live or self._slow.probes:
            eager = between_epochs or self._pid != process.pid
            if self._debt.left <= eager * _SHARE * (_EXTRA_SECONDS + self._cost):
                timer = Deadline(0)
                self._slow_changes = self._slow.changes()
                self._cost, self._pid = timer.spent, process.pid
                self._debt = Deadline(self._debt.left + _SHARE * self._cost)
        return found + self._slow_changes

    def accept_changes(self) -> None:
        self._quick.take()
        if self._slow_changes:
            self._slow.take()
            self._slow_changes = []

    def accept_read(self) -> None:
        """What the dataset has just done to itself is no change."""
        if not self._quick.is_current():
            self._quick.take()

    def undo_reads(self) -> None:
        """Takes away what the first reads have opened, so that each worker opens its own.

        A dataset that has only moved on in an open file, or has exchanged it for another, is left
        as it is. Its old attributes would no longer agree with that file.
        """
        slow = self._slow.changes()
        before = [old for _, old, _ in (*self._quick.changes(), *slow)]
        filled = [cached for cached in self._empty_caches if cached.cache_info().currsize]
        opened = filled or any(old is None for old in before)
        if opened and not any(isinstance(old, io.IOBase) and old.closed for old in before):
            for copies in (self._quick, self._slow):
                for live, saved in zip(copies.live, copies.saved, strict=True):
                    _restore(live, saved, self._classes.get(id(live)))
            for scope, name in self._variables:
                scope[name] = self._quick.probed[id(scope), name]
            for cached in filled:
                cached.cache_clear()
            for file, position in self._positions:
                with contextlib.suppress(OSError, ValueError):
                    file.seek(position)
        if slow:
            self._slow.forget({place[0] for place, _, _ in slow})
        self.accept_read()

    def _add(self, value: Any, near: bool) -> list[object]:
        """Returns the parts that are to be added in their turn."""
        kind, copies = type(value), self._quick if near else self._slow
        if kind in _CONTAINERS:
            container = value
        elif issubclass(kind, (np.ndarray, torch.Tensor)) or _is_table(kind):
            self._add_array(value, copies)
            return []
        elif kind.__module__ == "multiprocessing.sharedctypes" and hasattr(kind, "value"):
            copies.probes[id(value), None] = lambda: value.value
            return []
        elif issubclass(kind, io.IOBase):
            with contextlib.suppress(OSError, ValueError):
                self._positions += [] if value.writable() else [(value, value.tell())]
            return []
        elif (container := _attributes_of(value)) is None:
            return []
        elif issubclass(kind, type):
            self._classes[id(container)] = value
        if len(container) > _QUICK_ITEMS or len(copies.live) >= _QUICK_CONTAINERS:
            copies = self._slow
        if kind is not tuple:
            copies.live.append(container)
        if len(container) > _LONGEST:
            return []
        if kind in _CONTAINERS:
            return list(container.values() if isinstance(container, dict) else container)
        # A library's transform keeps its settings in public attributes, and much else in others.
        hidden = "_" if _is_callable(kind) and _is_library(kind) else "__"
        parts = [part for name, part in container.items() if not str(name).startswith(hidden)]
        return [*parts, *(value.__bases__ if issubclass(kind, type) else [kind])]

    def _add_array(self, array: Any, copies: "_Copies") -> None:
        place = id(array), None
        if isinstance(array, torch.Tensor):
            if not (array.is_cpu and is_dense(array, torch)):
                return
            if array.numel() <= FEW:
                copies.probes[place] = lambda: repr(array.tolist())  # a NaN is unequal to itself
                return
        elif isinstance(base := array, np.ndarray):
            while isinstance(base, np.ndarray):
                base = base.base
            if isinstance(base, mmap.mmap):
                return  # its file counts instead
            if array.size <= _QUICK_ITEMS:
                copies.probes[place] = array.tobytes
                return
        step = 1 if _is_table(type(array)) else array.nbytes // _ARRAY_BYTES + 1
        self._slow.probes[place] = lambda: Values().plain(array[::step] if step > 1 else array)


class _Copies:
    """Containers with a copy of each, and functions with what each returned."""

    def __init__(self) -> None:
        self.live: list[Any] = []
        self.probes: dict[Place, Callable[[], object]] = {}

    def take(self) -> None:
        self.saved = [container.copy() for container in self.live]
        self.probed = self._probe()

    def forget(self, ids: set[int]) -> None:
        """Those that reading changes. Other samples may change any small container like them."""
        self.live = [live for live in self.live if id(live) not in ids and len(live) > FEW]
        self.probes = {place: probe for place, probe in self.probes.items() if place[0] not in ids}
        self.take()

    def is_current(self) -> bool:
        """Quick, since Python takes an object to be equal to itself without a look inside."""
        try:
            return self.live == self.saved and (not self.probes or self.probed == self._probe())
        except (ValueError, RuntimeError, TypeError):  # from comparing two arrays or frames
            return False

    def changes(self) -> list[Change]:
        return [] if self.is_current() else list(self._differences())

    def _probe(self) -> dict[Place, object]:
        return {place: probe() for place, probe in self.probes.items()}

    def _differences(self) -> Iterator[Change]:
        for live, saved in zip(self.live, self.saved, strict=True):
            if _is_same(live, saved):
                continue
            if isinstance(saved, dict):
                pairs = ((key, saved.get(key), live.get(key)) for key in live.keys() | saved.keys())
                yield from (
                    ((id(live), key), old, new) for key, old, new in pairs if old is not new
                )
            elif type(saved) is list and len(live) == len(saved):
                at = next(n for n, old in enumerate(saved) if old is not live[n])
                yield (id(live), None), saved[at], live[at]
            else:
                yield (id(live), None), saved or None, live
        for place, new in self._probe().items():
            old = self.probed[place]
            if new is not old and not (
                type(new) is type(old) and type(new) in ATOMS and new == old
            ):
                yield place, old, new


def _is_same(live: Any, saved: Any) -> bool:
    """Whether two containers hold the very same objects."""
    if len(live) != len(saved) or type(saved) is set:
        return type(saved) is set and live == saved
    if isinstance(saved, dict):
        return all(live.get(key, _ABSENT) is old for key, old in saved.items())
    return all(map(operator.is_, live, saved))


def _restore(live: Any, saved: Any, owner: type | None) -> None:
    """`owner` is the class whose attributes these are."""
    if _is_same(live, saved):
        return
    if owner:
        for name in live.keys() - saved.keys():
            delattr(owner, name)
        for name in [name for name, old in saved.items() if live.get(name, _ABSENT) is not old]:
            setattr(owner, name, saved[name])
    elif type(live) is list:
        live[:] = saved
    else:
        for key in [key for key in live if key not in saved]:
            live.remove(key) if type(live) is set else live.pop(key)
        live.update(saved)


def _attributes_of(value: Any) -> Any:
    """None for a library's object whose attributes are neither a dataset's nor settings."""
    kind = type(value)
    if issubclass(kind, type):
        return None if _is_library(value) else vars(value)
    is_dataset = any(base.__name__ == "Dataset" for base in kind.__mro__)
    wanted = is_dataset or issubclass(kind, _NAMESPACES) or _is_callable(kind)
    attributes = getattr(value, "__dict__", None) if wanted or not _is_library(kind) else None
    return attributes if type(attributes) is dict else None


def _is_callable(kind: type) -> bool:
    """As a transform or a tokenizer is. Functions and methods are of builtin classes."""
    return kind.__module__ != "builtins" and any("__call__" in vars(base) for base in kind.__mro__)


def _is_table(kind: type) -> bool:
    return hasattr(kind, "iloc")


def _is_library(kind: type) -> bool:
    return code.is_library(kind.__module__)
