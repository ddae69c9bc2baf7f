"""A daemon that is paused, as by `docker pause`, and a client that is."""

import contextlib
import gc
import itertools
import os
import signal
import socket
import sys
import threading
import time
import traceback

import numpy as np
import pytest

import shmd
from shmd_client.link import session
from shmd_client.memory import segments
from shmd_protos.address import DESCRIPTOR_SOCKET
from tests.harness.clock import driven
from tests.harness.daemon import paused
from tests.harness.waiting import is_running, wait_for


def be_patient(me):
    """So that only a call's own timeout can end it before the test gives up."""
    session.PATIENCE = 1e6


def reporters(me):
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return sum(frame.f_code.co_name == "_report_later" for stack in stacks for frame, _ in stack)


def fill_slowly(me, go):
    me.slow = me.client.acquire_array("slow", 1, init=lambda _: wait_for(go.exists, timeout=60))


def test_every_call_ends_and_nothing_that_was_given_up_stays(daemon, rank, tmp_path):
    def prepare(me):
        me.channel, me.queue = me.client.channel("c"), me.client.queue("q")
        me.shared = [me.client.share(np.ones(1)) for _ in range(3)]

    waits = [
        lambda me: me.client.attach_array("absent"),
        lambda me: me.client.acquire_array("slow", 1, init=id),
        lambda me: me.channel.latest(after=100),
    ]
    calls = [
        lambda me: me.client.acquire_array("new", 1),
        lambda me: me.client.load("model", lambda: np.ones(1), keep="forever"),
        lambda me: me.client.share(np.ones(1)),
        lambda me: me.channel.publish(np.ones(1)),
        lambda me: me.queue.put(me.shared),
        lambda me: me.client.remove("absent"),
        lambda me: me.client.pools(),
    ]
    creator = rank().start(fill_slowly, tmp_path / "go")
    ranks, newcomer, leaver = [rank() for _ in waits + calls], rank(), rank()
    for process in [*ranks, leaver]:
        process.run(prepare)
    wait_for(lambda: daemon.client().list("slow"))
    with driven(*ranks, newcomer) as clock:
        for process, wait in zip(ranks, waits, strict=False):
            process.start(wait)
        daemon.wait_for_waiters(len(waits))
        with paused(daemon.process.pid, daemon.server_pid):
            clock.speed_up(8)
            for process, call in zip(ranks[len(waits) :], calls, strict=True):
                process.start(call)
            newcomer.start(calls[0])
            leaver.exit()
            for process in [*ranks, newcomer]:
                with pytest.raises(shmd.DaemonUnavailable, match="does not answer"):
                    process.result(20)
            clock.speed_up(1)
    daemon.wait_for_waiters(0)
    (tmp_path / "go").touch()
    creator.result()

    def only_what_is_held():
        listed = daemon.client().list()
        held = all(info.state == "held" and not info.tickets for info in listed)
        return held and len(listed) == 3 + 3 * len(ranks)

    wait_for(only_what_is_held)
    for process in ranks:
        assert process.run(lambda me: me.client.load("model", lambda: np.ones(1)).item()) == 1


def test_a_short_timeout_is_kept_and_threads_do_not_queue_to_say_hello(daemon, rank):
    def attach_in_threads(me):
        errors = []

        def attach():
            try:
                me.client.attach_array("absent", timeout=0.5)
            except shmd.DaemonUnavailable as error:
                errors.append(isinstance(error, shmd.Timeout))

        threads = [threading.Thread(target=attach) for _ in range(30)]
        for step in ("start", "join"):
            for thread in threads:
                getattr(thread, step)()
        return errors

    waiter, threaded = rank(), rank()
    for process in (waiter, threaded):
        process.run(be_patient)
    with driven(waiter, threaded) as clock:
        waiter.start(lambda me: me.client.attach_array("absent", timeout=6))
        daemon.wait_for_waiters(1)
        with paused(daemon.server_pid):
            clock.speed_up(5)
            assert threaded.start(attach_in_threads).result(10) == [True] * 30
            with pytest.raises(shmd.DaemonUnavailable, match="does not answer"):
                waiter.result(30)


def test_a_suspended_job_and_a_stopped_keeper_cause_no_error(daemon, rank, tmp_path):
    def call_while_paused(me, go):
        me.client.pools()
        go.with_name("ready").touch()
        wait_for(go.exists)
        go.with_name("calling").touch()
        return len(me.client.pools())

    creator, waiter, caller = rank().start(fill_slowly, tmp_path / "filled"), rank(), rank()
    wait_for(lambda: daemon.client().list("slow"))
    with driven(waiter, caller) as clock:
        waiter.start(lambda me: shmd.Client(timeout=0.01).attach_array("slow").item())
        caller.start(call_while_paused, tmp_path / "go")
        daemon.wait_for_waiters(1)
        wait_for((tmp_path / "ready").exists)
        with paused(daemon.process.pid):
            with paused(daemon.server_pid):
                (tmp_path / "go").touch()
                wait_for((tmp_path / "calling").exists)
                time.sleep(0.05)
                with paused(waiter.pid, caller.pid):
                    clock.jump(60)
                time.sleep(0.5)  # the daemon is the last to wake
            assert caller.result() >= 1
            (tmp_path / "filled").touch()
            assert (creator.result(), waiter.result()) == (None, 0)


def test_a_restart_that_a_handle_has_noticed_gets_its_time_whatever_the_timeout(daemon, rank):
    def prepare(me):
        be_patient(me)
        me.queue, me.item = me.client.queue("q"), me.client.share(np.ones(1))

    def put(me):
        me.queue.put(me.item, timeout=0.01)

    putter = rank()
    putter.run(prepare)
    server = daemon.server_pid
    # The next server is slow to come, and meanwhile the keeper's socket takes connections.
    with driven(putter, speed=20):
        with paused(daemon.process.pid):
            os.kill(server, signal.SIGKILL)
            wait_for(lambda: os.listdir(f"/proc/{server}/task") == [str(server)])
            wait_for(lambda: not is_running(server))
            time.sleep(0.3)  # the handle looks for a new daemon only a few times a second
            putter.start(put)
            time.sleep(0.5)
        putter.result()
        silent = pytest.raises(shmd.DaemonUnavailable, match="does not answer")
        with paused(daemon.server_pid), silent:
            putter.start(put).result(20)


def test_a_full_backlog_is_a_daemon_that_does_not_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "PATIENCE", 600)
    with driven(speed=10), contextlib.ExitStack() as stack:
        listener, first = (
            stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            for _ in range(2)
        )
        client = shmd.Client(tmp_path, timeout=0.2)
        with client._link.address.socket_path(DESCRIPTOR_SOCKET) as path:
            listener.bind(path)
            listener.listen(0)
            first.connect(path)
        began = time.monotonic()
        for _ in range(2):
            with pytest.raises(shmd.DaemonUnavailable, match="does not answer"):
                client.pools()
        assert time.monotonic() - began < 30, "it was taken for a restart"


def test_one_thread_reports_what_was_given_up_and_it_ends_with_the_daemon(daemon, rank):
    def fail_often(me):
        for _ in range(10):
            with pytest.raises(shmd.DaemonUnavailable):
                me.client.share(np.ones(1))
        return len(me.client._link._abandoned), reporters(me)

    process = rank()
    process.run(lambda me: me.client.pools())
    with driven(process, speed=100):
        with paused(daemon.server_pid):
            assert process.run(fail_often) == (1, 1)
        wait_for(lambda: process.run(reporters) == 0)
        daemon.wait_until_empty()
        daemon.stop()
        assert process.run(fail_often)[0] == 1
        wait_for(lambda: process.run(reporters) == 0)


def test_the_clients_timeout_bounds_the_calls_that_take_none(daemon, rank):
    def call_all(me):
        be_patient(me)
        client = shmd.Client(me.client.address, timeout=0.2)
        channel, queue, shared = me.channel, me.queue, me.shared
        channel.timeout = queue.timeout = client.timeout
        calls = [
            lambda: client.share(np.ones(1)),
            lambda: client.remove("absent"),
            client.list,
            client.pools,
            lambda: channel.publish(np.ones(1)),
            lambda: channel.get(1),
            channel.versions,
            lambda: channel.rewind(0),
            lambda: queue.put(shared),
            queue.get,
        ]
        for call in calls:
            with pytest.raises(shmd.DaemonUnavailable, match="does not answer"):
                call()

    def prepare(me):
        me.channel, me.queue = me.client.channel("c"), me.client.queue("q")
        me.shared = me.client.share(np.ones(1))
        me.queue.put(me.client.share(np.ones(1)))

    process = rank()
    process.run(prepare)
    with driven(process, speed=20), paused(daemon.server_pid):
        process.run(call_all)


@pytest.mark.parametrize("answered", [0, 1, 2, 3])
def test_a_pause_at_any_call_of_a_get_leaves_its_item_whole(daemon, rank, answered):
    def get_until_paused(me, server):
        redeem, calls = segments.redeem, itertools.count()

        def pause_and_redeem(*args, **options):
            if next(calls) == answered:
                os.kill(server, signal.SIGSTOP)
                clock.speed_up(10)
            return redeem(*args, **options)

        me.queue, segments.redeem = me.client.queue("q"), pause_and_redeem
        with driven() as clock, contextlib.suppress(shmd.DaemonUnavailable):
            return [array.item() for array in me.queue.get(timeout=0.3)]

    client, getter = daemon.client(), rank()
    queue = client.queue("q")
    queue.put([client.share(np.full(1, number)) for number in range(2)])
    try:
        item = getter.run(get_until_paused, daemon.server_pid)
        getter.run(lambda me: gc.collect())
    finally:
        os.kill(daemon.server_pid, signal.SIGCONT)
    client.list()  # by now the daemon has read the call that was given up
    assert (item or [array.item() for array in queue.get_nowait()]) == [0, 1]
    assert queue.empty()
    wait_for(lambda: len(client.list()) == 1)
    queue.close()
