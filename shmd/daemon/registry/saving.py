"""The registry as journal entries, which the keeper holds, and back."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import cast

from shmd.daemon.registry.registry import Registry
from shmd.daemon.registry.state import (
    Claim,
    Client,
    Durable,
    Reason,
    Receipt,
    Segment,
    Ticket,
    User,
)
from shmd_protos.labels import creator_of
from shmd_protos.v1 import records_pb2 as saved

FORMAT = 1


def key_of(thing: Durable) -> bytes:
    match thing:
        case User():
            return f"user {thing.uid}".encode()
        case Client():
            return f"client {thing.key}".encode()
        case Segment():
            return f"segment {thing.id}".encode()
        case Claim():
            return f"claim {thing.client.key} {thing.id}".encode()
        case Ticket():
            return f"ticket {thing.segment.id} {thing.id}".encode()
        case Receipt():
            return f"receipt {thing.client.key} {thing.id}".encode()


def encode(thing: Durable) -> bytes:
    entry = saved.Record(format=FORMAT)
    match thing:
        case User():
            entry.uid = thing.uid
            entry.presence.SetInParent()
        case Client():
            entry.uid = thing.user.uid
            entry.client.key, entry.client.token = thing.key, thing.token
            entry.client.said_goodbye = thing.said_goodbye
            entry.client.description = thing.user.descriptions.get(thing.key, "")
        case Segment():
            entry.uid = thing.user.uid
            segment = entry.segment
            thing.describe(segment.segment)
            segment.variant, segment.copy, segment.keep = thing.variant, thing.copy, thing.keep
            segment.parent, segment.unnamed = _id(thing.parent), thing.unnamed or ""
            segment.creator, segment.unevictable = thing.creator, thing.unevictable
            if thing.stands_for:
                segment.stands_for = thing.stands_for.id
            if thing.cgroups:
                segment.cgroups.extend(thing.cgroups)
            if thing.idle_since is not None:
                segment.idle_since = thing.idle_since
            if thing.condemned:
                segment.condemned = thing.condemned
                segment.condemned_with.extend(thing.condemned_with)
        case Claim():
            claim = entry.claim
            claim.id, claim.client, claim.keep = thing.id, thing.client.key, thing.keep
            claim.name, claim.variant, claim.segment = thing.name, thing.variant, _id(thing.segment)
            claim.copy = thing.copy
            claim.spec.CopyFrom(thing.spec)
        case Ticket():
            ticket = entry.ticket
            ticket.id, ticket.segment, ticket.lent = thing.id, thing.segment.id, thing.lent
            match thing.bound:
                case Client():
                    ticket.client = thing.bound.key
                case Segment():
                    ticket.parent = thing.bound.id
                case _:
                    ticket.expires = thing.bound
        case Receipt():
            receipt = entry.receipt
            receipt.id, receipt.client, receipt.result = thing.id, thing.client.key, thing.result
    return entry.SerializeToString()


def restore(
    registry: Registry,
    stored: Iterable[saved.Record],
    leases_on: Callable[[Segment], set[int]],
    now: float,
) -> None:
    """Fill a registry that has only the pools, which must be all that the entries name.

    `leases_on` is called for every segment. What was condemned, or has lost its last holder since,
    is freed.
    """
    by_kind = defaultdict(list)
    for entry in stored:
        by_kind[entry.WhichOneof("body")].append(entry)
    clients, segments = registry.clients, registry.segments
    for entry in by_kind["client"]:
        client, user = entry.client, registry.user(entry.uid)
        restored = Client(client.key, client.token, user, client.said_goodbye)
        registry.add_client(restored, client.description)
    # A parent has generation 0, so it comes before its generations, and they come oldest first.
    in_order = sorted(by_kind["segment"], key=lambda r: r.segment.segment.generation)
    for entry in sorted(in_order, key=lambda r: bool(r.segment.stands_for)):
        _restore_segment(registry, entry)
    for claim in (entry.claim for entry in by_kind["claim"]):
        owner, filled = clients[claim.client], segments.get(claim.segment)
        wanted = claim.name, claim.variant, claim.spec, claim.keep
        registry.add_claim(Claim(claim.id, owner, *wanted, filled, claim.copy))
    idle = [segment for segment in segments.values() if segment.idle_since is not None]
    for segment in sorted(idle, key=lambda segment: segment.idle_since or 0.0):
        segment.pool.idle[segment] = None
    for ticket in (entry.ticket for entry in by_kind["ticket"]):
        bound = clients.get(ticket.client) or segments.get(ticket.parent) or ticket.expires
        registry.add_ticket(Ticket(ticket.id, segments[ticket.segment], bound, ticket.lent))
    for receipt in (entry.receipt for entry in by_kind["receipt"]):
        registry.add_receipt(Receipt(receipt.id, clients[receipt.client], receipt.result))
    registry.effects.changed.clear()
    holders = {segment: leases_on(segment) for segment in segments.values()}
    for record in (entry.segment for entry in by_kind["segment"]):
        if record.condemned:
            listed = map(segments.get, (record.segment.id, *record.condemned_with))
            ending = [segment for segment in listed if segment and not segment.condemned]
            registry.condemn(ending, now, cast(Reason, record.condemned))
    for segment, keys in holders.items():
        for key in () if segment.condemned else keys:
            registry.add_lease(segment, key)
    registry.settle(list(segments.values()), now, "released")


def _restore_segment(registry: Registry, entry: saved.Record) -> None:
    stored, message = entry.segment, entry.segment.segment
    segment = Segment(
        message.id,
        registry.user(entry.uid),
        registry.pools[message.spec.pool],
        message.spec,
        0 if stored.stands_for else message.charged or message.size,
        stored.creator or message.creator_pid,
        creator_of(message),
        name=message.name,
        variant=stored.variant,
        copy=stored.copy,
        unnamed=cast(Reason, stored.unnamed) or None,
        keep=stored.keep,
        idle_since=stored.idle_since if stored.HasField("idle_since") else None,
        parent=registry.segments.get(stored.parent),
        generation=message.generation,
        cgroups=tuple(stored.cgroups),
        unevictable=stored.unevictable,
        stands_for=registry.segments.get(stored.stands_for),
    )
    registry.add_segment(segment)
    if segment.parent:
        segment.parent.generations[segment.generation] = segment
    elif segment.name and not segment.unnamed:
        # If it is still being filled, its claim takes the name back.
        registry.bind(segment.user, segment)


def _id(segment: Segment | None) -> int:
    return segment.id if segment else 0
