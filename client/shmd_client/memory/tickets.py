"""Passes a segment to another process. A ticket keeps the segment alive on the way.

A ticket reads "[LABEL.]ID@DAEMON". One that an early release stored has no "@DAEMON".
"""

import functools

from shmd_client.link.link import Link, new_id
from shmd_client.memory.mapping import SegmentMapping, mapped
from shmd_client.memory.receiving import abandoned_on_failure, receive
from shmd_protos.errors import NotFound, with_remedy


def lend(mapping: SegmentMapping, parent: int = 0) -> str:
    """A ticket for another process. It ends with the segment `parent`, if one is given."""
    link, segment, ticket = mapping.link, mapping.segment, f"{new_id()}@{mapping.daemon_id or 0:x}"
    if not mapping.reusable:
        ticket = f"{mapping.label}.{ticket}"
    with abandoned_on_failure(link, ticket):
        try:
            link.lend(segment.id, ticket, parent)
        except NotFound:
            subject = f'"{segment.name}"' if segment.name else f"This {segment.spec.kind}"
            raise_if_lost(link, mapping.daemon_id, subject)
            raise
        return ticket


def redeem(
    link: Link,
    segment_id: int,
    ticket: str,
    readonly: bool,
    known: SegmentMapping | None = None,
    *,
    daemon_id: int | None = None,
) -> SegmentMapping:
    """End the ticket and hold its segment. With no ticket, something else must be keeping it.

    `daemon_id` says whose segment it is, where no ticket does.
    """
    last_seen = link.daemon_id
    try:
        if not (mapping := known or mapped(segment_id, readonly)):
            use = functools.partial(receive, link, readonly)
            return link.redeem(segment_id, use, ticket, readonly).opened()
        if ticket:
            link.redeem_mapped(segment_id, ticket, readonly)
    except NotFound:
        raise_if_lost(link, daemon_id or daemon_of(ticket) or last_seen, f"Segment {segment_id:x}")
        raise
    return mapping


def link_for(ticket: str, senders: Link) -> Link:
    """This process's way to the daemon that has the ticket, whatever path its sender used."""
    return senders.to_daemon(daemon_id) if (daemon_id := daemon_of(ticket)) else senders


def daemon_of(ticket: str) -> int:
    """The id of the daemon that gave the ticket, or 0 if the ticket does not say."""
    return int(ticket.partition("@")[2] or "0", 16)


def raise_if_lost(link: Link, daemon_id: int | None, subject: str) -> None:
    """Explains a NotFound. A daemon knows of no other, and reports all that it lacks as ended."""
    if daemon_id and daemon_id != link.daemon_id:
        raise with_remedy(
            NotFound,
            f"{subject} belongs to a daemon that has been lost and replaced, or that this process "
            f"cannot reach: the one at {link.address} has never had it",
            "Its holders keep their memory, but cannot pass it on. Create or share it again.",
        ) from None
