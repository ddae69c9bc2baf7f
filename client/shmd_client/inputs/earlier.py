"""The user's global variables as they were before a build, which may set them as it runs.

Which of them the build reads through a library's registry is known only afterwards, so all are
noted. Only keys and atoms are, since the build may drop an object to free its memory.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import operator
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from shmd_client.inputs import attributes, code
from shmd_client.inputs.attributes import MISSING, package_of
from shmd_client.inputs.bulk import ATOMS

_TABLES = {dict, collections.defaultdict, collections.OrderedDict}
_CONTAINERS = {*_TABLES, list, set}
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
# One with slots has no dict.
_DATACLASS = {"__dataclass_fields__", "__dict__"}
# A module's classes and tables, their tables, and the tables in those.
_DEPTH = 3
# Of the things at each depth, and of the items in a container.
_MAX_OWNERS, _MAX_ITEMS = 2000, 256

_is_atom = ATOMS.__contains__


class Earlier:
    """Of the user's among these modules."""

    def __init__(self, modules: Mapping[str, Any] | None = None) -> None:
        # By the id of a class, a container, or the dict of an object's attributes.
        self._saved: dict[int, Any] = {}
        self._made: dict[int, Any] = {}
        if modules:
            # Any class's hash may raise. What is not noted costs at most a second copy.
            with contextlib.suppress(Exception):
                self._save_all(modules)

    def container(self, value: Any) -> Any:
        """A table, list or set as it was. Anything else is returned as it is."""
        return self._as_it_was(value, value) if type(value) in _CONTAINERS else value

    def variables(self, owner: Any) -> Any:
        """As `vars`."""
        return self._as_it_was(owner if issubclass(type(owner), type) else vars(owner), vars(owner))

    def step_into(self, value: Any, step: Any) -> Any:
        """As `attributes.step_into`."""
        if self._saved and isinstance(step, str) and _has_variables(type(value)):
            then = self.variables(value).get(step, MISSING)
            if then is not vars(value).get(step, MISSING):
                return then
        return attributes.step_into(self.container(value), step)

    def _as_it_was(self, owner: object, now: Any) -> Any:
        kind, keys, atoms = self._saved.get(id(owner), (None, None, None))
        if kind is not type(owner):
            return now
        if keys is None:
            return atoms
        if id(owner) not in self._made:
            then = self._made[id(owner)] = now.copy()
            then.clear()
            then.update((k, atoms.get(k, now.get(k))) for k in keys if k in atoms or k in now)
        return self._made[id(owner)]

    def _save_all(self, modules: Mapping[str, Any]) -> None:
        tops = map(operator.itemgetter(0), map(str.partition, modules, itertools.repeat(".")))
        own = list(itertools.compress(modules.values(), map(_is_users, tops)))
        parts = self._save(map(vars, _of_types({types.ModuleType}, own)), [])
        for _ in range(_DEPTH):
            kinds = set(map(type, parts))
            metaclasses = {kind for kind in kinds if issubclass(kind, type)}
            classes = [c for c in _of_types(metaclasses, parts) if _is_users(package_of(c))]
            namespaces = map(vars, _of_types(set(filter(_is_namespace, kinds)), parts))
            tables = [table for table in _of_types(_TABLES, parts) if len(table) <= _MAX_ITEMS]
            for items in _of_types({list, set}, parts):
                if len(items) <= _MAX_ITEMS and ATOMS.issuperset(map(type, then := items.copy())):
                    self._saved[id(items)] = type(items), None, then
            parts = self._save([*namespaces, *tables], classes)

    def _save(self, tables: Iterable[Any], classes: list[type]) -> list[object]:
        """Returns their values."""
        owners, parts = [*classes, *tables][:_MAX_OWNERS], list[object]()
        states: list[Any] = [*map(vars, classes), *owners[len(classes) :]]
        for owner, now in zip(owners, map(dict[Any, Any], states), strict=False):
            atoms = itertools.compress(now.items(), map(_is_atom, map(type, now.values())))
            self._saved[id(owner)] = type(owner), list(now), dict(atoms)
            parts += now.values()
        return list(dict(zip(map(id, parts), parts, strict=True)).values())


@functools.cache
def _is_users(package: str) -> bool:
    return not code.is_library(package)


def _of_types(kinds: Collection[type], values: list[Any]) -> Iterator[Any]:
    """Runs no Python code for each value, since a program has thousands."""
    return itertools.compress(values, map(kinds.__contains__, map(type, values)))


def _is_namespace(kind: type) -> bool:
    return issubclass(kind, _NAMESPACES) or vars(kind).keys() >= _DATACLASS


def _has_variables(kind: type) -> bool:
    return kind is types.ModuleType or issubclass(kind, type) or _is_namespace(kind)
