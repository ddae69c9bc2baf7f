"""Turns the daemon's reply into a mapping that is ready for use.

The daemon cannot see a client's cgroups or address space, and must not evict for a segment that the
client then cannot take. So a request first asks what it would cost, and is sent again once the
memory has been set aside. Most evict nothing, and go only once.
"""

import contextlib
import mmap
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shmd_client.link import marks
from shmd_client.link.link import Link
from shmd_client.link.sockets import Descriptor, raise_if_out_of_descriptors
from shmd_client.memory.cpu import CpuMapping
from shmd_client.memory.mapping import SegmentMapping, mapped, register, why_unmappable
from shmd_client.memory.reservations import Reservation
from shmd_client.process import libc, no_fork
from shmd_protos.errors import DaemonUnavailable, out_of_memory
from shmd_protos.framing import close_all
from shmd_protos.system import headroom
from shmd_protos.v1.descriptors_pb2 import DescriptorReply
from shmd_protos.v1.shmd_pb2 import Eviction, Spec

# Below this, finding out who pays for a segment would be a large part of what creating it costs.
_WORTH_ATTRIBUTING = 1 << 20
_MAX_CGROUPS = 32

# Gets a new mapping and its descriptor, and takes the place of `SegmentMapping.prepare`.
Prepare = Callable[[SegmentMapping, int], None]


class Received(NamedTuple):
    mapping: SegmentMapping | None
    claimed: bool
    # The segment's file, if it is up to this process to prepare the memory.
    unbacked: Descriptor | None
    # What the request would cost, if it asked that first and so got nothing.
    eviction: Eviction | None

    def opened(self) -> SegmentMapping:
        """Does the slow part of mapping, which must not hold up a fork."""
        mapping = self.mapping
        assert mapping
        if not mapping.address:
            mapping.open()
            with no_fork:
                if rival := mapped(mapping.segment.id, mapping.readonly):
                    return rival  # another thread's, opened meanwhile
                register(mapping)
        return mapping

    def prepared(self, room: Reservation, prepare: Prepare | None = None) -> SegmentMapping:
        """As `opened`, and new memory is made usable."""
        if self.unbacked is None:
            return self.opened()
        with contextlib.closing(self.unbacked) as file:
            mapping = self.opened()
            if prepare:
                prepare(mapping, file.number)
            else:
                mapping.prepare(file.number, room)
        return mapping


def receive(
    link: Link, readonly: bool, reply: DescriptorReply, descriptors: list[int], new: bool = False
) -> Received:
    """Runs under `no_fork`. `new` says that the memory may be new even without a claim."""
    if not descriptors:
        eviction = reply.eviction if reply.HasField("eviction") else None
        return Received(None, reply.claimed, None, eviction)
    segment, claimed, file = reply.segment, reply.claimed, descriptors[0]
    readonly = readonly and not claimed
    if not (mapping := mapped(segment.id, readonly)):
        spec, name = segment.spec, segment.name
        mark = marks.take(link, name, spec, readonly, file) if name else None
        if spec.pool == "cpu":
            mapping = CpuMapping(link, segment, readonly, descriptors[-1])
            if len(descriptors) > 1:
                mapping.hold_lease(file)
            register(mapping)
        else:
            from shmd_client.memory.cuda.mapping import CudaMapping

            mapping = CudaMapping(link, segment, readonly, descriptors)
        mapping.mark = mark
    # Cached pages are backed already, unless that failed or was interrupted for their last segment.
    unbacked = (new or claimed) and os.fstat(file).st_blocks * 512 < segment.size
    return Received(mapping, claimed, Descriptor(file) if unbacked else None, None)


def cgroups_for(spec: Spec) -> list[int]:
    """The daemon notes these, to say later which of them an eviction would give memory back to."""
    worth_it = spec.pool == "cpu" and spec.nbytes >= _WORTH_ATTRIBUTING
    return headroom.cgroup_ids()[:_MAX_CGROUPS] if worth_it else []


def set_aside(room: Reservation, eviction: Eviction) -> None:
    """Raises unless this process could map the new segment, receive it and back it."""
    size, flags = eviction.size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | libc.MAP_NORESERVE
    try:
        close_all(os.pipe())  # as many descriptors as it takes to receive the segment and back it
        mmap.mmap(-1, size + mmap.PAGESIZE, flags, libc.PROT_NONE).close()
    except OSError as error:
        raise_if_out_of_descriptors(error)
        raise out_of_memory(room.what, size, None, why_unmappable(size, error)) from None
    room.set_aside(size, size, freed={**eviction.freed_in, 0: eviction.freed})


@contextlib.contextmanager
def abandoned_on_failure(link: Link, request_id: str, timeout: float = 0.0) -> Iterator[None]:
    """Whatever interrupts the block, Ctrl-C included, leave no claim or ticket behind."""
    # Outside the block, so that calls that keep failing do not make that list ever longer.
    link.report_abandoned(timeout)
    try:
        yield
    except BaseException as error:
        answers = marks.is_refusal(error) or not isinstance(error, DaemonUnavailable)
        link.abandon(request_id, at_once=answers)
        raise
