"""Lets the daemon evict for a new segment only once this process is sure that it can take it.

The daemon cannot see a client's cgroups or address space. So a request first asks what it would
cost, and is sent again when the memory has been set aside. Most evict nothing, and go only once.
"""

import contextlib
import mmap
import os
import time
from collections.abc import Callable
from typing import TypeVar

from shmd_client.link.link import Link
from shmd_client.memory import reservations
from shmd_client.memory.mapping import why_unmappable
from shmd_client.process import libc
from shmd_protos.errors import OutOfMemory, Timeout, limit_reached, out_of_memory
from shmd_protos.framing import close_all
from shmd_protos.system import headroom
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb

T = TypeVar("T")

# Below this, finding out who pays for a segment would be a large part of what creating it costs.
_WORTH_ATTRIBUTING = 1 << 20
_MAX_CGROUPS = 32


class _Asked(Exception):
    def __init__(self, eviction: pb.Eviction) -> None:
        self.eviction = eviction


def check(reply: wire.DescriptorReply) -> None:
    """For whatever receives the reply to a submission that `submit` makes."""
    if reply.HasField("eviction"):
        raise _Asked(reply.eviction)


def submit(
    link: Link, submission: pb.Submission, send: Callable[[], T], held: contextlib.ExitStack
) -> T:
    """Calls `send` as often as it takes. What it sets aside stays in `held`, to be backed from."""
    request = submission.allocate if submission.HasField("allocate") else submission.acquire
    if request.spec.pool != "cpu":
        return send()
    if request.spec.nbytes >= _WORTH_ATTRIBUTING:
        submission.cgroups.extend(headroom.cgroup_ids()[:_MAX_CGROUPS])
    # Of an Allocate, these are the zeros of an absent message.
    acquire, began = submission.acquire, time.monotonic()
    patience, refused = acquire.wait_filling, False
    while True:
        request.ask_first = True
        try:
            return send()
        except _Asked as asked:
            eviction = asked.eviction
        try:
            held.enter_context(_set_aside(link, eviction, acquire.name))
        except OutOfMemory:
            # The memory may have gone to another rank for this very name, so ask once more.
            if refused or not acquire.name:
                raise
            refused = True
        else:
            request.ask_first = False
            if acquire.name:
                # Should another have claimed the name since, it may need what we have set aside.
                acquire.wait_filling = 0
            try:
                return send()
            except Timeout:
                if not acquire.name or time.monotonic() > began + patience:
                    raise
                held.close()
        if patience:
            acquire.wait_filling = max(began + patience - time.monotonic(), 1e-3)


def _set_aside(
    link: Link, eviction: pb.Eviction, name: str
) -> contextlib.AbstractContextManager[None]:
    what, flags = name and f'"{name}"', mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | libc.MAP_NORESERVE
    try:
        mmap.mmap(-1, eviction.size + mmap.PAGESIZE, flags, libc.PROT_NONE).close()
    except OSError as error:
        reason = why_unmappable(eviction.size, error)
        raise out_of_memory(what, eviction.size, None, reason) from None
    try:
        close_all(os.pipe())  # as many as it takes to receive the segment and back it
    except OSError:
        message = "this process has no file descriptor to spare. Close some, or raise `ulimit -n`."
        raise limit_reached("descriptors", None, message) from None
    freed = {**eviction.freed_in, 0: eviction.freed}
    return reservations.reserve_ahead(link, eviction.size, what or "A new segment", freed)
