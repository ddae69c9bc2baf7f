"""Looks into an object without making it do any work, such as the loading that is to be shared."""

import collections.abc
import contextvars
import functools
import inspect
import io
import sys
import threading
import types
import weakref
from typing import Any

from shmd_client.inputs import code

MISSING: Any = object()

# Calling one of these tells the code nothing about the object.
_OUTPUTS = {"append", "extend", "add", "put", "write", "flush", "print", "log", "info", "warning"}
# Their properties only pass a value on, from objects that are full of each rank's own state.
_TRAINERS = ("lightning", "pytorch_lightning", "lightning_fabric", "accelerate")
_PROCESS_VALUES = (("os", "environ"), ("os", "getenv"), ("sys", "argv"))


def package_of(value: object) -> str:
    """Of a class or a function."""
    return str(getattr(value, "__module__", None) or "builtins").partition(".")[0]


def only_takes_output(value: object, method: object) -> bool:
    """As a list's `append` does. Not a tensor's `add`, which gives a result, or the user's own."""
    if method not in _OUTPUTS or inspect.getattr_static(type(value), "shape", None) is not None:
        return False
    owner = next((base for base in type(value).__mro__ if method in vars(base)), None)
    return owner is not None and code.is_library(owner.__module__)


def function_in(descriptor: Any) -> Any:
    names = ("__func__", "fget", "func")
    return next(getattr(descriptor, name) for name in names if hasattr(descriptor, name))


def step_into(value: Any, step: Any) -> Any:
    """An attribute, or for a tuple an item. MISSING says that all of `value` counts instead."""
    kind = type(value)
    if not isinstance(step, str):
        if kind is dict:
            return value.get(step[0], MISSING)
        is_there = kind in (list, tuple) and type(step[0]) is int and abs(step[0]) < len(value)
        return value[step[0]] if is_there else MISSING
    if issubclass(kind, types.ModuleType) and code.is_library(value.__name__):
        return getattr(value, step) if (value.__name__, step) in _PROCESS_VALUES else MISSING
    if hasattr(kind, "shape") or (issubclass(kind, type) and code.is_library(value.__module__)):
        return MISSING
    found = inspect.getattr_static(value, step, MISSING)
    if type(found) in (property, functools.cached_property) and not issubclass(kind, type):
        if not code.is_library(package := package_of(function_in(found))):
            return types.MethodType(function_in(found), value)  # which is read, and not run
        if package not in _TRAINERS:
            return MISSING
    elif _may_be_lazy(kind, found):
        return MISSING
    try:
        found = getattr(value, step)
    except Exception:
        return MISSING
    of_library = inspect.isroutine(found) and code.is_library(package_of(found))
    return MISSING if of_library and getattr(found, "__self__", None) is value else found


def _may_be_lazy(kind: type, found: object) -> bool:
    """Whether to get this attribute would run a descriptor or a `__getattr__` of the user's."""
    if found is not MISSING:
        return hasattr(type(found), "__get__") and not code.is_library(type(found).__module__)
    fallback = inspect.getattr_static(kind, "__getattr__", None)
    return not (issubclass(kind, collections.abc.Mapping) or code.is_library(package_of(fallback)))


def visible_state(value: Any, attributes: dict[str, Any]) -> dict[str, Any] | None:
    """Of what cannot be pickled. None for what may be a handle, and does not say to which file."""
    kind, torch = type(value), sys.modules.get("torch")
    if torch and issubclass(kind, torch.jit.ScriptModule):
        return {"code": getattr(value, "code", ""), **value.state_dict()}
    if kind is types.MappingProxyType:
        return {"items": dict(value)}
    if issubclass(kind, collections.abc.MappingView):
        return {"items": list(value)}
    if issubclass(kind, weakref.ref):
        return {"object": value()}
    if kind is contextvars.ContextVar:
        return {"value": value.get(None)}
    if issubclass(kind, threading.local):
        return dict(vars(value))
    if issubclass(kind, io.IOBase):
        name, mode = getattr(value, "name", None), str(getattr(value, "mode", ""))
        return {"name": name} if mode[:1] == "r" and type(name) is str else {}
    if issubclass(kind, dict):  # whose `__getattr__` may have raised KeyError at pickle
        return {"items": dict(dict.items(value)), **attributes}
    if issubclass(kind, list):
        return {"items": list.copy(value), **attributes}
    if not code.is_library(kind.__module__):
        return attributes
    if paths := {key: item for key, item in attributes.items() if "path" in key or "file" in key}:
        return paths
    # The classes of many extensions say that they are built in.
    if (package := package_of(kind)) in ("builtins", "sqlite3", "mmap"):
        return {} if kind in vars(types).values() else None
    return {} if package == "torch" or package in sys.stdlib_module_names else None
