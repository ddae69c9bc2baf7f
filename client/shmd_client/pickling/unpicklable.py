"""Says which part of an object could not be pickled."""

import collections
import contextlib
import functools
import inspect
import reprlib
import types
from collections.abc import Iterator, Mapping, Reversible
from typing import Any

from shmd_protos.errors import InvalidRequest

_LEAVES = (type, types.ModuleType, types.FunctionType, str, bytes, int, float, types.NoneType)
_MAX_STEPS = 24

# For each object reached, by id: itself, to keep the id in use, its parent and the step from there.
_Routes = dict[int, tuple[object, object, str]]


def explain(root: object, what: str, trail: Reversible[object], error: Exception) -> InvalidRequest:
    """`trail` is what the pickler met last. Some of that may be temporaries, found nowhere."""
    where = "obj"
    if not isinstance(error, RecursionError):
        routes = _routes_from(root)
        found = next((obj for obj in reversed(trail) if id(obj) in routes), root)
        where = f"{_path(routes, root, found)}, of type {type(found).__name__},"
    return InvalidRequest(
        f"{what} cannot be shared, because {where} cannot be pickled ({type(error).__name__}: "
        f"{error}). Leave that part out, and add it again in each process."
    )


def _routes_from(root: object) -> _Routes:
    routes: _Routes = {id(root): (root, None, "")}
    pending = collections.deque([root])
    while pending:
        parent = pending.popleft()
        with contextlib.suppress(Exception):  # a user's container may fail in any way
            for step, child in _children(parent):
                if id(child) not in routes and not isinstance(child, (str, int, float)):
                    routes[id(child)] = child, parent, step
                    pending.append(child)
    return routes


def _children(obj: object) -> Iterator[tuple[str, object]]:
    if isinstance(obj, _LEAVES):
        return
    if isinstance(obj, Mapping):
        for key, value in obj.items():
            yield f"[{reprlib.repr(key)}]", value
            yield ".keys()", key
    elif isinstance(obj, (list, tuple, set, frozenset, collections.deque)):
        yield from ((f"[{index}]", item) for index, item in enumerate(obj))
    elif isinstance(obj, functools.partial):
        yield from ((f".{name}", getattr(obj, name)) for name in ("func", "args", "keywords"))
    elif hasattr(type(obj), "named_children"):  # a torch module
        module: Any = obj
        tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        for name, child in (*module.named_children(), *tensors):
            yield f"[{name}]" if name.isdigit() else f".{name}", child
    yield from ((f".{name}", value) for name, value in attributes_of(obj))


def attributes_of(obj: object) -> Iterator[tuple[str, object]]:
    """Those in its dict, and those of its slots that are set."""
    yield from getattr(obj, "__dict__", {}).items()
    for name, slot in inspect.getmembers(type(obj), inspect.ismemberdescriptor):
        with contextlib.suppress(AttributeError):
            yield name, slot.__get__(obj)


def _path(routes: _Routes, root: object, obj: object) -> str:
    steps = []
    while obj is not root:
        _, obj, step = routes[id(obj)]
        steps.append(step)
    if len(steps) > _MAX_STEPS:
        steps[_MAX_STEPS // 2 : -_MAX_STEPS // 2] = ["..."]
    return "obj" + "".join(reversed(steps))


def variables_of(owner: Any) -> Any:
    """A function stands for its module, since `__main__` has two sets in a spawned process."""
    return inspect.unwrap(owner).__globals__ if inspect.isfunction(owner) else vars(owner)
