"""A batch as a message: a pickle of its structure, and its arrays' bytes inline or in a segment."""

import ctypes
import io
import pickle
import struct
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shmd_client.link.link import Link
from shmd_client.loader.picklers import Dumps
from shmd_client.loader.spares import KIND, Memory, Offers, Spares
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping, containing, mapped
from shmd_client.memory.sizes import HUGE_PAGE
from shmd_client.pickling import walker
from shmd_client.pickling.reducers import REGISTERED, ByReference, Ticket, abandon, carried_by
from shmd_client.torch_glue import private as torch_private
from shmd_client.torch_glue.tensors import bytes_of, storage_over, tensor_over
from shmd_protos.v1 import shmd_pb2 as pb

# Up to here, copying through the socket costs less than the calls that a segment takes.
SMALL = 1_000_000

_ALIGNMENT = 64
_LARGE_ARRAY = 16 << 10
_Everything = ctypes.c_char * (1 << 48)

# A message is this, then the inline bytes, then two pickles: the key, and all the rest. It has the
# number of those bytes, the offer that the message answers, and whether it has any segment.
_HEADER = struct.Struct("QQ?")

# Where a run of bytes is: a segment, or None for the message; an offset in it; and a length.
Place = tuple[SegmentMapping | None, int, int]


class Arena:
    """The pool memory in which a worker builds its next batch.

    Each batch gets segments that no tensor is in, so one that the user keeps is never written
    again. They are spares, or new ones whose pages the daemon cached when the last holder let go.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self.offers = Offers(link)
        self._lock = threading.RLock()
        self._open: tuple[SegmentMapping, Memory] | None = None
        self._used = 0
        self._fresh: set[int] = set()
        # Collation asks for one tensor at a time, so the last batch is the guess at the total.
        self._expected = 0

    def take(self, nbytes: int, more: int = 0) -> tuple[SegmentMapping, Memory, int]:
        """A segment, the array through which to use it, and an offset.

        The bytes are an old batch's: the caller writes all of them. `more` is what the caller
        knows that it will take next.
        """
        with self._lock:
            if self._open is None or self._used + nbytes > self._open[0].size:
                wanted = max(nbytes + more, self._expected if self._open is None else 0)
                self._open = None
                size = _size_class(wanted)
                self._open, self._used = self.offers.take(size) or self._allocate(size), 0
                self._fresh.add(self._open[0].segment.id)
            offset = self._used
            self._used += aligned(nbytes)
            return *self._open, offset

    def _allocate(self, size: int) -> tuple[SegmentMapping, Memory]:
        spec = pb.Spec(kind=KIND, pool="cpu", nbytes=size)
        mapping = segments.allocate(self._link, spec, recycle=True)
        return mapping, mapping.whole()

    def is_fresh(self, mapping: SegmentMapping) -> bool:
        """Whether it was taken for this batch, and so has not been sent before."""
        return mapping.segment.id in self._fresh

    def finish_batch(self, nbytes: int) -> None:
        with self._lock:
            self._open, self._expected = None, nbytes
            self._fresh.clear()

    def storage(self, nbytes: int) -> torch.UntypedStorage:
        """Its bytes are not cleared. A small one is ordinary memory, as it travels by value."""
        if nbytes <= SMALL:
            return torch.UntypedStorage(nbytes, device="cpu")
        _, memory, offset = self.take(nbytes)
        return storage_over(memory, offset, nbytes)


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _size_class(nbytes: int) -> int:
    """The cache matches sizes exactly, so batches of nearly one size must ask for the same."""
    step = 1 << max(nbytes.bit_length() - 4, 12)
    if nbytes > SMALL:
        step = max(step, HUGE_PAGE)
    return nbytes + -nbytes % step


@dataclass(slots=True)
class _Run:
    """Bytes that one or more tensors of the batch view."""

    address: int
    nbytes: int
    tensors: dict[int, torch.Tensor]
    place: Place = (None, 0, 0)

    def overlaps(self, other: "_Run") -> bool:
        return -other.nbytes < other.address - self.address < self.nbytes


class Packer:
    """With no arena, all that is not shared already goes inline."""

    def __init__(
        self, carrier: SegmentMapping, arena: Arena | None = None, dumps: Dumps = walker.dumps
    ) -> None:
        self._carrier, self._arena, self._dumps = carrier, arena, dumps

    def pack(self, key: Any, value: Any) -> bytes:
        policy, pooled = _Slots(), 0
        inline: list[memoryview] = []
        with carried_by(self._carrier) as tickets:
            try:
                body = self._dumps(value, policy)
                runs = _runs(policy.tensors)
                pooled = self._place(runs, inline)
                used = {run.place[0] for run in runs}
                lent = {m.segment.id: self._lend(m, tickets) for m in used if m}
                table = [_entry(run) for run in runs]
                pickles = pickle.dumps(key), pickle.dumps((body, lent, table))
            except Exception:
                abandon(tickets)
                raise
            finally:
                if self._arena:
                    self._arena.finish_batch(pooled)
        answered = self._arena.offers.answer(pooled > 0) if self._arena else 0
        header = _HEADER.pack(sum(map(len, inline)), answered, pooled > 0)
        return b"".join([header, *inline, *pickles])

    def _lend(self, mapping: SegmentMapping, tickets: list[Ticket]) -> tuple[Link, str] | None:
        """None for a spare, which the receiver holds already."""
        if self._arena and self._arena.offers.is_taken(mapping):
            return None
        ticket = segments.lend(mapping, self._carrier.segment.id)
        tickets.append(Ticket(mapping.link, mapping.segment.id, ticket, readonly=False))
        return mapping.link, ticket

    def _place(self, runs: list[_Run], inline: list[memoryview]) -> int:
        """Returns how many bytes are in the pool."""
        arena, inlined, pooled, loose = self._arena, 0, 0, []
        in_place: list[_Run] = []
        # Smallest first, so that keeping a batch's labels does not keep its images.
        for run in sorted((run for run in runs if run.nbytes), key=lambda run: run.nbytes):
            if arena is None or inlined + run.nbytes <= SMALL:
                run.place = None, _HEADER.size + inlined, run.nbytes
                inline.append(_memory_at(run.address, run.nbytes))
                inlined += run.nbytes
                continue
            pooled += aligned(run.nbytes)
            mapping = containing(run.address)
            if mapping and arena.is_fresh(mapping) and not any(map(run.overlaps, in_place)):
                in_place.append(run)
                run.place = mapping, run.address - mapping.address, run.nbytes
            else:
                loose.append(run)
        more = sum(aligned(run.nbytes) for run in loose)
        for run in loose:
            assert arena
            more -= aligned(run.nbytes)
            mapping, _, offset = arena.take(aligned(run.nbytes), more)
            ctypes.memmove(mapping.address + offset, run.address, run.nbytes)
            run.place = mapping, offset, run.nbytes
        return pooled


def unpack(message: bytearray, spares: Spares | None = None) -> tuple[Any, Any]:
    """The key and the value, or in its place the reason why it could not be rebuilt."""
    inlined, answered, pooled = _HEADER.unpack_from(message)
    file = io.BytesIO(memoryview(message)[_HEADER.size + inlined :])
    key = pickle.load(file)
    try:
        body, lent, table = pickle.load(file)
        memories, tensors = {}, {}
        for segment_id, ticket in lent.items():
            mapping = mapped(segment_id, readonly=False)
            if ticket:
                link = segments.link_for(ticket[1], ticket[0])
                mapping = segments.redeem(link, segment_id, ticket[1], readonly=False)
            assert mapping
            memories[segment_id] = spares.watch(mapping) if spares else mapping.whole()
        for segment_id, offset, nbytes, views in table:
            if segment_id:
                storage = storage_over(memories[segment_id], offset, nbytes)
            else:
                storage = _copy_of(memoryview(message)[offset : offset + nbytes])
            for index, *view in views:
                tensors[index] = tensor_over(storage, *view)
        return key, walker.loads(body, [tensors[index] for index in range(len(tensors))])
    except Exception:
        return key, torch_private.ExceptionWrapper(where="while a DataLoader received a batch")
    finally:
        if spares:
            spares.note_result(answered, pooled)


class _Slots(ByReference):
    """Leaves a slot for each plain tensor. Every other array comes down to those."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._arrays: list[npt.NDArray[Any]] = []

    def reduce(self, obj: Any) -> Any:
        # As with torch's loader, an ordinary tensor arrives without its attributes.
        if type(obj) is torch.Tensor and is_plain(obj) and not self.mapping_at(obj.data_ptr()):
            return self.tensor(obj)
        return super().reduce(obj)

    def mapping_at(self, address: int) -> SegmentMapping | None:
        """A read-only tensor is copied, since this process's writes to it are in private pages."""
        mapping = containing(address)
        if mapping is None or mapping.segment.spec.kind == KIND:
            return None
        return mapping if mapping.protected or not mapping.readonly else None

    def tensor(self, tensor: torch.Tensor) -> Any:
        shared = self.mapping_at(tensor.untyped_storage().data_ptr())
        # torch has CUDA's own sharing, and the error for a tensor in the middle of a graph.
        if not tensor.is_leaf or (tensor.is_cuda and not shared):
            return REGISTERED[torch.Tensor](tensor)
        if shared or not is_plain(tensor):
            return super().tensor(tensor)
        if self.hooks_met and _borrows_its_bytes(tensor):
            tensor = tensor.clone()  # the next hook may write to the same buffer
        self.tensors.append(tensor)
        return walker.slot, (len(self.tensors) - 1,)

    def ordinary_storage(self, storage: torch.UntypedStorage) -> Any:
        if storage.device.type != "cpu":
            return super().ordinary_storage(storage)
        return torch.Tensor.untyped_storage, (bytes_of(storage, 0, storage.nbytes()),)

    def ordinary_array(self, array: npt.NDArray[Any]) -> Any:
        if array.nbytes < _LARGE_ARRAY or not array.dtype.isnative:
            return super().ordinary_array(array)
        if not array.flags.forc:
            array = np.ascontiguousarray(array)
        self._arrays.append(array)
        # By address, because torch warns of a read-only array, and knows few of NumPy's dtypes.
        content = torch.frombuffer(_memory_at(array.ctypes.data, array.nbytes), dtype=torch.uint8)
        return _rebuild_array, (content, array.shape, array.dtype, array.strides)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its bytes, dtype, shape and strides are all there is to it."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _borrows_its_bytes(tensor: torch.Tensor) -> bool:
    """As from NumPy. Those of the arena are left out, since each is written once."""
    return not (tensor.untyped_storage().resizable() or containing(tensor.data_ptr()))


def _rebuild_array(
    content: torch.Tensor, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
) -> npt.NDArray[Any]:
    return np.ndarray(shape, dtype, content.numpy(), strides=strides)


def _runs(tensors: list[torch.Tensor]) -> list[_Run]:
    """Tensors that share a storage still do, unless they are a small part of what they span."""
    # Not by address: two storages over one NumPy array must arrive as separate copies.
    groups: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = {}
    runs = []
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            groups.setdefault(tensor.untyped_storage(), {})[index] = tensor
        else:
            runs.append(_Run(0, 0, {index: tensor}))
    for storage, group in groups.items():
        start = min(tensor.data_ptr() for tensor in group.values())
        start -= (start - storage.data_ptr()) % max(tensor.itemsize for tensor in group.values())
        span = max(map(_end, group.values())) - start
        if span <= 2 * sum(tensor.nbytes for tensor in group.values()):
            runs.append(_Run(start, span, group))
        else:
            for index, tensor in group.items():
                compact = tensor.contiguous()
                runs.append(_Run(compact.data_ptr(), compact.nbytes, {index: compact}))
    return runs


def _end(tensor: torch.Tensor) -> int:
    reach = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((length - 1) * stride for length, stride in reach)
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _entry(run: _Run) -> tuple[int, int, int, list[tuple[Any, ...]]]:
    """Its place, with a segment's id or 0, and how each of its tensors views it."""
    (mapping, start, nbytes), views = run.place, []
    for index, tensor in run.tensors.items():
        offset = (tensor.data_ptr() - run.address) // tensor.itemsize if run.nbytes else 0
        views.append((index, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset))
    return mapping.segment.id if mapping else 0, start, nbytes, views


def _memory_at(address: int, nbytes: int) -> memoryview:
    # One ctypes type, sliced: making a type for each length is slow.
    return memoryview(_Everything.from_address(address)).cast("B")[:nbytes]


def _copy_of(part: memoryview) -> torch.UntypedStorage:
    """It is aligned, can be resized, and does not keep the whole message."""
    storage = torch.UntypedStorage(len(part), device="cpu")
    if part:
        _memory_at(storage.data_ptr(), len(part))[:] = part
    return storage
