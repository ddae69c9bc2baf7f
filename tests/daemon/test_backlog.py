"""Answers are right while the daemon has more releases to look at than it does at once."""

import signal

from shmd.daemon.server.watcher import SLICE

COUNT = 20 * SLICE


def fill(me):
    me.held = [me.client.acquire_array(str(n), 1, init=lambda a: a.fill(1)) for n in range(COUNT)]


def test_a_caller_sees_its_own_releases(start_daemon, rank):
    daemon = start_daemon("--capacity", f"{COUNT * 4}KiB")
    user = rank(daemon)
    for look in (
        lambda me: me.client.acquire_array(str(COUNT // 2), 1).item(),
        lambda me: len(me.client.list()),
        lambda me: me.client.pools()[0].used,
        lambda me: me.client.acquire_array("all", COUNT * 4096, "uint8").any(),
    ):
        user.run(fill)
        daemon.signal_server(signal.SIGSTOP)
        user.run(lambda me: me.held.clear())
        user.start(look)
        daemon.signal_server(signal.SIGCONT)
        assert not user.result()
    daemon.wait_until_empty()


def test_a_long_history_is_gone_when_the_call_that_drops_it_returns(start_daemon):
    client = start_daemon().client()
    channel = client.channel("c", history=COUNT)
    for version in range(10 * SLICE):
        channel.publish(version)
    channel.rewind(5 * SLICE)
    assert channel.versions() == list(range(1, 5 * SLICE + 1))
    client.remove("c")
    assert client.pools()[0].used == 4096


def test_a_waiter_takes_over_with_the_room_that_the_dead_creator_held(start_daemon, rank):
    daemon = start_daemon("--capacity", f"{COUNT * 4}KiB")
    creator, waiter = rank(daemon), rank(daemon)
    creator.run(fill)
    creator.run(lambda me: me.held.pop() is None)
    creator.start(lambda me: me.client.acquire_array("x", 1, init=lambda _: me.client.attach("no")))
    daemon.wait_for_waiters(1)
    waiter.start(lambda me: me.client.acquire_array("x", 1).item())
    daemon.wait_for_waiters(2)
    daemon.signal_server(signal.SIGSTOP)
    creator.kill()
    daemon.signal_server(signal.SIGCONT)
    assert waiter.result() == 0
    daemon.wait_until_empty()
