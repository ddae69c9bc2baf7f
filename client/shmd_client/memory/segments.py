"""The three ways to get a segment: by its name, by a ticket, or new and with no name."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from shmd_client.link.link import Link, new_id
from shmd_client.memory import backing, receiving
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.memory.naming import REMINDER_SECONDS, obtain
from shmd_client.memory.receiving import Prepare, Received, abandoned_on_failure, receive
from shmd_client.memory.reservations import Reservation
from shmd_client.memory.tickets import daemon_of, lend, link_for, redeem
from shmd_protos.v1.shmd_pb2 import Spec

__all__ = ["REMINDER_SECONDS", "Prepare", "daemon_of", "lend", "link_for", "obtain", "redeem"]


def allocate(
    link: Link,
    spec: Spec,
    *,
    recycle: bool = False,
    prepare: Prepare | None = None,
    parent: int = 0,
    generation: int = 0,
) -> SegmentMapping:
    """A segment with no name, all zeros. With `recycle` it may hold this process's old data.

    For a segment that is to be published under `parent`, what that would raise is raised before
    anything is evicted.
    """
    with contextlib.closing(Reservation(link)) as room:
        use = functools.partial(receive, link, False, new=True)
        if not (recycle and (received := link.reuse(spec, use)).mapping):
            # A `prepare` moves memory that this process has already, and needs no room for it all.
            received = _request(link, spec, None if prepare else room, recycle, parent, generation)
        return received.prepared(room, prepare)


@contextlib.contextmanager
def allocate_in_stages(
    link: Link, spec: Spec
) -> Iterator[tuple[SegmentMapping, Callable[[int], None]]]:
    """As `allocate`, but a CPU's memory is only set aside, so that filling it can begin at once.

    Call the function that comes with it before writing up to an offset.
    """
    with contextlib.closing(Reservation(link)) as room:
        received = _request(link, spec, room)
        if received.unbacked and spec.pool == "cpu":
            with contextlib.closing(received.unbacked) as file:
                mapping = received.opened()
                yield mapping, backing.in_stages(room, file.number, mapping.address, mapping.size)
        else:
            yield received.prepared(room), lambda stop: None


def _request(
    link: Link,
    spec: Spec,
    room: Reservation | None,
    recycle: bool = False,
    parent: int = 0,
    generation: int = 0,
) -> Received:
    """With `room`, nothing is evicted until that holds enough for the new segment."""
    request_id, use = new_id(), functools.partial(receive, link, False, new=True)
    cgroups = receiving.cgroups_for(spec) if room else []
    send = functools.partial(
        link.allocate, spec, request_id, use, recycle=recycle, parent=parent, generation=generation
    )
    with abandoned_on_failure(link, request_id):
        received = send(ask_first=bool(room) and spec.pool == "cpu", cgroups=cgroups)
        if room and received.eviction:
            receiving.set_aside(room, received.eviction)
            received = send(cgroups=cgroups)
        return received
