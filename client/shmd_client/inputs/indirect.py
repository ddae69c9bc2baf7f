"""The user's functions and classes that a build ran though none of its variables leads to them.

A library's registry finds them, as `timm.create_model` does. They are known only once the build has
run, so a copy records their names, and each caller looks those up in its own process.
"""

import inspect
import logging
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

from shmd_client.inputs import attributes, bulk, code
from shmd_client.inputs.earlier import Earlier
from shmd_client.inputs.values import Values


def names_of(bodies: set[CodeType], modules: Iterable[str]) -> list[str]:
    """As "module:name", of what `__main__` and these modules define with any of the bodies."""
    homes = {"__main__"} if bodies else set()
    # Generated code, such as a dataclass's, runs in most builds and is not worth a search.
    if paths := {body.co_filename for body in bodies if not body.co_filename.startswith("<")}:
        homes.update(module for module in modules if _scope_of(module).get("__file__") in paths)
    return sorted(
        f"{module}:{name}"
        for module in homes - {"__mp_main__"}
        for name, value in _scope_of(module).copy().items()
        if not bodies.isdisjoint(_bodies_of(value))
    )


def digests(names: list[str], memo: bulk.Memo, earlier: Earlier | None = None) -> dict[str, str]:
    """Of their code, and of the values that it reads, as they are now or were `earlier`."""
    values = Values(memo, earlier)
    for module, _, name in (one.partition(":") for one in names):
        values.add(name, _scope_of(module).get(name))
    return values.digests


def _scope_of(module: str) -> dict[str, object]:
    return getattr(sys.modules.get(module), "__dict__", {})


def _bodies_of(value: object) -> Iterator[CodeType]:
    members = [value]
    if issubclass(type(value), type):
        assert isinstance(value, type)
        # These run whenever a library prints or logs, and often read the time or a rank's own path.
        is_output = issubclass(value, (logging.Filterer, logging.Filter, logging.Formatter))
        members = [] if is_output or "write" in vars(value) else list(vars(value).values())
    for member in members:
        if type(member) in (staticmethod, classmethod, property):
            member = attributes.function_in(member)
        if type(member) is FunctionType:
            for function in {member, inspect.unwrap(member)}:
                if type(function) is FunctionType:
                    yield from code.bodies_in(function.__code__)
