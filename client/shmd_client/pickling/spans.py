"""The bytes that arrays occupy, and which of them overlap."""

import ctypes
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from shmd_client import torch_glue

# What a reader makes of a span: a view with the strides that the pickle gives, a plain buffer, or
# a contiguous tensor, because the writer has left out the gaps.
VIEW, BUFFER, CONTIGUOUS = range(3)

# Where a span was put: the offset and size of its region, its own, and its kind.
Row = tuple[int, int, int, int, int]

_NO_BYTES, _ADDRESS_SPACE = ctypes.c_char * 0, ctypes.c_char * (1 << 48)


@dataclass(eq=False, slots=True)
class Span:
    """From the first byte of an array's elements to the last."""

    device: str
    start: int
    stop: int
    itemsize: int
    # The array or storage. It may only borrow the bytes, from something in `Packed.owners`.
    owner: Any
    kind: int = VIEW
    # As slots.py describes it. A storage or a buffer has none.
    form: tuple[Any, ...] = ()
    # These are set by `Region.put`. The mapping is only for a writer that has several.
    place: tuple[int, int, int, int] = 0, 0, 0, 0
    mapping: Any = None

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def row(self) -> Row:
        return *self.place, self.kind

    def move_to(self, copy: "Span") -> None:
        self.start, self.stop, self.owner = copy.start, copy.stop, copy.owner

    def host_bytes(self) -> memoryview:
        """The memory itself, which this does not keep alive, or a copy if it is a GPU's."""
        if self.device == "cpu":
            return memory_at(self.start, len(self))
        from shmd_client.torch_glue.tensors import host_bytes

        return host_bytes(self.owner, self.start - self.owner.data_ptr(), len(self)).data


# Spans that overlap stay aliases if this function gives the same for them. By device, all do, even
# with no storage or base in common.
Family = Callable[[Span], object]
by_device: Family = operator.attrgetter("device")


@dataclass(eq=False, slots=True)
class Region:
    """Spans that overlap, lowest first. They are copied as one, which keeps them aliased.

    It starts a few bytes before its first span if that aligns its widest element.
    """

    spans: list[Span]
    start: int
    stop: int
    offset: int = 0

    def __len__(self) -> int:
        return self.stop - self.start

    def put(self, offset: int, mapping: object = None) -> "Region":
        """Notes where its bytes go, without copying them."""
        self.offset, size, shift = offset, self.stop - self.start, offset - self.start
        for span in self.spans:
            span.place = offset, size, span.start + shift, span.stop - span.start
            span.mapping = mapping
        return self


class Packed:
    """An object that has been taken apart."""

    def __init__(self, family: Family) -> None:
        # The pickle, in pieces. A large `bytes` in the object is one of them, and not a copy.
        self.chunks: list[Any] = []
        # The pickle has a slot for each, in this order.
        self.spans: list[Span] = []
        # The object and all that its pickling made. A span's bytes are valid only while these live:
        # a quantised Embedding's belong to the module, which a `__getstate__` may have just made.
        self.owners: list[Any] = []
        self._family = family

    def structure(self) -> bytes:
        return b"".join(self.chunks)

    def regions(self) -> list[Region]:
        return regions_of(self.spans, self._family)


def of_storage(storage: Any) -> Span:
    start = storage.data_ptr()
    return Span(str(storage.device), start, start + storage.nbytes(), 1, storage)


def of_array(array: npt.NDArray[Any]) -> Span:
    start = address_of(array)
    stop = start + array.nbytes
    if array.nbytes and not array.flags.forc:
        reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
        stop = start + sum(reach for reach in reaches if reach > 0) + array.itemsize
        start += sum(reach for reach in reaches if reach < 0)
    return Span("cpu", start, stop, array.dtype.alignment, array)


def of_buffer(buffer: Any) -> Span:
    return of_array(np.frombuffer(buffer, np.uint8))


def region_of(buffer: object, offset: int = 0) -> Region:
    span = of_buffer(buffer)
    return Region([span], span.start, span.stop, offset)


def address_of(array: npt.NDArray[Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def address_of_bytes(data: bytearray) -> int:
    return ctypes.addressof(_NO_BYTES.from_buffer(data))


def memory_at(address: int, nbytes: int) -> memoryview:
    # One ctypes type, sliced: making a type for each length is slow.
    return memoryview(_ADDRESS_SPACE.from_address(address)).cast("B")[:nbytes]


def regions_of(spans: Iterable[Span], family: Family = by_device) -> list[Region]:
    """Empty spans are in no region."""
    families: dict[object, list[Span]] = {}
    for span in spans:
        if span.stop > span.start:
            families.setdefault(family(span), []).append(span)
    regions = []
    for members in families.values():
        region = None
        for span in sorted(members, key=operator.attrgetter("start")):
            if region is not None and span.start < region.stop:
                region.spans.append(span)
                region.stop = max(region.stop, span.stop)
            else:
                regions.append(region := Region([span], span.start, span.stop))
    for region in regions:
        if len(region.spans) > 1:
            widest = max(region.spans, key=operator.attrgetter("itemsize"))
            region.start -= (region.start - widest.start) % widest.itemsize
    return regions


def wait_for_writers(spans: Iterable[Span]) -> None:
    """Wait for all GPU work that may still be writing to these, on any stream."""
    if torch_glue.is_imported():
        import shmd_client.memory.cuda.copying as gpu

        gpu.wait_for_writers((span.device, span.owner) for span in spans)
