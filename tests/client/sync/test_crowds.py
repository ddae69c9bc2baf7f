"""Many waiters cost no more each than few."""

import resource
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import shmd
from tests.harness.waiting import wait_for, wait_until_asleep

WAITERS, TURNS = 10, 100
SLICE_SECONDS = 0.05


def wakeups_on(handle):
    """Gives a count of this thread's sleeps, without those that only ran to the end of a slice."""
    slices, check = [], handle._check
    handle._check = lambda: slices.append(None) or check()
    return lambda: resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - len(slices)


def test_an_item_wakes_one_getter(client, peer):
    def drain(me):
        wakeups = wakeups_on(queue := me.client.queue("q"))
        me.client.counter("ready").add()
        before = wakeups()
        list(iter(queue.get, None))
        return wakeups() - before

    queue, ready = client.queue("q"), client.counter("ready")
    getters = [peer().start(drain) for _ in range(WAITERS)]
    wait_for(lambda: ready.value == WAITERS)
    for getter in getters:
        wait_until_asleep(getter)
    for item in [*range(TURNS), *[None] * WAITERS]:
        queue.put(item)
        time.sleep(0.002)  # so that those who were woken in vain are asleep again
    assert sum(getter.result() for getter in getters) < 1.4 * (TURNS + WAITERS)


def test_a_release_wakes_one_waiter(client, peer):
    def take_turns(me):
        wakeups, count = wakeups_on(lock := me.client.lock("l")), 0
        me.client.barrier("go", WAITERS).wait()
        for _ in range(TURNS // WAITERS):
            before = wakeups()
            with lock:
                count += wakeups() - before
                time.sleep(0.002)
            time.sleep(0.002)
        return count

    ranks = [peer() for _ in range(WAITERS)]
    assert sum(rank.result() for rank in [rank.start(take_turns) for rank in ranks]) < 1.4 * TURNS


@pytest.mark.parametrize("kind", ["queue", "lock"])
def test_the_one_sleeper_is_woken_and_not_left_to_finish_its_slice(client, peer, kind):
    def wait(me):
        if kind == "queue":
            me.client.queue("q").get()
        else:
            with me.client.lock("l"):
                pass
        return time.monotonic()

    queue, lock, sleeper, delays = client.queue("q"), client.lock("l"), peer(), []
    for _ in range(11):
        lock.acquire()
        wait_until_asleep(sleeper.start(wait))
        began = time.monotonic()
        queue.put(None)
        lock.release()
        delays.append(sleeper.result() - began)
    assert statistics.median(delays) < SLICE_SECONDS / 3


def test_one_waiter_at_a_barrier_looks_for_deaths_for_all(client, peer):
    barrier, onlooker, inspections = client.barrier("b", WAITERS + 1), peer(), []
    onlooker.run(lambda me: me.client.barrier("b", WAITERS + 1).n_waiting)
    onlooker.kill()
    barrier._inspect = inspections.append
    began = time.monotonic()
    with ThreadPoolExecutor(WAITERS) as pool:
        for waiting in [pool.submit(barrier.wait, 0.4) for _ in range(WAITERS)]:
            assert isinstance(waiting.exception(), shmd.Timeout)
    # One for each slice, and one for each waiter's last slice, which is cut short.
    assert 0 < len(inspections) <= (time.monotonic() - began) / SLICE_SECONDS + 1 + WAITERS
