import math
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading

import pytest

import shmd
from shmd_client.link.rpc import GrpcConnection
from shmd_client.link.sockets import DescriptorConnection, ignore_reply
from shmd_protos.address import DESCRIPTOR_SOCKET
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb
from tests.harness.clock import driven
from tests.harness.programs import run
from tests.harness.waiting import is_running, wait_for


@pytest.mark.parametrize("which", ["claimed", "published", "Remove"])
def test_a_lost_reply_is_harmless(daemon, monkeypatch, which):
    call, receive, lost = GrpcConnection.call, DescriptorConnection.receive, []

    def lose_once(wanted):
        if wanted and not lost:
            lost.append(which)
            raise ConnectionResetError

    def lossy_call(self, name, *args):
        reply = call(self, name, *args)
        lose_once(name == which)
        return reply

    def lossy_receive(self, use):
        def lossy_use(reply, descriptors):
            lose_once(which in [field.name for field, _ in reply.ListFields()])
            return use(reply, descriptors)

        return receive(self, lossy_use)

    monkeypatch.setattr(GrpcConnection, "call", lossy_call)
    monkeypatch.setattr(DescriptorConnection, "receive", lossy_receive)
    client = daemon.client()
    assert client.acquire("x", 1, init=lambda t: t.add_(1), keep="forever").item() == 1
    client.remove("x")
    assert lost
    daemon.wait_until_empty()


def test_a_claim_that_could_not_be_published_is_given_up_with_no_further_call(daemon, rank):
    def create(me, keeper, server):
        def outage(tensor):
            os.kill(keeper, signal.SIGSTOP)
            os.kill(server, signal.SIGKILL)
            wait_for(lambda: not is_running(server))
            clock.speed_up(40)

        with driven() as clock:
            me.client.acquire("x", 1, init=outage)

    creator = rank()
    with pytest.raises(shmd.DaemonUnavailable):
        creator.run(create, daemon.process.pid, daemon.server_pid)
    daemon.process.send_signal(signal.SIGCONT)
    assert daemon.client().acquire("x", 1, init=lambda t: t.fill_(2), timeout=20).item() == 2
    wait_for(lambda: creator.run(lambda me: not me.client._link._reporting.locked()))


def test_a_wait_that_every_server_breaks_off_still_ends(client, monkeypatch):
    def break_off(*_):
        attempts.append(clock.jump(0.6))
        assert len(attempts) < 30
        raise ConnectionResetError

    attempts = []
    client.pools()
    monkeypatch.setattr(GrpcConnection, "submit", break_off)
    request = pb.AcquireRequest(name="/x", request_id="id", wait=0.1, wait_filling=math.inf)
    with driven() as clock, pytest.raises(shmd.DaemonUnavailable):
        client._link.acquire(request, ignore_reply)


def test_a_daemon_before_0_3_0_is_refused_at_hello(tmp_path):
    def answer_hello():
        with listener.accept()[0] as connection:
            connection.recv(1 << 16)
            connection.send(wire.DescriptorReply(welcome={"token": "t"}).SerializeToString())

    client = shmd.Client(tmp_path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        with client._link.address.socket_path(DESCRIPTOR_SOCKET) as path:
            listener.bind(path)
        listener.listen()
        threading.Thread(target=answer_hello, daemon=True).start()
        with pytest.raises(shmd.DaemonUnavailable, match=r"older than 0\.3\.0.*Upgrade"):
            client.pools()


def test_an_alarm_that_rings_during_a_look_at_the_daemon_is_not_swallowed(client, monkeypatch):
    def ring(*_):
        raise TimeoutError

    client.pools()
    client.close()
    monkeypatch.setattr(DescriptorConnection, "exchange", ring)
    with pytest.raises(TimeoutError):
        client._link.notice_replacement()


def test_at_the_descriptor_limit_a_dropped_descriptor_is_an_error(daemon, rank):
    def exhaust(me):
        me.client.list()
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        spare = []
        with pytest.raises(OSError, match="Too many"):
            while True:
                spare.append(os.dup(0))
        with pytest.raises(shmd.LimitReached, match="ulimit -n"):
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


def test_the_client_never_imports_grpc_and_the_daemon_never_torch_or_numpy(daemon):
    program = "import shmd, sys; shmd.Client().acquire('x', 1); print('grpc' in sys.modules)"
    assert run([sys.executable, "-c", program], daemon.env).strip() == "False"
    for pid in (daemon.process.pid, daemon.server_pid):
        with open(f"/proc/{pid}/maps") as maps:
            assert re.findall("libtorch|/numpy/", maps.read()) == []
