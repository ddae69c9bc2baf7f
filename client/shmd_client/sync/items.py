"""Turns an object into a queue's message, and back.

A message is a pickle and the bytes of the ordinary tensors in it. One too large for a ring moves to
a segment of its own, and a ticket for that travels instead. A list of the tickets follows the
pickle, where `pickle.loads` does not look.
"""

from __future__ import annotations

import contextlib
import math
import pickle
import struct
from typing import TYPE_CHECKING, Any, NamedTuple

from shmd_client.link.link import Link
from shmd_client.memory import arguments, segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.pickling import layout, rebuild
from shmd_client.pickling.by_value import Call
from shmd_client.pickling.pack import Packer
from shmd_client.pickling.references import Sender
from shmd_client.pickling.shipment import Shipment, Ticket, hold, in_progress, route_of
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
_SMALL_PICKLE = 4096
# Ends a message whose pickle names `rebuild`: the length of its list of tickets, and its format. A
# getter that does not know the format leaves the item in the queue. Format 1 had other names.
_END, _FORMAT = struct.Struct("<IB"), 2
_REBUILD = rebuild.__name__.encode()


class Encoder(Sender):
    """Reused, because making a pickler takes longer than pickling a small object.

    Ordinary tensors are copied. torch's own way would tie them to this process and to /dev/shm.
    """

    # Python is slow to search a pickler's dict. Slots save a twelfth of a small put's time.
    __slots__ = ("_snapshots", "packed", "reusable", "shipment")

    keeps_attributes, drops_gaps, snapshot_bytes = False, True, math.inf
    # Each tensor arrives in a storage of its own.
    family = staticmethod(id)

    def __init__(self) -> None:
        super().__init__(Shipment())
        # A large pickle leaves a large memo, which every later one would have to clear. And the
        # tickets of a message that has been sent are the queue's, so no later one may abandon them.
        self.reusable = True

    def encode(self, item: object, carrier: SegmentMapping, what: str) -> list[Any]:
        """The message's parts. If it is then not sent, call `abandon`."""
        shipment = self.shipment
        # As `Sender.pack` does, whose calls would add a sixth to a small put's time.
        shipment.carrier, token = carrier, in_progress.set(shipment)
        try:
            packed = Packer.pack(self, item, what)
            parts: list[Any] = [b"".join(packed.chunks)]
            self.reusable = len(parts[0]) < _SMALL_PICKLE
            if packed.spans or not self.reusable:
                parts += [(span.start, len(span), (span, packed.owners)) for span in packed.spans]
                if size_of(parts) > MAX_MESSAGE:
                    parts = [self._through_a_segment(carrier.link)]
            if packed.owners and (shipment.tickets or _REBUILD in parts[0]):
                self.reusable &= not (tickets := shipment.tickets)
                ours = [t for t in tickets if segments.daemon_of(t.id) == carrier.daemon_id]
                listed = pickle.dumps([ticket[1:] for ticket in ours])
                parts[0] += listed + _END.pack(len(listed), _FORMAT)
            return parts
        finally:
            in_progress.reset(token)
            shipment.carrier = None
            self.reset()

    def abandon(self) -> None:
        self.shipment.abandon()

    def tensor(self, tensor: torch.Tensor) -> Any:
        shared = self.mapping_at(tensor.untyped_storage().data_ptr())
        if shared or not (tensor.numel() and (tensor.is_cpu or tensor.is_cuda)):
            return super().tensor(tensor)
        if tensor.is_cpu:
            return Packer.tensor(self, tensor)
        assert self.shipment.carrier
        spec = arguments.tensor_spec(tensor.shape, tensor.dtype, tensor.device)
        copy = segments.allocate(self.shipment.carrier.link, spec).tensor().copy_(tensor.detach())
        return super().tensor(copy.requires_grad_(tensor.requires_grad))

    def _through_a_segment(self, link: Link) -> bytes:
        arrangement = layout.arrange(self.packed)
        spec = pb.Spec(kind="message", pool="cpu", nbytes=arrangement.size)
        arrangement.write(mapping := segments.allocate(link, spec, recycle=True))
        self.reset()
        return self.pack(Call(rebuild.laid_out, (mapping,))).structure()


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
    if version > _FORMAT:
        raise Mismatch(
            f"the queue's next item has format {version}, and this process knows formats up to "
            f"{_FORMAT}. Get it with the release of shmd that put it."
        )
    listed = pickle.loads(message[-_END.size - length : -_END.size])
    carried = [Ticket(route_of(link), *fields) for fields in listed]
    try:
        # Before any ticket ends: a stopped daemon still carries out the call that we gave up on.
        mappings = [hold(ticket) for ticket in carried]
    except DaemonUnavailable:
        raise
    except ShmdError as error:
        for ticket in carried:
            link.abandon(ticket.id)
        if resumed and isinstance(error, NotFound):
            return Redeemed([], [], lost=True)
        return Redeemed([], [error.with_traceback(None)])
    # A gevent Timeout from here on would leave the item in the queue without its memory.
    with greenlets.without_switching(_ANSWER_SECONDS) if greenlets.present() else _AS_USUAL:
        for index, (ticket, mapping) in enumerate(zip(carried, mappings, strict=True)):
            try:
                segments.redeem(link, ticket.segment_id, ticket.id, ticket.readonly, mapping)
            except ShmdError:  # the item is ours all the same
                for rest in carried[index:]:
                    link.abandon(rest.id, at_once=False)
                break
    return Redeemed(mappings, [])


def size_of(parts: list[Any]) -> int:
    """In a ring, as queue.c lays it out."""
    return 8 + 8 * len(parts) + len(parts[0]) + sum(part[1] for part in parts[1:])
