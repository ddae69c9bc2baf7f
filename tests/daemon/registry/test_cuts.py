"""Which caches give way, by how much, and when they may grow again."""

import itertools

import pytest

from shmd.daemon.registry.registry import Registry
from shmd.daemon.registry.state import Client, Limits, Pool
from shmd_protos.errors import OutOfMemory
from shmd_protos.v1 import shmd_pb2 as pb

MIB = 1 << 20


class Books:
    def __init__(self, quota=None):
        self.pool, self.ids = Pool("cpu", "cpu", 100 * MIB, 4096, quota), itertools.count(1)
        self.registry = Registry([self.pool], Limits(), self.ids.__next__, lambda *_: None)
        self.users = [Client(uid, str(uid), self.registry.user(uid)) for uid in (1, 2)]
        for client in self.users:
            self.registry.add_client(client)

    def create(self, user, size, now=0.0, keep=0.0, **fields):
        name, spec = str(next(self.ids)), pb.Spec(kind="x", pool="cpu", nbytes=size * MIB, **fields)
        request = pb.AcquireRequest(request_id=name, name=f"/{name}", spec=spec, keep=keep)
        request.create = request.zeros = True
        segment = self.registry.acquire(self.users[user], request, now).segment
        if keep:
            self.registry.end_ticket(self.users[user], name, now)
        return segment

    def cache(self, user, size):
        segment = self.create(user, 1000, sparse=4096, bounds_at=8)
        self.registry.grow(self.users[user], segment.id, size * MIB, 0.0)
        return segment


def test_anyones_cache_gives_way_to_the_capacity_but_only_ones_own_to_a_quota():
    books = Books(quota=60 * MIB)
    mine, theirs = books.cache(0, 40), books.cache(1, 60)
    books.create(0, 10)
    assert (mine.size, theirs.size) == (40 * MIB, 50 * MIB)
    books.create(0, 20)
    assert (mine.size, theirs.size, books.pool.used) == (30 * MIB, 40 * MIB, 100 * MIB)


def test_a_cache_does_not_count_against_its_users_share_or_give_what_a_victim_has():
    books = Books()
    cache = books.cache(1, 30)
    within_share, own = books.create(1, 40, keep=9.0), books.create(0, 30, keep=9.0)
    books.create(0, 40)
    assert (within_share.condemned, own.condemned, cache.size) == (None, "evicted", 20 * MIB)


def test_one_that_is_cut_whenever_it_grows_back_seldom_does():
    books = Books()
    cache, client, regrown = books.cache(0, 100), books.users[0], []
    for now in (step / 10 for step in range(600)):
        (ticket,) = books.create(0, 10, now).tickets
        books.registry.end_ticket(client, ticket.id, now)
        try:
            books.registry.grow(client, cache.id, 100 * MIB, now)
            regrown.append(now)
        except OutOfMemory:
            pass
    assert regrown[:3] == pytest.approx([0, 0.6, 1.7], abs=0.25) and len(regrown) < 15
    books.registry.grow(client, cache.id, 100 * MIB, 68.0)
