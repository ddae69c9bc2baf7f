"""Gets segments from the daemon and maps them."""

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator

from shmd_client.connection import listing
from shmd_client.connection.link import Link, ignore_reply, new_id
from shmd_client.memory.cpu import CpuMapping
from shmd_client.memory.cuda.mapping import CudaMapping
from shmd_client.memory.mapping import Mapping, mapped, register
from shmd_client.process import no_fork
from shmd_client.transport.rpc import Reminder
from shmd_client.transport.sockets import Descriptor
from shmd_protos.errors import DaemonUnavailable, InvalidRequest
from shmd_protos.units import format_duration
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb

log = logging.getLogger("shmd")

REMINDER_SECONDS = 60.0

Prepare = Callable[[Mapping, int], None]

# What each thread is filling, to catch an `init` that would wait for itself.
_filling: set[tuple[int, int, Link, str, str]] = set()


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
    ready = wire.DescriptorRequest(open=wire.Open(acquire=request, readonly=readonly))
    if mapping := link.exchange(ready, functools.partial(_map_if_any, link, readonly)):
        return _opened(mapping)
    me = (os.getpid(), threading.get_ident(), link, request.name, request.variant)
    if me in _filling:
        raise InvalidRequest(
            f'"{request.name}" is asked for by its own init, which would never end'
        )
    request.request_id = claim = new_id()
    with _abandoned_on_failure(link, claim):
        remind = functools.partial(_log_wait, link, request.name, time.monotonic())
        grant = link.acquire(request, Reminder(REMINDER_SECONDS, remind))
        if not grant.claimed:
            return redeem(link, grant.segment.id, grant.ticket, readonly)
        try:
            _filling.add(me)
            filled = build() if build else _map_new(link, grant)
            if init:
                init(filled)
            filled.finish()
        finally:
            _filling.discard(me)
        # Before publishing, so that nobody can see the name and then see it vanish.
        mapping = redeem(link, filled.segment.id, "", readonly) if readonly else filled
        publish = pb.PublishRequest(request_id=new_id(), segment=filled.segment.id, claim=claim)
        link.call("Publish", publish, pb.PublishReply)
        mapping.segment.name = request.name
        return mapping


def allocate(
    link: Link, spec: pb.Spec, *, recycle: bool = False, prepare: Prepare | None = None
) -> Mapping:
    """A segment with no name, all zeros. With `recycle` it may hold this process's old data.

    `prepare` gets the mapping and its descriptor, and takes the place of `Mapping.prepare`.
    """
    if recycle:
        reuse = wire.DescriptorRequest(reuse=wire.Reuse(spec=spec))
        if mapping := _map_and_prepare(link, reuse, True, prepare):
            return mapping
    request = pb.AllocateRequest(request_id=new_id(), spec=spec, recycle=recycle)
    with _abandoned_on_failure(link, request.request_id):
        return _map_new(link, link.call("Allocate", request, pb.Grant), prepare)


def redeem(link: Link, segment_id: int, ticket: str, readonly: bool) -> Mapping:
    """End the ticket and hold its segment. With no ticket, something else must be keeping it."""
    mapping = mapped(segment_id, readonly)
    # Filled in place: keywords and a nested message cost several times as much.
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
    call, ticket = request.lend, new_id()
    call.segment, call.ticket, call.parent = mapping.segment.id, ticket, parent
    with _abandoned_on_failure(mapping.link, ticket):
        mapping.link.exchange(request, ignore_reply)
        return ticket


def _map(
    link: Link, readonly: bool, reply: wire.DescriptorReply, descriptors: list[int]
) -> Mapping:
    """Runs under `no_fork`. What is slow is left to `_opened`."""
    mapping = mapped(reply.segment.id, readonly)
    if mapping is None and reply.segment.spec.pool != "cpu":
        return CudaMapping(link, reply.segment, readonly, descriptors)
    if mapping is None:
        mapping = CpuMapping(link, reply.segment, readonly, descriptors[0])
        register(mapping)
    return mapping


def _opened(mapping: Mapping) -> Mapping:
    if mapping.address or not isinstance(mapping, CudaMapping):
        return mapping
    mapping.open()
    with no_fork:
        if rival := mapped(mapping.segment.id, mapping.readonly):
            return rival  # another thread's, opened meanwhile
        register(mapping)
    return mapping


def _map_if_any(
    link: Link, readonly: bool, reply: wire.DescriptorReply, descriptors: list[int]
) -> Mapping | None:
    return _map(link, readonly, reply, descriptors) if descriptors else None


def _map_new(link: Link, grant: pb.Grant, prepare: Prepare | None = None) -> Mapping:
    call = wire.Redeem(segment=grant.segment.id, ticket=grant.ticket)
    mapping = _map_and_prepare(link, wire.DescriptorRequest(redeem=call), grant.recycled, prepare)
    assert mapping
    return mapping


def _map_and_prepare(
    link: Link, request: wire.DescriptorRequest, recycled: bool, prepare: Prepare | None
) -> Mapping | None:
    def use(
        reply: wire.DescriptorReply, descriptors: list[int]
    ) -> tuple[Mapping, Descriptor] | None:
        mapping = _map_if_any(link, False, reply, descriptors)
        return (mapping, Descriptor(descriptors[0])) if mapping else None

    if not (received := link.exchange(request, use)):
        return None
    with contextlib.closing(received[1]) as descriptor:
        mapping = _opened(received[0])
        # Cached pages may be those of a segment whose backing failed or was interrupted.
        if not recycled or os.fstat(descriptor.number).st_blocks * 512 < mapping.segment.size:
            (prepare or type(mapping).prepare)(mapping, descriptor.number)
    return mapping


@contextlib.contextmanager
def _abandoned_on_failure(link: Link, request_id: str) -> Iterator[None]:
    """Whatever interrupts the block, Ctrl-C included, leave no claim or ticket behind."""
    try:
        yield
    except DaemonUnavailable:
        link.abandon_later(request_id)
        raise
    except BaseException:
        link.abandon(request_id)
        raise


def _log_wait(link: Link, name: str, since: float) -> None:
    entries = listing.entries(link, name)
    creators = [
        e.segment.creator_pid for e in entries if e.segment.name == name and e.state == "filling"
    ]
    whom = f"pid {creators[0]} to fill it" if creators else "another process to publish it"
    log.warning('"%s": waited %s for %s', name, format_duration(time.monotonic() - since), whom)
