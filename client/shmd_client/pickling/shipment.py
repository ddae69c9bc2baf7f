"""The tickets by which a pickle refers to segments, from the sender's end to the receiver's."""

import contextvars
import weakref
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

from shmd_client.link.link import Link, link_to
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_protos.address import Address
from shmd_protos.errors import NotFound, ShmdError

P = ParamSpec("P")
T = TypeVar("T")


class Ticket(NamedTuple):
    # The sender's way to the daemon, as `route_of` gives it.
    route: tuple[str, bool]
    segment_id: int
    id: str
    readonly: bool


def route_of(link: Link) -> tuple[str, bool]:
    """What a pickle has in place of a link."""
    return link.address.location, link.may_start


def link_by(route: tuple[str, bool]) -> Link:
    return link_to(Address(route[0]), route[1])


class Shipment:
    """The tickets of one message. With a `carrier` they end with it, not ten minutes after us."""

    def __init__(self, carrier: SegmentMapping | None = None) -> None:
        self.carrier = carrier
        self.tickets: list[Ticket] = []

    def lend(self, mapping: SegmentMapping) -> Ticket:
        carrier = self.carrier_of(mapping)
        if carrier and carrier.forgotten:
            raise NotFound(
                "the queue or loader that was to carry this belonged to a daemon that has been "
                "replaced. Open the queue again with client.queue(), or make a new loader."
            )
        parent = carrier.segment.id if carrier and carrier.daemon_id == mapping.daemon_id else 0
        mapping.finish()
        made = segments.lend(mapping, parent)
        ticket = Ticket(route_of(mapping.link), mapping.segment.id, made, mapping.readonly)
        self.tickets.append(ticket)
        return ticket

    def carrier_of(self, mapping: SegmentMapping) -> SegmentMapping | None:
        return self.carrier

    def abandon(self, since: int = 0) -> None:
        """For a message that will not be sent. Its tickets would last as long as we do."""
        while len(self.tickets) > since:
            link_by(self.tickets[-1].route).abandon(self.tickets[-1].id)
            self.tickets.pop()

    def run(self, work: Callable[P, T], *args: P.args, **keywords: P.kwargs) -> T:
        """Makes this the `current` one meanwhile, and abandons what `work` has lent if it fails.

        That is not done at a Ctrl-C, which may have come just after the message left.
        """
        before, token = len(self.tickets), in_progress.set(self)
        try:
            return work(*args, **keywords)
        except Exception:
            self.abandon(before)
            raise
        finally:
            in_progress.reset(token)


in_progress = contextvars.ContextVar[Shipment]("shipment")
# By the sender's mapping, so that all that comes from one shares one here, and no other load does.
_received = weakref.WeakValueDictionary[tuple[int, str], SegmentMapping]()
# Those that a second message has come over, and for each the one that is used where it has changed.
_reused = weakref.WeakSet[SegmentMapping]()
_replacements = weakref.WeakValueDictionary[str, SegmentMapping]()
_held_early = weakref.WeakValueDictionary[str, SegmentMapping]()


def current() -> Shipment:
    """For code that a pickler calls, and that cannot be handed a shipment."""
    return in_progress.get(None) or Shipment()


def receive(ticket: Ticket) -> SegmentMapping:
    """End a ticket, and map its segment."""
    return _held_early.pop(ticket.id, None) or _map(ticket, ticket.id)


def hold(ticket: Ticket) -> SegmentMapping:
    """Map a ticket's segment, and leave the ticket to the caller to end.

    `receive` then makes no call, for as long as the caller keeps the result.
    """
    mapping = _held_early[ticket.id] = _map(ticket, "")
    return mapping


def as_sent(mapping: SegmentMapping, start: int, stop: int) -> SegmentMapping:
    """The mapping, or another if this process has written to it between these offsets."""
    if mapping not in _reused:
        return mapping
    for found in (mapping, _replacements.get(mapping.label)):
        if found and not has_changed(found, found.address + start, found.address + stop):
            return found
    fresh = segments.redeem(mapping.link, mapping.segment.id, "", readonly=True)
    _replacements[mapping.label] = fresh
    return fresh


def has_changed(mapping: SegmentMapping, start: int, stop: int) -> bool:
    """Whether this process has private writes between two addresses."""
    try:
        return mapping.written(start, stop) > 0
    except ShmdError:
        return True  # the kernel does not say, and a copy is right either way


def _map(ticket: Ticket, to_end: str) -> SegmentMapping:
    link = link_by(ticket.route)
    if daemon_id := segments.daemon_of(ticket.id):
        link = link.to_daemon(daemon_id)
    origin = ticket.segment_id, ticket.id.rpartition(".")[0]
    known = _received.get(origin) if ticket.readonly else None
    mapping = segments.redeem(
        link, ticket.segment_id, to_end, ticket.readonly, known, daemon_id=daemon_id
    )
    if known:
        _reused.add(known)
    if not mapping.reusable and not mapping.segment.generation:
        _received[origin] = mapping
    return mapping
