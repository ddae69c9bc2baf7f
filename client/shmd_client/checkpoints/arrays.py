"""Finds the tensors and NumPy arrays in a value, which of them overlap, and their checksums."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import xxhash
from torch.distributed.tensor import DTensor

from shmd_client.pickling import spans
from shmd_client.pickling.pack import form_of
from shmd_client.pickling.spans import Span
from shmd_client.torch_glue.tensors import host_bytes

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
ARRAYS = torch.Tensor, np.ndarray
PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter
SEQUENCES = list, tuple, collections.deque
# For `_folded`: three primes, and a block's length, which is below the product of any two and is
# worth the start of a kernel. All count words.
_WIDTHS, _BLOCK = (2029, 2039, 2053), 4_000_000
_TOO_SHORT_TO_FOLD = 64 << 10


def is_dense(tensor: Any) -> bool:
    return (
        type(tensor) in PLAIN_TENSORS
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether its values are just the bytes at its address. One that FSDP has freed has none."""
    lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.is_contiguous() and not lazy and tensor.data_ptr() != 0


def is_simple(value: Any) -> bool:
    return is_dense(value) and is_plain_memory(value) and not value.__dict__


def identity_of(tensor: torch.Tensor) -> object:
    """The same for dense tensors that are tied."""
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags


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


def local_part(value: Any) -> Any:
    return value._local_tensor if type(value) is DTensor else value


def span_of(array: Any) -> Span | None:
    """None for what has no bytes of its own, or has them in several places."""
    if isinstance(array := local_part(array), np.ndarray):
        return spans.of_array(array)
    if not (is_dense(array) and (start := array.data_ptr())):
        return None
    return Span(str(array.device), start, start + form_of(array)[0], array.itemsize, array)


def layout_of(span: Span) -> tuple[int, tuple[int, ...]]:
    """The address of the first element, which may not be the lowest, and the strides in bytes."""
    if isinstance(array := span.owner, np.ndarray):
        return spans.address_of(array), array.strides
    return span.start, tuple([stride * array.itemsize for stride in array.stride()])


class Overlap(NamedTuple):
    """An array's place in a region, which is a run of arrays that overlap. All is in bytes."""

    region: int
    size: int
    first: int
    strides: tuple[int, ...]


def overlaps_among(arrays: list[Any], simple: Sequence[torch.Tensor] = ()) -> dict[int, Overlap]:
    """By their places in the two lists, for those that overlap another. See `is_simple`."""
    found = {n: span for n, span in enumerate(map(span_of, arrays)) if span is not None}
    if simple:
        # Making a span for each would take longer than copying a small tensor.
        starts = np.array([*(s.start for s in found.values()), *map(torch.Tensor.data_ptr, simple)])
        stops = np.add(starts, [*map(len, found.values()), *(tensor.nbytes for tensor in simple)])
        met = np.sort(starts).searchsorted(stops) - np.sort(stops).searchsorted(starts, "right")
        near = np.flatnonzero(met[len(found) :] > 1).tolist()
        found |= {len(arrays) + n: cast(Span, span_of(simple[n])) for n in near}
    places, overlaps = {span: n for n, span in found.items()}, {}
    for region in spans.regions_of(places):
        number = min(places[span] for span in region.spans)
        for span in region.spans if len(region.spans) > 1 else ():
            first, strides = layout_of(span)
            overlaps[places[span]] = Overlap(number, len(region), first - region.start, strides)
    return overlaps


def wait_for_gpus(values: Iterable[Any]) -> set[torch.device]:
    """Those that the tensors among the values are on. Any stream may still be writing them."""
    used = values if torch.cuda.is_initialized() else ()
    for gpu in (gpus := {value.device for value in used if getattr(value, "is_cuda", False)}):
        torch.cuda.synchronize(gpu)
    return gpus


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
