"""The descriptor socket: who is calling, and the descriptors that gRPC cannot carry."""

import asyncio
import contextlib
import fcntl
import functools
import logging
import secrets
import socket
import termios
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from shmd.daemon.registry.checks import check_limit
from shmd.daemon.registry.state import Limits
from shmd.daemon.server.events import log_refusal
from shmd.daemon.server.metrics import DURATIONS
from shmd.daemon.server.operations import Answer, Caller, Operations, refusal
from shmd.daemon.server.public import Proofs
from shmd_protos.address import peer_of
from shmd_protos.errors import InvalidRequest, PermissionDenied, ShmdError
from shmd_protos.framing import MAX_REQUEST_BYTES, parse_request, send_packet
from shmd_protos.public import with_file
from shmd_protos.v1 import descriptors_pb2 as wire

log = logging.getLogger(__name__)

_CALLS = wire.DescriptorRequest.DESCRIPTOR.fields_by_name
_TIMERS = {call: DURATIONS.labels(call.title().replace("_", "")) for call in _CALLS}
_ZERO = bytes(4)
# Not an empty message, which would read as the end of the connection.
_DONE = Answer(wire.DescriptorReply(message="ok"))


@dataclass(eq=False, slots=True)
class Connection:
    socket: socket.socket
    caller: Caller
    # The event loop itself keeps only a weak reference to a task.
    receiving: asyncio.Task[tuple[bytes, bytes]] | None = None

    def send(self, answer: Answer) -> None:
        try:
            # Descriptors in unread replies count against the daemon's limit, so allow one such.
            if answer.descriptors and fcntl.ioctl(self.socket, termios.TIOCOUTQ, _ZERO) != _ZERO:
                raise ConnectionResetError
            send_packet(self.socket, answer.reply.SerializeToString(), answer.descriptors)
        except (OSError, ValueError):  # the second, if it was closed during a wait
            log.debug("%s did not take its reply", self.caller.label)
            # Reading then finds the end of the connection, and closes it.
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
        if answer.afterwards:
            answer.afterwards()

    def refuse(self, error: ShmdError) -> None:
        log_refusal(error)
        self.send(refusal(error))


class DescriptorSocket:
    def __init__(
        self, listener: socket.socket, operations: Operations, limits: Limits, owner: int | None
    ) -> None:
        """With an `owner`, only that uid and root may connect."""
        # By the `reply_to` that Hello gave out.
        self.connections: dict[str, Connection] = {}
        self._listener, self._limits, self._owner = listener, limits, owner
        self._counts: Counter[int] = Counter()
        self._operations, self._proofs = operations, Proofs()
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)

    def listen(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            accepted, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            log.warning("cannot accept a connection: %s", error)
            self._loop.remove_reader(self._listener)
            self._loop.call_later(0.5, self.listen)
            return
        accepted.setblocking(False)
        caller = Caller("", *peer_of(accepted), reply_to=secrets.token_hex(16))
        connection = self.connections[caller.reply_to] = Connection(accepted, caller)
        self._counts[caller.uid] += 1
        self._loop.add_reader(accepted, self._read, connection)
        try:
            if self._owner is not None and caller.uid not in (0, self._owner):
                raise PermissionDenied(f"this daemon serves only uid {self._owner}")
            check_limit(self._limits, "connections", self._counts[caller.uid] - 1, "connections")
        except ShmdError as error:
            connection.refuse(error)
            self._close(connection)

    def _read(self, connection: Connection) -> None:
        if connection.caller.proven is None:
            # With no room for ancillary data, the kernel closes any descriptors sent to us.
            return self._answer(connection, connection.socket.recv)
        self._loop.remove_reader(connection.socket)
        proof = self._proofs.receive(connection.socket, connection.caller.uid)
        connection.receiving = self._loop.create_task(proof)
        connection.receiving.add_done_callback(functools.partial(self._take_proof, connection))

    def _take_proof(self, connection: Connection, proof: asyncio.Task[tuple[bytes, bytes]]) -> None:
        if proof.exception():
            return self._close(connection)
        (data, stamp), caller = proof.result(), connection.caller
        caller.proven = with_file(caller.proven or b"", stamp) if stamp else None
        self._loop.add_reader(connection.socket, self._read, connection)
        self._answer(connection, lambda _: data)

    def _answer(self, connection: Connection, receive: Callable[[int], bytes]) -> None:
        began = time.perf_counter()
        try:
            data = receive(MAX_REQUEST_BYTES + 1)
            if not data:
                raise ConnectionResetError
            request = parse_request(wire.DescriptorRequest, data)
            if not (call := request.WhichOneof("call")):
                raise InvalidRequest("the message names no call that this daemon knows")
            answer = getattr(self._operations, call)(connection.caller, getattr(request, call))
            if call == "publish":
                answer = Answer(wire.DescriptorReply(published=answer))
            connection.send(answer or _DONE)
            _TIMERS[call].observe(time.perf_counter() - began)
        except ShmdError as error:
            connection.refuse(error)
        except OSError:
            self._close(connection)

    def _close(self, connection: Connection) -> None:
        self._loop.remove_reader(connection.socket)
        connection.socket.close()
        del self.connections[connection.caller.reply_to]
        self._counts[connection.caller.uid] -= 1
