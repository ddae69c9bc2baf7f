import itertools
import os
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import shmd
from shmd_client.link.link import Link
from tests.harness.daemon import paused
from tests.harness.waiting import wait_for

MIB = 1 << 20


def state(value, size=1000):
    return {"step": value, "w": torch.full((size,), value), "b": np.full(7, value)}


def value_of(obj):
    """The value of a whole version."""
    (value,) = {obj["step"], *np.unique(obj["w"].numpy()).tolist(), *obj["b"].tolist()}
    return value


def test_versions_count_up_and_the_newest_stay(client):
    channel, reader = client.channel("c", history=2), client.channel("c")
    assert reader.versions() == []
    assert [channel.publish(state(n)) for n in (10, 20, 30)] == [1, 2, 3]
    assert channel.publish(state(70), version=np.int64(7)) == 7
    assert reader.versions() == [3, 7]
    version, newest = reader.latest()
    assert (version, value_of(newest), value_of(reader.get(3))) == (7, 70, 30)
    with pytest.raises(shmd.NotFound, match=r"no version 2; it has \[3, 7\]"):
        reader.get(2)
    assert pickle.loads(pickle.dumps(channel)).publish(None) == 8
    assert reader.versions() == [7, 8]


def test_latest_waits_for_a_newer_version(daemon, rank):
    channel = daemon.client().channel("c")
    channel.publish("old")
    with pytest.raises(shmd.Timeout, match="no version above 1"):
        channel.latest(after=1, timeout=0.01)
    for kind in (shmd.Timeout, shmd.NotFound):
        with pytest.raises(kind):
            channel.latest(after=1, timeout=0)
    reader = rank().start(lambda me: me.client.channel("c").latest(after=1))
    daemon.wait_for_waiters(1)
    channel.publish("new")
    assert reader.result() == (2, "new")


def has_news(channel, after):
    try:
        return channel.latest(after, timeout=0)
    except shmd.Timeout:
        return None


def test_with_no_news_a_reader_makes_no_call(daemon, rank, monkeypatch):
    def publish(me, value):
        return me.client.channel("c").publish(state(value))

    def refuse(*arguments, **options):
        raise AssertionError("a call")

    channel, publisher = daemon.client().channel("c"), rank()
    with monkeypatch.context() as patch:
        patch.setattr(Link, "_retry", refuse)
        assert not has_news(channel, 0)
        with pytest.raises(shmd.NotFound):
            channel.current(timeout=0)
    for value in (1, 2):
        publisher.run(publish, value)
        assert has_news(channel, value - 1)[0] == value
        version, first = channel.current()
        assert (version, value_of(first)) == (value, value)
        with paused(daemon.server_pid), monkeypatch.context() as patch:
            patch.setattr(Link, "_retry", refuse)
            assert channel.current()[1] is channel.current(timeout=0)[1] is first
            assert not has_news(channel, value) and not has_news(channel, 99)


def test_a_new_server_tells_the_news_that_the_last_one_did_not(daemon):
    channel = daemon.client().channel("c")
    channel.publish("old")
    assert channel.current() == (1, "old")
    page = channel.mapping.whole()
    before = page.copy()
    channel.publish("new")
    page[:] = before  # as if the server had died just after it wrote its journal
    daemon.replace_server()
    assert channel.current() == has_news(channel, 1) == (2, "new")


def test_every_kind_of_reader_notices_a_rollback(daemon, rank):
    def publish(me, by, *steps):
        channel = me.client.channel("c", history=9)
        return [channel.publish(by, step) for step in steps]

    client, learner = daemon.client(), rank()
    channel = client.channel("c")
    learner.run(publish, "dead", 4, 5, 6)
    with ThreadPoolExecutor(1) as thread:
        assert channel.latest() == thread.submit(channel.current).result() == (6, "dead")
        sent = bytes(ForkingPickler.dumps(channel))
        learner.kill()
        (learner := rank()).run(publish, "restarted", 5, 6)
        new = 6, "restarted"
        assert has_news(client.channel("c"), 6) == has_news(channel, 6) == channel.current() == new
        assert thread.submit(has_news, channel, 6).result() == new
        assert rank().run(lambda me: has_news(pickle.loads(sent), 6)) == new
        assert not has_news(channel, 6) and not thread.submit(has_news, channel, 6).result()
    # This one has read nothing, and knows the number from elsewhere.
    waiter = rank().start(lambda me: me.client.channel("c").latest(after=6))
    daemon.wait_for_waiters(1)
    channel.rewind(4)
    assert waiter.result() == channel.latest(after=6) == channel.current() == (4, "dead")
    # A number that it never read is one to wait for.
    assert not has_news(channel, 4) and not has_news(channel, 7)
    channel.rewind(0)
    assert not has_news(channel, 4)
    with pytest.raises(shmd.Timeout, match="none yet"):
        channel.current(timeout=0.01)
    learner.run(publish, "afresh", 1)
    assert channel.latest(after=4) == channel.current() == (1, "afresh")


def test_readers_that_share_a_handle_are_each_told_of_a_rollback(client):
    channel = client.channel("c", history=9)
    readers = [channel.latest(channel.publish("dropped") - 1)[0] for _ in range(4)] + [4]
    assert channel.current()[0] == 4
    channel.rewind(1)
    assert channel.current()[0] == 1
    with ThreadPoolExecutor(1) as thread:
        for poll in (has_news, lambda *given: thread.submit(has_news, *given).result()):
            assert [poll(channel, version) for version in readers] == [None] + [(1, "dropped")] * 4
    # Once the numbers are in use again, they are ones to wait beyond.
    for version in (2, 3, 4):
        channel.publish("new")
        assert has_news(channel, version - 1) == (version, "new")
        assert not has_news(channel, version)


def test_close_ends_the_waits_of_that_handle_alone(daemon):
    client = daemon.client()
    channel, other = client.channel("c"), client.channel("c")
    with ThreadPoolExecutor() as threads:
        waits = [threads.submit(wait, timeout=60) for wait in (channel.current, channel.latest)]
        spared = threads.submit(other.current, timeout=60)
        daemon.wait_for_waiters(3)
        channel.close()
        for wait in waits:
            with pytest.raises(shmd.InvalidRequest, match="is closed"):
                wait.result(20)
        other.publish("new")
        assert spared.result() == (1, "new")
    with pytest.raises(shmd.InvalidRequest, match="is closed"):
        channel.current()


def test_threads_get_the_same_objects(client):
    channel = client.channel("c")
    with ThreadPoolExecutor(4) as threads:
        for value in range(1, 20):
            channel.publish(state(value))
            got = [read.result() for read in [threads.submit(channel.current) for _ in range(4)]]
            assert {(version, id(obj)) for version, obj in got} == {(value, id(got[0][1]))}


def test_idle_readers_and_their_children_do_not_keep_the_next_version_out(start_daemon, rank):
    def read_and_fork(me):
        me.channel, (child_waits, _) = me.client.channel("c"), os.pipe()
        assert me.channel.current()[0] == 1
        if not os.fork():
            os.close(_)
            try:
                os.read(child_waits, 1)  # until its parent ends
            finally:
                os._exit(0)

    daemon = start_daemon("--capacity", "10MiB")  # room for two versions
    channel, reader = daemon.client().channel("c"), rank(daemon)
    channel.publish(np.full(4 * MIB, 1, np.uint8))
    reader.run(read_and_fork)
    for value in range(2, 7):
        channel.publish(np.full(4 * MIB, value, np.uint8), timeout=20)
        if value % 2:
            assert reader.run(lambda me: me.channel.current()[1][-1]) == value

    # Only what the program itself holds is in the way.
    held = channel.current()[1]
    channel.publish(held)
    with pytest.raises(shmd.OutOfMemory, match=f"Waited 1.* version 6 .*held by pid {os.getpid()}"):
        channel.publish(held)
    del held
    channel.current()
    channel.close()
    reader.run(lambda me: me.channel.close())
    reader.exit()
    wait_for(lambda: daemon.used() == 0)


def test_a_version_never_changes(client):
    channel, mine = client.channel("c"), state(1)
    channel.publish(mine)
    mine["w"] += 5
    held, scribbled = channel.get(1), channel.get(1)
    scribbled["w"] += 5
    assert value_of(channel.get(1)) == 1
    for n in range(2, 8):
        channel.publish(state(n))
    assert value_of(held) == 1


def test_memory_stays_bounded_and_pages_are_reused(daemon):
    client, inodes = daemon.client(), set()
    with client.channel("c") as channel:
        for n in range(1, 12):
            channel.publish({**state(n, MIB), "log": "x" * 500 * n})
            newest = channel.get(n)
            assert value_of(newest) == n
            with open("/proc/self/maps") as maps:
                address = newest["w"].data_ptr()
                for span, *_, inode, _, _ in (m.split() for m in maps if "memfd:shmd " in m):
                    start, stop = (int(end, 16) for end in span.split("-"))
                    inodes |= {inode} if start <= address < stop else set()
            del newest
            wait_for(lambda: daemon.used() < 9 * MIB)
    assert len(inodes) == 2
    wait_for(lambda: daemon.used() == 0)


def test_a_failed_publish_leaves_the_previous_version(start_daemon):
    daemon = start_daemon("--capacity", "4MiB")
    channel = daemon.client().channel("c")
    channel.publish(state(5), version=5)
    used = daemon.used()
    failures = [
        ([threading.Lock()], None, shmd.InvalidRequest, r"obj\[0\]"),
        (state(6, MIB), None, shmd.OutOfMemory, 'A new version of "/default/c" needs'),
        (state(6), 5, shmd.InvalidRequest, "is at version 5"),
        (state(6), 4, shmd.InvalidRequest, "rewind"),
        *((state(6), bad, shmd.InvalidRequest, "an int") for bad in (0, -1, 6.0, True, 2**63)),
    ]
    for obj, version, kind, words in failures:
        with pytest.raises(kind, match=words) as kept:
            channel.publish(obj, version)
        assert (channel.versions(), value_of(channel.get(5))) == ([5], 5), kept
        wait_for(lambda: daemon.used() == used)


def test_bad_arguments(client):
    for history in (0, -1, 1.5, None):
        with pytest.raises(shmd.InvalidRequest, match="history"):
            client.channel("c", history=history)
    channel = client.channel("c")
    for call in (
        channel.get,
        channel.latest,
        channel.rewind,
        channel.current,
        lambda t: channel.latest(0, t),
        lambda t: channel.publish(1, timeout=t),
    ):
        for bad in (-1, "1"):
            with pytest.raises(shmd.InvalidRequest):
                call(bad)


def test_a_restarted_publisher_may_repeat_steps_but_not_wipe_the_history(daemon, rank):
    def save(me):
        channel = me.client.channel("c", history=3, keep=60)
        return [channel.publish(state(step), step) for step in (4, 5, 6)]

    trainer = rank()
    trainer.run(save)
    trainer.kill()
    channel = daemon.client().channel("c", history=3)
    with pytest.raises(shmd.InvalidRequest, match="is at version 6"):
        channel.publish(state(1), 1)
    channel.publish(state(50), 5)
    assert (channel.versions(), value_of(channel.get(5))) == ([4, 5], 50)
    channel.rewind(9)
    channel.rewind(4)
    assert (channel.versions(), channel.publish(state(51))) == ([4], 5)
    channel.rewind(0)
    assert channel.versions() == []


def test_remove_ends_every_version_and_every_wait(daemon, rank):
    client = daemon.client()
    channel = client.channel("c", keep="forever")
    channel.publish(state(1))
    held = channel.current()[1]
    reader = rank().start(lambda me: me.client.channel("c").latest(after=1))
    daemon.wait_for_waiters(1)
    client.remove("c")
    with client.channel("c") as new:
        calls = (channel.versions, channel.latest, lambda: channel.publish(1), reader.result)
        for call in (*calls, channel.current, lambda: channel.latest(after=1, timeout=0)):
            with pytest.raises(shmd.NotFound, match="was removed"):
                call()
        assert (new.versions(), value_of(held)) == ([], 1)
    channel.close()
    reader.kill()
    del held
    wait_for(lambda: daemon.used() == 0)


def test_a_channel_survives_the_server_but_not_a_new_daemon(daemon, rank):
    channel = daemon.client().channel("c", history=2)
    for n in (1, 2, 3):
        channel.publish(state(n))
    channel.rewind(2)
    reader = rank().start(lambda me: me.client.channel("c").latest(after=2)[0])
    daemon.wait_for_waiters(1)
    daemon.replace_server()
    assert (channel.publish(state(30)), reader.result(), channel.versions()) == (3, 3, [2, 3])
    held = channel.current()[1]
    daemon.kill_everything()
    daemon.start()
    with pytest.warns(RuntimeWarning, match="forgotten"):
        for call in (channel.versions, channel.latest, channel.current, lambda: channel.publish(1)):
            with pytest.raises(shmd.NotFound, match="replaced"):
                call()
    assert value_of(held) == 30


def test_readers_see_whole_versions_while_publishers_and_readers_are_killed(daemon, rank):
    def publish(me, seed):
        channel = me.client.channel("c")
        for n in itertools.count(seed * 10**6):
            channel.publish(state(n, 300_000))

    def read(me):
        channel, version, held = me.client.channel("c"), 0, []
        while True:
            newer, obj = channel.latest(version)
            if obj is None:
                return version
            assert newer > version
            version, held = newer, [*held[-1:], (obj, value_of(obj))]
            # An earlier version must not change either, as it would if its pages were reused.
            assert value_of(held[0][0]) == held[0][1]

    chance, channel = random.Random(0), daemon.client().channel("c")
    readers = [rank().start(read) for _ in range(2)]
    publishers = [rank().start(publish, seed) for seed in (1, 2)]
    version = 0
    for seed in range(3, 33):
        version = channel.latest(after=version + 2, timeout=30)[0]
        time.sleep(chance.random() * 0.01)
        publishers.pop(chance.randrange(2)).kill()
        publishers.append(rank().start(publish, seed))
        if seed % 10 == 0:
            victim = rank().start(read)
            version = channel.latest(after=version + 5, timeout=30)[0]
            victim.kill()
        assert daemon.used() < 16 * 2_400_000
    for publisher in publishers:
        publisher.kill()
    channel.publish(None)
    assert all(reader.result() > 60 for reader in readers)
    for reader in readers:
        reader.exit()
    channel.close()
    wait_for(lambda: daemon.used() == 0)


def test_a_read_never_sees_writes_to_a_version_that_came_from_another_process(client):
    channel = client.channel("c")
    sent = channel.get(channel.publish(torch.ones(4)))
    received = pickle.loads(ForkingPickler.dumps(sent))
    received.zero_()
    assert channel.get(1).tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("way", ["publish", "load", "records"])
def test_a_handle_in_a_stored_object_is_refused_and_leaves_no_ticket(daemon, way):
    client = daemon.client()
    with client.channel("c") as channel:
        obj = {"lock": client.lock("guard"), "w": torch.ones(2)}
        store = {
            "publish": lambda: channel.publish(obj),
            "load": lambda: client.load("x", lambda: obj),
            "records": lambda: client.records("x", lambda: [obj]),
        }
        with pytest.raises(shmd.InvalidRequest, match=r"obj\['lock'\].*client\.lock\(\)"):
            store[way]()
    obj["lock"].close()
    daemon.wait_until_empty()
