"""Greenlets that are switched out inside a native wait. test_gevent.py has the ordinary cases.

These cannot run under the address sanitizer, which takes the copying of a stack for an overrun.
"""

import importlib.util
import os
import signal

import numpy as np
import pytest

import shmd
from tests.harness.needs import need


@pytest.fixture(autouse=True)
def _gevent():
    need(importlib.util.find_spec("gevent"), "gevent")


def arrive_in_a_greenlet(me):
    import gevent

    me.barrier = me.client.barrier("b", 2)
    me.waiter = gevent.spawn(me.barrier.wait)
    gevent.sleep(0)
    assert me.barrier.n_waiting == 1


def test_one_killed_in_its_wait_does_not_let_the_last_pass(client, peer):
    barrier, victim = client.barrier("b", 2), peer()
    victim.run(arrive_in_a_greenlet)
    victim.kill()
    with pytest.raises(shmd.PeerDied):
        barrier.wait()


def test_a_forked_child_does_not_take_its_parents_arrival_back(peer):
    def check(me):
        arrive_in_a_greenlet(me)
        if not (child := os.fork()):
            me.waiter.kill()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        return me.barrier.wait(0), me.waiter.get()

    assert peer().run(check) == (1, 0)


def test_a_handler_is_refused_a_get_halfway_through_an_item(peer):
    def check(me):
        import gevent

        from shmd_client.sync import items

        def interrupted(*arguments):
            signal.raise_signal(signal.SIGUSR1)
            return redeem(*arguments)

        def handler(*_):
            with pytest.raises(shmd.InvalidRequest, match="halfway through an item"):
                me.client.queue("q").get()
            got.append(me.client.queue("other").get())

        gevent.get_hub()
        got, redeem, items.redeem = [], items.redeem, interrupted
        signal.signal(signal.SIGUSR1, handler)
        me.client.queue("other").put("other")
        me.client.queue("q").put(me.client.share(np.full(1, 7)))
        got.append(me.client.queue("q").get().item())
        return got

    assert peer().run(check) == ["other", 7]
