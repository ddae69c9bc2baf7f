"""Turns each collective into a step that a transport can run, now or later.

A rank's own arguments are checked here. Sizes that ranks must agree on are left to the transport,
so that every rank gets the error.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shmd_client.distributed import calls
from shmd_client.distributed.calls import Reduction, parse_reduction, signature
from shmd_client.distributed.views import EMPTY, Fields, View, fields_of
from shmd_protos.errors import InvalidRequest

# native/collective.h describes these patterns.
REDUCE, REDUCE_SCATTER, EXCHANGE, SPREAD = range(4)
# A pattern, a signature, a reduction, and the inputs and outputs by rank. A list that is too short
# counts as ending in empty views. It is a plain tuple because a named one is slow to make.
Step = tuple[int, int, Reduction, Sequence[Fields], Sequence[Fields]]
# A tensor for each rank, or one tensor to divide among them.
Parts = Tensor | Sequence[Tensor]

# The reduction of a step that only moves bytes.
COPY = Reduction(0, 0)
BARRIER: Step = (SPREAD, calls.BARRIER, COPY, [], [])


def reduce(tensor: Tensor, how: Any, root: int = -1, wanted: bool = True, count: int = 1) -> Step:
    """Without a root, an all-reduce. `wanted` says whether this rank gets the result."""
    views, dtype = [fields_of(tensor, True)], tensor.dtype
    reduction, op = parse_reduction(dtype, how)
    word = signature("all_reduce" if root < 0 else "reduce", dtype, root, count, op)
    return REDUCE, word, reduction, views, views if wanted else []


def reduce_scatter(inputs: Parts, output: Tensor, how: Any, size: int, count: int = 1) -> Step:
    dtype = output.dtype
    target, sources = fields_of(output, True), _parts(inputs, dtype, size, False)
    reduction, op = parse_reduction(dtype, how)
    word = signature("reduce_scatter", dtype, -1, count, op)
    return REDUCE_SCATTER, word, reduction, sources, [target]


def broadcast(tensor: Tensor, root: int, index: int, size: int) -> Step:
    view, word = fields_of(tensor, index != root), signature("broadcast", tensor.dtype, root)
    if index != root:
        return SPREAD, word, COPY, [], only_for(root, view)
    sources = [view] * size
    sources[root] = EMPTY
    return SPREAD, word, COPY, sources, []


def all_gather(tensor: Tensor, outputs: Parts, size: int, count: int = 1) -> Step:
    dtype = tensor.dtype
    source, targets = fields_of(tensor), _parts(outputs, dtype, size, True)
    return SPREAD, signature("all_gather", dtype, -1, count), COPY, [source] * size, targets


def gather(tensor: Tensor, outputs: Parts | None, root: int, size: int) -> Step:
    sources = only_for(root, fields_of(tensor))
    targets = [] if outputs is None else _parts(outputs, tensor.dtype, size, True)
    return SPREAD, signature("gather", tensor.dtype, root), COPY, sources, targets


def scatter(inputs: Parts | None, tensor: Tensor, root: int, size: int) -> Step:
    targets = only_for(root, fields_of(tensor, True))
    sources = [] if inputs is None else _parts(inputs, tensor.dtype, size, False)
    return EXCHANGE, signature("scatter", tensor.dtype, root), COPY, sources, targets


def all_to_all(
    inputs: Parts,
    outputs: Parts,
    size: int,
    input_rows: Sequence[int] = (),
    output_rows: Sequence[int] = (),
) -> Step:
    dtype = inputs.dtype if isinstance(inputs, Tensor) else inputs[0].dtype if inputs else torch.int
    sources = _parts(inputs, dtype, size, False, input_rows)
    targets = _parts(outputs, dtype, size, True, output_rows)
    return EXCHANGE, signature("all_to_all", dtype), COPY, sources, targets


def only_for(rank: int, view: Fields) -> list[Fields]:
    return [*[EMPTY] * rank, view]


def _parts(
    parts: Parts, dtype: torch.dtype, size: int, written: bool, rows: Sequence[int] | None = None
) -> Sequence[Fields]:
    """A whole tensor is divided evenly: by elements, or with `rows` along its first dimension."""
    if not isinstance(parts, Tensor):
        views = [fields_of(tensor, written, dtype) for tensor in parts]
        if len(views) != size:
            raise InvalidRequest(f"{size} ranks need a list of {size} tensors, not of {len(views)}")
        return views
    address, _, nbytes, layout, _ = fields_of(parts, written, dtype)
    length = parts.numel() if rows is None or not parts.ndim else len(parts)
    if not rows:
        if length % size:
            raise InvalidRequest(f"shape {tuple(parts.shape)} does not divide among {size} ranks")
        each = nbytes // size
        return [(address, rank * each, each, layout, parts) for rank in range(size)]
    if len(rows) != size or min(rows) < 0 or sum(rows) != length:
        raise InvalidRequest(
            f"split sizes must be {size} numbers that add up to {length}, not {list(rows)}"
        )
    row = math.prod(parts.shape[1:]) * parts.itemsize
    return View(address, 0, nbytes, layout, parts).split(count * row for count in rows)
