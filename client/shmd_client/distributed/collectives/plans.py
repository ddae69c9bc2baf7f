"""Each collective as a reduction or an exchange. Arguments are checked now, and it runs later.

Sizes that ranks must agree on are left to the transport, so that every rank gets the error.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shmd_client.distributed.calls import parse_reduction, signature
from shmd_client.distributed.membership import Transport
from shmd_client.distributed.views import View, view_of
from shmd_protos.errors import InvalidRequest

Plan = Callable[[Transport], object]
# A tensor for each rank, or one tensor to divide among them.
Parts = Tensor | Sequence[Tensor]


def in_turn(steps: Sequence[Plan]) -> Plan:
    return lambda transport: [step(transport) for step in steps]


def reduce(tensor: Tensor, how: Any, root: int = -1, count: int = 1) -> Plan:
    view, dtype = view_of(tensor, True), tensor.dtype
    op, reduction = parse_reduction(dtype, how)
    word = signature("all_reduce" if root < 0 else "reduce", dtype, op, root, count)
    return lambda transport: transport.reduce(word, reduction, view, root)


def reduce_scatter(inputs: Parts, output: Tensor, how: Any, size: int, count: int = 1) -> Plan:
    target, sources = view_of(output, True), _parts(inputs, output.dtype, size, False)
    op, reduction = parse_reduction(output.dtype, how)
    word = signature("reduce_scatter", output.dtype, op, count=count)
    return lambda transport: transport.reduce_scatter(word, reduction, sources, target)


def broadcast(tensor: Tensor, root: int, index: int, size: int) -> Plan:
    view, nothing = view_of(tensor, index != root), [None] * size
    word = signature("broadcast", tensor.dtype, root=root)
    if index != root:
        return _exchange(word, nothing, _one(view, root, size), True)
    return _exchange(word, [None if rank == root else view for rank in range(size)], nothing, True)


def all_gather(tensor: Tensor, outputs: Parts, size: int, count: int = 1) -> Plan:
    source, targets = view_of(tensor), _parts(outputs, tensor.dtype, size, True)
    word = signature("all_gather", tensor.dtype, count=count)
    return _exchange(word, [source] * size, targets, True)


def gather(tensor: Tensor, outputs: Parts | None, root: int, size: int) -> Plan:
    sources = _one(view_of(tensor), root, size)
    targets = [None] * size if outputs is None else _parts(outputs, tensor.dtype, size, True)
    return _exchange(signature("gather", tensor.dtype, root=root), sources, targets, True)


def scatter(inputs: Parts | None, tensor: Tensor, root: int, size: int) -> Plan:
    targets = _one(view_of(tensor, True), root, size)
    sources = [None] * size if inputs is None else _parts(inputs, tensor.dtype, size, False)
    return _exchange(signature("scatter", tensor.dtype, root=root), sources, targets, False)


def all_to_all(
    inputs: Parts,
    outputs: Parts,
    size: int,
    input_rows: Sequence[int] = (),
    output_rows: Sequence[int] = (),
) -> Plan:
    dtype = inputs.dtype if isinstance(inputs, Tensor) else inputs[0].dtype if inputs else torch.int
    sources = _parts(inputs, dtype, size, False, input_rows)
    targets = _parts(outputs, dtype, size, True, output_rows)
    return _exchange(signature("all_to_all", dtype), sources, targets, False)


def _exchange(
    word: int, inputs: Sequence[View | None], outputs: Sequence[View | None], alike: bool
) -> Plan:
    return lambda transport: transport.exchange(word, inputs, outputs, alike)


def _one(view: View, rank: int, size: int) -> list[View | None]:
    return [view if other == rank else None for other in range(size)]


def _parts(
    parts: Parts, dtype: torch.dtype, size: int, written: bool, rows: Sequence[int] | None = None
) -> list[View]:
    """A whole tensor is divided evenly: by elements, or with `rows` along its first dimension."""
    tensors = [parts] if isinstance(parts, Tensor) else parts
    views = [view_of(tensor, written) for tensor in tensors]
    for tensor in tensors:
        if tensor.dtype != dtype:
            raise InvalidRequest(f"one call cannot mix {dtype} and {tensor.dtype}")
    if not isinstance(parts, Tensor):
        if len(parts) != size:
            raise InvalidRequest(f"{size} ranks need a list of {size} tensors, not of {len(parts)}")
        return views
    length = parts.numel() if rows is None or not parts.ndim else len(parts)
    if not rows:
        if length % size:
            raise InvalidRequest(f"shape {tuple(parts.shape)} does not divide among {size} ranks")
        return views[0].split([views[0].nbytes // size] * size)
    if len(rows) != size or min(rows) < 0 or sum(rows) != length:
        raise InvalidRequest(
            f"split sizes must be {size} numbers that add up to {length}, not {list(rows)}"
        )
    row = math.prod(parts.shape[1:]) * parts.itemsize
    return views[0].split(count * row for count in rows)
