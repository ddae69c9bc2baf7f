"""The descriptor socket: who is calling, and the descriptors that gRPC cannot carry."""

import asyncio
import fcntl
import logging
import os
import secrets
import socket
import termios
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from shmd.daemon.registry.registry import check_limit
from shmd.daemon.registry.state import Segment
from shmd.daemon.server.runtime import Runtime
from shmd.daemon.server.telemetry.metrics import Metrics
from shmd_protos.address import peer_of
from shmd_protos.errors import InvalidRequest, PermissionDenied, ShmdError, UnknownToken
from shmd_protos.framing import MAX_REQUEST_BYTES, close_all, send_packet
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb

log = logging.getLogger(__name__)

# Not an empty message, which would read as the end of the connection.
_DONE = wire.DescriptorReply(message="ok")
_ZERO = bytes(4)


@dataclass(eq=False)
class _Connection:
    socket: socket.socket
    pid: int
    uid: int
    token: str = ""

    def reply(self, reply: wire.DescriptorReply, descriptors: Sequence[int] = ()) -> None:
        # Descriptors in unread replies count against the daemon's limit, so allow only one such.
        if descriptors and fcntl.ioctl(self.socket, termios.TIOCOUTQ, _ZERO) != _ZERO:
            raise ConnectionResetError
        send_packet(self.socket, reply.SerializeToString(), descriptors)

    def send_lease(self, segment: Segment, descriptors: Sequence[int]) -> None:
        try:
            self.reply(wire.DescriptorReply(segment=segment.message()), descriptors)
        finally:
            os.close(descriptors[0])


class DescriptorSocket:
    def __init__(
        self, listener: socket.socket, runtime: Runtime, metrics: Metrics, private: bool
    ) -> None:
        self._listener = listener
        self._runtime = runtime
        self._registry = runtime.registry
        self._private = private
        self._connections: Counter[int] = Counter()
        self._calls: dict[str, Callable[[_Connection, Any], None]] = {
            "hello": self._hello,
            "redeem": self._redeem,
            "lend": self._lend,
            "goodbye": self._goodbye,
            "open": self._open,
            "reuse": self._reuse,
            "trim": self._trim,
        }
        self._timers = {name: metrics.timer(name.capitalize()) for name in self._calls}
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._listen()

    def __len__(self) -> int:
        return self._connections.total()

    def _listen(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            accepted, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            log.warning("cannot accept a connection: %s", error)
            self._loop.remove_reader(self._listener)
            self._loop.call_later(0.5, self._listen)
            return
        accepted.setblocking(False)
        connection = _Connection(accepted, *peer_of(accepted))
        uid = connection.uid
        self._connections[uid] += 1
        self._loop.add_reader(accepted, self._read, connection)
        try:
            if self._private and uid not in (0, os.geteuid()):
                raise PermissionDenied(f"this daemon serves only uid {os.geteuid()}")
            check_limit(
                self._connections[uid] - 1, self._registry.limits.connections, "connections"
            )
        except ShmdError as error:
            self._refuse(connection, error)
            self._close(connection)

    def _read(self, connection: _Connection) -> None:
        began = time.perf_counter()
        try:
            # With no room for ancillary data, the kernel closes any descriptors sent to us.
            data = connection.socket.recv(MAX_REQUEST_BYTES + 1)
            if not data:
                raise ConnectionResetError
            call, request = _parse(data)
            self._calls[call](connection, getattr(request, call))
            self._timers[call](time.perf_counter() - began)
        except ShmdError as error:
            self._refuse(connection, error)
        except OSError:
            self._close(connection)

    def _refuse(self, connection: _Connection, error: ShmdError) -> None:
        log.debug("refused pid %d (uid %d): %s", connection.pid, connection.uid, error)
        try:
            connection.reply(wire.DescriptorReply(code=error.code, message=str(error)))
        except OSError as failure:
            log.debug("pid %d did not take the refusal: %s", connection.pid, failure)

    def _close(self, connection: _Connection) -> None:
        self._loop.remove_reader(connection.socket)
        connection.socket.close()
        self._connections[connection.uid] -= 1

    def _hello(self, connection: _Connection, hello: wire.Hello) -> None:
        descriptors: list[int] = []
        with self._runtime.transaction():
            if not hello.token:
                client, descriptors = self._runtime.admit(connection.pid, connection.uid)
                log.debug("pid %d (uid %d) said hello", connection.pid, connection.uid)
            elif (client := self._runtime.client_for(hello.token)).user.uid != connection.uid:
                raise UnknownToken("that token is another user's")
        connection.token = client.token
        welcome = wire.Welcome(token=client.token, presence=client.key, pid=client.pid)
        try:
            connection.reply(wire.DescriptorReply(welcome=welcome), descriptors)
        finally:
            close_all(descriptors)

    def _redeem(self, connection: _Connection, redeem: wire.Redeem) -> None:
        # Here and in _lend no answer depends on who has just let go, so there is no catching up.
        client = self._runtime.client_for(connection.token)
        segment = self._registry.segment_of(client, redeem.segment)
        ticket = client.user.tickets.get(redeem.ticket)
        if ticket and ticket.segment is not segment:
            raise InvalidRequest("that ticket is for another segment")
        if redeem.pin:
            segment.cache_for = None
        if not redeem.mapped:
            if ticket:
                self._runtime.mark_redeeming(ticket)
            try:
                connection.send_lease(
                    segment, self._runtime.lease(client, segment, redeem.readonly)
                )
            except ConnectionError:
                log.debug("pid %d died or was interrupted while redeeming", connection.pid)
        self._registry.end_ticket(client, redeem.ticket, time.monotonic())
        self._runtime.commit()
        if redeem.mapped:
            connection.reply(wire.DescriptorReply(segment=segment.message()))

    def _open(self, connection: _Connection, request: wire.Open) -> None:
        with self._runtime.transaction():
            client = self._runtime.client_for(connection.token)
            try:
                found = self._registry.find(client, request.acquire)
            except ShmdError:
                found = None  # Acquire will say the same, and count it
            if isinstance(found, Segment):
                self._runtime.events.acquires["attached"] += 1
                if request.acquire.keep:
                    self._runtime.commit()
                connection.send_lease(found, self._runtime.lease(client, found, request.readonly))
            else:
                connection.reply(_DONE)

    def _reuse(self, connection: _Connection, reuse: wire.Reuse) -> None:
        with self._runtime.transaction() as now:
            client = self._runtime.client_for(connection.token)
            if not self._registry.has_cached(client, reuse.spec):
                connection.reply(_DONE)
                return
            ticket = secrets.token_hex(12)
            request = pb.AllocateRequest(request_id=ticket, spec=reuse.spec, recycle=True)
            segment = self._registry.allocate(client, request, now).segment
            assert segment
            self._runtime.events.acquires["allocated"] += 1
            try:
                descriptors = self._runtime.lease(client, segment, readonly=False)
            finally:
                # The keeper gets no ticket: should the lease not arrive, nothing is to keep it.
                self._registry.end_ticket(client, ticket, now)
        connection.send_lease(segment, descriptors)

    def _lend(self, connection: _Connection, lend: wire.Lend) -> None:
        client = self._runtime.client_for(connection.token)
        self._registry.lend(client, lend.segment, lend.ticket, lend.parent)
        self._runtime.commit()
        connection.reply(_DONE)

    def _trim(self, connection: _Connection, trim: wire.Trim) -> None:
        with self._runtime.transaction():
            self._runtime.client_for(connection.token)
            for entry in list(self._registry.pools["cpu"].cache):
                self._registry.discard(entry)
        connection.reply(_DONE)

    def _goodbye(self, connection: _Connection, goodbye: wire.Goodbye) -> None:
        with self._runtime.transaction():
            self._registry.say_goodbye(self._runtime.client_for(connection.token))
        connection.reply(_DONE)


def _parse(data: bytes) -> tuple[str, wire.DescriptorRequest]:
    if len(data) > MAX_REQUEST_BYTES:
        raise InvalidRequest(f"a request has at most {MAX_REQUEST_BYTES:,} bytes")
    try:
        request = wire.DescriptorRequest.FromString(data)
    except DecodeError:
        raise InvalidRequest("the message is not a valid DescriptorRequest") from None
    if call := request.WhichOneof("call"):
        return call, request
    raise InvalidRequest("the message names no call that this daemon knows")
