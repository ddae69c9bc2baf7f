"""Notices that a name was built by other code than the caller's."""

import functools
import hashlib
import inspect
import json
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

from shmd_protos.advice import removal
from shmd_protos.labels import creator_of
from shmd_protos.v1 import shmd_pb2 as pb


class StaleWarning(UserWarning):
    """What the caller got was built by code that differs from its own `build`."""


def note_for(build: Callable[..., object]) -> bytes:
    """Only the code counts: what it captures, such as a rank, differs between honest callers."""
    function = _innermost(build)
    code = getattr(function, "__code__", None)
    name = str(getattr(function, "__qualname__", type(function).__qualname__))
    if isinstance(code, types.CodeType):
        digest, where = _digest(code), f"{name} at {code.co_filename}:{code.co_firstlineno}"
    else:
        digest, where = name[-200:], name
    note = {"python": sys.implementation.cache_tag, "code": digest, "where": where[-200:]}
    return json.dumps(note).encode()


def as_writable(note: bytes) -> bytes:
    """For an object that is loaded with readonly=False, and so may drift from its other copies."""
    return json.dumps(json.loads(note) | {"writable": True}).encode()


def is_writable(note: bytes) -> bool:
    return "writable" in json.loads(note)


def warn_if_stale(segment: pb.Segment, note: bytes, stacklevel: int) -> None:
    if segment.spec.note == note:
        return
    theirs, ours = json.loads(segment.spec.note), json.loads(note)
    # Two releases of Python compile the same source differently.
    if theirs["python"] == ours["python"] and theirs["code"] != ours["code"]:
        warnings.warn(
            f'"{segment.name}" was built by {creator_of(segment)} with {theirs["where"]}, '
            f"which is not the same code as this call's {ours['where']}. This call gets what that "
            "process built. To build anew, pass another version=, or free the name with "
            f"{removal(segment.name)}.",
            StaleWarning,
            stacklevel=stacklevel + 1,
        )


def _innermost(build: Any) -> Any:
    while True:
        build = inspect.unwrap(build)
        if isinstance(build, functools.partial):
            build = build.func
        elif inspect.ismethod(build):
            build = build.__func__
        elif inspect.isfunction(call := type(build).__call__) and not inspect.isclass(build):
            build = call
        else:
            return build


def _digest(code: types.CodeType) -> str:
    """Leaves out files, lines and local names, so that moving or copying code changes nothing."""
    essence = (code.co_code, code.co_names, _constant(code.co_consts))
    return hashlib.blake2b(repr(essence).encode(), digest_size=16).hexdigest()


def _constant(value: object) -> str:
    if isinstance(value, types.CodeType):
        return _digest(value)
    if isinstance(value, (tuple, frozenset)):
        items = list(map(_constant, value))
        # A set's order depends on the process's hash seed.
        return repr(items if isinstance(value, tuple) else sorted(items))
    return hex(value) if type(value) is int else repr(value)
