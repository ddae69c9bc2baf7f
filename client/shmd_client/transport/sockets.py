"""Sockets and descriptors that a forked child does not inherit."""

import math
import select
import socket
import time

from shmd_client import native, process
from shmd_protos.address import Address, peer_of

_FIRST_SLICE_MS = 10


class Silence(Exception):
    """The daemon took the connection but did not answer in time."""


def uninherited_socket(kind: socket.SocketKind) -> socket.socket:
    with process.no_fork:
        made = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
        process.close_in_children(made)
    return made


class Socket:
    def __init__(self, address: Address, leaf: str, kind: socket.SocketKind) -> None:
        self.raw = uninherited_socket(kind)
        try:
            with address.socket_path(leaf) as path:
                self.raw.connect(path)
            _, self.peer_uid = peer_of(self.raw)
        except BaseException:
            self.raw.close()
            raise
        # From before a request is sent until its reply has been read. If the call ends in between,
        # the connection must be closed, or the next call would get this one's reply.
        self.busy = False
        self._poll = select.poll()
        self._poll.register(self.raw, select.POLLIN)

    def has_input(self) -> bool:
        """Or has been closed by the other side."""
        return bool(self._poll.poll(0))

    def wait_for_input(self, deadline: float, stay_awake: bool = False) -> None:
        """`stay_awake` is for input that usually comes sooner than a sleeping core would wake."""
        if stay_awake and native.core.input_comes_soon(self.raw.fileno()):
            return
        if self._poll.poll(_FIRST_SLICE_MS):
            return
        # In slices, because a signal that lands on another thread, or just before the call, does
        # not interrupt poll. Python runs its handler between two of them.
        while not self._poll.poll(math.ceil(1000 * min(max(deadline - time.monotonic(), 0), 0.2))):
            if time.monotonic() >= deadline:
                # This process may have been the one that was stopped.
                if not self._poll.poll(100):
                    raise Silence
                return

    def close(self) -> None:
        self.raw.close()


class Descriptor(native.core.Descriptor):
    """A duplicate, for a descriptor that must stay open for longer than `no_fork` may be held."""

    def __init__(self, original: int) -> None:
        process.close_in_children(self)
