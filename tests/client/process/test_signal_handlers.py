"""Calls from a signal handler or a finalizer, at each line of the call that it interrupts."""

import contextlib
import faulthandler
import functools
import itertools
import os
import re
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shmd
from shmd_client.distributed.membership import Membership
from shmd_client.link import link, listing
from shmd_client.memory import mapping
from shmd_client.process import interrupts, threads
from tests.harness.group import World
from tests.harness.waiting import wait_for, wait_until_asleep

# Ranks get this by pickle, which takes no itertools.count from Python 3.14 on.
NAMES = map(str, range(sys.maxsize))
# These only read the caller's code and values, and a run for each of their lines would take long.
PURE = re.compile(r"/inputs/(attributes|bulk|code|ranks|values)\.py")


def interrupt(call, handler, wanted):
    """Runs `call`, with a signal before each line of shmd or threading that is `wanted`."""

    def trace(frame, event, argument):
        file = frame.f_code.co_filename
        if ("/shmd_" not in file and file != threading.__file__) or PURE.search(file):
            return None
        if event == "line" and wanted((file, frame.f_lineno)):
            signal.raise_signal(signal.SIGUSR1)
        return trace

    def expect_progress():
        faulthandler.dump_traceback_later(100, exit=True, file=sys.__stderr__)

    def handle(*_):
        expect_progress()  # or hundreds of handlers on a busy machine would add up to a hang
        handler()

    signal.signal(signal.SIGUSR1, handle)
    expect_progress()
    sys.settrace(trace)
    try:
        return call()
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        faulthandler.cancel_dump_traceback_later()


def at_each_line(scenario):
    """Repeats `scenario(run)` until `run(call, handler)` has interrupted every line, one a time."""
    done, now = set(), []

    def wanted(line):
        if now or line in done:
            return False
        now.append(line)
        return True

    while True:
        scenario(lambda call, handler: interrupt(call, handler, wanted))
        if not now:
            return len(done)
        done.add(now.pop())


def at_all_lines(call, handler):
    done = set()
    return interrupt(call, handler, lambda line: line not in done and not done.add(line))


@pytest.mark.parametrize("keep", [None, 0.01], ids=["published as it is made", "claimed"])
def test_a_handler_gets_the_name_that_its_thread_is_opening(daemon, rank, keep):
    def check(me):
        def scenario(run):
            name, counters = next(NAMES), []

            def count():
                counters.append(me.client.counter(name, keep=keep))
                counters[-1].add()

            run(count, count)
            assert [counter.value for counter in counters] == [len(counters)] * len(counters)
            for counter in counters:
                counter.close()

        return at_each_line(scenario)

    process = rank()
    assert process.run(check) > 100
    daemon.wait_until_empty()


@pytest.mark.parametrize("how", ["init", "readonly", "load"])
def test_a_name_is_filled_once_or_the_handler_is_refused_at_once(daemon, rank, how):
    def check(me):
        refused = []

        def scenario(run):
            name, fills, got = next(NAMES), [], []

            def fill(array):
                fills.append(array.fill(7))
                return array

            def get():
                if how == "load":
                    got.append(me.client.load(name, lambda: fill(np.empty(1))))
                else:
                    got.append(me.client.acquire_array(name, 1, init=fill, readonly=how != "init"))

            def handler():
                try:
                    get()
                except shmd.InvalidRequest as error:
                    refused.append("this very thread" in str(error))

            run(get, handler)
            assert len(fills) == 1
            assert {array.item() for array in got} == {7}

        return at_each_line(scenario), refused

    lines, refused = rank().run(check)
    assert all(refused)
    assert 0 < len(refused) < lines - 100
    daemon.wait_until_empty()


def test_a_handler_that_attaches_or_removes_never_waits_for_its_own_thread(daemon, rank):
    def check(me):
        # Or each of hundreds of listings would read the mappings of every process on the machine.
        listing.has_our_pids = lambda link: False

        def handler():
            with contextlib.suppress(shmd.InvalidRequest, shmd.NotFound):
                me.client.attach_array("x", timeout=60 if me.client.list("x") else 0)
            with contextlib.suppress(shmd.InvalidRequest):
                me.client.acquire_array("x", 1 << 20)

        return at_all_lines(lambda: me.client.acquire_array("x", 1 << 20).sum(), handler)

    assert rank().run(check) == 0
    daemon.wait_until_empty()


def test_a_handler_can_save_whatever_it_interrupts(daemon, rank):
    def check(me):
        client, saves = me.client, itertools.count(1)
        channel, queue, work = client.channel("c"), client.queue("saved"), client.queue("work")
        lock, barrier, event = client.lock("l"), client.barrier("b", 1), client.event("e")
        held = []

        def save():
            step = next(saves)
            state = client.share(np.full(2, step))
            held.append(state)
            channel.publish(state)
            queue.put(state)

        def locked():
            with lock:
                event.set()

        calls = [
            lambda: channel.publish(np.zeros(2)),
            channel.latest,
            lambda: client.share(np.ones(10 << 20))[-1],
            lambda: client.records("r", lambda: [1, 2])[1],
            lambda: [work.put(item) for item in (held[0], torch.ones(2), bytes(1 << 17))],
            lambda: [work.get() for _ in range(3)],
            locked,
            barrier.wait,
            client.list,
            client.close,
            lambda: client.remove("e"),
        ]
        torch.ones(1), client.share(torch.ones(1))
        results = [at_all_lines(call, save) for call in calls]
        assert results[2:4] == [1, 2]
        assert [len(item) for item in results[5]] == [2, 2, 1 << 17]
        for state in held:
            assert queue.get_nowait().ctypes.data == state.ctypes.data
        assert [state[0] for state in held] == list(range(1, len(held) + 1))
        assert channel.latest()[1][0] == len(held)
        return len(held)

    process = rank()
    assert process.run(check) > 1000
    process.exit()
    daemon.wait_until_empty()


def test_a_handler_keeps_the_table_of_mappings_in_order(rank):
    def check(me):
        held = []

        def scenario(run):
            def make():
                held.append(me.client.acquire_array(next(NAMES), 1))

            def make_and_find():
                mapping._sweep_at = 0
                make()
                assert mapping.containing(held[0].ctypes.data).address == held[0].ctypes.data

            run(make_and_find, make)
            for array in held[-4:]:
                assert mapping.containing(array.ctypes.data).address == array.ctypes.data

        return at_each_line(scenario)

    assert rank().run(check) > 100


def test_a_handler_during_the_first_hello_is_the_same_client(daemon, rank):
    def check(me):
        def scenario(run):
            fresh, keys = link.Link(me.client._link.address), []
            run(lambda: keys.append(fresh.presence.key), lambda: keys.append(fresh.presence.key))
            assert {fresh.presence.key} == set(keys)
            fresh.close_idle()

        return at_each_line(scenario) + 1

    links = rank().run(check)
    wait_for(lambda: daemon.status().clients == links)


def test_threads_that_copy_do_not_wait_for_the_interrupted_call(rank):
    def check(me):
        os.sched_getaffinity = lambda _: {0, 1}

        def spread():
            done = []
            threads.for_each(lambda job: done.append(mapping.containing(job)), range(9), worth=2)
            assert len(done) == 9

        at_all_lines(spread, spread)

    rank().run(check)


def test_a_lock_that_the_interrupted_code_holds_is_refused_at_once(rank):
    def check(me):
        lock, outcomes = me.client.lock("l"), []

        def handler():
            try:
                with me.client.lock("l"):
                    outcomes.append("taken")
            except shmd.InvalidRequest:
                assert not lock.acquire(timeout=600)
                outcomes.append("refused")

        class Garbage:
            def __del__(self):
                handler()

        def locked():
            with lock:
                assert lock.locked()

        at_all_lines(locked, handler)
        assert {*outcomes} == {"taken", "refused"}
        outcomes.clear()
        with lock:
            weakref.finalize(Garbage(), handler)
        assert outcomes == ["refused"] * 2
        # Another thread's is worth waiting for.
        taker = threading.Thread(target=lock.acquire)
        taker.start()
        taker.join()
        threading.Timer(0.1, lock.release).start()
        Garbage()
        assert outcomes[-1] == "taken"

    rank().run(check)


def test_a_handler_gets_from_the_queue_that_its_thread_is_reading(rank):
    def check(me):
        queue, got, refused = me.client.queue("q"), [], []

        def handler():
            try:
                got.append(queue.get().item())
            except shmd.InvalidRequest as error:
                refused.append(str(error))

        for number in range(300):
            queue.put(torch.tensor(number))
        got.append(at_all_lines(queue.get, handler).item())
        assert sorted(got) == list(range(300 - queue.qsize()))
        return refused, len(got)

    refusals, served = rank().run(check)
    assert 0 < len(refusals) < served
    assert all("halfway through an item" in refusal for refusal in refusals)


def handlers_for(action):
    """One of each shape that could hide that it is a handler."""

    def forgetful(signum, frame):
        del signum, frame
        action()

    def restoring(*_):
        del _
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        action()

    class Object:
        def method(self, signum, frame):
            del self, signum, frame
            action()

        __call__ = method

    def with_more(first, second, third, fourth, *rest):
        action()

    return [
        forgetful,
        restoring,
        Object().method,
        Object(),
        functools.partial(with_more, 1, 2, 3, 4),
        lambda *_: action(),
    ]


def refusals_of(me, call):
    """Each handler installs the next, and counts in "refused"."""
    refused = me.client.counter("refused")

    def refuse():
        with pytest.raises(shmd.InvalidRequest, match="signal handler"):
            call()
        signal.signal(signal.SIGUSR1, next(handlers, signal.SIG_DFL))
        refused.add()

    handlers = iter(handlers_for(refuse))
    signal.signal(signal.SIGUSR1, next(handlers))
    call()


def interrupt_with_each_handler(daemon, waiter):
    refused = daemon.client().counter("refused")
    for count, _ in enumerate(handlers_for(None), 1):
        wait_until_asleep(waiter)
        waiter.signal(signal.SIGUSR1)
        wait_for(lambda count=count: refused.value == count)


def test_every_shape_of_handler_is_refused_a_lock_that_its_thread_holds(rank):
    def check(me):
        lock, refused = me.client.lock("l"), []

        def refuse():
            with pytest.raises(shmd.InvalidRequest, match="signal handler"):
                lock.acquire(timeout=-1)
            refused.append(not lock.acquire(timeout=600))

        lock.acquire()
        for handler in handlers_for(refuse):
            signal.signal(signal.SIGUSR1, handler)
            signal.raise_signal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, handlers_for(refuse)[0])
        with interrupts.handlers_put_off():
            signal.raise_signal(signal.SIGUSR1)
            assert len(refused) == 6
        # Outside a handler, the same thread waits for another to release it.
        threading.Timer(0.2, lock.release).start()
        return refused, lock.acquire()

    assert rank().run(check) == ([True] * 7, True)


def test_a_handler_that_stored_its_arguments_and_returned_is_over(rank):
    def check(me):
        lock, received = me.client.lock("l"), []
        signal.signal(signal.SIGUSR1, lambda *arguments: received.append(arguments))
        signal.raise_signal(signal.SIGUSR1)
        lock.acquire()
        threading.Timer(0.2, lock.release).start()
        return lock.acquire()

    assert rank().run(check)


def test_a_wait_for_a_lock_keeps_none_of_its_callers_locals(client):
    lock, local = client.lock("l"), np.ones(1)
    alive = weakref.ref(local)
    with lock:
        assert not lock.acquire(timeout=0.1)
    del local
    assert alive() is None


def test_a_handler_does_not_arrive_at_a_barrier_in_place_of_another_party(daemon, rank):
    waiter = rank().start(lambda me: refusals_of(me, me.client.barrier("b", 2).wait))
    interrupt_with_each_handler(daemon, waiter)
    daemon.client().barrier("b", 2).wait(20)
    waiter.result()


def test_a_process_joins_a_barrier_once(rank):
    def check(me):
        def scenario(run):
            name = next(NAMES)
            barrier = run(lambda: me.client.barrier(name, 2), lambda: me.client.barrier(name, 2))
            assert len(barrier._roster().entries()) == 1

        return at_each_line(scenario)

    assert rank().run(check) > 100


def test_a_handler_that_interrupts_a_collective_is_refused_and_the_group_goes_on(daemon):
    with World([daemon] * 2) as world:
        world[0].start(refusals_of, lambda: dist.all_reduce(torch.ones(1)))
        interrupt_with_each_handler(daemon, world[0])
        world[1].run(lambda me: dist.all_reduce(torch.ones(1)))
        world[0].result()


def test_a_handler_is_refused_a_collective_in_the_middle_of_a_callbacks(daemon):
    def chain(me):
        def callback(_):
            refusals_of(me, lambda: dist.all_reduce(torch.ones(1)))

        work = dist.all_reduce(torch.ones(1), async_op=True)
        future = work.get_future().then(callback)
        me.client.event("chained").set()
        work.wait()
        future.wait()

    def without_thread(me):
        Membership.wake = lambda _: None  # so that the callback runs where handlers do

    with World([daemon] * 2) as world:
        world[0].run(without_thread)
        world[0].start(chain)
        assert daemon.client().event("chained").wait(20)
        world[1].run(lambda me: dist.all_reduce(torch.ones(1)))
        wait_for(lambda: daemon.client().list("refused"))
        interrupt_with_each_handler(daemon, world[0])
        world[1].run(lambda me: dist.all_reduce(torch.ones(1)))
        world[0].result()


def test_a_handler_destroys_the_group_whose_call_it_has_interrupted(daemon):
    def reduce_twice(me):
        def handler(*_):
            dist.destroy_process_group()
            raise InterruptedError

        signal.signal(signal.SIGUSR1, handler)
        first = dist.all_reduce(torch.ones(1), async_op=True)
        dist.all_reduce(torch.ones(1), async_op=True)
        first.wait()

    with World([daemon] * 2) as world:
        wait_until_asleep(world[0].start(reduce_twice))
        world[0].signal(signal.SIGUSR1)
        with pytest.raises(InterruptedError):
            world[0].result(20)


def test_a_handler_that_interrupts_a_receive_is_refused_and_the_message_arrives(daemon):
    def receive(me):
        tensor = torch.zeros(1)
        refusals_of(me, lambda: dist.recv(tensor, 1))
        return tensor.item()

    with World([daemon] * 2) as world:
        world[0].start(receive)
        interrupt_with_each_handler(daemon, world[0])
        world[1].run(lambda me: dist.send(torch.ones(1), 0))
        assert world[0].result() == 1


def test_a_handler_runs_a_loader_and_ranks_while_its_thread_keeps_forks_out(daemon, rank):
    def collate_on_a_thread(samples):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(shmd.Client().share, torch.tensor(samples)).result()

    def check(me):
        shared, results = me.client.share(torch.ones(1)), []

        def handler():
            options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 90}
            loader = shmd.DataLoader(range(4), 2, collate_fn=collate_on_a_thread, **options)
            results.append([batch.tolist() for batch in loader])
            results.append(shmd.spawn(lambda rank, t: t.add_(1).item(), (shared,), backend=None))

        def wanted(_):
            return mapping._in_use and not results

        interrupt(lambda: me.client.acquire("x", 1), handler, wanted)
        return results, shared.item()

    process = rank(env={"SHMD_ADDRESS": daemon.address})
    assert process.run(check) == ([[[0, 1], [2, 3]], [2]], 2)
    process.exit()
    daemon.wait_until_empty()
