"""A daemon is lost while processes still hold its names."""

import multiprocessing
import os
import signal
import warnings

import numpy as np
import pytest

import shmd
from shmd_client.connection import listing
from tests.harness.waiting import is_running, wait_for


def lose(no_daemon):
    keeper = no_daemon.keeper_pid()
    os.killpg(os.getpgid(keeper), signal.SIGKILL)
    wait_for(lambda: not is_running(keeper))


def fresh_value(me):
    """Nobody is refused, and nothing is warned of."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return me.client.acquire_array("x", 1)[0]


def test_no_name_is_given_until_the_last_holder_of_any_kind_has_gone(no_daemon, rank):
    def job():
        return rank(no_daemon, env=no_daemon.variables)

    def load(me):
        me.model = me.client.load("model", lambda: {"w": np.ones(4)})

    def leave_it_to_a_child(me):
        tensor = me.client.acquire_array("inherited", 1)
        me.lifeline, far_end = multiprocessing.Pipe()
        if not (child := os.fork()):
            me.lifeline.close()
            far_end.poll(60)
            os._exit(int(tensor[0]))
        return child

    def refused_by(*holders):
        pids = ", ".join(map(str, sorted(holder.pid for holder in holders)))
        for call in (
            lambda me: me.client.acquire_array("x", 1, keep=60),
            lambda me: me.client.attach_array("x"),
            lambda me: me.client.load("model", dict),
            lambda me: me.client.counter("n"),
        ):
            with pytest.raises(shmd.DaemonUnavailable, match=f"still held by pid {pids}, or"):
                late.run(call)

    tensor, model, counter, parent, done = job().hold("x", 1), job(), job(), job(), job()
    model.run(load)
    counter.run(lambda me: setattr(me, "counter", me.client.counter("n")))
    child = parent.run(leave_it_to_a_child)
    assert done.run(fresh_value) == 0
    lose(no_daemon)

    late = job()
    refused_by(tensor, model, counter, parent)
    with pytest.raises(shmd.DaemonUnavailable, match="still held"):
        done.run(fresh_value)
    assert late.run(lambda me: me.client.list()) == []
    tensor.kill()
    model.run(lambda me: delattr(me, "model"))
    refused_by(counter, parent)
    counter.run(lambda me: me.counter.close())
    refused_by(parent)
    parent.run(lambda me: me.lifeline.close())
    wait_for(lambda: not is_running(child))
    assert late.run(fresh_value) == done.run(fresh_value) == 0


def test_a_wait_that_spans_the_loss_does_not_end_in_new_memory(no_daemon, rank):
    holder = rank(no_daemon, env=no_daemon.variables).hold("x", 1)
    waiter = rank(no_daemon, env=no_daemon.variables)
    filler = rank(no_daemon, env=no_daemon.variables)
    filler.start(lambda me: me.client.acquire_array("y", 1, init=lambda _: signal.pause()))
    wait_for(lambda: len(holder.run(lambda me: me.client.list())) == 2)
    waiter.start(lambda me: me.client.acquire_array("y", 1, keep=60))
    wait_for(lambda: holder.run(lambda me: listing.status(me.client._link).waiters))
    lose(no_daemon)
    with pytest.raises(shmd.DaemonUnavailable, match="still held"):
        waiter.result()
    wait_for(lambda: waiter.run(lambda me: me.client.list()) == [])


def test_a_shared_daemon_refuses_the_holders_job_and_warns_the_rest(start_daemon, rank):
    daemon, elsewhere = start_daemon(), start_daemon()

    def in_job(number, on=daemon):
        return rank(on, env={"SLURM_JOB_ID": number})

    def warned_once(me):
        with pytest.warns(RuntimeWarning, match=f"still held by pid {pid},"):
            me.client.acquire_array("x", 1)
        return fresh_value(me)

    pid = in_job("1").hold("x", 1, init=lambda t: t.fill_(5)).pid
    daemon.replace_server()
    assert in_job("1").run(fresh_value) == 5
    daemon.kill_everything()
    daemon.start()
    with pytest.raises(shmd.DaemonUnavailable, match=f"still held by pid {pid},"):
        in_job("1").run(fresh_value)
    assert in_job("2").run(warned_once) == rank(daemon).run(warned_once) == 0
    assert in_job("1", elsewhere).run(fresh_value) == 0
