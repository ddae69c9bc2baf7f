"""Whatever a socket answers, a call ends in a result, a ShmdError or a broken connection."""

import contextlib
import socket
import tempfile
import threading

import h2.config
import h2.connection
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shmd
from shmd_client import native
from shmd_client.link.rpc import GrpcConnection
from shmd_client.link.sockets import DescriptorConnection
from shmd_protos.address import DESCRIPTOR_SOCKET, GRPC_SOCKET, Address
from shmd_protos.framing import MAX_REPLY_BYTES, frame, unframe
from shmd_protos.v1 import descriptors_pb2 as wire
from tests.harness.caps import capped

OK = [("grpc-status", "0")]


@contextlib.contextmanager
def connected(kind):
    """A connection, and its far end."""
    leaf, how = GRPC_SOCKET, socket.SOCK_STREAM
    if kind is DescriptorConnection:
        leaf, how = DESCRIPTOR_SOCKET, socket.SOCK_SEQPACKET
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, how) as listener:
        listener.bind(f"{folder}/{leaf}")
        listener.listen()
        with contextlib.closing(kind(Address(folder))) as near, listener.accept()[0] as far:
            yield near, far


def reply_with(body, trailers=OK, header=()):
    """The bytes of a server's answer to a connection's first call."""
    caller = h2.connection.H2Connection()
    caller.initiate_connection()
    target = {":method": "POST", ":scheme": "http", ":path": "/", ":authority": "localhost"}
    caller.send_headers(1, list(target.items()), end_stream=True)
    server = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
    server.initiate_connection()
    server.receive_data(caller.data_to_send())
    server.send_headers(1, [(":status", "200"), *header])
    server.send_data(1, body)
    if trailers:
        server.send_headers(1, trailers, end_stream=True)
    return server.data_to_send()


def call_answered_by(data):
    with connected(GrpcConnection) as (near, far):
        far.sendall(data)
        far.shutdown(socket.SHUT_WR)
        with capped():
            return near.call("Status", b"", "", 20)


GOOD = reply_with(frame(b"message"))


@given(st.binary(max_size=64), st.integers(0, 70), st.binary(max_size=2))
def test_only_a_whole_frame_is_unframed(message, at, other):
    whole = frame(message)
    assert unframe(whole) == message
    changed = whole[:at] + other + whole[at + 1 :]
    with contextlib.suppress(shmd.ShmdError):
        assert frame(unframe(changed)) == changed


def test_a_reply_cut_short_anywhere_is_a_broken_connection():
    assert call_answered_by(GOOD) == b"message"
    for length in range(len(GOOD)):
        with pytest.raises(ConnectionResetError):
            call_answered_by(GOOD[:length])


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(GOOD) - 1), st.integers(0, 255)), max_size=3))
def test_a_damaged_stream(changes):
    data = bytearray(GOOD)
    for at, byte in changes:
        data[at] = byte
    with contextlib.suppress(shmd.ShmdError, ConnectionResetError):
        assert len(call_answered_by(data)) == len(b"message")


@given(st.integers(1, 200).map(b"%d".__mod__) | st.binary(max_size=4), st.binary(max_size=12))
def test_any_status_but_zero_is_an_error(status, text):
    trailers = [("grpc-status", status + b"0" * (status.strip() == b"0")), ("grpc-message", text)]
    with pytest.raises((shmd.ShmdError, ConnectionResetError)):
        call_answered_by(reply_with(frame(b""), trailers))


def test_headers_past_the_limit_are_refused():
    with pytest.raises(ConnectionResetError, match="HTTP/2"):
        call_answered_by(reply_with(b"", header=[("x", "0" * 100_000)]))


def test_an_endless_reply_is_refused_at_the_limit_and_not_retried():
    def flood():
        data = (16384).to_bytes(3, "big") + b"\0\0\0\0\0\1" + bytes(16384)
        with contextlib.suppress(OSError):
            far.sendall(reply_with(b"", trailers=None))
            while True:
                far.sendall(data)

    with connected(GrpcConnection) as (near, far):
        thread = threading.Thread(target=flood, daemon=True)
        thread.start()
        with capped(seconds=5), pytest.raises(shmd.ShmdError, match=f"{MAX_REPLY_BYTES:,} bytes"):
            near.call("Status", b"", "", 20)
        near.close()
        thread.join(20)


@given(st.binary(max_size=24))
def test_any_packet_on_the_descriptor_socket(packet):
    request = wire.DescriptorRequest(hello=wire.Hello())
    with connected(DescriptorConnection) as (near, far):
        far.send(packet)
        with capped(), contextlib.suppress(shmd.ShmdError, ConnectionResetError):
            assert near.exchange(request, lambda reply, _: reply.code, 20) == 0


@pytest.mark.parametrize("use", [lambda c: c.pools(), lambda c: c.acquire("x", 1)])
def test_a_message_that_is_not_protobuf_is_a_shmd_error(client, monkeypatch, use):
    client.pools()
    monkeypatch.setattr(GrpcConnection, "call", lambda *_: b"\xff")
    monkeypatch.setattr(native.core, "receive", lambda *_: b"\xff")
    with pytest.raises(shmd.ShmdError, match=r"reply is not a valid \w+"):
        use(client)
