"""Describes a call to the native code, with a signature by which ranks see that they agree."""

import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from shmd_protos.errors import InvalidRequest, Mismatch

# native/collective.c describes these patterns.
REDUCE, REDUCE_SCATTER, EXCHANGE, SPREAD = range(4)
_PATTERNS = {
    "barrier": SPREAD,
    "all_reduce": REDUCE,
    "reduce": REDUCE,
    "reduce_scatter": REDUCE_SCATTER,
    "broadcast": SPREAD,
    "all_gather": SPREAD,
    "gather": SPREAD,
    "scatter": EXCHANGE,
    "all_to_all": EXCHANGE,
}
_OPERATIONS = list(_PATTERNS)
# By the values of ReduceOp, as in native/combine.h.
_OPS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")
SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR, PREMUL_SUM = range(len(_OPS))
_NO_OP = 15

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
ELEMENTS = (*_FLOATS, *_SIGNED, *_UNSIGNED)

# From the name, so that it means the same under every release of torch.
DTYPE_CODES = {
    dtype: zlib.crc32(str(dtype).encode()) & 0xFFFF
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


class Call(NamedTuple):
    """All of a collective but its tensors."""

    pattern: int
    # From the lowest bits: operation 4, ReduceOp 4, dtype 16, root + 1 20, and the number of
    # tensors in a coalesced call 20.
    signature: int = 0
    # A reduction, as native/combine.h takes it. `element` is an index into ELEMENTS.
    element: int = 0
    op: int = SUM
    factor: float = 1.0


def reductions_of(dtype: torch.dtype) -> dict[int, tuple[int, int]]:
    """The element and the operation that compute each ReduceOp that this dtype has."""
    ops = {op: op for op in (SUM, AVG, PRODUCT, MIN, MAX)}
    if dtype is torch.bool:
        dtype, ops = torch.uint8, {SUM: BOR, PRODUCT: BAND, MIN: BAND, MAX: BOR}
    elif dtype.is_complex:
        dtype, ops = dtype.to_real(), {SUM: SUM, AVG: AVG}
    ops |= {op: op for op in ([PREMUL_SUM] if dtype in _FLOATS else [BAND, BOR, BXOR])}
    return {op: (ELEMENTS.index(dtype), ops[op]) for op in ops if dtype in ELEMENTS}


@functools.lru_cache(1024)
def call_of(
    operation: str, dtype: torch.dtype, root: int = -1, count: int = 1, op: int = _NO_OP
) -> Call:
    signature = _OPERATIONS.index(operation) | op << 4 | DTYPE_CODES[dtype] << 8
    signature |= (root + 1) << 24 | (count & 0x7FFFF) << 44
    if op == _NO_OP:
        return Call(_PATTERNS[operation], signature)
    if op not in (reductions := reductions_of(dtype)):
        allowed = ", ".join(_OPS[each] for each in reductions) or "none"
        asked = _OPS[op] if op < len(_OPS) else op
        raise InvalidRequest(f"cannot use ReduceOp.{asked} on {dtype}: it has {allowed}")
    return Call(_PATTERNS[operation], signature, *reductions[op])


def reduction(operation: str, dtype: torch.dtype, root: int, count: int, options: Any) -> Call:
    given: Any = SUM if options is None else options.reduceOp
    # A ReduceOp's hash is its value, at half the cost of asking for it.
    call = call_of(operation, dtype, root, count, hash(given))
    if call.op != PREMUL_SUM:
        return call
    # Older releases of torch give the factor only to pickle.
    factor = given.factor if hasattr(given, "factor") else given.__getstate__()[1]
    return call._replace(factor=float(factor))


def operation_of(signature: int) -> str:
    return _OPERATIONS[signature & 15]


def dtype_of(code: int) -> str:
    return next((str(dtype) for dtype in DTYPE_CODES if DTYPE_CODES[dtype] == code), "a dtype")


def _describe(word: int, gives: int, expects: int) -> str:
    if operation_of(word) == "barrier":
        return "barrier"
    op, root, count = word >> 4 & 15, (word >> 24 & 0xFFFFF) - 1, word >> 44
    details = [dtype_of(word >> 8 & 0xFFFF)]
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
