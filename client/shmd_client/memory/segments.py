"""Gets segments from the daemon and maps them."""

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shmd_client.adapters import cuda_mapping
from shmd_client.connection import listing
from shmd_client.connection.link import Link, ignore_reply, new_id
from shmd_client.memory.cpu import CpuMapping
from shmd_client.memory.mapping import Mapping, mapped, register
from shmd_client.process import no_fork
from shmd_client.transport.rpc import Reminder
from shmd_client.transport.sockets import Descriptor
from shmd_protos.errors import DaemonUnavailable, InvalidRequest, LimitReached
from shmd_protos.units import format_duration
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb

log = logging.getLogger("shmd")

REMINDER_SECONDS = 60.0

# Up to this size, a name with nothing to fill in is published before its creator has backed it,
# which saves a call. Whoever touches a page first pays for it, and so little cannot matter.
_SMALL_BYTES = 64 << 10

Prepare = Callable[[Mapping, int], None]

# What each thread is filling, to catch an `init` that would wait for itself.
_filling: set[tuple[int, int, Link, str, str]] = set()


class _Received(NamedTuple):
    mapping: Mapping | None
    claimed: bool
    # The segment's file, if it is up to this process to prepare the memory.
    unbacked: Descriptor | None


def obtain(
    link: Link,
    request: pb.AcquireRequest,
    *,
    readonly: bool = False,
    init: Callable[[Mapping], object] | None = None,
    build: Callable[[], Mapping] | None = None,
) -> Mapping:
    """Get a name's segment. If this process turns out to be its creator, fill and publish it.

    With `spec.nbytes` set, `init` gets the new memory. Without, `build` returns a segment from
    `allocate`. If either raises, the name is free again.
    """
    # Either socket gets a name that is ready, but Open is the quicker, and a wasted trip if it is
    # absent. A process that has just had to create one name will likely have to create the next.
    creating = request.create and request.spec.pool == "cpu"
    if not (skips_open := creating and link.expects_absent):
        # Filled in place, here and below: keywords and nested messages cost several times as much.
        ready = wire.DescriptorRequest()
        ready.open.acquire.CopyFrom(request)
        ready.open.readonly = readonly
        if mapping := link.exchange(ready, functools.partial(_map, link, readonly)):
            return _opened(mapping)
    me = (os.getpid(), threading.get_ident(), link, request.name, request.variant)
    if me in _filling:
        raise InvalidRequest(
            f'"{request.name}" is asked for by its own init, which would never end'
        )
    submission = pb.Submission(acquire=request, readonly=readonly)
    submission.acquire.request_id = claim = new_id()
    # With a `keep`, the name would outlast a failure to map it.
    submission.acquire.zeros = zeros = (
        creating
        and not (init or build or readonly or request.keep)
        and request.spec.nbytes <= _SMALL_BYTES
    )
    with _abandoned_on_failure(link, claim):
        remind = functools.partial(_remind, link, request.name, time.monotonic())
        reminder = Reminder(1.0 if skips_open else REMINDER_SECONDS, REMINDER_SECONDS, remind)
        receive = functools.partial(_receive, link, readonly, zeros)
        received = link.submit(submission, receive, reminder)
        if creating:
            link.expects_absent = received.claimed or received.unbacked is not None
        if not received.claimed:
            return _prepared(received)
        try:
            _filling.add(me)
            filled = build() if build else _prepared(received)
            if init:
                init(filled)
            filled.finish()
        finally:
            _filling.discard(me)
        # Before publishing, so that nobody can see the name and then see it vanish.
        mapping = redeem(link, filled.segment.id, "", readonly) if readonly else filled
        link.publish(pb.PublishRequest(request_id=new_id(), segment=filled.segment.id, claim=claim))
        mapping.segment.name = request.name
        return mapping


def allocate(
    link: Link, spec: pb.Spec, *, recycle: bool = False, prepare: Prepare | None = None
) -> Mapping:
    """A segment with no name, all zeros. With `recycle` it may hold this process's old data.

    `prepare` gets the mapping and its descriptor, and takes the place of `Mapping.prepare`.
    """
    receive = functools.partial(_receive, link, False, True)
    if recycle:
        received = link.exchange(wire.DescriptorRequest(reuse=wire.Reuse(spec=spec)), receive)
        if received.mapping:
            return _prepared(received, prepare)
    request = pb.AllocateRequest(request_id=new_id(), spec=spec, recycle=recycle)
    with _abandoned_on_failure(link, request.request_id):
        return _prepared(link.submit(pb.Submission(allocate=request), receive), prepare)


def redeem(
    link: Link, segment_id: int, ticket: str, readonly: bool, known: Mapping | None = None
) -> Mapping:
    """End the ticket and hold its segment. With no ticket, something else must be keeping it."""
    mapping = known or mapped(segment_id, readonly)
    request = wire.DescriptorRequest()
    call = request.redeem
    call.segment, call.ticket = segment_id, ticket
    call.readonly, call.mapped = readonly, mapping is not None
    if mapping is None:
        return _opened(link.exchange(request, functools.partial(_map, link, readonly)))
    if ticket:
        link.exchange(request, ignore_reply)
    return mapping


def lend(mapping: Mapping, parent: int = 0) -> str:
    """A ticket for another process. It ends with the segment `parent`, if one is given."""
    request = wire.DescriptorRequest()
    call, ticket = request.lend, new_id() if mapping.reusable else f"{mapping.label}.{new_id()}"
    call.segment, call.ticket, call.parent = mapping.segment.id, ticket, parent
    with _abandoned_on_failure(mapping.link, ticket):
        mapping.link.exchange(request, ignore_reply)
        return ticket


def _map(
    link: Link, readonly: bool, reply: wire.DescriptorReply, descriptors: list[int]
) -> Mapping | None:
    """Runs under `no_fork`, so what is slow is left to `_opened`."""
    if not descriptors:
        return None
    mapping = mapped(reply.segment.id, readonly)
    if mapping is None and reply.segment.spec.pool != "cpu":
        return cuda_mapping.CudaMapping(link, reply.segment, readonly, descriptors)
    if mapping is None:
        mapping = CpuMapping(link, reply.segment, readonly, descriptors[0])
        register(mapping)
    return mapping


def _opened(mapping: Mapping | None) -> Mapping:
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
    mapping = _map(link, readonly and not reply.claimed, reply, descriptors)
    # Cached pages are backed already, unless that failed or was interrupted for their last segment.
    unbacked = (
        mapping
        and (new or reply.claimed)
        and os.fstat(descriptors[0]).st_blocks * 512 < reply.segment.size
    )
    return _Received(mapping, reply.claimed, Descriptor(descriptors[0]) if unbacked else None)


def _prepared(received: _Received, prepare: Prepare | None = None) -> Mapping:
    if received.unbacked is None:
        return _opened(received.mapping)
    with contextlib.closing(received.unbacked) as descriptor:
        mapping = _opened(received.mapping)
        (prepare or type(mapping).prepare)(mapping, descriptor.number)
    return mapping


@contextlib.contextmanager
def _abandoned_on_failure(link: Link, request_id: str) -> Iterator[None]:
    """Whatever interrupts the block, Ctrl-C included, leave no claim or ticket behind."""
    try:
        yield
    except BaseException as error:
        link.abandon(request_id, at_once=not isinstance(error, DaemonUnavailable))
        raise


def _remind(link: Link, name: str, since: float) -> None:
    waited = time.monotonic() - since
    with contextlib.suppress(LimitReached):  # each of these calls takes another connection
        if waited < REMINDER_SECONDS:
            # The daemon has answered nothing yet, so it may be stopped. This raises if it is.
            link.exchange(wire.DescriptorRequest(open=wire.Open()), ignore_reply)
            return
        filling = (e.segment for e in listing.entries(link, name) if e.state == "filling")
        creators = [segment.creator_pid for segment in filling if segment.name == name]
        whom = f"pid {creators[0]} to fill it" if creators else "another process to publish it"
        log.warning('"%s": waited %s for %s', name, format_duration(waited), whom)
