import contextlib
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shmd
from tests.harness.waiting import wait_for


def take(me):
    return me.client.lock("l").acquire()


def test_it_excludes_processes_and_threads(client, peer):
    total = client.acquire("total", 1, torch.int64)

    def count(me):
        lock, cell = me.client.lock("l"), me.client.attach("total").numpy()

        def in_a_thread(_):
            for step in range(1000):
                with lock:
                    seen = int(cell[0])
                    if step % 50 == 0:
                        time.sleep(0)
                    cell[0] = seen + 1

        me.client.barrier("go", 3).wait()
        with ThreadPoolExecutor() as pool:
            list(pool.map(in_a_thread, range(2)))

    for rank in [peer().start(count) for _ in range(3)]:
        rank.result()
    assert total.item() == 6000


def test_timeouts_and_releases_follow_threading(client, peer):
    lock, owner = client.lock("l"), peer()
    with pytest.raises(RuntimeError, match="held by nobody"):
        lock.release()
    owner.run(take)
    assert lock.locked()
    assert not lock.acquire(0.01)
    assert not lock.acquire(blocking=False)
    assert not lock.acquire(0.01, recover=True)
    with pytest.raises(RuntimeError, match=f"held by pid {owner.pid}"):
        lock.release()
    owner.run(lambda me: me.client.lock("l").release())
    owner.exit()
    assert lock.acquire(timeout=-1)


def test_a_stopped_owner_keeps_it(client, peer):
    lock, owner = client.lock("l"), peer()
    owner.run(take)
    owner.signal(signal.SIGSTOP)
    assert not lock.acquire(0.15, recover=True)


@pytest.mark.parametrize("end", ["kill", "exit"])
def test_a_dead_owners_lock_raises_until_recovered(client, peer, end):
    lock, owner = client.lock("l"), peer(RANK="3")
    owner.run(take)
    waiter = peer().start(take)
    wait_for(lambda: waiter.pid in client.list("l")[0].holders)
    getattr(owner, end)()
    with pytest.raises(shmd.PeerDied, match=rf"pid {owner.pid} \(rank 3\).*recover=True"):
        waiter.result(timeout=1)
    for options in ({}, {"timeout": 0}, {"blocking": False}):
        with pytest.raises(shmd.PeerDied):
            lock.acquire(**options)
    assert lock.acquire(recover=True)
    lock.release()
    assert waiter.run(take)


def test_a_forked_child_neither_owns_it_nor_hides_its_parents_death(client, peer):
    def take_and_fork(me):
        lock = me.client.lock("l")
        lock.acquire()
        if not os.fork():
            try:
                try:
                    lock.release()
                except RuntimeError:
                    me.client.queue("q").put("refused")
                with pytest.raises(shmd.PeerDied):
                    lock.acquire(20)
                me.client.queue("q").put("told")
            finally:
                os._exit(0)

    queue, parent = client.queue("q"), peer()
    parent.run(take_and_fork)
    assert queue.get() == "refused"
    parent.signal(signal.SIGKILL)
    assert queue.get() == "told"


def test_ctrl_c_at_any_instant_of_a_with_statement_leaves_it_released(peer):
    def interrupt_often(me):
        lock, cell, chance = me.client.lock("l"), torch.zeros(1), random.Random(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(500):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 3e-4))
                while True:
                    with lock:
                        cell += 1
            assert not lock.locked(), turn

    peer().run(interrupt_often)


def test_a_child_forked_in_a_with_statement_does_not_release_it(peer):
    def fork(me):
        lock, child = me.client.lock("l"), None
        try:
            with lock:
                if child := os.fork():
                    outcome = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), lock.locked()
        except RuntimeError:
            if child == 0:
                os._exit(7)
            raise
        if child == 0:
            os._exit(0)
        return outcome

    assert peer().run(fork) == (7, True)


def test_it_works_in_an_exit_stack(client):
    lock = client.lock("l")
    with contextlib.ExitStack() as stack:
        assert stack.enter_context(lock) and lock.locked()
    assert not lock.locked()


def test_a_kill_at_any_instant_leaves_it_recoverable(client, peer):
    def churn(me):
        lock, turns = me.client.lock("l"), me.client.counter("turns")
        while True:
            lock.acquire(recover=True)
            turns.add()
            lock.release()

    lock, turns, chance = client.lock("l"), client.counter("turns"), random.Random(0)
    ranks = [peer().start(churn)]
    for _ in range(12):
        ranks.append(peer().start(churn))
        goal = turns.value + chance.randrange(1, 2000)
        wait_for(lambda goal=goal: turns.value > goal)
        ranks.pop(0).kill()
    ranks.pop().kill()
    assert lock.acquire(5, recover=True)
