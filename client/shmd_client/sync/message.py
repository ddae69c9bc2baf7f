"""Turns an object into a queue's message, and back.

A message is a pickle and the bytes of the ordinary tensors in it. One too large for a ring moves to
a segment of its own, and a ticket for that travels instead. A list of the tickets follows the
pickle, where `pickle.loads` does not look.
"""

from __future__ import annotations

import contextlib
import ctypes
import pickle
import struct
import types
from typing import TYPE_CHECKING, Any, NamedTuple

from shmd_client.adapters import tensors
from shmd_client.link.link import Link
from shmd_client.memory import arguments, segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.pickling.reducers import (
    ByReference,
    Ticket,
    abandon,
    carried_by,
    hold,
    mapping_of,
)
from shmd_client.pickling.walker import Call, Walker
from shmd_client.process import greenlets
from shmd_protos.errors import DaemonUnavailable, Mismatch, NotFound, ShmdError
from shmd_protos.v1 import shmd_pb2 as pb

if TYPE_CHECKING:
    import torch

# Around here, a second copy starts to cost more than a new segment.
MAX_MESSAGE = 4 << 20

# A daemon that is running answers within this, even on a busy node.
_ANSWER_SECONDS = 0.25
_AS_USUAL = contextlib.nullcontext()
_ALIGNMENT = 64
_SMALL_PICKLE = 4096
# Ends a message that has tickets: the length of their list, and the version of its format.
_END, _TICKETS_FORMAT = struct.Struct("<IB"), 1

# Takes a storage's place in the pickle, as an out-of-band buffer.
_PLACEHOLDER = pickle.PickleBuffer(bytearray())


class Encoder(ByReference):
    """Reused, because making a pickler takes longer than pickling a small object.

    Ordinary tensors are copied. torch's own way would tie them to this process and to /dev/shm.
    """

    keeps_attributes = False

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        file = types.SimpleNamespace(write=lambda chunk: self._chunks.append(self.steady(chunk)))
        self._walker = Walker(file, self, buffer_callback=lambda buffer: buffer is not _PLACEHOLDER)
        self._carrier: SegmentMapping | None = None
        self._carrying: contextlib.ExitStack | None = None
        self._storages: list[torch.UntypedStorage] = []
        # A large pickle leaves a large memo, which every later one would have to clear.
        self.reusable = True
        # Of the message being sent. Its sender empties this once they are the queue's.
        self.tickets: list[Ticket] = []

    def encode(self, item: object, carrier: SegmentMapping, what: str) -> list[Any]:
        """The message's parts. If it is then not sent, call `abandon`."""
        self._carrier = carrier
        try:
            self._walker.walk(item, what)
            parts: list[Any] = [self._joined() if self.tickets else b"".join(self._chunks)]
            self.reusable = len(parts[0]) < _SMALL_PICKLE
            if self._storages or not self.reusable:
                parts += self._storages
                if size_of(parts) > MAX_MESSAGE:
                    spilled = _spill(carrier.link, parts)
                    self._chunks.clear()
                    self._walker.clear_memo()
                    self._walker.walk(spilled, what)
                    return [self._joined()]
            return parts
        finally:
            self._carrier = None
            self._chunks.clear()
            self._walker.clear_memo()
            if self._carrying:
                self._storages, self.hooks_met = [], 0
                self.met.clear()
                self.code.forget()
                self._carrying.close()
                self._carrying = None

    def abandon(self) -> None:
        abandon(self.tickets)

    def _joined(self) -> bytes:
        assert self._carrier
        daemon_id = self._carrier.daemon_id
        listed = pickle.dumps([t[1:] for t in self.tickets if t.link.daemon_id == daemon_id])
        return b"".join((*self._chunks, listed, _END.pack(len(listed), _TICKETS_FORMAT)))

    def reduce(self, obj: Any) -> Any:
        if not self._carrying:  # only now, so that an item of numbers and strings pays nothing
            assert self._carrier
            self._carrying = contextlib.ExitStack()
            self.tickets = self._carrying.enter_context(carried_by(self._carrier))
        return super().reduce(obj)

    def tensor(self, tensor: torch.Tensor) -> Any:
        if mapping_of(tensor) or not (tensor.numel() and (tensor.is_cpu or tensor.is_cuda)):
            return super().tensor(tensor)
        source, flags = tensor.detach(), (tensor.requires_grad, False)
        if tensor.is_cuda:
            assert self._carrier
            spec = arguments.tensor_spec(tensor.shape, tensor.dtype, tensor.device)
            copy = segments.allocate(self._carrier.link, spec).tensor().copy_(source)
            return _restore, (copy, *flags)
        # What a hook gives may be overwritten by the next, or end with a temporary that owns it.
        if self.hooks_met or not source.is_contiguous() or source.is_conj() or source.is_neg():
            source = source.clone()  # dense, with its dimensions in the same order in memory
        storage, start = source.untyped_storage(), source.storage_offset() * source.itemsize
        if storage.nbytes() != source.nbytes:
            storage = storage[start : start + source.nbytes]
        self._storages.append(storage)
        layout = (str(source.dtype).removeprefix("torch."), tuple(source.shape), source.stride())
        return _rebuild, (_PLACEHOLDER, *layout, *flags)


class Redeemed(NamedTuple):
    mappings: list[SegmentMapping]
    # Why the item cannot be had, if that is for its getter to hear.
    errors: list[ShmdError]
    # An earlier getter was killed or interrupted halfway, and part of the item ended with it.
    lost: bool = False

    def is_whole(self) -> bool:
        if self.errors:
            raise self.errors.pop()
        return not self.lost


def redeem(link: Link, message: bytes, resumed: bool) -> Redeemed:
    """End a message's tickets, and hold their segments. If this raises, the item stays."""
    length, version = _END.unpack_from(message, -_END.size)
    if version != _TICKETS_FORMAT:
        raise Mismatch(
            f"the queue's next item lists its tickets in format {version}, and this process knows "
            f"format {_TICKETS_FORMAT}. Get it with the release of shmd that put it."
        )
    listed = pickle.loads(message[-_END.size - length : -_END.size])
    tickets = [Ticket(link, *fields) for fields in listed]
    try:
        # Before any ticket ends: a stopped daemon still carries out the call that we gave up on.
        mappings = [hold(ticket) for ticket in tickets]
    except DaemonUnavailable:
        raise
    except ShmdError as error:
        abandon(tickets)
        if resumed and isinstance(error, NotFound):
            return Redeemed([], [], lost=True)
        return Redeemed([], [error.with_traceback(None)])
    # A gevent Timeout from here on would leave the item in the queue without its memory.
    with greenlets.without_switching(_ANSWER_SECONDS) if greenlets.present() else _AS_USUAL:
        for index, (ticket, mapping) in enumerate(zip(tickets, mappings, strict=True)):
            try:
                segments.redeem(link, ticket.segment_id, ticket.id, ticket.readonly, mapping)
            except ShmdError:  # the item is ours all the same
                for rest in tickets[index:]:
                    link.abandon(rest.id, at_once=False)
                break
    return Redeemed(mappings, [])


def size_of(parts: list[Any]) -> int:
    """In a ring, as queue.c lays it out."""
    return 8 + 8 * len(parts) + len(parts[0]) + sum(part.nbytes() for part in parts[1:])


def _rebuild(storage: torch.UntypedStorage, *layout_and_flags: Any) -> torch.Tensor:
    return tensors.restore(tensors.view(storage, 0, *layout_and_flags[:3]), *layout_and_flags[3:])


def _restore(tensor: torch.Tensor, *flags: bool) -> torch.Tensor:
    return tensors.restore(tensor, *flags)


def _spill(link: Link, parts: list[Any]) -> Call:
    spans, end = [], 0
    for size in (len(parts[0]), *(part.nbytes() for part in parts[1:])):
        spans.append((end, size))
        end += size + -size % _ALIGNMENT
    mapping = segments.allocate(link, pb.Spec(kind="message", pool="cpu", nbytes=end), recycle=True)
    sources = (parts[0], *(part.data_ptr() for part in parts[1:]))
    for source, (offset, size) in zip(sources, spans, strict=True):
        ctypes.memmove(mapping.address + offset, source, size)
    return Call(_unspill, mapping, spans)


def _unspill(mapping: SegmentMapping, spans: list[tuple[int, int]]) -> Any:
    pickled = mapping.bytes(*spans[0]).data
    return pickle.loads(pickled, buffers=[mapping.storage(*span) for span in spans[1:]])
