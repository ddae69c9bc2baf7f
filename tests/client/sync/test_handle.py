import copy
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import shmd
from tests.harness.clock import driven
from tests.harness.waiting import wait_for, wait_until_asleep

OPEN = {
    "barrier": lambda client, **options: client.barrier("x", 1, **options),
    "lock": lambda client, **options: client.lock("x", **options),
    "event": lambda client, **options: client.event("x", **options),
    "counter": lambda client, **options: client.counter("x", **options),
    "queue": lambda client, **options: client.queue("x", **options),
}
USE = {
    "barrier": lambda barrier: barrier.wait(),
    "lock": lambda lock: (lock.acquire(), lock.release()),
    "event": lambda event: (event.set(), event.wait(), event.clear()),
    "counter": lambda counter: counter.add(),
    "queue": lambda queue: (queue.put(1), queue.get()),
}
BLOCK = {
    "barrier": lambda client: client.barrier("x", 2).wait(),
    "lock": lambda client: (client.lock("x").acquire(), client.lock("x").acquire()),
    "event": lambda client: client.event("x").wait(),
    "queue": lambda client: client.queue("x").get(),
}


def names(client):
    return [segment.name for segment in client.list("x")]


@pytest.mark.parametrize("kind", OPEN)
def test_it_is_held_until_closed(client, kind):
    OPEN[kind](client)
    (segment,) = client.list("x")
    assert (segment.kind, segment.holders) == (kind, [os.getpid()])
    handle = OPEN[kind](client)
    USE[kind](handle)
    handle.close()
    handle.close()
    wait_for(lambda: not names(client))
    with pytest.raises(shmd.InvalidRequest, match="is closed"):
        USE[kind](handle)


@pytest.mark.parametrize("end", ["close", "remove"])
def test_it_is_let_go_whichever_path_to_the_daemon_opened_it(client, tmp_path, end):
    (mount := tmp_path / "mount").symlink_to(client.address)
    client.counter("x").add()
    with shmd.Client(mount, namespace=client.namespace) as other:
        other.counter("x")
        if end == "close":
            other.counter("x").close()
        else:
            other.remove("x")
        wait_for(lambda: not names(client))


def test_closing_one_handle_leaves_another_usable(client):
    first, second = client.counter("x"), client.counter("x")
    first.add()
    first.close()
    assert second.add() == 2


def test_closing_ends_a_wait_in_another_thread(client):
    queue = client.queue("x")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(queue.get)
        wait_for(waiting.running)
        queue.close()
        with pytest.raises(shmd.InvalidRequest, match="is closed"):
            waiting.result(10)


def test_it_ends_with_its_last_process_unless_kept(client, peer):
    rank = peer()
    rank.run(lambda me: (me.client.counter("x").add(), me.client.counter("y", keep=60).add(7)))
    rank.kill()
    wait_for(lambda: not names(client))
    assert (client.counter("x").value, client.counter("y").value) == (0, 7)


def test_a_removed_name_starts_anew_whoever_removed_it(client, peer):
    old = client.counter("x")
    old.add(5)
    peer().run(lambda me: me.client.remove("x"))
    assert (client.counter("x").add(), old.add()) == (1, 6)
    del old
    client.remove("x")
    wait_for(lambda: not names(client))


def test_other_parameters_kinds_and_layouts_are_a_mismatch(client, monkeypatch):
    client.barrier("b", 2)
    pickled = pickle.dumps(client.queue("q", 4))
    with pytest.raises(shmd.Mismatch, match=r"parties=2.*parties=3"):
        client.barrier("b", 3)
    with pytest.raises(shmd.Mismatch, match=r"maxsize=4.*maxsize=0"):
        client.queue("q")
    with pytest.raises(shmd.Mismatch, match=r"barrier.*lock"):
        client.lock("b")
    monkeypatch.setattr(shmd.Queue, "LAYOUT", 2)
    with pytest.raises(shmd.Mismatch, match=r"layout=1.*layout=2"):
        client.queue("q", 4)
    with pytest.raises(shmd.Mismatch, match="has layout 1"):
        pickle.loads(pickled)


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.barrier("x", 0),
        lambda client: client.barrier("x", True),
        lambda client: client.barrier("x", 2.0),
        lambda client: client.barrier("x", 10**6),
        lambda client: client.queue("x", "3"),
        lambda client: client.lock(""),
        lambda client: client.event("x", keep=-1),
        lambda client: client.event("x").wait("soon"),
        lambda client: client.queue("x").get(timeout=-1),
        lambda client: client.barrier("x", 2).wait(float("nan")),
        lambda client: client.lock("x").acquire(False),
    ],
)
def test_bad_arguments_are_refused(client, call):
    with pytest.raises(shmd.InvalidRequest):
        call(client)


def test_it_pickles_by_reference_and_outlives_its_sender(client, peer):
    rank = peer()
    pickled = rank.run(lambda me: pickle.dumps(((c := me.client.counter("x")), c.add(3))))
    rank.exit()
    counter, _ = pickle.loads(pickled)
    assert copy.deepcopy(counter).add() == 4
    assert client.counter("x").value == 4


@pytest.mark.parametrize("kind", BLOCK)
def test_ctrl_c_ends_a_wait(peer, kind):
    rank = peer().start(lambda me: BLOCK[kind](me.client))
    wait_until_asleep(rank)
    rank.signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        rank.result(10)


@pytest.mark.parametrize("kind", BLOCK)
def test_the_clients_timeout_raises(client, kind):
    brief = shmd.Client(client.address, namespace=client.namespace, timeout=0.06)
    began = time.monotonic()
    with pytest.raises(shmd.Timeout, match=f'{kind} "/{client.namespace}/x": waited 0.06 s') as e:
        BLOCK[kind](brief)
    assert time.monotonic() - began >= 0.06
    assert type(pickle.loads(pickle.dumps(e.value))) is e.type


def test_a_wait_lets_other_threads_run(client):
    event, queue = client.event("e"), client.queue("q")
    thread = threading.Thread(target=lambda: queue.put(event.wait()))
    thread.start()
    event.set()
    assert queue.get() is True
    thread.join()


@pytest.fixture
def clock():
    with driven() as clock:
        yield clock


@pytest.fixture
def driven_rank(rank):
    """A rank and its clock."""
    with driven(started := rank()) as clock:
        yield started, clock


def test_they_need_no_daemon_survive_a_restart_and_raise_after_a_replacement(
    daemon, driven_rank, clock
):
    handles = {kind: OPEN[kind](daemon.client(namespace=kind)) for kind in OPEN}
    waiter, waiters_clock = driven_rank
    wait_until_asleep(waiter.start(lambda me: me.client.event("never").wait()))

    def use_all():
        for kind, handle in [*handles.items()] * 3:
            clock.jump(0.3)  # after which a handle looks for a replaced daemon
            USE[kind](handle)

    def calls():
        return daemon.metric("shmd_rpc_duration_seconds_count")

    before = calls()
    use_all()
    assert calls() == before

    daemon.replace_server()
    use_all()
    assert daemon.client(namespace="counter").counter("x").value == handles["counter"].value

    daemon.kill_everything()
    use_all()
    assert not waiter.has_result()
    daemon.start()
    waiters_clock.jump(60)  # it stops looking for a while if it met the daemon as that started
    # Neither process makes a call of its own.
    with pytest.raises(shmd.NotFound, match="has been replaced"):
        waiter.result(10)
    with pytest.warns(RuntimeWarning, match="forgotten"), pytest.raises(shmd.NotFound):
        use_all()
    for kind, handle in handles.items():
        with pytest.raises(shmd.NotFound, match=f"client.{kind}"):
            USE[kind](handle)
        if kind == "counter":  # which is the only one with contents
            handle.close()
        USE[kind](OPEN[kind](daemon.client(namespace=kind)))


@pytest.mark.parametrize("kind", ["barrier", "lock"])
def test_one_for_each_step_does_not_pile_up_and_none_in_use_is_let_go(client, monkeypatch, kind):
    monkeypatch.setattr(shmd.Lock, "RECENT", shmd.Barrier.RECENT)

    def named(name):
        return client.barrier(name, 1) if kind == "barrier" else client.lock(name)

    with_handle = named("with-handle")
    client.lock("locked").acquire()
    client.counter("counter").add()
    for step in range(300):
        USE[kind](named(f"step-{step}"))
        USE[kind](named("every-step"))
    del with_handle
    wait_for(lambda: len(client.list("step-")) <= 64)
    left = {segment.name.rpartition("/")[2] for segment in client.list()}
    assert {"with-handle", "locked", "counter", "every-step", "step-270"} <= left
