"""Describes a call in one 64-bit signature, which ranks compare to see that they agree."""

import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from shmd_protos.errors import InvalidRequest, Mismatch

# A signature's fields, from the lowest bits: operation 4, reduction 4, dtype 16, root + 1 20, and
# the number of tensors in a coalesced call 20.
OPERATIONS = (
    "barrier",
    "all_reduce",
    "reduce",
    "reduce_scatter",
    "broadcast",
    "all_gather",
    "gather",
    "scatter",
    "all_to_all",
    "send",
)
# By the values of ReduceOp, as in native/combine.h.
_OPS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")
SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR, PREMUL_SUM = range(len(_OPS))
_NO_OP = 15

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
ELEMENTS = (*_FLOATS, *_SIGNED, *_UNSIGNED)

# From the name, so that it means the same under every release of torch.
_DTYPE_CODES = {
    dtype: zlib.crc32(str(dtype).encode()) & 0xFFFF
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


class Reduction(NamedTuple):
    """A reduction as native/combine.h takes it. `element` is an index into ELEMENTS."""

    element: int
    op: int
    factor: float = 1.0


def _reductions() -> dict[tuple[torch.dtype, int], Reduction]:
    table = {}
    for element, dtype in enumerate(ELEMENTS):
        extra = [PREMUL_SUM] if dtype in _FLOATS else [BAND, BOR, BXOR]
        for op in (SUM, AVG, PRODUCT, MIN, MAX, *extra):
            table[dtype, op] = Reduction(element, op)
    for dtype in (torch.complex32, torch.complex64, torch.complex128):
        for op in (SUM, AVG, PREMUL_SUM):
            table[dtype, op] = table[dtype.to_real(), op]
    logical = {SUM: BOR, PRODUCT: BAND, MIN: BAND, MAX: BOR, BAND: BAND, BOR: BOR, BXOR: BXOR}
    for op, bitwise in logical.items():
        table[torch.bool, op] = table[torch.uint8, bitwise]
    return table


REDUCTIONS = _reductions()


def parse_reduction(dtype: torch.dtype, given: Any) -> tuple[Reduction, int]:
    """How to compute a ReduceOp on this dtype, and the ReduceOp's value."""
    op = hash(given)  # its value, at half the cost of asking for it
    reduction = REDUCTIONS.get((dtype, op))
    if reduction is None:
        allowed = ", ".join(name for code, name in enumerate(_OPS) if (dtype, code) in REDUCTIONS)
        asked = _OPS[op] if 0 <= op < len(_OPS) else given
        raise InvalidRequest(f"cannot use ReduceOp.{asked} on {dtype}: it has {allowed or 'none'}")
    if op == PREMUL_SUM:
        # Older releases of torch give the factor only to pickle.
        factor = given.factor if hasattr(given, "factor") else given.__getstate__()[1]
        reduction = reduction._replace(factor=float(factor))
    return reduction, op


@functools.lru_cache(1024)
def signature(
    operation: str, dtype: torch.dtype, root: int = -1, count: int = 1, op: int = _NO_OP
) -> int:
    word = OPERATIONS.index(operation) | op << 4 | _DTYPE_CODES[dtype] << 8
    return word | (root + 1) << 24 | (count & 0x7FFFF) << 44


BARRIER = signature("barrier", torch.uint8)


def operation_of(word: int) -> str:
    return OPERATIONS[word & 15]


def dtype_of(word: int) -> str:
    code = word >> 8 & 0xFFFF
    return next((str(dtype) for dtype in _DTYPE_CODES if _DTYPE_CODES[dtype] == code), "a dtype")


def _describe(word: int, gives: int, expects: int) -> str:
    if word == BARRIER:
        return "barrier"
    op, root, count = word >> 4 & 15, (word >> 24 & 0xFFFFF) - 1, word >> 44
    details = [dtype_of(word)]
    details += [_OPS[op]] if op != _NO_OP else []
    details += [f"root {root}"] if root >= 0 else []
    details += [f"one of {count} tensors"] if count > 1 else []
    details += [f"gives {gives:,} bytes", f"expects {expects:,}"]
    return f"{operation_of(word)}({', '.join(details)})"


def disagreement(ranks: Iterable[int], summaries: Iterable[Sequence[int]]) -> Mismatch:
    """Each summary is a signature, and the bytes that the rank gives and expects."""
    by_call: dict[str, list[str]] = {}
    for rank, summary in zip(ranks, summaries, strict=True):
        by_call.setdefault(_describe(*summary), []).append(str(rank))
    lines = [f"rank {', '.join(who)}: {call}" for call, who in by_call.items()]
    if len(lines) == 1:
        lines.append("What one gives another is not the size that the other expects.")
    return Mismatch("\n  ".join(["the ranks disagree about this collective:", *lines[:16]]))
