import os
import resource
import subprocess
import sys

import pytest

import shmd
from shmd_client.transport.rpc import GrpcConnection
from shmd_protos.v1 import shmd_pb2 as pb
from tests.harness.programs import run


def test_a_connection_that_has_run_out_of_stream_ids_is_replaced(client):
    client.pools()
    (connection,) = client._link._idle_grpc[-1:]
    connection._h2.highest_outbound_stream_id = 2**31 - 1
    assert client.pools()[0].name == "cpu"
    assert connection not in client._link._idle_grpc


def test_flow_control_lasts_through_more_data_than_a_window(daemon):
    client = daemon.client()
    held = [client.acquire(f"{number:01024}", 1) for number in range(600)]
    request = pb.ListRequest(prefix="/", page_token=" " * 30_000 + "0")
    client.pools()
    connection = client._link._idle_grpc[-1]
    for _ in range(20):
        assert len(client._link.call("List", request, pb.ListReply).entries) == 500
    assert client._link._idle_grpc[-1] is connection
    assert len(client.list()) == len(held)


def test_an_oversized_request_is_refused_before_it_is_sent(client):
    with pytest.raises(shmd.InvalidRequest, match="at most 32,768 bytes"):
        client._link.call("List", pb.ListRequest(prefix="x" * 40_000), pb.ListReply)


@pytest.mark.parametrize("method", ["Acquire", "Publish", "Remove"])
def test_a_lost_reply_is_harmless(daemon, monkeypatch, method):
    call, lost = GrpcConnection.call, []

    def lose_first_reply(self, name, *args):
        reply = call(self, name, *args)
        if name == method and not lost:
            lost.append(reply)
            raise ConnectionResetError
        return reply

    monkeypatch.setattr(GrpcConnection, "call", lose_first_reply)
    client = daemon.client()
    assert client.acquire("x", 1, init=lambda t: t.add_(1), keep="forever").item() == 1
    client.remove("x")
    assert lost
    daemon.wait_until_empty()


def test_at_the_descriptor_limit_a_dropped_descriptor_is_an_error(daemon, rank):
    def exhaust(me):
        me.client.list()
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        spare = []
        with pytest.raises(OSError, match="Too many"):
            while True:
                spare.append(os.dup(0))
        with pytest.raises(shmd.InvalidRequest, match="ulimit -n"):
            me.client.attach("x")
        for descriptor in spare:
            os.close(descriptor)
        return me.client.attach("x").item()

    rank().hold("x", 1, init=lambda t: t.fill_(8))
    assert rank().run(exhaust) == 8


def test_a_program_that_we_execute_inherits_no_descriptor(client):
    def list_descriptors(tensor):
        listing.append(subprocess.check_output(["ls", "-l", "/proc/self/fd"], close_fds=False))

    listing = []
    client.acquire("x", 1, init=list_descriptors)
    assert b"/proc/" in listing[0]
    assert b"memfd:shmd" not in listing[0]


def test_the_client_never_imports_grpc_and_the_daemon_never_torch(daemon):
    program = "import shmd, sys; shmd.Client().acquire('x', 1); print('grpc' in sys.modules)"
    assert run([sys.executable, "-c", program], daemon.env).strip() == "False"
    for pid in (daemon.process.pid, daemon.server_pid):
        with open(f"/proc/{pid}/maps") as maps:
            assert "libtorch" not in maps.read()
