import math
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time

import pytest

import shmd
from shmd_client.link import link
from shmd_client.link.rpc import GrpcConnection
from shmd_client.link.sockets import DescriptorConnection
from shmd_protos.v1 import shmd_pb2 as pb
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
            link.Link.exchange.__defaults__ = (0.2, 0.0)
            link.PATIENCE = 0.2

        me.client.acquire("x", 1, init=outage)

    creator = rank()
    with pytest.raises(shmd.DaemonUnavailable):
        creator.run(create, daemon.process.pid, daemon.server_pid)
    daemon.process.send_signal(signal.SIGCONT)
    assert daemon.client().acquire("x", 1, init=lambda t: t.fill_(2), timeout=20).item() == 2
    wait_for(lambda: creator.run(lambda me: "shmd-abandon" not in str(threading.enumerate())))


def test_a_wait_that_every_server_breaks_off_still_ends(client, monkeypatch):
    def break_off(*_):
        attempts.append(time.sleep(0.11))
        assert len(attempts) < 30
        raise ConnectionResetError

    attempts = []
    client.pools()
    monkeypatch.setattr(link, "PATIENCE", 1.5)
    monkeypatch.setattr(link.Link, "_submit", break_off)
    request = pb.AcquireRequest(name="/x", wait=0.1, wait_filling=math.inf)
    with pytest.raises(shmd.DaemonUnavailable):
        client._link.submit(pb.Submission(acquire=request), link.ignore_reply)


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
