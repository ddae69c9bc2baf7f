"""Lets the daemon evict for a new segment only once this process is sure that it can take it.

The daemon cannot see a client's cgroups or address space. So a request first asks what it would
cost, and is sent again when the memory has been set aside. Most evict nothing, and go only once.
"""

import mmap
import os

from shmd_client.memory.mapping import why_unmappable
from shmd_client.memory.reservations import Reservation
from shmd_client.process import libc
from shmd_protos.errors import limit_reached, out_of_memory
from shmd_protos.framing import close_all
from shmd_protos.system import headroom
from shmd_protos.v1.shmd_pb2 import Eviction, Spec

# Below this, finding out who pays for a segment would be a large part of what creating it costs.
_WORTH_ATTRIBUTING = 1 << 20
_MAX_CGROUPS = 32


def cgroups_for(spec: Spec) -> list[int]:
    """The daemon notes these, to say later which of them an eviction would give memory back to."""
    worth_it = spec.pool == "cpu" and spec.nbytes >= _WORTH_ATTRIBUTING
    return headroom.cgroup_ids()[:_MAX_CGROUPS] if worth_it else []


def set_aside(room: Reservation, eviction: Eviction) -> None:
    """Raises unless this process could map the new segment, receive it and back it."""
    size, flags = eviction.size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | libc.MAP_NORESERVE
    try:
        mmap.mmap(-1, size + mmap.PAGESIZE, flags, libc.PROT_NONE).close()
    except OSError as error:
        raise out_of_memory(room.what, size, None, why_unmappable(size, error)) from None
    try:
        close_all(os.pipe())  # as many as it takes to receive the segment and back it
    except OSError:
        message = "this process has no file descriptor to spare. Close some, or raise `ulimit -n`."
        raise limit_reached("descriptors", None, message) from None
    room.set_aside(size, size, freed={**eviction.freed_in, 0: eviction.freed})
