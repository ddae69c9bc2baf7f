"""Who may publish a copy for all users, and who may have it.

A reader proves that it can read a copy's files by sending each one, open for reading. The daemon
asks the kernel which file that is, and closes it unread.
"""

import array
import asyncio
import contextlib
import fcntl
import os
import socket
import stat
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from shmd.daemon.registry.state import Segment
from shmd.daemon.server.runtime import Runtime
from shmd_protos.errors import PermissionDenied
from shmd_protos.framing import MAX_REQUEST_BYTES
from shmd_protos.public import stamp_of
from shmd_protos.system import memfd

_MAX_THREADS = 32


def check_publisher(runtime: Runtime, uid: int) -> None:
    if not _may_publish(runtime, uid):
        raise PermissionDenied(
            "only root, and the users in the daemon's `publishers`, may make a public copy. "
            + runtime.registry.limits.how_to_change
        )


def served(runtime: Runtime, parameters: str) -> list[Segment]:
    """The copies that are whole, sealed, and from one who may still publish, oldest first."""
    return [
        copy
        for copy in runtime.registry.public
        if copy.spec.parameters == parameters
        and copy.name
        and not (copy.claim or copy.unnamed or copy.condemned)
        and _may_publish(runtime, copy.user.uid)
        and fcntl.fcntl(copy.files[0], memfd.F_GET_SEALS) & memfd.SEAL_WRITE
    ]


def _may_publish(runtime: Runtime, uid: int) -> bool:
    return uid == 0 or uid in map(runtime.uids.get, runtime.settings.publishers)


class Proofs:
    """Receives files on threads, since even fstat and close may wait for a file's server.

    Each user has one thread at a time, so a mount that hangs delays nobody else.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "proofs")
        self._turns = defaultdict[int, asyncio.Lock](asyncio.Lock)

    async def receive(self, connection: socket.socket, uid: int) -> tuple[bytes, bytes]:
        """A packet, and the stamp of the readable file that came with it, if one did."""
        async with self._turns[uid]:
            return await asyncio.wrap_future(self._threads.submit(_receive, connection))


def _receive(connection: socket.socket) -> tuple[bytes, bytes]:
    files, stamp = array.array("i"), b""
    # The kernel drops any further descriptors, for which this leaves no room.
    room = socket.CMSG_LEN(files.itemsize)
    data, ancillary, _, _ = connection.recvmsg(MAX_REQUEST_BYTES + 1, room, socket.MSG_CMSG_CLOEXEC)
    for _, kind, payload in ancillary:
        if kind == socket.SCM_RIGHTS:
            files.frombytes(payload)
    for file in files:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, file)
            # Anyone who can look a file up can open it with O_PATH.
            access = fcntl.fcntl(file, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_PATH)
            if access in (os.O_RDONLY, os.O_RDWR) and stat.S_ISREG(
                (found := os.fstat(file)).st_mode
            ):
                stamp = stamp_of(found)
    return data, stamp
