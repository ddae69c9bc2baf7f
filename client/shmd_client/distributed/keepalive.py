"""Gives torch's C++ a Work that it can keep.

A Work written in Python loses its methods when Python lets go of it, and C++ that waits on what is
left waits for ever. From 2.7 torch keeps the one that a group's method returns to C++, but still
not one that Python passes in. Those callers get a Work of torch's own, made from the future. The
rest do not: it has no timeout, ignores Ctrl-C and turns every error into a RuntimeError.
"""

import functools
import inspect
import opcode
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join

from shmd_client import torch_private

Method = Callable[..., dist.Work]

_LOOKUPS = {opcode.opmap[name] for name in ("LOAD_ATTR", "LOAD_METHOD") if name in opcode.opmap}
_JOIN = Join.notify_join_context.__code__
# Enough for the group's method, dist.all_reduce and the wrappers of both.
_JOIN_DEPTH = 8


def callable_from_cpp(method: Method) -> Any:
    return _ByCaller(method) if torch.__version__ < (2, 7) else method  # type: ignore[operator]


def durable(work: dist.Work) -> dist.Work:
    return torch_private.work_from_future(work.get_future())  # type: ignore[no-any-return]


def is_for_join() -> bool:
    """DDP hands the Work of Join's all-reduce to C++, and drops it before C++ waits."""
    frame = inspect.currentframe()
    for _ in range(_JOIN_DEPTH):
        frame = frame and frame.f_back
        if frame and frame.f_code is _JOIN:
            return True
    return False


class _ByCaller:
    """Python looks a method up with an instruction of its own, and C++ in the middle of a call."""

    def __init__(self, method: Method) -> None:
        self._method = method

    def __get__(self, group: object, kind: object = None) -> Method:
        if group is None:
            return self._method
        bound = functools.partial(self._method, group)
        caller = getattr(inspect.currentframe(), "f_back", None)
        if caller and caller.f_code.co_code[caller.f_lasti] in _LOOKUPS:
            return bound
        return lambda *args, **keywords: durable(bound(*args, **keywords))
