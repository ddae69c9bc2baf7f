"""Many writers at once, and what their deaths and the daemon's do to the rest."""

import concurrent.futures
import itertools
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import shmd
from shmd_client.link import sockets
from shmd_client.memory import backing
from tests.harness.clock import driven
from tests.harness.waiting import wait_for

MIB = 1 << 20


def never():
    raise AssertionError("it was built again")


def value_of(key, size=24):
    return key.to_bytes(8, "big") * (size // 8)


def open_in(rank, client, capacity="1GiB"):
    """A process with the test's cache as `me.cache`."""
    name, started = f"/{client.namespace}/c", rank(client)
    started.run(lambda me: setattr(me, "cache", me.client.cache(name, capacity)))
    return started


def test_processes_and_threads_fill_it_at_once(client, rank):
    def work(me, seed):
        def read(keys):
            return all(me.cache.get(k, lambda k=k: value_of(k)) == value_of(k) for k in keys)

        keys = list(range(30_000))
        if seed % 2:
            random.Random(seed).shuffle(keys)
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            return all(threads.map(read, [keys, keys]))

    cache, ranks = client.cache("c", "1GiB"), [open_in(rank, client) for _ in range(4)]
    assert all(r.result() for r in [r.start(work, seed) for seed, r in enumerate(ranks)])
    stats = cache.stats()
    assert (stats.items, stats.hits + stats.misses) == (30_000, 8 * 30_000)
    assert all(cache.get(key, never) == value_of(key) for key in range(30_000))
    assert stats.used < 30_000 * 130


def test_when_several_build_one_large_value_one_is_kept_and_takes_room(client, rank):
    def work(me, name):
        def build():
            value = bytes([os.getpid() % 251]) * (40 * MIB)
            me.client.barrier(name, 3).wait()
            return value

        me.cache.get("one", build)
        return me.cache.get("one", never)[::MIB]

    cache, ranks = client.cache("c", "1GiB"), [open_in(rank, client) for _ in range(3)]
    with driven(*ranks, speed=0.01):  # so that none gives up waiting for its turn on a busy machine
        (kept,) = {r.result() for r in [r.start(work, f"/{client.namespace}/b") for r in ranks]}
    assert kept in {bytes([r.pid % 251]) * 40 for r in ranks}
    assert (len(cache), cache.stats().misses, cache.stats().used // MIB) == (1, 3, 40)


@pytest.mark.parametrize("size", [24, 3 * MIB])
def test_writers_that_are_killed_at_any_instant_leave_whole_values_and_a_true_count(client, size):
    cache, chooser, kills = client.cache("c", "4GiB"), random.Random(0), 60 if size < MIB else 12
    count = 0
    for _ in range(kills):
        if not (writer := os.fork()):
            try:
                for key in itertools.count(count):
                    cache.get(key, lambda k=key: value_of(k, size))
            finally:
                os._exit(1)
        try:
            wait_for(lambda n=count: len(cache) > n)
            time.sleep(chooser.random() / 1000)
        finally:
            os.kill(writer, signal.SIGKILL)
            assert os.waitpid(writer, 0)[1] == signal.SIGKILL
        first, count = count, len(cache)
        assert all(cache.get(key, never) == value_of(key, size) for key in range(first, count))
        assert count not in cache
    assert cache.stats().used < (count + kills) * (size + 100) + (64 << 10)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("pages", ["before", "after"])
def test_a_writer_that_dies_or_stops_while_growing_holds_up_nobody(client, rank, how, pages):
    def work(me):
        def back(*arguments):
            backing.back = real
            if pages == "after":
                real(*arguments)
            os.kill(os.getpid(), how)
            real(*arguments)

        real, backing.back = backing.back, back
        me.cache.get(1, lambda: b"late" * MIB)
        return me.cache.get(1, never)

    cache = client.cache("c", "1GiB")
    cache.get("old", lambda: 1)
    writer = open_in(rank, client).start(work)
    if how == signal.SIGKILL:
        writer.process.join(20)
    else:
        wait_for(lambda: ") T " in Path(f"/proc/{writer.pid}/stat").read_text())
    assert (cache.get("old", never), 1 in cache, client.list("c")[0].nbytes) == (1, False, 6 * MIB)
    for key in range(10):
        cache.get(key, lambda k=key: value_of(k, MIB))
    if how == signal.SIGSTOP:
        writer.signal(signal.SIGCONT)
        assert writer.result() == value_of(1, MIB)
    assert all(cache.get(key, never) == value_of(key, MIB) for key in range(10))
    assert (cache.stats().used // MIB, client.list("c")[0].nbytes) == (10, 12 * MIB)


def test_a_signal_handler_does_not_wait_for_the_miss_that_it_interrupted(client, rank):
    def work(me):
        def back(*arguments):
            backing.back = real
            signal.raise_signal(signal.SIGUSR1)
            real(*arguments)

        signal.signal(signal.SIGUSR1, lambda *_: me.cache.get(2, lambda: value_of(2, 3 * MIB)))
        real, backing.back = backing.back, back
        with driven(speed=1e-4):  # a wait for the turn would outlast the test
            me.cache.get(1, lambda: value_of(1, MIB))

    cache = client.cache("c", "1GiB")
    open_in(rank, client).run(work)
    assert (cache.get(1, never), cache.get(2, never)) == (value_of(1, MIB), value_of(2, 3 * MIB))


@pytest.mark.filterwarnings("ignore::shmd.CacheFullWarning")
def test_a_large_value_is_kept_if_others_use_up_the_room_during_its_copy(client):
    cache, value = client.cache("c", 64 * MIB), bytes(64 * MIB - 100_000)
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        large = threads.submit(cache.get, 0, lambda: value)
        while cache.stats().used < MIB and not large.done():
            pass
        # This key takes the same slot of the root, and leaves no room for a node to part the two.
        cache.get(10, lambda: bytes(64 * MIB - cache.stats().used - 100))
        large.result(20)
    assert 0 in cache


def test_a_hit_needs_no_daemon_even_for_a_later_value_or_after_a_fork(daemon, rank):
    def read(me):
        sockets.Socket.__init__ = sockets.Socket.has_input = None  # or any look at the daemon
        me.client.close()
        if not (child := os.fork()):
            os._exit(me.cache.get(19, never) != value_of(19, MIB))
        right = all(me.cache.get(key, never) == value_of(key, MIB) for key in range(20))
        return right, 5 in me.cache, len(me.cache), os.waitpid(child, 0)[1]

    client = daemon.client()
    reader, cache = open_in(rank, client), client.cache("c", "1GiB")
    for key in range(20):
        cache.get(key, lambda k=key: value_of(k, MIB))
    daemon.signal_server(signal.SIGSTOP)
    try:
        assert reader.run(read) == (True, True, 20, 0)
    finally:
        daemon.signal_server(signal.SIGCONT)


def test_it_survives_a_server_restart_and_with_keep_the_next_job_starts_warm(daemon, rank):
    def job(me, count):
        cache = me.client.cache("/c", "1GiB", keep=600)
        assert all(
            cache.get(k, lambda k=k: value_of(k, MIB)) == value_of(k, MIB) for k in range(count)
        )
        return cache.stats().misses

    first = rank()
    assert first.run(job, 5) == 5
    daemon.replace_server()
    assert daemon.used() == 6 * MIB
    assert first.run(job, 9) == 9
    first.kill()
    daemon.replace_server("reload")
    assert (rank().run(job, 11), daemon.used()) == (11, 12 * MIB)


def test_after_the_daemon_is_replaced_hits_go_on_and_misses_still_return(daemon):
    cache = daemon.client().cache("c", "1GiB")
    cache.get(0, lambda: "kept")
    daemon.kill_everything()
    daemon.start()
    with pytest.warns((shmd.CacheFullWarning, RuntimeWarning)) as caught:
        assert cache.get(1, lambda: bytes(MIB)) == bytes(MIB)
    assert "daemon has been replaced" in str(caught.pop(shmd.CacheFullWarning).message)
    assert (cache.get(0, never), len(cache), len(daemon.client().cache("c", MIB))) == ("kept", 1, 0)


def test_closing_it_during_another_threads_hits_is_an_error_and_no_crash(client):
    cache = client.cache("c", "1GiB")
    cache.get(0, lambda: [np.ones(MIB)])

    def read():
        while True:
            assert cache.get(0, never)[0][-1] == 1

    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        reading = threads.submit(read)
        wait_for(lambda: cache.stats().hits)
        cache.close()
        with pytest.raises(shmd.InvalidRequest, match="is closed"):
            reading.result(20)
