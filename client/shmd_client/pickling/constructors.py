"""Gives a reader what the `__init__` of a user's own module left outside the module.

Unpickling skips `__init__`. Its bytecode, and that of the user's functions that it names, shows
what it imports and which variables of a module or class it fills. A reader imports the same, and
gets the values of the variables that the other methods read.
"""

import collections
import contextlib
import dis
import functools
import importlib.util
import inspect
import io
import math
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from shmd_client.inputs.code import is_library, uses_of
from shmd_client.pickling.by_value import is_importable
from shmd_client.pickling.unpicklable import variables_of

_ADDERS = {"add", "append", "extend", "setdefault", "update"}
_TABLES = (dict, collections.OrderedDict, collections.defaultdict, list, set)
_SCALARS = (str, bytes, bool, int, float, complex, types.NoneType, types.ModuleType)
# Each reader gets a private copy of a variable, so one that is larger stays behind.
_LARGEST = 8 << 20


class _Effects(NamedTuple):
    # The arguments of each import statement: its level, the names after `import`, and the module.
    imports: list[tuple[Any, ...]]
    assigned: set[str]
    # The globals and attributes that it adds to.
    filled: set[str]


def describe(kind: type) -> tuple[list[str], list[bytes]]:
    """The modules that were imported, and a pickle of each variable's owner, name and value."""
    classes = [base for base in kind.__mro__ if not is_library(base.__module__)]
    constructing = _reached_from([vars(base).get("__init__") for base in classes], classes)
    imports = [module for function in constructing for module in _imported_by(function)]
    written = dict.fromkeys(place for one in constructing for place in _written_by(one, classes))
    if not written:
        return imports, []
    members = [_function_of(value) for base in classes for value in vars(base).values()]
    running = _reached_from([one for one in members if one not in constructing], classes)
    # A flag that only constructors read, or a cache that fills itself, is each process's own.
    needed = {name for function in running for name in uses_of(_code_of(function)).names}
    needed -= {name for function in running for _, name in _written_by(function, classes)}
    return imports, [data for place in written if place[1] in needed for data in _pickled(*place)]


def _reached_from(roots: list[Any], classes: list[type]) -> list[Any]:
    """The user's functions among these, and those that they name, however deep."""
    found = list(filter(_is_own_function, roots))
    for function in found:
        names = uses_of(_code_of(function)).names - {"__init__"}
        for owner in (function, *_modules_named_by(function), *classes):
            named = map(_function_of, map(variables_of(owner).get, names))
            found += (one for one in named if _is_own_function(one) and one not in found)
    return found


def _written_by(function: Any, classes: list[type]) -> Iterator[tuple[Any, str]]:
    """The owner and name of each variable that it assigns to, or adds to."""
    effects = _effects_of(_code_of(function))
    home = function if is_importable(function) else sys.modules.get(function.__module__)
    owners = home, *_modules_named_by(function), *filter(is_importable, classes)
    for owner in filter(None, owners):
        variables = variables_of(owner)
        names = {name for name in effects.filled if type(variables.get(name)) in _TABLES}
        if owner is home:
            names |= effects.assigned & variables.keys()
        yield from ((owner, name) for name in sorted(names))


def _imported_by(function: Any) -> Iterator[str]:
    """Not those that this process lacks, whose statements cannot have run."""
    package = variables_of(function).get("__package__")
    for level, members, name in _effects_of(_code_of(function)).imports:
        if package or not level:
            module = importlib.util.resolve_name("." * level + name, package)
            wanted = module, *(f"{module}.{member}" for member in members or ())
            yield from filter(sys.modules.get, wanted)


def _modules_named_by(function: Any) -> list[types.ModuleType]:
    named = map(variables_of(function).get, _code_of(function).co_names)
    return [m for m in named if type(m) is types.ModuleType and not is_library(m.__name__)]


def _function_of(member: Any) -> Any:
    if type(member) in (classmethod, staticmethod, property):
        member = member.fget if type(member) is property else member.__func__
    return member if type(member) is types.FunctionType else None


def _is_own_function(value: Any) -> bool:
    plain = type(value) is types.FunctionType and inspect.isfunction(inspect.unwrap(value))
    return plain and not is_library(value.__module__)


def _code_of(function: Any) -> Any:
    return inspect.unwrap(function).__code__


@functools.lru_cache(1024)
def _effects_of(code: types.CodeType) -> _Effects:
    effects = _Effects([], set(), set())
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            effects.imports.append(tuple(one.argval for one in steps[index - 2 : index + 1]))
        elif step.opname == "STORE_GLOBAL":
            effects.assigned.add(step.argval)
        elif step.opname == "STORE_SUBSCR":
            effects.filled.update(_name_under(steps[:index], 1))
        elif step.opcode in dis.hasname and step.argval in _ADDERS:
            effects.filled.update(_name_under(steps[:index], 0))
    return effects


def _name_under(steps: list[dis.Instruction], depth: int) -> list[str]:
    """Of the global or attribute that these leave under `depth` other values on the stack."""
    while depth > 0 and steps:
        step = steps.pop()
        depth -= dis.stack_effect(step.opcode, step.arg, jump=False)
    return [step.argval for step in steps[-1:] if not depth and step.opcode in dis.hasname]


def _pickled(owner: Any, name: str) -> Iterator[bytes]:
    """Apart from the model, so that a reader's table keeps no segment alive."""
    if _size(value := variables_of(owner)[name]) <= _LARGEST:
        pickler = pickle.Pickler(file := io.BytesIO())
        pickler.dispatch_table = {types.ModuleType: _by_name}
        with contextlib.suppress(pickle.PicklingError, AttributeError):  # a defaultdict's lambda
            pickler.dump((owner, name, value))
            yield file.getvalue()


def _by_name(module: types.ModuleType) -> Any:
    return importlib.import_module, (module.__name__,)


def _size(value: Any, depth: int = 8) -> float:
    """Roughly. It is infinite for all but plain data and code, since a copy would be another."""
    kind = type(value)
    if kind in _SCALARS or kind is torch.dtype:
        return len(value) if kind in (str, bytes) else 8
    if kind in (tuple, frozenset, *_TABLES) and depth:
        items = list(value.items() if isinstance(value, dict) else value)
        return sum(_size(item, depth - 1) for item in items)
    if kind is np.ndarray and not value.dtype.hasobject:
        return float(value.nbytes)
    if kind is torch.Tensor and value.is_cpu and value.layout == torch.strided:
        return (
            math.inf if value.requires_grad or value.is_nested else value.untyped_storage().nbytes()
        )
    return 8 if callable(value) and is_importable(value) else math.inf
