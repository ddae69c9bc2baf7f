"""The bytes that arrays occupy, and which of them overlap."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from shmd_client.pickling.walker import bounds_of

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False, slots=True)
class Span:
    """From the first byte of an array's elements to the last."""

    device: str
    start: int
    stop: int
    itemsize: int
    # The array or storage. It may only borrow the bytes, from something in `Parts.owners`.
    owner: Any

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(eq=False, slots=True)
class Region:
    """Spans that overlap, lowest first. They are copied as one, which keeps them aliased."""

    spans: list[Span]
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


def of_tensor(tensor: torch.Tensor) -> Span:
    storage, itemsize = tensor.untyped_storage(), tensor.element_size()
    first, last = int(tensor.storage_offset()), -1
    if tensor.numel():
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        if (first + last + 1) * itemsize > storage.nbytes() or not storage.data_ptr():
            raise ValueError("its storage has been freed, or is smaller than its shape")
    device = "cpu" if tensor.is_cpu else str(tensor.device)
    start = storage.data_ptr() + first * itemsize
    return Span(device, start, start + (last + 1) * itemsize, itemsize, storage)


def of_storage(storage: torch.UntypedStorage) -> Span:
    start = storage.data_ptr()
    return Span(str(storage.device), start, start + storage.nbytes(), 1, storage)


def of_array(array: npt.NDArray[Any]) -> Span:
    return Span("cpu", *bounds_of(array), array.dtype.alignment, array)


def address_of(array: npt.NDArray[Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def by_device(spans: Iterable[Span]) -> dict[str, list[Span]]:
    groups: dict[str, list[Span]] = {}
    for span in filter(len, spans):
        groups.setdefault(span.device, []).append(span)
    return groups


def regions_of(spans: Sequence[Span]) -> list[Region]:
    """By address, since arrays that alias need not have a storage or a base in common."""
    regions = []
    for group in by_device(spans).values():
        region = None
        for span in sorted(group, key=lambda span: span.start):
            if region and span.start < region.stop:
                region.spans.append(span)
                region.stop = max(region.stop, span.stop)
            else:
                region = Region([span], span.start, span.stop)
                regions.append(region)
    return regions
