import contextlib
import os
import pickle
import signal
import socket
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import shmd
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb
from tests.harness.needs import need_root
from tests.harness.waiting import wait_for
from tests.harness.wire import Caller

ALICE, BOB = 54321, 54322
MIB = 1 << 20


@pytest.fixture(autouse=True)
def _root():
    need_root()


def refusal(me, call, *args):
    with pytest.raises(shmd.ShmdError) as raised:
        call(me, *args)
    return raised.type, str(raised.value)


def test_one_user_neither_sees_nor_reaches_anothers(start_daemon, rank):
    daemon = start_daemon("--capacity", "4MiB")
    alice, bob = rank(daemon, uid=ALICE), rank(daemon, uid=BOB)
    alice.hold("/secret/x", 3 * MIB, torch.uint8, init=lambda t: t.fill_(1))
    ticket = alice.run(lambda me: bytes(ForkingPickler.dumps(me.tensor)))
    token = alice.run(lambda me: me.client._link.presence.token)

    def remove_hers(me):
        me.client._link.remove("/secret/x", uid=ALICE)

    def resume_as_her(me):
        with Caller(me.client.address, hello=False) as caller:
            return caller.call(hello=wire.Hello(token=token)).code

    assert bob.run(lambda me: me.client.list()) == []
    assert bob.run(refusal, lambda me: me.client.attach("/secret/x", timeout=0))[0] is shmd.NotFound
    assert bob.run(refusal, lambda me: me.client.remove("/secret/x"))[0] is shmd.NotFound
    assert bob.run(refusal, remove_hers)[0] is shmd.PermissionDenied
    assert bob.run(refusal, lambda me: pickle.loads(ticket))[0] is shmd.NotFound
    assert bob.run(resume_as_her) != 0
    for call in (
        lambda me: me.client.attach("x", timeout=0),
        lambda me: me.client.acquire("y", MIB),
    ):
        assert "secret" not in bob.run(refusal, call)[1]
    assert "secret" not in daemon.scrape()
    assert bob.run(lambda me: me.client.acquire("/secret/x", 2).tolist()) == [0, 0]
    assert alice.run(lambda me: pickle.loads(ticket).eq(1).all().item())


def test_a_reader_cannot_reopen_its_lease_for_writing(daemon, rank):
    def reopen(me):
        with Caller(me.client.address) as caller:
            caller.call(open=wire.Open(acquire=pb.AcquireRequest(name="/x"), readonly=True))
            path = f"/proc/self/fd/{caller.descriptors[-1]}"
            assert os.readlink(path).startswith("/memfd:shmd ")
            os.open(path, os.O_RDWR)

    with pytest.raises(PermissionError):
        rank(uid=ALICE).hold("/x", 1).run(reopen)


def test_root_lists_and_removes_everyones_but_attaches_only_its_own(daemon, rank):
    alice, bob = rank(uid=ALICE).hold("/x", 1), rank(uid=BOB).hold("/x", 1)
    root = daemon.client()
    assert [(i.uid, i.holders) for i in root.list()] == [(ALICE, [alice.pid]), (BOB, [bob.pid])]
    assert daemon.metric("shmd_user_used_bytes", user=str(BOB)) == 4096
    with pytest.raises(shmd.NotFound):
        root.attach("/x", timeout=0)
    assert "--user" in daemon.run("rm", "/x").stderr
    assert daemon.run("rm", "--user", str(BOB), "/x").returncode == 0
    assert [info.removed for info in root.list()] == [False, True]
    assert daemon.run("rm", "--prefix", "/").returncode == 0
    assert [info.removed for info in root.list()] == [True, True]


def test_a_quota_binds_one_user_and_evicts_only_their_own(start_daemon, rank):
    daemon = start_daemon(config='[pools.cpu]\ncapacity = "8MiB"\nquota = "50%"\nmax_keep = "1h"')
    alice, bob = rank(daemon, uid=ALICE), rank(daemon, uid=BOB)
    for user in (bob, alice):
        user.run(lambda me: me.client.acquire("kept", 2 * MIB, torch.uint8, keep=60).numel())
    alice.hold("x", 3 * MIB, torch.uint8)
    kind, message = alice.run(refusal, lambda me: me.client.acquire("y", 2 * MIB, torch.uint8))
    assert kind is shmd.OutOfMemory
    assert 'your quota in pool "cpu" has 1.0 MiB of 4.0 MiB free' in message
    assert [(i.uid, i.name) for i in daemon.client().list()] == [
        (BOB, "/default/kept"),
        (ALICE, "/default/x"),
    ]
    assert (
        "at most 60 min"
        in bob.run(refusal, lambda me: me.client.acquire("z", 1, keep="forever"))[1]
    )


def many_segments(me):
    me.held = [me.client.acquire(str(number), 1) for number in range(4)]
    me.client.acquire("one more", 1)


def many_tickets(me):
    tensor = me.client.acquire("x", 1)
    for _ in range(5):
        ForkingPickler.dumps(tensor)


def many_waiters(me):
    for _ in range(4):
        threading.Thread(target=me.client.attach, args=("never",), daemon=True).start()
    wait_for(lambda: me.client._link.status().waiters == 4)
    me.client.attach("never")


def many_callers(me):
    me.held = [Caller(me.client.address) for _ in range(4)]
    me.client.pools()


@pytest.mark.parametrize(
    ("limit", "exceed"),
    [
        ("segments", many_segments),
        ("tickets", many_tickets),
        ("waiters", many_waiters),
        ("clients", many_callers),
        ("connections", many_callers),
    ],
)
def test_a_user_past_a_limit_is_refused_and_others_are_not(start_daemon, rank, limit, exceed):
    daemon = start_daemon(config=f"[limits]\n{limit} = 4")
    with pytest.raises(shmd.InvalidRequest, match="allows one user 4") as caught:
        rank(daemon, uid=ALICE).run(exceed)
    assert type(caught.value) is shmd.LimitReached
    assert (caught.value.limit, caught.value.allowed) == (limit, 4)
    assert f"`{limit}` under [limits]. The daemon rereads {daemon.config}" in str(caught.value)
    assert rank(daemon, uid=BOB).run(lambda me: me.client.acquire("x", 1).item()) == 0


def test_grpc_connections_past_the_limit_are_closed(start_daemon, rank):
    def connect(me, count):
        me.connections = [socket.socket(socket.AF_UNIX) for _ in range(count)]
        for connection in me.connections:
            connection.connect(f"{me.client.address}/shmd.sock")

    def still_open(me):
        def is_open(connection):
            with contextlib.suppress(BlockingIOError):
                while connection.recv(4096, socket.MSG_DONTWAIT):
                    pass
                return False
            return True

        return sum(map(is_open, me.connections))

    daemon = start_daemon(config="[limits]\nconnections = 20")
    alice, bob = rank(daemon, uid=ALICE), rank(daemon, uid=BOB)
    bob.run(connect, 20)
    alice.run(connect, 200)
    wait_for(lambda: alice.run(still_open) == 20)
    assert bob.run(still_open) == 20


def test_a_flood_and_a_stopped_client_stall_nobody_else(daemon, rank):
    def flood(me):
        def call():
            while True:
                with contextlib.suppress(shmd.NotFound):
                    me.client.attach("nothing", timeout=0)

        for _ in range(16):
            threading.Thread(target=call, daemon=True).start()

    flooders = [rank(uid=ALICE) for _ in range(2)]
    for flooder in flooders:
        flooder.run(flood)
    wait_for(lambda: daemon.metric("shmd_acquires_total", result="not_found") > 100)
    flooders[0].signal(signal.SIGSTOP)
    work = lambda me: sum(me.client.acquire("x", 1).add_(1).item() for _ in range(50))  # noqa: E731
    assert rank(uid=BOB).run(work) == 50
