"""However many segments end together, one transaction changes few things."""

import pytest

from shmd.daemon.registry import lifetimes, saving
from shmd.daemon.registry.clients import ORPHAN_TICKET_SECONDS
from shmd.daemon.registry.state import Effects
from shmd_protos.errors import NotFound
from shmd_protos.v1 import records_pb2
from shmd_protos.v1 import shmd_pb2 as pb
from tests.daemon.registry.test_growth import SPEC, Books

COUNT, BUDGET = 500, 10


def let_go(registry, segments):
    for segment in segments:
        registry.drop_lease(segment, 1, 0.0)


def kept(books, client):
    segments = [books.hold(client, str(number)) for number in range(COUNT)]
    for segment in segments:
        segment.keep = 5
    let_go(books.registry, segments)
    return segments


def take_all(registry, client):
    spec = pb.Spec(kind="tensor", pool="cpu", nbytes=registry.pools["cpu"].capacity)
    registry.allocate(client, pb.AllocateRequest(request_id="all", spec=spec), 0.0)


def timers(books, client):
    kept(books, client)
    return lambda: books.registry.expire(5.0)


def eviction(books, client):
    kept(books, client)
    return lambda: take_all(books.registry, client)


def channel(books, client):
    registry, parent = books.registry, books.hold(client, "channel")
    for name in map(str, range(COUNT)):
        version = registry.allocate(client, pb.AllocateRequest(request_id=name, spec=SPEC), 0.0)
        request = pb.PublishRequest(
            request_id=f"p{name}", segment=version.segment.id, parent=parent.id, history=COUNT
        )
        registry.publish(client, request, 0.0)
        registry.end_ticket(client, name, 0.0)
    return lambda: let_go(registry, [parent])


def sender(books, client, queue=None):
    for name in map(str, range(COUNT)):
        segment = books.hold(client, name)
        books.registry.lend(client, segment.id, f"t{name}", queue.id if queue else 0, 0.0)
        let_go(books.registry, [segment])
    return lambda: books.registry.wind_down(client, 0.0)


def queue(books, client):
    sender(books, client, carrier := books.hold(client, "queue"))
    return lambda: let_go(books.registry, [carrier])


def write(journal, registry):
    """Ends a transaction, and returns how many things it changed."""
    effects, registry.effects = registry.effects, Effects()
    for thing, exists in effects.changed.items():
        journal.pop(saving.key_of(thing), None)
        if exists:
            journal[saving.key_of(thing)] = records_pb2.Record.FromString(saving.encode(thing))
    return len(effects.changed)


@pytest.mark.parametrize("prepare", [timers, eviction, channel, queue, sender])
def test_each_transaction_is_small_and_a_server_can_start_after_any(prepare):
    books, journal, sizes = Books(), {}, []
    registry, client, late = books.registry, books.hello(1), 2 * ORPHAN_TICKET_SECONDS
    end = prepare(books, client)
    write(journal, registry)
    registry.budget = BUDGET
    end()
    while size := write(journal, registry):
        sizes.append(size)
        if len(sizes) == 5:
            successor = Books().registry
            saving.restore(successor, journal.values(), lambda segment: set(), 0.0)
            successor.end_client(successor.clients[1], 0.0)
            successor.expire(late)
            assert not successor.segments
        registry.reap(0.0)
        registry.wind_down(client, 0.0)
        registry.expire(late)
    assert len(sizes) > 5 and max(sizes) < 60
    assert not registry.segments and not registry.pools["cpu"].used


def test_no_victim_of_two_overlapping_evictions_is_revived_after_any_transaction(monkeypatch):
    monkeypatch.setattr(lifetimes, "_CONDEMNED_PER_ENTRY", 70)
    books, journal = Books(), {}
    registry, victims = books.registry, kept(books, books.hello(1))
    spared = victims.pop()
    write(journal, registry)
    registry.budget = 3 * BUDGET

    def survivors():
        assert write(journal, registry) < 4 * BUDGET
        saving.restore(successor := Books().registry, journal.values(), lambda _: set(), 0.0)
        assert {freed.unnamed for freed in successor.effects.freed} <= {"evicted"}
        return set(successor.segments)

    registry.evict(victims[:200], 0.0)
    assert survivors() == {segment.id for segment in (*victims[200:], spared)}
    registry.evict(victims[200:], 0.0)
    while registry.condemned:
        assert survivors() == {spared.id}
        registry.reap(0.0)


@pytest.mark.parametrize("above", [None, 100])
def test_a_long_history_is_removed_or_rewound_in_small_transactions(above):
    books = Books()
    registry, client = books.registry, books.hello(1)
    channel(books, client)
    parent = registry.find(client, pb.AcquireRequest(name="/channel"))
    request = pb.RemoveRequest(request_id="remove", name=parent.name, above=above)
    registry.budget, registry.effects = BUDGET, Effects()
    while (removed := registry.remove(client, request, 0.0)) is None:
        assert len(registry.effects.changed) <= BUDGET
        assert (1 if above else COUNT) in parent.generations
        registry.effects = Effects()
    assert removed and len(registry.effects.changed) < 2 * BUDGET
    assert list(parent.generations) == list(range(1, (above or 0) + 1))


def test_a_victim_that_is_yet_to_be_freed_cannot_be_had():
    books = Books()
    registry, client = books.registry, books.hello(1)
    first = kept(books, client)[0]
    registry.budget = 0
    take_all(registry, client)
    assert first.id in registry.segments
    assert sum(map(len, books.pages())) == 1
    assert registry.find(client, pb.AcquireRequest(name=first.name)) is None
    with pytest.raises(NotFound):
        registry.segment_of(client, first.id)


def test_cached_pages_go_after_a_few_seconds():
    books = Books()
    registry, client = books.registry, books.hello(1)
    request = pb.AllocateRequest(request_id="1", spec=SPEC, recycle=True)
    segment = registry.allocate(client, request, 0.0).segment
    registry.end_ticket(client, "1", 0.0)
    assert registry.timers.earliest() == 5
    registry.expire(4.9)
    assert (registry.pools["cpu"].cached, registry.effects.discarded) == (1, [])
    registry.expire(5.0)
    assert (registry.pools["cpu"].cached, registry.effects.discarded) == (0, [segment])
