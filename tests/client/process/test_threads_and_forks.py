import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.waiting import wait_for


def test_threads_share_a_client(client):
    inits = []

    def work(number):
        tensor = client.acquire(f"x{number % 4}", 32, init=inits.append)
        tensor[number] = 1
        return tensor

    with ThreadPoolExecutor(16) as pool:
        tensors = list(pool.map(work, range(32)))
    assert len(inits) == len({tensor.data_ptr() for tensor in tensors}) == 4
    assert [tensor.sum() for tensor in tensors] == [8] * 32


def test_a_waiting_thread_blocks_no_other(daemon):
    client = daemon.client()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.attach, "x", timeout=30)
        daemon.wait_for_waiters(1)
        client.acquire("x", 1, init=lambda t: t.fill_(2))
        assert waiting.result().item() == 2


def test_children_forked_amid_calls_use_the_parents_client(daemon, rank):
    def fork_many(me):
        me.counts = me.client.acquire("counts", 100)
        stop = threading.Event()

        def churn():
            while not stop.is_set():
                me.client.acquire(f"t{threading.get_ident()}", 1)

        with ThreadPoolExecutor(2) as pool:
            churning = [pool.submit(churn) for _ in range(2)]
            for number in range(100):
                if not (child := os.fork()):
                    signal.alarm(20)
                    try:
                        me.client.attach("counts")[number] = me.client.pools()[0].name == "cpu"
                    finally:
                        os._exit(0)
                os.waitpid(child, 0)
            stop.set()
        return [future.result() for future in churning], me.counts.tolist()

    parent = rank()
    assert parent.run(fork_many) == ([None, None], [1] * 100)
    parent.exit()
    daemon.wait_until_empty()


@pytest.mark.parametrize("waits_for", ["a name", "an init", "its own init"])
def test_ctrl_c_ends_a_wait_and_leaves_the_client_usable(daemon, rank, waits_for):
    def fill_for_ever(me):
        me.client.acquire("x", 1, init=lambda _: [time.sleep(0.05) for _ in range(2000)])

    if waits_for == "an init":
        creator = rank().start(fill_for_ever)
        wait_for(daemon.client().list)
    victim = rank()
    if waits_for == "its own init":
        victim.start(fill_for_ever)
        wait_for(lambda: [info for info in daemon.client().list() if info.holders])
    else:
        victim.start(lambda me: me.client.attach("x"))
        daemon.wait_for_waiters(1)
    victim.signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        victim.result(timeout=5)
    daemon.wait_for_waiters(0)
    if waits_for == "an init":
        creator.kill()
    assert victim.run(lambda me: me.client.acquire("x", 1, timeout=5).item()) == 0
    daemon.wait_until_empty()


def test_an_alarms_timeout_error_is_not_taken_for_a_broken_connection(daemon, rank):
    def wait(me):
        def ring(*_):
            raise TimeoutError("the caller's own")

        signal.signal(signal.SIGALRM, ring)
        me.client.attach("x")

    victim = rank().start(wait)
    daemon.wait_for_waiters(1)
    victim.signal(signal.SIGALRM)
    with pytest.raises(TimeoutError, match="the caller's own"):
        victim.result(timeout=5)


def test_an_interrupt_at_any_instant_leaves_no_claim_or_ticket(daemon, rank):
    def interrupt_often(me):
        me.client.pools()
        chooser = random.Random(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        interrupted = 0
        for number in range(400):
            try:
                signal.setitimer(signal.ITIMER_REAL, chooser.uniform(1e-5, 3e-3))
                me.tensor = me.client.acquire(str(number), 1, timeout=5)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            me.tensor = None
        me.client.pools()
        return interrupted

    assert rank().run(interrupt_often) > 0
    daemon.wait_until_empty()
