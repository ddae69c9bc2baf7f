"""Ten times the segments or tickets cost ten times the steps."""

import random

import pytest

from shmd.daemon.registry import listing, saving
from shmd.daemon.registry.clients import ORPHAN_TICKET_SECONDS
from shmd.daemon.registry.registry import Registry
from shmd.daemon.registry.state import Client, Limits, Pool
from shmd_protos.v1 import records_pb2
from shmd_protos.v1 import shmd_pb2 as pb
from tests.harness.steps import lines_run

SPEC = pb.Spec(kind="tensor", pool="cpu", nbytes=1)


class Books:
    def __init__(self):
        chance, pool = random.Random(0), Pool("cpu", "cpu", 1 << 20, 1)
        self.registry = Registry([pool], Limits(), lambda: chance.getrandbits(63), lambda *_: None)

    def hello(self, key, uid=1):
        self.registry.add_client(client := Client(key, str(key), self.registry.user(uid)))
        return client

    def hold(self, client, name):
        request = pb.AcquireRequest(request_id=name, name=f"/{name}", spec=SPEC, create=True)
        segment = self.registry.acquire(client, request, 0.0).segment
        self.registry.add_lease(segment, client.key)
        self.registry.end_ticket(client, name, 0.0)
        publish = pb.PublishRequest(request_id=f"publish {name}", segment=segment.id, claim=name)
        self.registry.publish(client, publish, 0.0)
        return segment

    def pages(self, prefix=""):
        request = pb.ListRequest(prefix=prefix)
        while True:
            reply = listing.list_page(self.registry.users.values(), request, 0.0)
            yield [entry.segment.id for entry in reply.entries]
            if not reply.next_page_token:
                return
            request.page_token = reply.next_page_token


@pytest.fixture(autouse=True)
def _short_pages(monkeypatch):
    monkeypatch.setattr(listing, "PAGE", 5)


def create_list_restore_and_free(books, count):
    holder = books.hello(1)
    segments = [books.hold(holder, str(number)) for number in range(count)]
    assert sum(map(len, books.pages())) == count
    stored = [records_pb2.Record.FromString(saving.encode(t)) for t in (holder, *segments)]
    saving.restore(Books().registry, stored, lambda segment: {1}, 0.0)
    books.registry.end_client(holder, 0.0)
    for segment in segments:
        books.registry.drop_lease(segment, 1, 0.0)


def let_a_dead_senders_tickets_expire(books, count):
    sender = books.hello(1)
    segment = books.hold(sender, "rows")
    for number in range(count):
        books.registry.lend(sender, segment.id, str(number), 0, 0.0)
    books.registry.drop_lease(segment, 1, 0.0)
    books.registry.end_client(sender, 0.0)
    assert books.registry.segments
    books.registry.expire(ORPHAN_TICKET_SECONDS)


def drain_a_queue_of_one_tensors_rows(books, count):
    client = books.hello(1)
    queue, segment = books.hold(client, "queue"), books.hold(client, "rows")
    for number in range(count):
        books.registry.lend(client, segment.id, str(number), queue.id, 0.0)
    for number in range(count):
        books.registry.add_lease(books.registry.segment_of(client, segment.id), 1)
        books.registry.end_ticket(client, str(number), 0.0)
        books.registry.drop_lease(segment, 1, 0.0)
    books.registry.drop_lease(queue, 1, 0.0)


@pytest.mark.parametrize(
    "history",
    [
        create_list_restore_and_free,
        let_a_dead_senders_tickets_expire,
        drain_a_queue_of_one_tensors_rows,
    ],
)
def test_steps_grow_no_faster_than_the_work(history):
    def cost(count):
        books = Books()
        lines = lines_run(lambda: history(books, count))
        assert not books.registry.segments
        return lines

    assert cost(500) <= 10.5 * cost(50)


def test_pages_miss_and_repeat_nothing_while_segments_and_other_listings_come_and_go():
    books = Books()
    clients = books.hello(1, uid=1), books.hello(2, uid=2)
    lasting = {books.hold(client, f"a{number}").id for number in range(20) for client in clients}
    passing = [books.hold(clients[0], f"b{number}") for number in range(20)]
    seen = []
    for number, page in enumerate(books.pages()):
        assert set(page) <= books.registry.segments.keys()
        seen += page
        books.registry.drop_lease(passing.pop(), 1, 0.0)
        newest = books.hold(clients[0], f"c{number}")
        if number % 3 == 0:
            assert list(books.pages(newest.name)) == [[newest.id]]
        elif number % 3 == 1:
            clients[0].user.listed = []  # as in a server that has just taken over
    assert seen == sorted(set(seen)) and lasting <= set(seen)
