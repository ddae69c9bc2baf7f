"""A batch as a message: a pickle of its structure, and its arrays' bytes inline or in a segment."""

import io
import math
import pickle
import struct
import threading
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shmd_client.link.link import Link
from shmd_client.loader import packing
from shmd_client.loader.packing import LoaderPacker, Loky
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping, containing
from shmd_client.memory.sizes import HUGE_PAGE, round_up
from shmd_client.pickling import placing, spans
from shmd_client.pickling.pack import Packer
from shmd_client.pickling.placing import CPU_ALIGNMENT
from shmd_client.pickling.references import REGISTERED
from shmd_client.pickling.spans import Region, Span
from shmd_client.torch_glue import private as torch_private
from shmd_client.torch_glue.tensors import storage_over, view
from shmd_protos.v1 import shmd_pb2 as pb

# Up to here, copying through the socket costs less than the calls that a segment takes.
SMALL = 1_500_000

_KIND = "batch"
_LARGE_ARRAY = 16 << 10
# A message is the offset of its pickles, then the inline bytes, then two pickles: the key, and the
# description of the value.
_HEADER = struct.Struct("Q")


class Arena:
    """The pool memory in which a worker builds its next batch.

    Each batch gets new segments, so one that the user keeps is never written again. Their pages are
    those of an earlier batch, which the daemon cached when its last holder let go.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.RLock()
        self._open: SegmentMapping | None = None
        self._used = 0
        self._fresh: set[int] = set()
        # Collation asks for one tensor at a time, so the last batch is the guess at the total.
        self._expected = 0

    def take(self, nbytes: int, more: int = 0) -> tuple[SegmentMapping, int]:
        """A segment and an offset in it. The bytes are an old batch's: the caller writes them all.

        `more` is what the caller knows that it will take next.
        """
        with self._lock:
            if self._open is None or self._used + nbytes > self._open.size:
                wanted = max(nbytes + more, self._expected if self._open is None else 0)
                self._open, self._used = None, 0
                # The cache matches sizes exactly, so batches of nearly one size ask for the same.
                size = round_up(wanted, max(1 << wanted.bit_length() >> 4, HUGE_PAGE))
                spec = pb.Spec(kind=_KIND, pool="cpu", nbytes=size)
                self._open = segments.allocate(self._link, spec, recycle=True)
                self._fresh.add(self._open.segment.id)
            offset = self._used
            self._used += round_up(nbytes, CPU_ALIGNMENT)
            return self._open, offset

    def storage(self, nbytes: int) -> torch.UntypedStorage:
        """Its bytes are not cleared. A small one is ordinary memory, as it travels by value."""
        if nbytes <= SMALL:
            return torch.UntypedStorage(nbytes, device="cpu")
        mapping, offset = self.take(nbytes)
        return mapping.storage(offset, nbytes)

    def place(self, regions: list[Region]) -> None:
        """Copies in those that collation has not put here already."""
        loose, free_from = [], 0
        for region in sorted(regions, key=lambda region: region.start):
            mapping = containing(region.start)
            if mapping and mapping.segment.id in self._fresh and region.start >= free_from:
                region.put(region.start - mapping.address, mapping)
                free_from = region.stop
            else:
                loose.append(region)
        more = sum(map(_room_for, loose))
        for region in loose:
            more -= _room_for(region)
            mapping, offset = self.take(_room_for(region), more)
            placing.copy_in(mapping, [region.put(offset, mapping)])

    def end_batch(self, nbytes: int) -> None:
        with self._lock:
            self._open, self._expected = None, nbytes
            self._fresh.clear()


class _BatchPacker(LoaderPacker):
    def reduce(self, obj: Any) -> Any:
        # As with torch's loader, an ordinary tensor arrives without its attributes.
        if type(obj) is torch.Tensor and is_plain(obj) and not self.mapping_at(obj.data_ptr()):
            return Packer.tensor(self, obj)
        return super().reduce(obj)

    def mapping_at(self, address: int) -> SegmentMapping | None:
        """A read-only tensor is copied, since this process's writes to it are in private pages."""
        mapping = containing(address)
        if mapping is None or mapping.segment.spec.kind == _KIND:
            return None
        return mapping if mapping.protected or not mapping.readonly else None

    def tensor(self, tensor: torch.Tensor) -> Any:
        # torch has the error for a tensor in the middle of a graph.
        return super().tensor(tensor) if tensor.is_leaf else REGISTERED[torch.Tensor](tensor)

    def array(self, array: npt.NDArray[Any]) -> Any:
        if array.nbytes < _LARGE_ARRAY or self.mapping_at(spans.address_of(array)):
            return super().array(array)
        if not array.dtype.isnative:
            return array.__reduce__()
        make, (slot, form) = Packer.array(self, array if array.flags.forc else np.array(array))
        return make, (slot, (*form[:-1], True))  # writable, as from pickle


def pack(key: Any, value: Any, carrier: SegmentMapping, loky: Loky, arena: Arena | None) -> bytes:
    """With no arena, all that is not shared already goes inline."""
    packer = _BatchPacker(carrier, loky)
    inline: list[Any] = []
    end, large = _HEADER.size, []
    try:
        # Smallest first, so that keeping a batch's labels does not keep its images.
        for region in sorted(_without_wide_gaps(packer.pack(value)), key=len):
            if arena and end - _HEADER.size + len(region) > SMALL:
                large.append(region)
                continue
            first = region.spans[0].start
            inline += bytes(first - region.start), spans.memory_at(first, region.stop - first)
            end += len(region.put(end))
        if arena and large:
            arena.place(large)
        pickles = pickle.dumps(key), pickle.dumps(packer.describe())
    except Exception:
        packer.shipment.abandon()
        raise
    finally:
        if arena:
            arena.end_batch(sum(map(_room_for, large)))
    return b"".join([_HEADER.pack(end), *inline, *pickles])


def unpack(message: bytearray) -> tuple[Any, Any]:
    """The key and the value, or in its place the reason why it could not be rebuilt."""
    file = io.BytesIO(memoryview(message)[_HEADER.unpack_from(message)[0] :])
    key = pickle.load(file)
    try:
        return key, packing.assemble(pickle.load(file), message)
    except Exception:
        return key, torch_private.ExceptionWrapper(where="while a DataLoader received a batch")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its bytes, dtype, shape and strides are all there is to it."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _without_wide_gaps(packed: spans.Packed) -> list[Region]:
    """Tensors that overlap still do on arrival, unless they are a small part of what they span."""
    regions = packed.regions()
    sparse = [region for region in regions if len(region) > 2 * sum(map(_used, region.spans))]
    for span in (span for region in sparse for span in region.spans):
        over = storage_over(span.host_bytes(), 0, len(span))
        copy = spans.of_storage(view(over, 0, *span.form[1:]).contiguous().untyped_storage())
        span.move_to(copy)
        span.kind = spans.CONTIGUOUS
    return packed.regions() if sparse else regions


def _room_for(region: Region) -> int:
    return round_up(len(region), CPU_ALIGNMENT)


def _used(span: Span) -> int:
    is_tensor = span.form and not isinstance(span.owner, np.ndarray)
    return math.prod(span.form[2]) * span.itemsize if is_tensor else span.stop - span.start
