"""Holds each user to the limit on gRPC connections.

grpcio neither says who connected nor takes a socket that we accepted. But its connections are this
process's descriptors, so they can be counted, and shut down, from the side.
"""

import asyncio
import contextlib
import logging
import os
import socket
from collections import Counter
from collections.abc import Sized

from shmd.daemon.registry.registry import Registry
from shmd_protos.address import GRPC_SOCKET, peer_of

log = logging.getLogger(__name__)

_INTERVAL = 1.0
_DESCRIPTORS = "/proc/self/fd"


async def watch(registry: Registry, other_connections: Sized) -> None:
    limit, pause, counted = registry.limits.connections, _INTERVAL, 0
    while True:
        await asyncio.sleep(pause)
        with contextlib.suppress(OSError):
            # Before Linux 6.2 the folder's size is 0, and counting is too dear to do as often.
            size = os.stat(_DESCRIPTORS).st_size
            pause = _INTERVAL if size else 5 * _INTERVAL
            known = registry.descriptors + len(other_connections)
            others = (size or len(os.listdir(_DESCRIPTORS))) - known
            if others > limit and others != counted:
                counted = others - await asyncio.to_thread(_close_excess, limit)


def _close_excess(limit: int) -> int:
    """Returns how many connections it ended."""
    counts: Counter[int] = Counter()
    for number in os.listdir(_DESCRIPTORS):
        with contextlib.suppress(OSError):
            if not os.readlink(f"{_DESCRIPTORS}/{number}").startswith("socket:"):
                continue
            # A copy, so that the number cannot come to mean something else under us.
            copy = os.dup(int(number))
            try:
                connection = socket.socket(fileno=copy)
            except OSError:
                os.close(copy)
                raise
            with connection:
                if _is_grpc(connection):
                    uid = peer_of(connection)[1]
                    counts[uid] += 1
                    if counts[uid] > limit:
                        connection.shutdown(socket.SHUT_RDWR)
    excess = {uid: count - limit for uid, count in counts.items() if count > limit}
    for uid, count in excess.items():
        log.warning("closed %d gRPC connections of uid %d, past its limit of %d", count, uid, limit)
    return sum(excess.values())


def _is_grpc(connection: socket.socket) -> bool:
    return (
        connection.family == socket.AF_UNIX
        and os.fsdecode(connection.getsockname()).endswith(GRPC_SOCKET)
        and not connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    )
