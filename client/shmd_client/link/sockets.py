"""Sockets and descriptors that a forked child does not inherit, and the descriptor socket."""

import contextlib
import errno
import math
import os
import socket
from collections.abc import Callable, Sequence
from typing import TypeVar

from shmd_client import native, process
from shmd_client.process import greenlets
from shmd_client.process.clock import Deadline
from shmd_protos import errors
from shmd_protos.address import DESCRIPTOR_SOCKET, Address, peer_of
from shmd_protos.advice import SEE_DOCTOR
from shmd_protos.framing import parse_reply, send_packet
from shmd_protos.v1 import descriptors_pb2 as wire

_FIRST_SLICE_MS = 10
_SLICE = 0.2
# A slice that ends this much too late shows that this process was not running.
_STALL = 0.5

T = TypeVar("T")

# Gets a reply and its descriptors, which are closed when it returns. It must not block.
Use = Callable[[wire.DescriptorReply, list[int]], T]

# gevent's own would wait where this one raises BlockingIOError, and serves only one thread.
_PlainSocket: type[socket.socket] = greenlets.original("socket", "socket")

_EVEN_IF_CLOSED = contextlib.suppress(BrokenPipeError)


class Silence(Exception):
    """The daemon took the connection but did not answer in time."""


def ignore_reply(reply: wire.DescriptorReply, descriptors: list[int]) -> None:
    pass


def raise_if_out_of_descriptors(error: OSError) -> None:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        message = (
            "this process has no file descriptor to spare, and shmd needs a few while it makes a "
            "call. Close some files, or raise `ulimit -n`."
        )
        raise errors.limit_reached("descriptors", None, message) from error


def uninherited_socket(kind: socket.SocketKind) -> socket.socket:
    with process.no_fork:
        made = _PlainSocket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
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
        self._poll = greenlets.Poll(self.raw.fileno())

    def has_input(self) -> bool:
        """Or has been closed by the other side."""
        return bool(self._poll.poll(0))

    def wait_for_input(self, patience: float, stay_awake: bool = False) -> None:
        """Raises Silence once it has watched for `patience` seconds.

        That is not a deadline, which would blame the daemon for time in which this process was
        stopped or ran a signal handler. `stay_awake` is for input that usually comes sooner than a
        sleeping core would wake.
        """
        if stay_awake and native.core.input_comes_soon(self.raw.fileno()):
            return
        if self._poll.poll(_FIRST_SLICE_MS):
            return
        left = grace = patience
        # In slices, because a signal that lands on another thread, or just before the call, does
        # not interrupt poll. Python runs its handler between two of them.
        while left > 0:
            part = Deadline(min(left, _SLICE))
            if self._poll.poll(math.ceil(1000 * part.left)):
                return
            if (took := part.spent) < _SLICE + _STALL:
                left -= took
            else:
                # The daemon may have been suspended with us, and needs time to wake. Less each
                # time, so that the wait ends even if every slice is late.
                left, grace = max(left, grace) - _SLICE, grace / 2
        if not self.has_input():
            raise Silence

    def close(self) -> None:
        self.raw.close()


class Descriptor(native.Descriptor):
    """A duplicate, for a descriptor that must stay open for longer than `no_fork` may be held."""

    def __init__(self, original: int) -> None:
        super().__init__(original)
        process.close_in_children(self)


class DescriptorConnection(Socket):
    def __init__(self, address: Address) -> None:
        super().__init__(address, DESCRIPTOR_SOCKET, socket.SOCK_SEQPACKET)
        # What the daemon said to this connection's Hello.
        self.welcome = wire.Welcome()

    def exchange(
        self,
        request: wire.DescriptorRequest,
        use: Use[T],
        patience: float,
        files: Sequence[int] = (),
    ) -> T:
        self.busy = True
        # A daemon that turns a connection away says why before it closes, so read in any case.
        with _EVEN_IF_CLOSED:
            send_packet(self.raw, request.SerializeToString(), files)
        self.wait_for_input(patience, stay_awake=True)
        return self.receive(use)

    def receive(self, use: Use[T]) -> T:
        """For a reply that has arrived."""
        descriptors: list[int] = []
        with process.no_fork:
            try:
                data = self._read(descriptors)
                if not data:
                    raise ConnectionResetError("the daemon closed the connection")
                reply = parse_reply(wire.DescriptorReply, data)
                self.busy = False
                if reply.code:
                    fields = {field.name: value for field, value in reply.error.ListFields()}
                    raise errors.from_status(reply.code, reply.message, **fields)
                return use(reply, descriptors)
            finally:
                native.core.close_all(descriptors)

    def _read(self, descriptors: list[int]) -> bytes:
        try:
            return native.core.receive(self.raw.fileno(), descriptors)
        except OSError as error:
            # The kernel drops a descriptor alike at the limit and when a policy forbids it.
            if error.errno == errno.EMFILE and self._has_spare_descriptors():
                problem = (
                    "the kernel dropped a descriptor that the daemon sent, though this process "
                    "has descriptors to spare"
                )
                raise errors.with_remedy(errors.PermissionDenied, problem, SEE_DOCTOR) from None
            raise

    def _has_spare_descriptors(self) -> bool:
        """It tries several, since other threads may have closed a few in the meantime."""
        copies: list[int] = []
        try:
            copies.extend(map(os.dup, [self.raw.fileno()] * 16))
        except OSError:
            return False
        finally:
            native.core.close_all(copies)
        return True
