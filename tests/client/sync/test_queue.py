import collections
import os
import queue as stdlib
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import shmd
from shmd_client.link.link import Link
from shmd_client.sync import queue as module
from tests.harness.clock import driven
from tests.harness.waiting import wait_for


def rings(client):
    return [segment for segment in client.list() if segment.kind == "queue ring"]


def test_it_follows_the_standard_library(client):
    queue = client.queue("q", maxsize=2)
    assert (queue.qsize(), queue.empty(), queue.full(), queue.maxsize) == (0, True, False, 2)
    for get in (queue.get_nowait, lambda: queue.get(False), lambda: queue.get(timeout=0.01)):
        with pytest.raises(stdlib.Empty):
            get()
    queue.put(None)
    queue.put_nowait((1, 2))
    assert (queue.qsize(), queue.empty(), queue.full()) == (2, False, True)
    for options in ({"block": False}, {"timeout": 0}, {"timeout": 0.01}):
        with pytest.raises(stdlib.Full):
            queue.put(3, **options)
    assert [queue.get(), queue.get_nowait()] == [None, (1, 2)]


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.none() | st.integers(0, 70_000) | st.integers(65_400, 65_536), max_size=40))
def test_it_matches_a_deque_as_it_wraps_and_grows(client, steps):
    client.remove("q", missing_ok=True)
    putter, getter, model = client.queue("q"), client.queue("q"), collections.deque()
    for number, size in enumerate(steps):
        if size is not None:
            model.append(random.Random(number).randbytes(size))
            putter.put(model[-1])
        elif model:
            assert getter.get_nowait() == model.popleft()
        assert getter.qsize() == len(model)
    assert [getter.get_nowait() for _ in model] == list(model)


def test_an_unbounded_one_never_blocks_and_gives_its_rings_back(client):
    queue = client.queue("q")
    for number in range(60):
        queue.put_nowait(torch.full((1 << 18,), number))
    assert len(rings(client)) > 3
    assert [int(queue.get()[-1]) for _ in range(60)] == list(range(60))
    wait_for(lambda: len(rings(client)) == 1)
    queue.close()
    wait_for(lambda: not rings(client))


def test_a_removed_one_still_serves_its_holders(client):
    putter, getter = client.queue("q"), client.queue("q")
    for number in range(3):
        putter.put((number, bytes(3 << 20)))
    client.remove("q")
    for number in range(3, 9):
        putter.put((number, bytes(3 << 20)))
    assert [getter.get()[0] for _ in range(9)] == list(range(9))


def test_a_full_pool_refuses_an_item_and_loses_none(start_daemon):
    queue, count = start_daemon("--capacity", "8MiB").client().queue("q"), 0
    with pytest.raises(shmd.OutOfMemory):
        for count in range(10_000):
            queue.put((count, bytes(10_000)))
    assert [queue.get_nowait()[0] for _ in range(queue.qsize())] == list(range(count))
    queue.put("again")
    assert queue.get() == "again"


@pytest.mark.parametrize("maxsize", [0, 3])
def test_each_item_reaches_one_getter_in_its_putters_order(client, peer, maxsize):
    def produce(me, name):
        queue = me.client.queue("q", maxsize)

        def in_a_thread(thread):
            for number in range(1500):
                queue.put(((name, thread), number, bytes(number * 37 % 3000)))
                assert not maxsize or queue.qsize() <= maxsize

        with ThreadPoolExecutor() as pool:
            list(pool.map(in_a_thread, range(2)))

    def consume(me):
        return [item[:2] for item in iter(me.client.queue("q", maxsize).get, None)]

    queue = client.queue("q", maxsize)
    consumers = [peer().start(consume) for _ in range(3)]
    for producer in [peer().start(produce, name) for name in "ab"]:
        producer.result()
    for _ in consumers:
        queue.put(None)
    shares = [consumer.result() for consumer in consumers]
    sources = [(name, thread) for name in "ab" for thread in range(2)]
    everything = [(source, number) for source in sources for number in range(1500)]
    assert sorted(item for share in shares for item in share) == everything
    for share in shares:
        for source in sources:
            numbers = [number for sender, number in share if sender == source]
            assert numbers == sorted(numbers)


@pytest.mark.parametrize("keep", [None, 60])
def test_what_a_killed_process_put_is_delivered(client, peer, keep):
    def produce(me):
        queue = me.client.queue("q", keep=keep)
        queue.put(me.client.acquire("t", 4).fill_(7))
        for elements in (1, 1 << 18, 1 << 21):
            queue.put(torch.full((elements,), 7.0))

    if keep is None:
        client.queue("q")
    producer = peer()
    producer.run(produce)
    producer.kill()
    got = [client.queue("q").get_nowait() for _ in range(4)]
    assert [tensor.sum().item() for tensor in got] == [28, 7, 7 << 18, 7 << 21]


def test_undelivered_items_end_with_the_queue(daemon, rank):
    def produce(me):
        queue = me.client.queue("q")
        for item in (me.client.acquire("t", 4), torch.ones(1 << 18), torch.ones(1 << 21), queue):
            queue.put(item)

    producer = rank()
    producer.run(produce)
    producer.kill()
    daemon.wait_until_empty()


@pytest.mark.filterwarnings("ignore:.*daemon")
@pytest.mark.parametrize(
    "make",
    [lambda _: torch.ones(1 << 21), lambda c: c.share(torch.ones(1)), lambda c: c.event("e")],
    ids=["a large item", "a shared tensor", "a handle"],
)
def test_a_queue_of_a_replaced_daemon_takes_nothing_from_the_new_one(daemon, make):
    client = daemon.client()
    queue = client.queue("q")
    with driven() as clock:
        queue.put(0)
        clock.jump(-600)  # so that the handle has yet to look for a new daemon at the next put
        daemon.kill_everything()
        daemon.start()
        with pytest.raises(shmd.NotFound, match=r"has been replaced.*client\.queue"):
            queue.put(make(client))
    assert not any(info.tickets for info in client.list())


def test_rings_and_tickets_survive_a_server_restart(daemon, rank):
    queue, producer = daemon.client().queue("q"), rank()
    sizes = [1 << 16, 1 << 18, 1 << 21, 1 << 19]
    producer.run(lambda me: [me.client.queue("q").put(torch.ones(size)) for size in sizes])
    producer.exit()
    daemon.replace_server()
    assert [queue.get_nowait().sum() for _ in sizes] == sizes
    queue.close()
    daemon.wait_until_empty()


def test_a_getter_killed_in_its_turn_leaves_the_item_for_the_next(client, peer):
    def die_while_getting(me):
        queue = me.client.queue("q")
        # Called with the getters' lock held.
        module._new_part = lambda size: os.kill(os.getpid(), signal.SIGKILL)
        queue.get()

    queue, victim = client.queue("q"), peer()
    queue.put(torch.arange(5))
    victim.start(die_while_getting).process.join(20)
    assert victim.process.exitcode == -signal.SIGKILL
    assert queue.get_nowait().tolist() == [0, 1, 2, 3, 4]


def get_and_die(me, tickets_ended):
    queue, redeem, ended = me.client.queue("q"), Link.redeem_mapped, []

    def redeem_and_die(*arguments, **options):
        if tickets_ended:
            ended.append(redeem(*arguments, **options))
        if len(ended) == tickets_ended:
            os.kill(os.getpid(), signal.SIGKILL)

    Link.redeem_mapped = redeem_and_die
    queue.get()


@pytest.mark.parametrize("getter", ["was in that ring", "is new"])
def test_a_ring_that_a_killed_getter_had_just_left_is_freed_by_another(client, peer, getter):
    queue, victim = client.queue("q"), peer()
    queue.put(bytes(100_000))
    queue.get()
    queue.put(bytes(1 << 20))
    queue.put("last")
    victim.start(get_and_die, 0).process.join(20)
    assert (victim.process.exitcode, len(rings(client))) == (-signal.SIGKILL, 2)
    if getter == "is new":
        queue = client.queue("q")
    assert [len(queue.get_nowait()), queue.get_nowait()] == [1 << 20, "last"]
    wait_for(lambda: len(rings(client)) == 1)


def kinds(client):
    return [segment.kind for segment in client.list()]


@pytest.mark.parametrize("tickets_ended", [0, 1, 2])
def test_an_item_is_whole_or_gone_when_its_getter_is_killed_halfway(client, peer, tickets_ended):
    queue, victim = client.queue("q"), peer()
    queue.put([client.acquire(name, 1).fill_(7) for name in "ab"])
    queue.put("next")
    victim.start(get_and_die, tickets_ended).process.join(20)
    assert victim.process.exitcode == -signal.SIGKILL
    wait_for(lambda: len(kinds(client)) == 3 - tickets_ended)
    if not tickets_ended:
        assert [tensor.item() for tensor in queue.get_nowait()] == [7, 7]
    assert queue.get_nowait() == "next"
    wait_for(lambda: kinds(client) == ["queue"])


def test_an_item_of_a_later_format_is_refused_and_stays(client, monkeypatch):
    queue = client.queue("q")
    with monkeypatch.context() as later:
        later.setattr(module.items, "_FORMAT", 3)
        queue.put(client.acquire("t", 1).fill_(7))
    with pytest.raises(shmd.Mismatch, match="format 3"):
        queue.get()
    monkeypatch.setattr(module.items, "_FORMAT", 3)
    assert queue.get_nowait().item() == 7


class Unpickles:
    def __init__(self, *call):
        self.__reduce_ex__ = lambda protocol: (call[0], call[1:])


@pytest.mark.parametrize("padding", [0, 5 << 20], ids=["in a ring", "in a segment"])
@pytest.mark.parametrize("call", [(signal.raise_signal, signal.SIGKILL), (int, "x")])
def test_an_item_that_kills_its_getter_or_fails_to_unpickle_does_not_stay(
    client, peer, call, padding
):
    queue, getter = client.queue("q"), peer()
    queue.put([Unpickles(*call), client.acquire("t", 4), bytes(padding)])
    with pytest.raises((EOFError, ValueError)):
        getter.run(lambda me: me.client.queue("q").get())
    getter.kill()
    wait_for(lambda: kinds(client) == ["queue"])
    assert queue.empty()


def test_kills_at_any_instant_tear_no_item_and_lose_only_what_a_getter_had_taken(client, peer):
    # Large items, so that most kills land in a copy, with a lock held.
    def produce(me, life):
        queue, log = me.client.queue("q", 4), me.client.attach("log").numpy()
        for number in range(log.shape[2]):
            queue.put((life, number, torch.full((100_003,), life + number, dtype=torch.int32)))
            log[0, life, number] = 1

    def take(queue, log):
        life, number, tensor = queue.get()
        whole = tensor[:: 1 << 9].eq(life + number).all() and tensor[-1] == life + number
        log[1, life, number] += 1 if whole else 100

    def consume(me):
        queue, log = me.client.queue("q", 4), me.client.attach("log").numpy()
        while True:
            take(queue, log)

    lives, chance = 16, random.Random(0)
    queue, log = client.queue("q", 4), client.acquire("log", (2, lives, 5000), "int8").numpy()
    for life in range(lives):
        ranks = [peer().start(produce, life), peer().start(consume)]
        goal = chance.randrange(5, 40)
        wait_for(lambda life=life, goal=goal: log[1, life].sum() > goal)
        chance.shuffle(ranks)
        for rank in ranks:
            rank.signal(signal.SIGKILL)
        for rank in ranks:
            rank.kill()
    while not queue.empty():
        take(queue, log)
    put, got = log
    assert got.max() == 1
    assert (put > got).sum() <= lives
