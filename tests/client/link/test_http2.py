"""What gRPC over HTTP/2 asks of a client: with the daemon, or a server that does as it is told."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import h2.config
import h2.connection
import pytest
from h2 import events
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

import shmd
from shmd_client.link.rpc import GrpcConnection
from shmd_protos.address import GRPC_SOCKET, Address
from shmd_protos.framing import MAX_REQUEST_BYTES, frame
from shmd_protos.v1 import shmd_pb2 as pb

HEAD = [(":status", "200"), ("content-type", "application/grpc")]


def call(connection, body=b"", method="Status"):
    return connection.call(method, body, "", 60)


class Scripted:
    """The far end of `near`. The test acts for it while calls run on another thread."""

    def __init__(self, near, far, pool):
        self.near, self.far, self._pool = near, far, pool
        self.far.settimeout(20)
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        self.h2.initiate_connection()

    def start(self, body=b""):
        return self._pool.submit(call, self.near, body)

    def called(self):
        """A call whose request has arrived."""
        pending = self.start()
        self.read_until(events.StreamEnded)
        return pending

    def read_until(self, kind):
        seen = []
        while not any(isinstance(event, kind) for event in seen):
            data = self.far.recv(1 << 16)
            assert data
            seen += self.h2.receive_data(data)
        return seen

    def answer(self, body):
        stream = self.h2.highest_inbound_stream_id
        self.h2.send_headers(stream, HEAD)
        self.h2.send_data(stream, frame(body))
        self.h2.send_headers(stream, [("grpc-status", "0")], end_stream=True)

    def flush(self):
        self.far.sendall(self.h2.data_to_send())


@pytest.fixture
def server(tmp_path):
    address = Address(str(tmp_path))
    with socket.socket(socket.AF_UNIX) as listener:
        with address.socket_path(GRPC_SOCKET) as path:
            listener.bind(path)
        listener.listen()
        near = GrpcConnection(address)
        with contextlib.closing(near), ThreadPoolExecutor(1) as pool, listener.accept()[0] as far:
            yield Scripted(near, far, pool)


def test_flow_control_lasts_through_more_data_than_a_window(daemon):
    client = daemon.client()
    held = [client.acquire(f"{number:01024}", 1) for number in range(600)]
    request = pb.ListRequest(prefix="/", page_token=" " * 30_000 + "0")
    client.pools()
    connection = client._link._idle_grpc[-1]
    for _ in range(20):
        assert len(client._link._call("List", request, pb.ListReply).entries) == 500
    assert client._link._idle_grpc[-1] is connection
    assert len(client.list()) == len(held)


def test_one_reply_may_be_larger_than_a_window(server):
    large = bytes(range(256)) * (36 << 10)
    pending, rest, stalls = server.called(), memoryview(frame(large)), 0
    server.h2.send_headers(1, HEAD)
    while rest:
        if room := min(server.h2.local_flow_control_window(1), 16384):
            server.h2.send_data(1, bytes(rest[:room]))
            server.flush()
            rest = rest[room:]
        else:
            stalls += 1
            server.read_until(events.WindowUpdated)
    server.h2.send_headers(1, [("grpc-status", "0")], end_stream=True)
    server.flush()
    assert pending.result(20) == large
    assert stalls


def test_a_request_keeps_within_the_window_that_it_is_given(server):
    pending = server.called()
    server.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 5000})
    server.answer(b"")
    server.flush()
    pending.result(20)
    request, received = bytes(range(256)) * (MAX_REQUEST_BYTES // 256), b""
    pending = server.start(request)
    while received != frame(request):
        # h2 raises at a byte past the window.
        seen = server.read_until(events.DataReceived)
        for event in seen:
            if isinstance(event, events.DataReceived):
                received += event.data
                server.h2.acknowledge_received_data(len(event.data), event.stream_id)
        server.flush()
    server.answer(b"done")
    server.flush()
    assert pending.result(20) == b"done"


def test_an_oversized_request_is_refused_before_it_is_sent(client):
    with pytest.raises(shmd.InvalidRequest, match="at most 32,768 bytes"):
        client._link._call("List", pb.ListRequest(prefix="x" * 40_000), pb.ListReply)


def test_the_last_stream_ids_are_used_and_then_the_connection_is_replaced(client):
    client.pools()
    connection = client._link._idle_grpc[-1]
    connection._h2.highest_outbound_stream_id = 2**31 - 5
    for kept in (True, True, False):
        assert client.pools()[0].name == "cpu"
        assert (connection in client._link._idle_grpc) == kept


@pytest.mark.parametrize("last", [0, 1, 2**31 - 1], ids=["refused", "accepted", "graceful"])
def test_goaway_during_a_call_is_a_broken_connection(server, last):
    pending = server.called()
    server.h2.close_connection(last_stream_id=last)
    server.flush()
    with pytest.raises(ConnectionResetError, match="going away"):
        pending.result(20)


def test_goaway_after_a_reply_spares_it_and_stops_the_next_call(server):
    pending = server.called()
    server.answer(b"first")
    server.h2.close_connection()
    server.flush()
    assert pending.result(20) == b"first"
    with pytest.raises(ConnectionResetError):
        call(server.near)


def test_the_daemons_goaway_on_an_idle_connection_costs_the_next_call_nothing(client):
    client.pools()
    connection = client._link._idle_grpc[-1]
    # A PING of the wrong length, to which the daemon must answer with a GOAWAY.
    connection.raw.send(b"\0\0\1\6\0\0\0\0\0\0")
    connection.wait_for_input(20)
    assert client.pools()[0].name == "cpu"
    assert connection not in client._link._idle_grpc


@pytest.mark.parametrize("code", [ErrorCodes.NO_ERROR, ErrorCodes.REFUSED_STREAM, 99])
def test_a_reset_call_is_a_broken_connection(server, code):
    pending = server.called()
    server.h2.reset_stream(1, code)
    server.flush()
    with pytest.raises(ConnectionResetError, match="reset the call"):
        pending.result(20)


def test_settings_and_pings_that_come_with_a_reply_are_acknowledged_at_once(server):
    pending = server.called()
    server.h2.ping(b"12345678")
    server.answer(b"")
    server.flush()
    pending.result(20)
    seen = server.read_until(events.PingAckReceived)
    assert any(isinstance(event, events.SettingsAcknowledged) for event in seen)


def test_a_ping_on_an_idle_connection_is_answered_at_the_next_call(server):
    pending = server.called()
    server.answer(b"")
    server.flush()
    pending.result(20)
    server.h2.ping(b"12345678")
    server.flush()
    pending = server.start()
    server.read_until(events.PingAckReceived)
    server.answer(b"second")
    server.flush()
    assert pending.result(20) == b"second"


def test_the_daemons_trailers_only_reply(client):
    with (
        contextlib.closing(GrpcConnection(Address(client.address))) as connection,
        pytest.raises(shmd.ShmdError, match="Method not found"),
    ):
        call(connection, method="Unknown")


@pytest.mark.parametrize(
    ("headers", "error", "message"),
    [
        ([*HEAD, ("grpc-status", "5"), ("grpc-message", "a%20%C3%A9")], shmd.NotFound, "^a é$"),
        (
            [*HEAD, ("grpc-status", "5"), ("grpc-message", "5% %zz%ff.")],
            shmd.NotFound,
            "5% %zz.\\.",
        ),
        ([*HEAD, ("grpc-status", "14")], ConnectionResetError, "^$"),
        ([*HEAD, ("grpc-status", "0")], shmd.ShmdError, "not one gRPC message"),
        ([(":status", "404"), ("content-type", "text/html")], shmd.ShmdError, "HTTP status 404"),
    ],
)
def test_a_reply_that_is_one_block_of_headers(server, headers, error, message):
    pending = server.called()
    server.h2.send_headers(1, headers, end_stream=True)
    server.flush()
    with pytest.raises(error, match=message):
        pending.result(20)


def test_the_daemons_message_arrives_as_it_was_written(client):
    name = "100% é %41 + 漢"
    with pytest.raises(shmd.NotFound) as caught:
        client.remove(name)
    assert f'"/{client.namespace}/{name}"' in str(caught.value)
