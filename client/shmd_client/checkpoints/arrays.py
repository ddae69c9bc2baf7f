"""Finds the tensors and NumPy arrays in a value, which of them overlap, and their checksums."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.distributed.tensor import DTensor

from shmd_client.torch_glue.tensors import host_bytes

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
ARRAYS = torch.Tensor, np.ndarray
SEQUENCES = list, tuple, collections.deque
# The widest element. A region starts at a multiple of it.
_ALIGNMENT = 16
# For `_folded`: three primes, and a block's length, which is below the product of any two and is
# worth the start of a kernel. All count words.
_WIDTHS, _BLOCK = (2029, 2039, 2053), 4_000_000
_TOO_SHORT_TO_FOLD = 64 << 10


def is_dense(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


def is_sharded(value: object) -> bool:
    """A DTensor, or any other value that tells dcp about its parts."""
    kind = type(value)
    return hasattr(kind, "__create_write_items__") or hasattr(kind, "local_shards")


def is_partial(value: object) -> bool:
    """Whether it is a DTensor whose ranks have parts of a sum, which are no chunks of it."""
    return isinstance(value, DTensor) and any(one.is_partial() for one in value.placements)


def items_in(value: Any) -> Any:
    """A container's items, or none if all are atoms, which this finds out quickly."""
    items = value.values() if isinstance(value, Mapping) else value
    is_container = items is not value or isinstance(value, SEQUENCES)
    return items if is_container and not ATOMS.issuperset(map(type, items)) else ()


def leaves_of(value: object) -> Iterator[Any]:
    """The value and all that is in its containers. A container is entered only once."""
    seen, pending = {}, [value]
    while pending:
        yield (value := pending.pop())
        if id(value) not in seen and not isinstance(value, ARRAYS):
            seen[id(value)] = value
            pending += items_in(value)


def arrays_in(value: object) -> list[Any]:
    if isinstance(value, ARRAYS):
        return [value]
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, ARRAYS)]


class Extent(NamedTuple):
    """From an array's lowest byte to past its highest. All is in bytes."""

    device: int
    start: int
    stop: int
    # The address of its first element, which with a negative stride is not the lowest.
    first: int
    strides: tuple[int, ...]


def extent_of(array: Any) -> Extent | None:
    """None for what has no bytes of its own, or has them in several places."""
    if type(array) is DTensor:
        array = array._local_tensor
    if isinstance(array, np.ndarray):
        device, first, strides, unit = -1, array.ctypes.data, array.strides, 1
    elif is_dense(array):
        device, first, strides, unit = (
            array.get_device(),
            array.data_ptr(),
            array.stride(),
            array.itemsize,
        )
    else:
        return None
    if not (first and array.nbytes):
        return None
    strides = tuple([stride * unit for stride in strides])
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, strides, strict=True)]
    start = first + sum(reach for reach in reaches if reach < 0)
    return Extent(device, start, start + sum(map(abs, reaches)) + array.itemsize, first, strides)


def _bounds_of(array: Any) -> tuple[Any, ...]:
    """The first three fields of its extent, or none. This is for each tensor of each save."""
    if is_dense(array) and array.is_contiguous():
        start = array.data_ptr()
        return (array.get_device(), start, start + array.nbytes) if start and array.numel() else ()
    return (extent_of(array) or ())[:3]


class Overlap(NamedTuple):
    """An array's place in a region, which is a run of arrays that overlap. All is in bytes."""

    region: int
    size: int
    first: int
    strides: tuple[int, ...]


def overlaps_among(arrays: list[Any]) -> dict[int, Overlap]:
    """By their places in the list, for those that overlap another."""
    runs: list[list[int]] = []
    end = -2, 0
    for bounds, index in sorted(zip(map(_bounds_of, arrays), itertools.count())):
        if bounds and bounds[:2] >= end:
            runs.append([index])
            end = bounds[0], bounds[2]
        elif bounds:
            runs[-1].append(index)
            end = max(end, (bounds[0], bounds[2]))
    found: dict[int, Overlap] = {}
    for run in runs:
        if len(run) > 1:
            extents: dict[int, Any] = {index: extent_of(arrays[index]) for index in run}
            start, region = extents[run[0]].start // _ALIGNMENT * _ALIGNMENT, min(run)
            size = max(extent.stop for extent in extents.values()) - start
            found |= {
                i: Overlap(region, size, e.first - start, e.strides) for i, e in extents.items()
            }
    return found


def checksum(data: torch.Tensor | bytes) -> bytes:
    """Of bytes, or of a dense tensor's values."""
    if isinstance(data, bytes):
        return xxhash.xxh3_128_digest(data)
    flat: Any = data.detach().resolve_conj().resolve_neg().contiguous()
    flat = flat.as_strided([flat.numel()], [1]).view(torch.uint8)
    if not flat.is_cpu and len(flat) >= _TOO_SHORT_TO_FOLD:
        flat = _folded(flat)
    content = host_bytes(flat.untyped_storage(), flat.storage_offset(), len(flat))
    return xxhash.xxh3_128_digest(content.data)


def _folded(flat: torch.Tensor) -> torch.Tensor:
    """Shrinks a GPU's bytes there, so that they need not all cross to the host to be hashed.

    Each block of words is folded into rows of three lengths, and the columns are summed. Two words
    share at most one column, so a change hides only if it cancels out exactly in all three.
    """
    flat, end = flat.clone() if flat.storage_offset() % 8 else flat, len(flat) // 8 * 8
    sums = []
    for block in flat[:end].view(torch.int64).split(_BLOCK):
        for width in _WIDTHS:
            rows, rest = divmod(len(block), width)
            sums.append(block[: rows * width].reshape(rows, width).sum(0))
            sums[-1][:rest] += block[rows * width :]
    return torch.cat([*(part.view(torch.uint8) for part in sums), flat[end:]])
