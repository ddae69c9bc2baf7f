import multiprocessing
import os
import random
import signal
import sys
import time

import pytest

from shmd_client.link.sockets import Socket
from tests.harness.programs import run
from tests.harness.waiting import is_running, wait_for


def hang(tensor):
    tensor.fill_(-1)
    signal.pause()


def test_a_killed_holder_leaves_the_survivors_data(daemon, rank):
    creator = rank().hold("x", 1 << 20, init=lambda t: t.fill_(3))
    survivor = rank().hold("x", 1 << 20)
    creator.kill()
    wait_for(lambda: daemon.client().list()[0].holders == [survivor.pid])
    assert survivor.run(lambda me: me.tensor.eq(3).all().item())
    survivor.kill()
    daemon.wait_until_empty()
    wait_for(lambda: daemon.metric("shmd_freed_bytes_total", reason="crash") == 4 << 20)
    assert daemon.metric("shmd_client_crashes_total") == 2
    assert f"freed (crash), last held by pid {survivor.pid}" in daemon.log()


def test_a_killed_waiter_gets_nothing(daemon, rank):
    waiter = rank().start(lambda me: me.client.attach("x"))
    daemon.wait_for_waiters(1)
    waiter.kill()
    daemon.wait_for_waiters(0)
    daemon.client().acquire("x", 1)
    daemon.wait_until_empty()


def test_one_waiter_takes_over_from_a_killed_creator_with_fresh_memory(daemon, rank):
    creator = rank().start(lambda me: me.client.acquire("x", 4, init=hang))
    wait_for(lambda: [i for i in daemon.client().list() if i.holders])

    def take_over(me):
        me.tensor = me.client.acquire("x", 4, init=lambda t: t.add_(1))
        return me.tensor.tolist()

    waiters = [rank().start(take_over) for _ in range(3)]
    waiters.append(rank().start(lambda me: me.client.attach("x").tolist()))
    daemon.wait_for_waiters(4)
    creator.kill()
    assert [waiter.result() for waiter in waiters] == [[1] * 4] * 4
    for waiter in waiters:
        waiter.exit()
    daemon.wait_until_empty()


def test_a_forked_child_does_not_hide_its_parents_death(daemon, rank, tmp_path):
    def fork_and_hang(tensor):
        if child := os.fork():
            (tmp_path / str(child)).touch()
        signal.pause()

    creator = rank().start(lambda me: me.client.acquire("x", 4, init=fork_and_hang))
    child = int(wait_for(lambda: os.listdir(tmp_path))[0])
    try:
        creator.signal(signal.SIGKILL)
        assert daemon.client().acquire("x", 4, timeout=20).sum() == 0
    finally:
        os.kill(child, signal.SIGKILL)
    daemon.wait_until_empty()


@pytest.mark.parametrize("with_child", [False, True])
def test_killed_with_a_descriptor_in_flight(daemon, rank, tmp_path, with_child):
    def receive_nothing(me):
        me.client.pools()
        arrived = Socket.wait_for_input

        def stall(connection, deadline, **options):
            arrived(connection, deadline, **options)
            child = with_child and os.fork()
            if child or not with_child:
                (tmp_path / str(int(child))).touch()
            signal.pause()

        Socket.wait_for_input = stall
        me.client.attach("x")

    owner = rank().hold("x", 1)
    victim = rank().start(receive_nothing)
    child = int(wait_for(lambda: os.listdir(tmp_path))[0])
    try:
        owner.exit()
        assert daemon.used() > 0
        victim.signal(signal.SIGKILL)
        daemon.wait_until_empty()
    finally:
        if child:
            os.kill(child, signal.SIGKILL)


def test_kills_at_random_instants_leak_nothing(daemon, rank):
    def churn(me, seed):
        chooser = random.Random(seed)
        held = {}
        while True:
            name = chooser.choice(["a", "b", "c", "steady"])
            held[name] = me.client.acquire(name, 1 << 20, init=lambda t: t.fill_(5))
            assert held[name][0] == held[name][-1] == 5
            held.pop(chooser.choice("abc"), None)

    steady = daemon.client().acquire("steady", 1 << 20, init=lambda t: t.fill_(5))
    chooser = random.Random(0)
    ranks = [rank().start(churn, seed) for seed in range(3)]
    for seed in range(3, 40):
        time.sleep(chooser.uniform(0, 0.03))
        victim = ranks.pop(chooser.randrange(3))
        assert not victim.has_result(), victim.result()
        victim.kill()
        ranks.append(rank().start(churn, seed))
    for victim in ranks:
        victim.kill()
    wait_for(lambda: [info.name for info in daemon.client().list()] == ["/default/steady"])
    assert steady.eq(5).all()
    del steady
    daemon.wait_until_empty()


def test_a_child_holds_what_its_dead_parent_held_and_is_listed(daemon, rank):
    def fork(me):
        return os.fork() or signal.pause()

    parent = rank().hold("x", 2, init=lambda t: t.fill_(4))
    child = parent.run(fork)
    try:
        assert daemon.client().list()[0].holders == sorted([parent.pid, child])
        parent.signal(signal.SIGKILL)
        wait_for(lambda: not is_running(parent.pid))
        assert daemon.client().list()[0].holders == [child]
        assert daemon.client().attach("x", timeout=0).tolist() == [4, 4]
    finally:
        os.kill(child, signal.SIGKILL)
    daemon.wait_until_empty()


def test_a_stopped_holder_keeps_its_memory(daemon, rank):
    rank().hold("x", 1, init=lambda t: t.fill_(1)).signal(signal.SIGSTOP)
    daemon.replace_server()
    assert daemon.client().attach("x", timeout=0).item() == 1


CLEAN_EXITS = """
import multiprocessing, sys, shmd

def child(tensor):
    global held
    held = shmd.Client().acquire("y", 1)
    tensor += 1

def quiet_child(tensor):
    tensor += 1

if __name__ == "__main__":
    tensor = shmd.Client().acquire("x", 1)
    multiprocessing.set_forkserver_preload(["torch"])
    for method in multiprocessing.get_all_start_methods():
        for target in (child, quiet_child):
            process = multiprocessing.get_context(method).Process(target=target, args=(tensor,))
            process.start()
            process.join()
    print(tensor.item())
    sys.exit(0)
"""


def test_clean_exits_print_nothing_and_are_no_crashes(daemon, tmp_path):
    (tmp_path / "job.py").write_text(CLEAN_EXITS)
    output = run([sys.executable, tmp_path / "job.py"], daemon.env)
    assert float(output) == 2 * len(multiprocessing.get_all_start_methods())
    daemon.wait_until_empty()
    wait_for(lambda: daemon.status().clients == 0)
    wait_for(lambda: daemon.metric("shmd_freed_bytes_total", reason="released") == 4 * 4096)
    assert daemon.metric("shmd_client_crashes_total") == 0
    assert "WARNING" not in daemon.log()


def test_an_attach_waits_on_when_a_later_waiter_takes_over(daemon, rank):
    creator = rank().start(lambda me: me.client.acquire("x", 1, init=lambda _: signal.pause()))
    wait_for(daemon.client().list)
    # Its patience with an absent name is spent by the time that the creator dies.
    reader = rank().start(lambda me: type(me.client)(timeout=0).attach("x").item())
    daemon.wait_for_waiters(1)
    rank().start(lambda me: me.client.acquire("x", 1, init=lambda t: t.fill_(3)).item())
    daemon.wait_for_waiters(2)
    creator.kill()
    assert reader.result() == 3
