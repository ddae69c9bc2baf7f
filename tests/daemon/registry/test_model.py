"""Drives the registry through random histories, beside a model that recomputes everything."""

import itertools
import math
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from shmd.daemon.registry import saving
from shmd.daemon.registry.eviction import WouldEvict
from shmd.daemon.registry.registry import Registry
from shmd.daemon.registry.state import Client, Effects, Limits, Pool
from shmd_protos import errors
from shmd_protos.v1 import records_pb2
from shmd_protos.v1 import shmd_pb2 as pb

CAPACITY, QUOTA = 9, 6
LIMITS = Limits(segments=4, all_segments=6)
names = st.sampled_from(["/a", "/b", "/c"])
sizes = st.integers(1, 3)
keeps = st.sampled_from([0, 0, 5, 50, math.inf])


@dataclass
class Block:
    uid: int
    size: int
    keep: float = 0
    idle_since: float | None = None
    marked: bool = False


@dataclass
class Slip:
    block: int
    client: int | None = None
    lent: bool = False
    parent: int | None = None
    expires: float = 0


class Model:
    """A garbage collector: mark from the roots, and sweep."""

    def __init__(self):
        self.now = 0.0
        self.clients = {}  # key: uid
        self.blocks = {}
        self.names = {}  # (uid, name): block
        self.claims = {}  # id: (client, name, block, keep)
        self.tickets = {}
        self.leases = set()  # (client, block)
        self.versions = {}  # block: its parent

    def held(self):
        return (
            {block for _, block in self.leases}
            | {claim[2] for claim in self.claims.values()}
            | {ticket.block for ticket in self.tickets.values() if ticket.client}
        )

    def reachable(self, roots):
        edges = [(t.parent, t.block) for t in self.tickets.values()]
        edges += [(parent, block) for block, parent in self.versions.items()]
        while more := {child for parent, child in edges if parent in roots} - roots:
            roots = roots | more
        return roots

    def unevictable(self):
        forever = {n for n, block in self.blocks.items() if block.keep == math.inf}
        marked = {n for n, block in self.blocks.items() if block.marked}
        marked |= {parent for n, parent in self.versions.items() if n in marked}
        return self.reachable(self.held() | forever | marked)

    def collect(self, evicted=frozenset()):
        held = self.held()
        for number, block in self.blocks.items():
            if number in held:
                block.idle_since = None
            elif block.idle_since is None:
                block.idle_since = self.now
        self.tickets = {i: t for i, t in self.tickets.items() if not 0 < t.expires <= self.now}
        timed = {t.block for t in self.tickets.values() if t.expires} | {
            n for n, b in self.blocks.items() if n not in held and b.idle_since + b.keep > self.now
        }
        timed |= {n for n in self.names.values() if self.blocks[n].marked}
        alive = self.reachable(held | (timed - evicted))
        self.blocks = {n: block for n, block in self.blocks.items() if n in alive}
        self.names = {name: n for name, n in self.names.items() if n in alive}
        self.versions = {n: parent for n, parent in self.versions.items() if parent in alive}
        self.tickets = {
            i: t for i, t in self.tickets.items() if t.block in alive and t.parent in {None, *alive}
        }

    def used(self, numbers, uid=None):
        return sum(self.blocks[n].size for n in numbers if uid in (None, self.blocks[n].uid))

    def count(self, numbers, uid=None):
        return sum(uid in (None, self.blocks[n].uid) for n in numbers)

    def fits(self, numbers, uid, size):
        return (
            self.used(numbers) + size <= CAPACITY
            and self.used(numbers, uid) + size <= QUOTA
            and self.count(numbers) < LIMITS.all_segments
            and self.count(numbers, uid) < LIMITS.segments
        )

    def within_shares(self, numbers, uid):
        """Of two users, each is due half of the bytes and half of the segments."""
        return (
            self.used(numbers, uid) <= CAPACITY / 2
            and self.count(numbers, uid) <= LIMITS.all_segments / 2
        )


def pick(data, choices):
    return data.draw(st.sampled_from(sorted(choices)))


class Histories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.model = Model()
        self.numbers = itertools.count(1)
        self.stored = {}
        self.out_of_descriptors = False
        self.registry = self.new_registry()
        for uid in (1, 1, 2):
            self.hello(uid)

    def new_registry(self):
        pool = Pool("cpu", "cpu", CAPACITY, 1, QUOTA)
        return Registry([pool], LIMITS, self.numbers.__next__, self.provide)

    def provide(self, *_):
        if self.out_of_descriptors:
            raise errors.limit_reached("descriptors", None, "no descriptor")

    def books(self):
        registry = self.registry
        things = [*registry.segments.values(), *registry.clients.values()]
        for user in registry.users.values():
            things += [*user.tickets.values(), *user.claims.values()]
        pool = registry.pools["cpu"]
        return sorted(map(saving.encode, things)), pool.used, list(pool.cache), list(pool.idle)

    def commit(self):
        """As the server does: one transaction after another, until all that has ended is freed."""
        registry, successors = self.registry, []
        while True:
            for thing, exists in registry.effects.changed.items():
                self.stored.pop(saving.key_of(thing), None)
                if exists:
                    self.stored[saving.key_of(thing)] = saving.encode(thing)
            registry.effects = Effects()
            if not registry.condemned and registry.timers.earliest() > self.model.now:
                break
            successors.append(self.restored())
            registry.reap(self.model.now)
            registry.expire(self.model.now)
        # A server that took over after any of those transactions would end up with the same.
        for successor in successors:
            successor.expire(self.model.now)
            assert successor.segments.keys() == registry.segments.keys()

    @rule(budget=st.sampled_from([1, 3, math.inf]))
    def set_budget(self, budget):
        self.registry.budget = budget

    def new_id(self):
        return f"r{next(self.numbers)}"

    def client(self, data, uid=None):
        keys = [key for key, owner in self.model.clients.items() if uid in (None, owner)]
        if not keys:
            self.hello(uid or 1)
        return self.registry.clients[pick(data, keys) if keys else max(self.model.clients)]

    def create(self, client, size, request, call):
        """Check a call that needs new memory. Returns its block, or None if it was refused."""
        model, uid, ticket = self.model, client.user.uid, request.request_id
        before, unevictable, books = set(model.blocks), model.unevictable(), self.books()
        theirs = {n for n in before if model.blocks[n].uid != uid}
        # Neither a question nor a failure at the last moment changes anything.
        self.out_of_descriptors = request.ask_first = True
        answer = refusal(call)
        request.ask_first = False
        assert isinstance(refusal(call), errors.ShmdError) and self.books() == books
        self.out_of_descriptors = False
        try:
            number = call().segment.id
        except (errors.OutOfMemory, errors.LimitReached):
            assert self.books() == books and not isinstance(answer, WouldEvict)
            # Only what a ticket or a channel also keeps is spared besides, or another user has.
            carriers = {t.parent for t in model.tickets.values() if t.parent}
            carried = {t.block for t in model.tickets.values() if t.parent}
            spared = unevictable | model.reachable(carried | carriers) | theirs
            assert not model.fits(spared, uid, size)
            return None
        self.commit()
        evicted = before - set(self.registry.segments)
        assert not evicted & unevictable
        assert not (evicted and model.fits(before, uid, size))
        assert not (evicted & theirs and model.within_shares(before, 3 - uid))
        if isinstance(answer, WouldEvict):
            assert answer.eviction.freed == model.used(evicted)
        else:
            assert not evicted or self.registry.segments[number].recycled
        model.collect(evicted)
        assert model.fits(model.blocks, uid, size)
        model.blocks[number] = Block(uid, size)
        model.tickets[ticket] = Slip(number, client.key)
        return number

    @precondition(lambda self: len(self.model.clients) < 5)
    @rule(uid=st.sampled_from([1, 2]))
    def hello(self, uid):
        key = next(self.numbers)
        self.model.clients[key] = uid
        self.registry.add_client(Client(key, f"token{key}", self.registry.user(uid)))

    @rule(data=st.data(), child_survives=st.booleans())
    def end(self, data, child_survives):
        model, client = self.model, self.client(data)
        self.registry.end_client(client, model.now)
        del model.clients[client.key]
        model.claims = {i: claim for i, claim in model.claims.items() if claim[0] != client.key}
        for name, ticket in list(model.tickets.items()):
            if ticket.client == client.key and ticket.lent:
                model.tickets[name] = Slip(ticket.block, expires=model.now + 600)
            elif ticket.client == client.key:
                del model.tickets[name]
        for lease in sorted(model.leases):
            if lease[0] == client.key and not child_survives:
                self.drop(lease)

    @rule(data=st.data(), name=names, size=sizes, keep=keeps, finish=st.booleans())
    def acquire(self, data, name, size, keep, finish):
        model, client, ticket = self.model, self.client(data), self.new_id()
        uid = client.user.uid
        spec = pb.Spec(kind="tensor", pool="cpu", nbytes=size)
        request = pb.AcquireRequest(request_id=ticket, name=name, spec=spec, create=True, keep=keep)

        def call():
            grant = self.registry.acquire(client, request, model.now)
            assert self.registry.acquire(client, request, model.now) == grant
            return grant

        filling = [
            c[2] for c in model.claims.values() if (model.clients[c[0]], c[1]) == (uid, name)
        ]
        number = filling[0] if filling else model.names.get((uid, name))
        if number is None:
            if number := self.create(client, size, request, call):
                model.claims[ticket] = (client.key, name, number, keep)
                if finish:
                    self.take(client, ticket)
                    self.finish(ticket)
        elif model.blocks[number].size != size:
            assert isinstance(refusal(call), errors.Mismatch)
        elif filling:
            assert call() is None
        else:
            assert (call().segment.id, call().claimed) == (number, False)
            model.blocks[number].keep = max(model.blocks[number].keep, keep)
            model.tickets[ticket] = Slip(number, client.key)

    @precondition(lambda self: self.model.claims)
    @rule(data=st.data(), give_up=st.booleans())
    def conclude(self, data, give_up):
        claim = pick(data, self.model.claims)
        if not give_up:
            return self.finish(claim)
        client = self.registry.clients[self.model.claims.pop(claim)[0]]
        self.registry.remove(client, pb.RemoveRequest(abandon=claim), self.model.now)
        self.model.tickets.pop(claim, None)

    def finish(self, claim):
        model = self.model
        key, name, number, keep = model.claims.pop(claim)
        model.blocks[number].keep = keep
        request = pb.PublishRequest(request_id=self.new_id(), segment=number, claim=claim)
        for _ in range(2):
            self.registry.publish(self.registry.clients[key], request, model.now)
        model.names[model.clients[key], name] = number

    @precondition(lambda self: self.model.names)
    @rule(data=st.data(), size=sizes, history=st.integers(1, 2))
    def publish_version(self, data, size, history):
        model, ticket = self.model, self.new_id()
        uid, name = pick(data, model.names)
        client, parent = self.client(data, uid), model.names[uid, name]
        self.hold(client, parent)
        spec = pb.Spec(kind="version", pool="cpu", nbytes=size)
        request = pb.AllocateRequest(request_id=ticket, spec=spec, recycle=True)
        call = lambda: self.registry.allocate(client, request, model.now)  # noqa: E731
        if number := self.create(client, size, request, call):
            publish = pb.PublishRequest(
                request_id=self.new_id(), segment=number, parent=parent, history=history
            )
            self.registry.publish(client, publish, model.now)
            self.registry.end_ticket(client, ticket, model.now)
            del model.tickets[ticket]
            model.versions[number] = parent
            for old in [n for n, p in model.versions.items() if p == parent][:-history]:
                del model.versions[old]

    @precondition(lambda self: self.model.tickets)
    @rule(data=st.data())
    def redeem(self, data):
        ticket = pick(data, self.model.tickets)
        self.take(
            self.client(data, self.model.blocks[self.model.tickets[ticket].block].uid), ticket
        )

    def take(self, client, ticket):
        self.hold(client, self.model.tickets.pop(ticket).block)
        self.registry.end_ticket(client, ticket, self.model.now)

    def hold(self, client, number):
        self.registry.add_lease(self.registry.segment_of(client, number), client.key)
        self.model.leases.add((client.key, number))

    @precondition(lambda self: self.model.leases)
    @rule(data=st.data())
    def release(self, data):
        self.drop(pick(data, self.model.leases))

    def drop(self, lease):
        self.model.leases.remove(lease)
        self.registry.drop_lease(self.registry.segments[lease[1]], lease[0], self.model.now)

    @precondition(lambda self: self.model.leases)
    @rule(data=st.data(), carried=st.booleans())
    def lend(self, data, carried):
        model, client, ticket = self.model, self.client(data), self.new_id()
        number = pick(data, model.leases)[1]
        parent = pick(data, model.leases)[1] if carried else None
        call = lambda: self.registry.lend(client, number, ticket, parent or 0, model.now)  # noqa: E731
        if {model.blocks[n].uid for n in (number, parent or number)} != {client.user.uid}:
            assert isinstance(refusal(call), errors.NotFound)
        else:
            call()
            model.tickets[ticket] = Slip(number, None if parent else client.key, True, parent)

    @rule(data=st.data(), name=names)
    def remove(self, data, name):
        model, client = self.model, self.client(data)
        key = client.user.uid, name
        claims = [i for i, c in model.claims.items() if (model.clients[c[0]], c[1]) == key]
        request = pb.RemoveRequest(request_id=self.new_id(), name=name, missing_ok=True)
        # A call that runs out of budget has dropped a version, and the server then asks again.
        answers = [self.registry.remove(client, request, model.now) for _ in model.versions]
        answers += [self.registry.remove(client, request, model.now) for _ in range(2)]
        found = bool(claims or key in model.names)
        assert answers[-2:] == [found, found]
        assert set(itertools.dropwhile(lambda answer: answer is None, answers)) == {found}
        if claims:
            del model.claims[claims[0]]
        elif number := model.names.pop(key, None):
            model.blocks[number].keep = 0
            model.versions = {n: p for n, p in model.versions.items() if p != number}

    @precondition(lambda self: self.model.blocks)
    @rule(data=st.data(), marked=st.booleans())
    def protect(self, data, marked):
        number = pick(data, self.model.blocks)
        client = self.client(data, self.model.blocks[number].uid)
        self.registry.protect(client, number, marked, self.model.now)
        self.model.blocks[number].marked = marked

    @rule(data=st.data())
    def trim(self, data):
        pool, user = self.registry.pools["cpu"], self.client(data).user
        theirs = [entry for entry in pool.cache if entry.user is not user]
        usage = pool.used_by[3 - user.uid] + sum(entry.size for entry in theirs)
        self.registry.trim(pool, user)
        assert set(pool.cache) <= set(theirs)
        assert list(pool.cache) == theirs or usage > CAPACITY / 2

    @rule(seconds=st.sampled_from([1, 5, 45, 600]))
    def wait(self, seconds):
        self.model.now += seconds
        self.registry.expire(self.model.now)

    @rule()
    def restart(self):
        self.registry = self.restored()

    def restored(self):
        registry = self.new_registry()
        stored = map(records_pb2.Record.FromString, self.stored.values())

        def leases_on(segment):
            return {key for key, number in self.model.leases if number == segment.id}

        saving.restore(registry, stored, leases_on, self.model.now)
        return registry

    @invariant()
    def agrees_with_the_model(self):
        model, registry = self.model, self.registry
        self.commit()
        model.collect()
        pool, users = registry.pools["cpu"], registry.users.values()
        assert set(registry.segments) == set(model.blocks)
        assert {name for user in users for name in user.tickets} == set(model.tickets)
        assert {name for user in users for name in user.claims} == set(model.claims)
        claimed = {(model.clients[claim[0]], claim[1]) for claim in model.claims.values()}
        assert {(u.uid, name) for u in users for name in u.names} == set(model.names) | claimed
        assert pool.used == model.used(model.blocks) <= CAPACITY - pool.cached
        assert all(pool.used_by[uid] == model.used(model.blocks, uid) for uid in (1, 2))
        assert all(entry.cache_for.key in model.clients for entry in pool.cache)


def refusal(call):
    try:
        call()
    except errors.ShmdError as error:
        return error


TestHistories = Histories.TestCase
TestHistories.settings = settings(max_examples=250, stateful_step_count=60)
