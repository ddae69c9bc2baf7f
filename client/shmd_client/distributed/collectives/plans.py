"""Turns each collective into a step that a transport can run, now or later.

A rank's own arguments are checked here. Sizes that ranks must agree on are left to the transport,
so that every rank gets the error.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shmd_client.distributed.calls import Call, call_of, reduction
from shmd_client.distributed.views import EMPTY, Fields, View, fields_of
from shmd_protos.errors import InvalidRequest

# A view for each rank, or one view to divide evenly. A list may leave out empty views at its end.
ByRank = Sequence[Fields] | Fields
# A call, its inputs and its outputs. It is a plain tuple because a named one is slow to make.
Step = tuple[Call, ByRank, ByRank]
# A tensor for each rank, or one tensor to divide among them.
Parts = Tensor | Sequence[Tensor]

BARRIER: Step = (call_of("barrier", torch.uint8), [], [])


def reduce(tensor: Tensor, opts: Any, count: int = 1, root: int = -1, wanted: bool = True) -> Step:
    """Without a root, an all-reduce. `wanted` says whether this rank gets the result."""
    views = [fields_of(tensor, True)]
    call = reduction("all_reduce" if root < 0 else "reduce", tensor.dtype, root, count, opts)
    return call, views, views if wanted else []


def reduce_scatter(inputs: Parts, output: Tensor, opts: Any, size: int, count: int = 1) -> Step:
    dtype = output.dtype
    target, sources = fields_of(output, True), _parts(inputs, dtype, size, False)
    return reduction("reduce_scatter", dtype, -1, count, opts), sources, [target]


def broadcast(tensor: Tensor, root: int, index: int, size: int) -> Step:
    view, call = fields_of(tensor, index != root), call_of("broadcast", tensor.dtype, root)
    if index != root:
        return call, [], [EMPTY] * root + [view]
    sources = [view] * size
    sources[root] = EMPTY
    return call, sources, []


def all_gather(tensor: Tensor, outputs: Parts, size: int, count: int = 1) -> Step:
    dtype = tensor.dtype
    source, targets = fields_of(tensor), _parts(outputs, dtype, size, True)
    return call_of("all_gather", dtype, -1, count), [source] * size, targets


def gather(tensor: Tensor, outputs: Parts | None, root: int, size: int) -> Step:
    sources = [EMPTY] * root + [fields_of(tensor)]
    targets = [] if outputs is None else _parts(outputs, tensor.dtype, size, True)
    return call_of("gather", tensor.dtype, root), sources, targets


def scatter(inputs: Parts | None, tensor: Tensor, root: int, size: int) -> Step:
    targets = [EMPTY] * root + [fields_of(tensor, True)]
    sources = [] if inputs is None else _parts(inputs, tensor.dtype, size, False)
    return call_of("scatter", tensor.dtype, root), sources, targets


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
    return call_of("all_to_all", dtype), sources, targets


def _parts(
    parts: Parts, dtype: torch.dtype, size: int, written: bool, rows: Sequence[int] | None = None
) -> ByRank:
    """A whole tensor is divided evenly: by elements, or with `rows` along its first dimension."""
    if not isinstance(parts, Tensor):
        views = [fields_of(tensor, written, dtype) for tensor in parts]
        if len(views) != size:
            raise InvalidRequest(f"{size} ranks need a list of {size} tensors, not of {len(views)}")
        return views
    whole = fields_of(parts, written, dtype)
    length = parts.numel() if rows is None or not parts.ndim else len(parts)
    if not rows:
        if length % size:
            raise InvalidRequest(f"shape {tuple(parts.shape)} does not divide among {size} ranks")
        return whole
    if len(rows) != size or min(rows) < 0 or sum(rows) != length:
        raise InvalidRequest(
            f"split sizes must be {size} numbers that add up to {length}, not {list(rows)}"
        )
    row = math.prod(parts.shape[1:]) * parts.itemsize
    return View(*whole).split(count * row for count in rows)
