"""gRPC calls over HTTP/2, one at a time, with no threads. grpcio is not safe across fork."""

import contextlib
import socket
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass, field

import h2.config
import h2.connection
import h2.exceptions
from h2 import events
from h2.settings import SettingCodes

from shmd_client.link.sockets import Silence, Socket
from shmd_protos import errors
from shmd_protos.address import GRPC_SOCKET, Address
from shmd_protos.framing import MAX_REPLY_BYTES, TOKEN_HEADER, check_length, frame, unframe

_CONFIG = h2.config.H2Configuration(
    validate_outbound_headers=False,
    normalize_outbound_headers=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
)
_WINDOW = 8 << 20
_FIRST_WINDOW = 65535
_CANCELLED, _UNAVAILABLE = 1, 14
FIRST_CHECK = 1.0

# Called when a call has waited FIRST_CHECK seconds. It raises Silence to end the wait, or returns
# the seconds until it is to be called again.
Check = Callable[[], float]


@dataclass
class _Reply:
    stream: int
    body: bytearray = field(default_factory=bytearray)
    headers: dict[bytes, bytes] = field(default_factory=dict)
    ended: bool = False


class GrpcConnection(Socket):
    def __init__(self, address: Address) -> None:
        super().__init__(address, GRPC_SOCKET, socket.SOCK_STREAM)
        self._h2 = h2.connection.H2Connection(_CONFIG)
        self._h2.initiate_connection()
        self._h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW})
        self._h2.increment_flow_control_window(_WINDOW - _FIRST_WINDOW)
        # The Submit call, which stays open from its first submission on.
        self._submissions: _Reply | None = None

    def call(self, method: str, body: bytes, token: str, patience: float) -> bytes:
        check_length(body)
        self.busy = True
        try:
            reply = self._start(method, token)
            self._send(reply, frame(body), patience, last=True)
            while not reply.ended:
                self._receive(reply, patience)
            self._acknowledge()
        except h2.exceptions.H2Error as error:
            # Such as running out of stream ids. A new connection starts afresh.
            raise ConnectionResetError(f"HTTP/2: {error!r}") from error
        self.busy = False
        return _result(reply)

    def submit(self, body: bytes, answered_on: Socket, patience: float, check: Check) -> None:
        """Sends a Submission, and returns once `answered_on` has input."""
        check_length(body)
        self.busy = answered_on.busy = True
        self._poll.register(answers := answered_on.raw.fileno())
        try:
            reply = self._submissions = self._submissions or self._start("Submit", "")
            self._send(reply, frame(body), patience, last=False)
            self._wait(reply, answered_on, patience, check)
            self._acknowledge()
            if reply.ended:
                _result(reply)
                raise ConnectionResetError("the daemon ended the stream")
            self.busy = False
        except (ConnectionResetError, BrokenPipeError, h2.exceptions.H2Error) as error:
            # A server may answer and then die, and that lease may be all that keeps its segment.
            if not answered_on.has_input():
                raise ConnectionResetError(str(error) or repr(error)) from error
        finally:
            self._poll.unregister(answers)

    def _start(self, method: str, token: str) -> _Reply:
        reply = _Reply(self._h2.get_next_available_stream_id())
        # No grpc-timeout: a wait's length is in its request, so the daemon can explain its end.
        # With none that varies, every header costs one byte from a connection's second call on.
        headers = [
            (":method", "POST"),
            (":scheme", "http"),
            (":path", f"/shmd.v1.Shmd/{method}"),
            (":authority", "localhost"),
            ("te", "trailers"),
            ("content-type", "application/grpc"),
            (TOKEN_HEADER, token),
        ]
        self._h2.send_headers(reply.stream, headers)
        return reply

    def _send(self, reply: _Reply, data: bytes, patience: float, last: bool) -> None:
        while data and not reply.ended:
            window = self._h2.local_flow_control_window(reply.stream)
            room = min(window, self._h2.max_outbound_frame_size)
            if room > 0:
                self._h2.send_data(reply.stream, data[:room], end_stream=last and room >= len(data))
                data = data[room:]
            else:
                self._receive(reply, patience)

    def _wait(self, reply: _Reply, answered_on: Socket, patience: float, check: Check) -> None:
        """Until the stream has ended, or the answer has come."""
        step = FIRST_CHECK
        while not reply.ended:
            try:
                self._receive(reply, min(step, patience))
                if answered_on.has_input():
                    break
            except Silence:
                if step >= patience:
                    raise
                patience -= step
                try:
                    step = check()
                except Silence:
                    if not self.has_input():  # it may have answered just before it stopped
                        raise

    def _acknowledge(self) -> None:
        # SETTINGS that came with the reply need an acknowledgement now, not at the next call: a
        # server ends the connection if it gets none in time.
        with contextlib.suppress(ConnectionError):
            self._flush()

    def _flush(self) -> None:
        # One request is far smaller than the socket's buffer, so this does not block.
        if pending := self._h2.data_to_send():
            self.raw.sendall(pending, socket.MSG_NOSIGNAL)

    def _receive(self, reply: _Reply, patience: float) -> None:
        self._flush()
        self.wait_for_input(patience)
        try:
            data = self.raw.recv(1 << 16)
        except BlockingIOError:
            return  # the input is on the socket that `submit` is watching
        if not data:
            raise ConnectionResetError("the daemon closed the connection")
        for event in self._h2.receive_data(data):
            if isinstance(event, events.ConnectionTerminated) and not reply.ended:
                # Even if the call was accepted and may yet finish: h2 takes no frame after a
                # GOAWAY, and every request is safe to send again.
                raise ConnectionResetError(f"the daemon is going away ({event.error_code!r})")
            if getattr(event, "stream_id", None) != reply.stream:
                continue
            if isinstance(event, (events.ResponseReceived, events.TrailersReceived)):
                reply.headers.update(event.headers)
            elif isinstance(event, events.DataReceived):
                reply.body += event.data
                self._h2.acknowledge_received_data(event.flow_controlled_length, reply.stream)
                if len(reply.body) > MAX_REPLY_BYTES:
                    # Not a broken connection, after which the caller would ask again.
                    raise errors.ShmdError(f"a reply passed {MAX_REPLY_BYTES:,} bytes")
            elif isinstance(event, events.StreamEnded):
                reply.ended = True
            elif isinstance(event, events.StreamReset) and not reply.ended:
                raise ConnectionResetError(f"the daemon reset the call ({event.error_code!r})")


def _result(reply: _Reply) -> bytes:
    status = reply.headers.get(b"grpc-status", b"")
    if status == b"0":
        return unframe(bytes(reply.body))
    message = urllib.parse.unquote(reply.headers.get(b"grpc-message", b""))
    if not status.isdigit() or len(status) > 2:
        http = reply.headers.get(b":status", b"none")[:8].decode("ascii", "replace")
        raise errors.ShmdError(
            f"the reply has no gRPC status (HTTP status {http}): is this socket shmd's?"
        )
    if int(status) in (_CANCELLED, _UNAVAILABLE):
        raise ConnectionResetError(message)
    raise errors.from_status(int(status), message)
