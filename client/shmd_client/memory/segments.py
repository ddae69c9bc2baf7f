"""The three ways to get a segment: new and with no name, by a ticket, or by its name.

A ticket keeps a segment alive on its way to another process. It reads "[LABEL.]ID@DAEMON". One that
an early release stored has no "@DAEMON".
"""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shmd_client.link import marks
from shmd_client.link.link import Link, new_id
from shmd_client.memory import backing, receiving
from shmd_client.memory.mapping import SegmentMapping, mapped
from shmd_client.memory.receiving import Received, abandoned_on_failure, receive
from shmd_client.memory.reservations import Reservation
from shmd_client.process import threads
from shmd_client.process.clock import Deadline
from shmd_protos import errors
from shmd_protos.errors import InvalidRequest, LimitReached, NotFound, OutOfMemory, Timeout
from shmd_protos.labels import creator_of
from shmd_protos.units import format_duration
from shmd_protos.v1.descriptors_pb2 import DescriptorReply
from shmd_protos.v1.shmd_pb2 import AcquireRequest, AllocateRequest, Spec

log = logging.getLogger("shmd")

REMINDER_SECONDS = 60.0
# Up to this size, a name with nothing to fill in is published before its creator has backed it,
# which saves a call. Whoever touches a page first pays for it, and so little cannot matter.
_SMALL_BYTES = 64 << 10

# The calls that may create a name and have not returned, in any thread.
_creating: set["_Call"] = set()


def allocate(
    link: Link,
    spec: Spec,
    *,
    recycle: bool = False,
    prepare: receiving.Prepare | None = None,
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
            ask = AllocateRequest(spec=spec, recycle=recycle, parent=parent, generation=generation)
            # A `prepare` moves memory that this process has already, and needs no room for it all.
            received = _allocate(link, ask, None if prepare else room)
        return received.prepared(room, prepare)


@contextlib.contextmanager
def allocate_in_stages(
    link: Link, spec: Spec
) -> Iterator[tuple[SegmentMapping, Callable[[int], None]]]:
    """As `allocate`, but a CPU's memory is only set aside, so that filling it can begin at once.

    Call the function that comes with it before writing up to an offset.
    """
    with contextlib.closing(Reservation(link)) as room:
        received = _allocate(link, AllocateRequest(spec=spec), room)
        if received.unbacked and spec.pool == "cpu":
            with contextlib.closing(received.unbacked) as file:
                mapping = received.opened()
                yield mapping, backing.in_stages(room, file.number, mapping.address, mapping.size)
        else:
            yield received.prepared(room), lambda stop: None


def _allocate(link: Link, ask: AllocateRequest, room: Reservation | None) -> Received:
    """With `room`, nothing is evicted until that holds enough for the new segment."""
    use = functools.partial(receive, link, False, new=True)
    cgroups = receiving.cgroups_for(ask.spec) if room else []
    ask.request_id, ask.ask_first = new_id(), bool(room) and ask.spec.pool == "cpu"
    with abandoned_on_failure(link, ask.request_id):
        received = link.allocate(ask, use, cgroups)
        if room and received.eviction:
            receiving.set_aside(room, received.eviction)
            ask.ask_first = False
            received = link.allocate(ask, use, cgroups)
        return received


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
            _raise_if_lost(link, mapping.daemon_id, subject)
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
        _raise_if_lost(link, daemon_id or daemon_of(ticket) or last_seen, f"Segment {segment_id:x}")
        raise
    return mapping


def daemon_of(ticket: str) -> int:
    """The id of the daemon that gave the ticket, or 0 if the ticket does not say."""
    return int(ticket.partition("@")[2] or "0", 16)


def _raise_if_lost(link: Link, daemon_id: int | None, subject: str) -> None:
    """Explains a NotFound. A daemon knows of no other, and reports all that it lacks as ended."""
    if daemon_id and daemon_id != link.daemon_id:
        raise errors.with_remedy(
            NotFound,
            f"{subject} belongs to a daemon that has been lost and replaced, or that this process "
            f"cannot reach: the one at {link.address} has never had it",
            "Its holders keep their memory, but cannot pass it on. Create or share it again.",
        ) from None


def obtain(
    link: Link,
    request: AcquireRequest,
    *,
    readonly: bool = False,
    init: Callable[[SegmentMapping], object] | None = None,
    build: Callable[[], SegmentMapping] | None = None,
) -> SegmentMapping:
    """Get a name's segment. If this process turns out to be its creator, fill and publish it.

    With `spec.nbytes` set, `init` gets the new memory. Without, `build` returns a segment from
    `allocate`. If either raises, the name is free again. If the request has an id, another thread
    can end the wait by abandoning that.
    """
    interrupted = []
    if _creating and not request.parent:
        interrupted = [call for call in _creating.copy() if call.is_for(link, request)]
    for earlier in interrupted:
        if earlier.publish and not (earlier.published or earlier.gave_way):
            earlier.publish()
            earlier.published = True
    # Either socket gets a name that is ready, but Open is the quicker, and a wasted trip if it is
    # absent. A process that has just had to create one name will likely have to create the next.
    if interrupted or not (link.expects_absent and request.create and request.spec.pool == "cpu"):
        use = functools.partial(_receive, link, request, readonly, False)
        if (received := link.open(request, readonly, use)).mapping:
            return received.opened()
    for earlier in interrupted:
        earlier.give_way_to(request)
    call = functools.partial(_Call, _key_of(request), link, request, readonly, init, build)
    # It gives way only once, or a handler that runs often and removes the name could starve it.
    first = call(request.request_id or new_id(), can_give_way=True)
    mapping = first.run() or call(new_id(), can_give_way=False).run()
    assert mapping
    for earlier in interrupted:
        earlier.successor = mapping
    return mapping


def _key_of(request: AcquireRequest) -> tuple[int, int, str, str]:
    """Who is asking, and for what."""
    return os.getpid(), threads.caller(), request.name, request.variant


def _receive(
    link: Link,
    request: AcquireRequest,
    readonly: bool,
    new: bool,
    reply: DescriptorReply,
    descriptors: list[int],
) -> Received:
    # The check waits for the reply, since this call may be what finds the daemon replaced.
    marks.check(link, request, readonly)
    return receive(link, readonly, reply, descriptors, new)


@dataclass(eq=False, slots=True)
class _Call:
    """One Acquire, which may get a claim to the name and must then fill and publish it.

    A signal handler, a finalizer or the `init` may ask for the same name, and must not wait for
    this call, which cannot go on until they return. So they take its place, or publish for it.
    """

    key: tuple[int, int, str, str]
    link: Link
    request: AcquireRequest
    readonly: bool
    init: Callable[[SegmentMapping], object] | None
    build: Callable[[], SegmentMapping] | None
    claim: str
    # Until the user's code begins to fill the name, a later call can take this one's place.
    can_give_way: bool
    gave_way: bool = False
    # What that call got. It is held so that this one finds the name there.
    successor: SegmentMapping | None = None
    # Set once the name is filled. A later call may then run it.
    publish: Callable[[], None] | None = None
    published: bool = False

    def is_for(self, link: Link, request: AcquireRequest) -> bool:
        # Two paths may lead to one daemon.
        same_name = self.key == _key_of(request)
        return same_name and (self.link is link or self.link.daemon_id == link.presence.daemon_id)

    def give_way_to(self, request: AcquireRequest) -> None:
        if self.published:
            return
        if not (self.gave_way or (self.can_give_way and request.create)):
            raise InvalidRequest(
                f'"{request.name}" is being created by this very thread, so a wait for it would '
                "never end. It is asked for by its own init or build, or by a signal handler or "
                "finalizer that interrupted the call. Ask once that call has returned."
            )
        self.gave_way = True
        self.link.abandon(self.claim)

    def run(self) -> SegmentMapping | None:
        """None if it gave way to a later call."""
        link, request = self.link, self.request
        marks.check(link, request, self.readonly)
        try:
            if request.create:
                _creating.add(self)
            with abandoned_on_failure(link, self.claim, request.wait):
                with contextlib.closing(Reservation(link, f'"{request.name}"')) as room:
                    try:
                        received = self._acquire(room)
                    except (InvalidRequest, NotFound):
                        if self.gave_way:
                            return None
                        raise
                    if request.create and request.spec.pool == "cpu":
                        link.expects_absent = received.claimed or received.unbacked is not None
                    if not received.claimed:
                        return received.prepared(room)
                    blank = None if self.build else received.prepared(room)
                if mapping := self._fill(blank):
                    mapping.segment.name = request.name
                else:
                    link.abandon(self.claim)  # again, as the daemon soon forgets the first time
                return mapping
        finally:
            _creating.discard(self)

    def _acquire(self, room: Reservation) -> Received:
        link, request, on_cpu = self.link, self.request, self.request.spec.pool == "cpu"
        ask = AcquireRequest()
        ask.CopyFrom(request)
        ask.request_id = self.claim
        # With a `keep`, the name would outlast a failure to map it.
        ask.zeros = (
            request.create
            and on_cpu
            and not (self.init or self.build or self.readonly or request.keep)
            and request.spec.nbytes <= _SMALL_BYTES
        )
        use = functools.partial(_receive, link, request, self.readonly, ask.zeros)
        remind = functools.partial(self._while_waiting, Deadline(REMINDER_SECONDS))
        cgroups = receiving.cgroups_for(request.spec)

        def send(ask_first: bool, wait_filling: float) -> Received:
            ask.ask_first, ask.wait_filling = ask_first, wait_filling
            return link.acquire(ask, use, self.readonly, cgroups, remind=remind)

        filling, refused = Deadline(request.wait_filling), False
        received = send(ask_first=on_cpu, wait_filling=filling.seconds)
        while received.eviction:
            try:
                receiving.set_aside(room, received.eviction)
            except OutOfMemory:
                # The memory may have gone to another rank for this very name, so ask once more.
                if refused:
                    raise
                refused = True
            else:
                try:
                    # If another has claimed the name since, it may need the room, so do not wait.
                    return send(ask_first=False, wait_filling=0)
                except Timeout:
                    if filling.expired:
                        raise
            room.close()
            # Never down to 0, which would turn a Timeout into a NotFound.
            left = filling.seconds and max(filling.seconds - filling.spent, 1e-3)
            received = send(ask_first=True, wait_filling=left)
        return received

    def _while_waiting(self, reminder: Deadline) -> None:
        """Logs what a long wait is for."""
        # The request goes again to whichever daemon comes next.
        marks.check(self.link, self.request, self.readonly)
        if not reminder.expired:
            return
        name, waited = self.request.name, reminder.spent
        reminder.seconds = waited + REMINDER_SECONDS
        with contextlib.suppress(LimitReached):  # listing takes another connection
            filling = (e.segment for e in self.link.entries(name) if e.state == "filling")
            creators = [creator_of(segment) for segment in filling if segment.name == name]
            whom = f"{creators[0]} to fill it" if creators else "another process to publish it"
            log.warning('"%s": waited %s for %s', name, format_duration(waited), whom)

    def _fill(self, filled: SegmentMapping | None) -> SegmentMapping | None:
        """Fill and publish the name that was claimed. None if it gave way before it began."""
        link, name, claimed_at = self.link, self.request.name, self.link.daemon_id
        if self.init or self.build:
            self.can_give_way = False
        if self.gave_way:
            return None
        if self.build:
            filled = self.build()
        assert filled
        if self.init:
            self.init(filled)
        if self.init or self.build:
            filled.finish()
        # Before publishing, so that nobody can see the name and then see it vanish.
        mapping = filled
        if self.readonly:
            mapping = redeem(link, filled.segment.id, "", True, daemon_id=filled.daemon_id)
        if not mapping.segment.name:  # as with all that `build` returns
            filled.mark = mapping.mark = marks.take(link, name, mapping.segment.spec, self.readonly)
        self.publish = functools.partial(
            link.publish_claim, filled.segment.id, self.claim, new_id()
        )
        try:
            if not self.gave_way:
                self.publish()
        except NotFound:
            if not self.published:
                _raise_if_lost(link, claimed_at, f'The claim to "{name}"')
                raise
        return None if self.gave_way else mapping
