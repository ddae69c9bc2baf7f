"""Runs one scenario in a process that gevent has patched, before or after shmd was imported.

In most, only another greenlet can end the wait, so a wait that stopped the thread would time out.
"""

import contextlib
import os
import signal
import sys
import time

if sys.argv[2] == "patched last":
    import shmd

    shmd.Client()
    assert "gevent" not in sys.modules

import gevent
from gevent import monkey

monkey.patch_all()

import numpy as np  # noqa: E402

import shmd  # noqa: E402

client = shmd.Client(timeout=20)


def together(*functions):
    greenlets = [gevent.spawn(function) for function in functions]
    gevent.joinall(greenlets, raise_error=True)
    return [greenlet.value for greenlet in greenlets]


def waiting(function):
    """A greenlet that has had the time to reach its wait."""
    greenlet = gevent.spawn(function)
    greenlet.join(0.1)
    assert not greenlet.dead, greenlet.get()
    return greenlet


def cut_short(function):
    """Once by a Timeout and once by a kill."""
    with gevent.Timeout(0.05, False):
        function()
        raise AssertionError("it did not wait")
    waiting(function).kill()


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def names():
    reader = waiting(lambda: client.attach_array("x"))
    cut_short(lambda: client.attach_array("x"))
    held = client.acquire_array("x", 2, init=lambda array: array.fill(3))
    assert reader.get().tolist() == held.tolist() == [3, 3]


def many_calls_at_once():
    def work():
        me = id(gevent.getcurrent())
        for step in range(5):
            array = client.acquire_array(f"{me}/{step}", 1, "int64", init=lambda a: a.fill(me))
            assert client.attach_array(f"{me}/{step}")[0] == array[0] == me

    together(*[work] * 50)


def one_build_for_all():
    builds = []

    def build():
        builds.append(gevent.sleep(0.1))
        return np.arange(3 << 20)

    arrays = together(*[lambda: client.load("x", build)] * 10)
    assert len(builds) == 1
    assert all(np.array_equal(array, np.arange(3 << 20)) for array in arrays)


def a_builder_that_is_killed():
    builder = waiting(lambda: client.load("x", lambda: gevent.sleep(60)))
    successor = waiting(lambda: client.load("x", lambda: np.ones(2)))
    builder.kill()
    assert successor.get().tolist() == [1, 1]


def a_build_that_asks_for_itself():
    try:
        together(lambda: client.load("x", lambda: client.load("x", list)))
    except shmd.InvalidRequest:
        return
    raise AssertionError("it did not raise")


def channel():
    weights = client.channel("x")
    reader = waiting(weights.latest)
    cut_short(weights.latest)
    weights.publish("new")
    assert reader.get() == (1, "new") == weights.current()
    weights.rewind(0)
    reader = waiting(weights.current)
    weights.publish("again")
    assert reader.get() == (1, "again")

    def wait_until_closed():
        try:
            weights.latest(after=1)
        except shmd.InvalidRequest as error:
            return str(error)

    reader = waiting(wait_until_closed)
    weights.close()
    assert "is closed" in reader.get()


def lock():
    guard, inside, seen = client.lock("x"), [], []

    def work():
        for _ in range(3):
            with guard:
                inside.append(1)
                gevent.sleep(0.002)
                seen.append(len(inside))
                inside.pop()

    together(*[work] * 10)
    assert seen == [1] * 30
    with guard:
        cut_short(guard.acquire)
        assert together(lambda: guard.acquire(timeout=0.01)) == [False]
    assert not guard.locked()


def a_dead_owner():
    guard = client.lock("x")
    if not (child := os.fork()):
        guard.acquire()
        os._exit(0)
    os.waitpid(child, 0)
    with contextlib.suppress(shmd.PeerDied):
        guard.acquire()
        raise AssertionError("it did not raise")
    assert guard.acquire(recover=True)


def event():
    flag = client.event("x")
    waiters = [waiting(flag.wait) for _ in range(2)]
    cut_short(flag.wait)
    assert not flag.wait(0.01)
    flag.set()
    flag.clear()
    assert [waiter.get() for waiter in waiters] == [True, True]


def barrier():
    # More than gevent's pool has threads.
    meeting = client.barrier("x", parties=12)
    cut_short(meeting.wait)
    assert meeting.n_waiting == 0
    with contextlib.suppress(shmd.Timeout):
        meeting.wait(0.01)
        raise AssertionError("it did not raise")
    for _ in range(2):
        assert sorted(together(*[meeting.wait] * 12)) == list(range(12))


def queue():
    jobs = client.queue("x", maxsize=1)
    cut_short(jobs.get)
    getter = waiting(jobs.get)
    jobs.put(1)
    assert getter.get() == 1
    jobs.put(2)
    cut_short(lambda: jobs.put("never"))
    putter = waiting(lambda: jobs.put(bytes(1 << 20)))
    assert (jobs.get(), jobs.get(), putter.get(), jobs.qsize()) == (2, bytes(1 << 20), None, 0)


def gets_that_need_the_daemon():
    queues = [client.queue(name) for name in "xy"]
    for number in range(20):
        queues[number % 2].put(client.share(np.full(2, number)))
    with stopped(int(os.environ["SERVER_PID"])):
        cut_short(queues[0].get)
        getters = [waiting(queues[number % 2].get) for number in range(4)]
    rest = together(*[jobs.get for jobs in queues] * 8)
    arrays = [*(getter.get() for getter in getters), *rest]
    assert sorted(array[0] for array in arrays) == list(range(20))


def a_stopped_daemon():
    client.pools()
    with stopped(int(os.environ["SERVER_PID"])):
        cut_short(lambda: client.acquire_array("x", 1, init=lambda array: array.fill(1)))
        caller = waiting(client.pools)
    assert caller.get()
    assert client.acquire_array("x", 1, init=lambda array: array.fill(2))[0] == 2


def a_fork_during_a_wait():
    reader = waiting(lambda: client.attach_array("x"))
    if not (child := os.fork()):
        gevent.sleep(0.001)  # the hub goes on without the sockets that the child has closed
        reader.kill()
        client.acquire_array("x", 1, init=lambda array: array.fill(5), keep=20)
        os._exit(0)
    assert (reader.get()[0], os.waitpid(child, 0)[1]) == (5, 0)


def a_call_in_the_hub():
    """Where finalizers and signal handlers may run, and nothing can switch."""
    result = gevent.event.AsyncResult()
    reader = waiting(lambda: client.attach_array("x"))
    gevent.get_hub().loop.run_callback(lambda: result.set(client.acquire_array("x", 2)))
    assert len(result.get(20)) == len(reader.get()) == 2


def a_real_thread():
    reader = waiting(lambda: client.attach_array("x"))
    held = gevent.get_hub().threadpool.apply(client.acquire_array, ("x", 2))
    assert len(held) == len(reader.get()) == 2


def spawn():
    flag = client.event("x")
    parent = waiting(lambda: shmd.spawn(lambda rank: flag.wait(), nprocs=1, backend=None))
    flag.set()
    assert parent.get() == [True]


def autostart():
    callers = [gevent.spawn(client.acquire_array, "x", 2) for _ in range(3)]
    began, longest = time.monotonic(), 0
    while not all(caller.dead for caller in callers):
        before = time.monotonic()
        gevent.sleep(0.005)
        longest = max(longest, time.monotonic() - before)
    assert [len(caller.get()) for caller in callers] == [2, 2, 2]
    assert longest < (time.monotonic() - began) / 2


def with_torch():
    import torch

    checkpoints = shmd.Checkpoints(os.environ["FOLDER"], client=client, keep=0, history=2)
    checkpoints.save(1, {"x": torch.ones(2)})
    checkpoints.wait()
    with stopped(checkpoints._run.store.queue._writer.process.pid):
        checkpoints.save(2, {"x": torch.full((2,), 2.0)})
        cut_short(checkpoints.wait)
        waiters = [waiting(checkpoints.wait), waiting(checkpoints.steps)]
    assert [waiter.get() for waiter in waiters] == [None, [1, 2]]
    assert checkpoints.load(state := {"x": torch.zeros(2)}) == 2
    assert state["x"].tolist() == [2, 2]

    images = torch.rand(8, 300_000)
    loader = shmd.DataLoader(images, batch_size=2, num_workers=2, multiprocessing_context="fork")
    assert torch.equal(torch.cat(list(loader)), images)


# The hub would print the error that this scenario expects.
gevent.get_hub().NOT_ERROR += (shmd.InvalidRequest,)
globals()[sys.argv[1]]()
print("done")
