"""Puts native/shortcut.c in front of the group's commonest methods.

Asking a call's options for their fields takes half a microsecond, so the shortcut reads them where
they lie. Their places differ between releases of torch, and are found here by trial.
"""

import functools
import os
import struct
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from shmd_client import native
from shmd_client.distributed import calls
from shmd_client.distributed.compiling import as_method, untraced
from shmd_client.distributed.work import FINISHED
from shmd_client.torch_glue import private as torch_private

# Values to try in a field, and the bytes that C++ must then have there.
_FLAGS = {False: b"\0", True: b"\1"}
_OPS = {getattr(dist.ReduceOp, op): bytes([getattr(calls, op)]) for op in ("SUM", "MAX", "BXOR")}
_ROOTS = {root: struct.pack("q", root) for root in (0, -2, 0x0102030405060708)}
_SEARCHED_BYTES = 64

# By method: its operation, its options, and the field of those that ranks must agree on.
_SHORTCUTS: dict[str, tuple[str, type, tuple[str, Mapping[Any, bytes]] | None]] = {
    "allreduce": ("all_reduce", torch_private.AllreduceOptions, ("reduceOp", _OPS)),
    "broadcast": ("broadcast", torch_private.BroadcastOptions, ("rootRank", _ROOTS)),
    "all_gather_single": ("all_gather", torch_private.AllgatherOptions, None),
    "reduce_scatter_single": (
        "reduce_scatter",
        torch_private.ReduceScatterOptions,
        ("reduceOp", _OPS),
    ),
}


def with_shortcut(name: str, method: Any) -> Any:
    """`method` takes whatever the shortcut does not, and is returned itself if there is none."""
    if name not in _SHORTCUTS:
        return method
    operation, options, detail = _SHORTCUTS[name]
    try:
        shortcut = native.core.Shortcut(
            method,
            operation,
            functools.cache(untraced(functools.partial(_describe, operation))),
            torch.Tensor,
            torch.nn.Parameter,
            options,
            _place_of(options, "asyncOp", _FLAGS),
            _place_of(options, *detail) if detail else 0,
            torch_private.is_profiling,
            FINISHED,
        )
    except (LookupError, OSError):
        # This torch is built otherwise. Older ones do not say whether an all-reduce blocks.
        return method
    return as_method(shortcut)


def _place_of(kind: type, field: str, trials: Mapping[Any, bytes]) -> int:
    """The offset of a field in the C++ object, to which pybind11 points after Python's header."""
    options, places = kind(), set(range(_SEARCHED_BYTES) if hasattr(kind, field) else ())
    # Through the kernel, where a wrong address is an error and not a crash.
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        pointer = os.pread(memory.fileno(), 8, id(options) + object.__basicsize__)
        for value, stored in trials.items() if places else ():
            setattr(options, field, value)
            fields = os.pread(memory.fileno(), _SEARCHED_BYTES, struct.unpack("q", pointer)[0])
            places = {place for place in places if fields.startswith(stored, place)}
    if not places:
        raise LookupError(f"cannot find {kind.__name__}.{field}")
    # Any later one is past the end of the object.
    return min(places)


def _describe(operation: str, dtype: torch.dtype, detail: int) -> tuple[int, int, int] | None:
    """A call's signature, and the element and op of its reduction. None leaves it to the method.

    `detail` is a broadcast's root, or the value of a reduction's ReduceOp.
    """
    # Other dtypes may be quantised or lazily conjugated, and PREMUL_SUM has a factor to read.
    if dtype not in (*calls.ELEMENTS, torch.bool):
        return None
    if operation in ("broadcast", "all_gather"):
        root = detail if operation == "broadcast" else -1
        return calls.signature(operation, dtype, root=root), 0, 0
    if detail == calls.PREMUL_SUM or (dtype, detail) not in calls.REDUCTIONS:
        return None
    reduction = calls.REDUCTIONS[dtype, detail]
    return calls.signature(operation, dtype, detail), reduction.element, reduction.op
