"""Gets segments from the daemon and maps them."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from shmd_client import torch_glue
from shmd_client.link import listing, marks
from shmd_client.link.link import Link, ignore_reply, new_id
from shmd_client.link.sockets import Descriptor
from shmd_client.memory import backing, evicting
from shmd_client.memory.cpu import CpuMapping
from shmd_client.memory.mapping import SegmentMapping, mapped, register
from shmd_client.process import no_fork, threads
from shmd_protos.errors import (
    DaemonUnavailable,
    InvalidRequest,
    LimitReached,
    NotFound,
    Timeout,
    with_remedy,
)
from shmd_protos.labels import creator_of
from shmd_protos.system import confinement
from shmd_protos.units import format_duration
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb

log = logging.getLogger("shmd")

REMINDER_SECONDS = 60.0

# Up to this size, a name with nothing to fill in is published before its creator has backed it,
# which saves a call. Whoever touches a page first pays for it, and so little cannot matter.
_SMALL_BYTES = 64 << 10

Prepare = Callable[[SegmentMapping, int], None]


@dataclass(eq=False, slots=True)
class _Creation:
    """A request that may get a claim, for as long as the call that made it runs.

    A signal handler, a finalizer or the `init` may ask for the same name, and must not wait for
    this call, which cannot go on until they return.
    """

    # The process, the thread, the name and the variant.
    key: tuple[int, int, str, str]
    link: Link
    claim: str
    # Until the user's code begins to fill the name, a later request can take this one's place.
    can_give_way: bool
    gave_way: bool = False
    # What that request got. It is held so that this one finds the name there.
    successor: SegmentMapping | None = None
    # Once it is filled, a later request can publish it.
    publication: pb.PublishRequest | None = None
    published: bool = False


_creations: set[_Creation] = set()


class _Received(NamedTuple):
    mapping: SegmentMapping | None
    claimed: bool
    # The segment's file, if it is up to this process to prepare the memory.
    unbacked: Descriptor | None


def obtain(
    link: Link,
    request: pb.AcquireRequest,
    *,
    readonly: bool = False,
    init: Callable[[SegmentMapping], object] | None = None,
    build: Callable[[], SegmentMapping] | None = None,
) -> SegmentMapping:
    """Get a name's segment. If this process turns out to be its creator, fill and publish it.

    With `spec.nbytes` set, `init` gets the new memory. Without, `build` returns a segment from
    `allocate`. If either raises, the name is free again.
    """
    key = (os.getpid(), threads.caller(), request.name, request.variant)
    interrupted = _interrupted(link, key) if _creations and not request.parent else []
    for earlier in interrupted:
        if earlier.publication and not (earlier.published or earlier.gave_way):
            earlier.link.publish(earlier.publication)
            earlier.published = True
    # Either socket gets a name that is ready, but Open is the quicker, and a wasted trip if it is
    # absent. A process that has just had to create one name will likely have to create the next.
    if interrupted or not (link.expects_absent and request.create and request.spec.pool == "cpu"):
        # Filled in place, here and below: keywords and nested messages cost several times as much.
        ready = wire.DescriptorRequest()
        ready.open.acquire.CopyFrom(request)
        ready.open.readonly = readonly
        use = functools.partial(_map_unless_held, link, request, readonly)
        if mapping := link.exchange(ready, use, timeout=request.wait):
            return _opened(mapping)
    for earlier in interrupted:
        _take_over(earlier, request)
    mine = _Creation(key, link, new_id(), can_give_way=True)
    if not (mapping := _submit(mine, request, readonly, init, build)):
        # Only once, or a handler that runs often and removes the name could starve this call.
        again = _Creation(key, link, new_id(), can_give_way=False)
        mapping = _submit(again, request, readonly, init, build)
    assert mapping
    for earlier in interrupted:
        earlier.successor = mapping
    return mapping


def _interrupted(link: Link, key: tuple[int, int, str, str]) -> list[_Creation]:
    same_name = [creation for creation in _creations.copy() if creation.key == key]
    # Two paths may lead to one daemon.
    return [c for c in same_name if c.link is link or c.link.daemon_id == link.presence.daemon_id]


def _take_over(earlier: _Creation, request: pb.AcquireRequest) -> None:
    """Get an interrupted call out of the way of `request`, or raise."""
    if earlier.published:
        return
    if not (earlier.gave_way or (earlier.can_give_way and request.create)):
        raise InvalidRequest(
            f'"{request.name}" is being created by this very thread, so a wait for it would never '
            "end. It is asked for by its own init or build, or by a signal handler or finalizer "
            "that interrupted the call. Ask once that call has returned."
        )
    earlier.gave_way = True
    earlier.link.abandon(earlier.claim)


def _submit(
    creation: _Creation,
    request: pb.AcquireRequest,
    readonly: bool,
    init: Callable[[SegmentMapping], object] | None,
    build: Callable[[], SegmentMapping] | None,
) -> SegmentMapping | None:
    """None if it gave way to a later request."""
    link, creating = creation.link, request.create and request.spec.pool == "cpu"
    check = functools.partial(marks.check, link, request, readonly)
    check()
    submission = pb.Submission(acquire=request, readonly=readonly)
    submission.acquire.request_id = creation.claim
    # With a `keep`, the name would outlast a failure to map it.
    submission.acquire.zeros = zeros = (
        creating
        and not (init or build or readonly or request.keep)
        and request.spec.nbytes <= _SMALL_BYTES
    )
    reminder = _Reminder(link, request.name)

    # The request is sent again to whichever daemon comes next, so both of these check once more.
    def remind() -> None:
        check()
        reminder()

    def receive(reply: wire.DescriptorReply, descriptors: list[int]) -> _Received:
        check()
        return _receive(link, readonly, zeros, reply, descriptors)

    try:
        if request.create:
            _creations.add(creation)
        with (
            _abandoned_on_failure(link, creation.claim, request.wait),
            contextlib.ExitStack() as room,
        ):
            send = functools.partial(link.submit, submission, receive, remind)
            try:
                received = evicting.submit(link, submission, send, room)
            except (InvalidRequest, NotFound):
                if creation.gave_way:
                    return None
                raise
            if creating:
                link.expects_absent = received.claimed or received.unbacked is not None
            if not received.claimed:
                return _prepared(received)
            filled = None if build else _prepared(received)
            room.close()
            mapping = _fill(creation, request, filled, readonly, init, build)
            if mapping:
                mapping.segment.name = request.name
            else:
                link.abandon(creation.claim)  # again, as the daemon's memory of that is short
            return mapping
    finally:
        _creations.discard(creation)


def _fill(
    creation: _Creation,
    request: pb.AcquireRequest,
    filled: SegmentMapping | None,
    readonly: bool,
    init: Callable[[SegmentMapping], object] | None,
    build: Callable[[], SegmentMapping] | None,
) -> SegmentMapping | None:
    """Fill and publish a name that was claimed. None if it gave way before it began."""
    link, claimed_at = creation.link, creation.link.daemon_id
    if init or build:
        creation.can_give_way = False
    if creation.gave_way:
        return None
    if build:
        filled = build()
    assert filled
    if init:
        init(filled)
    if init or build:
        filled.finish()
    # Before publishing, so that nobody can see the name and then see it vanish.
    mapping = filled
    if readonly:
        mapping = redeem(link, filled.segment.id, "", readonly, daemon_id=filled.daemon_id)
    if not mapping.segment.name:  # as with all that `build` returns
        filled.mark = mapping.mark = marks.take(link, request.name, mapping.segment.spec, readonly)
    creation.publication = pb.PublishRequest(
        request_id=new_id(), segment=filled.segment.id, claim=creation.claim
    )
    try:
        if not creation.gave_way:
            link.publish(creation.publication)
    except NotFound:
        if not creation.published:
            _raise_if_lost(link, claimed_at, f'The claim to "{request.name}"')
            raise
    return None if creation.gave_way else mapping


def allocate(
    link: Link,
    spec: pb.Spec,
    *,
    recycle: bool = False,
    prepare: Prepare | None = None,
    parent: int = 0,
    generation: int = 0,
) -> SegmentMapping:
    """A segment with no name, all zeros. With `recycle` it may hold this process's old data.

    `prepare` gets the mapping and its descriptor, and takes the place of `SegmentMapping.prepare`.
    For a segment that is to be published under `parent`, what that would raise is raised before
    anything is evicted.
    """
    receive = functools.partial(_receive, link, False, True)
    if recycle:
        received = link.exchange(wire.DescriptorRequest(reuse=wire.Reuse(spec=spec)), receive)
        if received.mapping:
            return _prepared(received, prepare)
    submission = pb.Submission()
    request = submission.allocate
    request.request_id, request.recycle = new_id(), recycle
    request.parent, request.generation = parent, generation
    request.spec.CopyFrom(spec)
    send = functools.partial(link.submit, submission, receive)
    with _abandoned_on_failure(link, request.request_id), contextlib.ExitStack() as room:
        # A `prepare` moves memory that this process has already, and needs no room for all of it.
        return _prepared(
            send() if prepare else evicting.submit(link, submission, send, room), prepare
        )


@contextlib.contextmanager
def allocate_in_stages(
    link: Link, spec: pb.Spec
) -> Iterator[tuple[SegmentMapping, Callable[[int], None]]]:
    """As `allocate`, but a CPU's memory is only set aside, so that filling it can begin at once.

    Call the function that comes with it before writing up to an offset.
    """
    submission = pb.Submission(allocate=pb.AllocateRequest(request_id=new_id(), spec=spec))
    send = functools.partial(
        link.submit, submission, functools.partial(_receive, link, False, True)
    )
    with contextlib.ExitStack() as room:
        with _abandoned_on_failure(link, submission.allocate.request_id):
            received = evicting.submit(link, submission, send, room)
            if received.unbacked and spec.pool == "cpu":
                file = room.enter_context(contextlib.closing(received.unbacked))
                mapping = _opened(received.mapping)
                stages = backing.in_stages(link, file.number, mapping.address, mapping.size, "")
                back_to = room.enter_context(stages)
            else:
                mapping, back_to = _prepared(received), lambda stop: None
        yield mapping, back_to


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
    mapping = known or mapped(segment_id, readonly)
    request = wire.DescriptorRequest()
    call = request.redeem
    call.segment, call.ticket = segment_id, ticket
    call.readonly, call.mapped = readonly, mapping is not None
    try:
        if mapping is None:
            return _opened(link.exchange(request, functools.partial(_map, link, readonly)))
        if ticket:
            link.exchange(request, ignore_reply)
    except NotFound:
        _raise_if_lost(link, daemon_id or daemon_of(ticket) or last_seen, f"Segment {segment_id:x}")
        raise
    return mapping


def lend(mapping: SegmentMapping, parent: int = 0) -> str:
    """A ticket for another process. It ends with the segment `parent`, if one is given."""
    request = wire.DescriptorRequest()
    # It names its daemon, in a place where a receiver of an earlier release does not mind.
    call, ticket = request.lend, f"{new_id()}@{mapping.daemon_id or 0:x}"
    if not mapping.reusable:
        ticket = f"{mapping.label}.{ticket}"
    call.segment, call.ticket, call.parent = mapping.segment.id, ticket, parent
    with _abandoned_on_failure(mapping.link, ticket):
        try:
            mapping.link.exchange(request, ignore_reply)
        except NotFound:
            name, kind = mapping.segment.name, mapping.segment.spec.kind
            _raise_if_lost(mapping.link, mapping.daemon_id, f'"{name}"' if name else f"This {kind}")
            raise
        return ticket


def link_for(ticket: str, senders: Link) -> Link:
    """This process's way to the daemon that has the ticket, whatever path its sender used."""
    return senders.to_daemon(daemon_id) if (daemon_id := daemon_of(ticket)) else senders


def daemon_of(ticket: str) -> int:
    """The id of the daemon that gave the ticket, or 0 if the ticket does not say."""
    return int(ticket.partition("@")[2] or "0", 16)


def _raise_if_lost(link: Link, daemon_id: int | None, subject: str) -> None:
    """For a NotFound. A daemon knows of no other, and takes whatever it lacks to have ended."""
    if daemon_id and daemon_id != link.daemon_id:
        raise with_remedy(
            NotFound,
            f"{subject} belongs to a daemon that has been lost and replaced, or that this process "
            f"cannot reach: the one at {link.address} has never had it",
            "Its holders keep their memory, but cannot pass it on. Create or share it again.",
        ) from None


def _map_unless_held(
    link: Link,
    request: pb.AcquireRequest,
    readonly: bool,
    reply: wire.DescriptorReply,
    descriptors: list[int],
) -> SegmentMapping | None:
    """It checks only now, since the call may be what finds that the daemon has been replaced."""
    marks.check(link, request, readonly)
    return _map(link, readonly, reply, descriptors)


def _map(
    link: Link, readonly: bool, reply: wire.DescriptorReply, descriptors: list[int]
) -> SegmentMapping | None:
    """Runs under `no_fork`, so what is slow is left to `_opened`."""
    if not descriptors:
        return None
    segment = reply.segment
    if mapping := mapped(segment.id, readonly):
        return mapping
    spec, name = segment.spec, segment.name
    mark = marks.take(link, name, spec, readonly, descriptors[0]) if name else None
    if spec.pool == "cpu":
        mapping = CpuMapping(link, segment, readonly, descriptors[0])
        register(mapping)
    else:
        torch_glue.require()
        from shmd_client.memory.cuda.mapping import CudaMapping

        mapping = CudaMapping(link, segment, readonly, descriptors)
    mapping.mark = mark
    return mapping


def _opened(mapping: SegmentMapping | None) -> SegmentMapping:
    assert mapping
    if mapping.address:
        return mapping
    mapping.open()
    with no_fork:
        if rival := mapped(mapping.segment.id, mapping.readonly):
            return rival  # another thread's, opened meanwhile
        register(mapping)
    return mapping


def _receive(
    link: Link, readonly: bool, new: bool, reply: wire.DescriptorReply, descriptors: list[int]
) -> _Received:
    """Runs under `no_fork`. `new` says that the memory may be new even without a claim."""
    evicting.check(reply)
    mapping = _map(link, readonly and not reply.claimed, reply, descriptors)
    # Cached pages are backed already, unless that failed or was interrupted for their last segment.
    unbacked = (
        mapping
        and (new or reply.claimed)
        and os.fstat(descriptors[0]).st_blocks * 512 < reply.segment.size
    )
    return _Received(mapping, reply.claimed, Descriptor(descriptors[0]) if unbacked else None)


def _prepared(received: _Received, prepare: Prepare | None = None) -> SegmentMapping:
    if received.unbacked is None:
        return _opened(received.mapping)
    with contextlib.closing(received.unbacked) as descriptor:
        mapping = _opened(received.mapping)
        (prepare or type(mapping).prepare)(mapping, descriptor.number)
    return mapping


@contextlib.contextmanager
def _abandoned_on_failure(link: Link, request_id: str, timeout: float = 0.0) -> Iterator[None]:
    """Whatever interrupts the block, Ctrl-C included, leave no claim or ticket behind."""
    # Outside the block, so that calls that keep failing do not make that list ever longer.
    link.report_abandoned(timeout)
    try:
        yield
    except BaseException as error:
        answers = marks.is_refusal(error) or not isinstance(error, DaemonUnavailable)
        link.abandon(request_id, at_once=answers)
        if isinstance(error, NotFound | Timeout):
            confinement.mention_setuid(error)
        raise


class _Reminder:
    """Logs what a long wait is for."""

    def __init__(self, link: Link, name: str) -> None:
        self._link, self._name = link, name
        self._since = self._last = time.monotonic()

    def __call__(self) -> None:
        if (now := time.monotonic()) - self._last < REMINDER_SECONDS:
            return
        self._last, name = now, self._name
        with contextlib.suppress(LimitReached):  # this call takes another connection
            filling = (e.segment for e in listing.entries(self._link, name) if e.state == "filling")
            creators = [creator_of(segment) for segment in filling if segment.name == name]
            whom = f"{creators[0]} to fill it" if creators else "another process to publish it"
            log.warning('"%s": waited %s for %s', name, format_duration(now - self._since), whom)
