"""What each request does to the state."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator

from shmd.daemon.registry import eviction, explain
from shmd.daemon.registry.checks import check_acquire, check_id, check_limit, check_spec
from shmd.daemon.registry.clients import ORPHAN_TICKET_SECONDS, Clients
from shmd.daemon.registry.state import (
    Claim,
    Client,
    Grant,
    Limits,
    Pool,
    Receipt,
    Result,
    Segment,
    Ticket,
    User,
    Wanted,
)
from shmd_protos import errors
from shmd_protos.locks import pid_of
from shmd_protos.names import check_full_name, is_version
from shmd_protos.news import CHANNEL_KIND
from shmd_protos.units import format_duration
from shmd_protos.v1 import shmd_pb2 as pb

_MAX_GENERATION = 2**63 - 1
# How many of the cgroups that a sparse segment grew in are remembered, the latest first.
_MAX_PAYERS = 256

# Gives a new segment its files, those of a cached one if there is one. If it raises, the segment
# never existed.
Provide = Callable[[Segment, Segment | None], None]


class Registry(Clients):
    def __init__(
        self, pools: Iterable[Pool], limits: Limits, new_id: Callable[[], int], provide: Provide
    ) -> None:
        super().__init__(pools)
        self.limits = limits
        self._new_id = new_id
        self._provide = provide

    @property
    def descriptors(self) -> int:
        """How many all the segments cost."""
        return len(self.condemned) + sum(pool.descriptors for pool in self.pools.values())

    def find(self, client: Client, request: pb.AcquireRequest) -> Segment | Claim | None:
        """What the request would get, or the claim in its way. Extends the segment's `keep`."""
        found = self._locate(client, request)
        self._extend_keep(found, 0 if request.choosing else request.keep)
        return found

    def keep(self, client: Client, segment_id: int, seconds: float, now: float) -> None:
        segment = self.segment_of(client, segment_id)
        if segment.unnamed or segment.parent or not segment.name:
            return
        self._check_keep(segment.spec.pool, seconds)
        self._extend_keep(segment, seconds)
        if not seconds:
            segment.keep = 0.0
            self.effects.changed[segment] = True
            self.settle([segment], now, "expired")

    def _extend_keep(self, found: Segment | Claim | None, keep: float) -> None:
        if isinstance(found, Segment) and keep > (named := found.parent or found).keep:
            named.keep = keep
            self.effects.changed[named] = True
            if named.idle_since is not None:
                self.timers.set(named, named.idle_since + keep)

    def _locate(self, client: Client, request: pb.AcquireRequest) -> Segment | Claim | None:
        check_acquire(request)
        variants = self.variants(client.user, request.name)
        entry = client.user.entry_for(request) if variants else None
        other = entry or next(iter(variants.values()), None)
        if other and request.spec.kind not in ("", other.spec.kind):
            raise explain.mismatch(other, request.spec)
        compared = request.create and not request.choosing
        if entry and compared and not _agree(entry.spec, request.spec):
            raise explain.mismatch(entry, request.spec)
        if request.parent and not (isinstance(entry, Segment) and entry.id == request.parent):
            raise errors.NotFound(f'"{request.name}" was removed after this process opened it.')
        if not isinstance(entry, Segment):
            return entry
        if request.keep > entry.keep:
            self._check_keep(entry.spec.pool, request.keep)
        match request.WhichOneof("which"):
            case "generation":
                return entry.generations.get(request.generation)
            case "after":
                newest = entry.newest
                rolled_back = request.seen not in (0, newest.id)
                is_news = newest.generation > (0 if rolled_back else request.after)
                return newest if is_news else None
        return entry

    def acquire(self, client: Client, request: pb.AcquireRequest, now: float) -> Grant | None:
        """None means that the caller must wait."""
        if repeated := self._earlier_grant(client, request.request_id, "attached"):
            return repeated
        found = self._locate(client, request)
        if isinstance(found, Segment):
            self._issue(Ticket(request.request_id, found, client), now)
            self._extend_keep(found, 0 if request.choosing else request.keep)
            return Grant(found, "attached")
        if found or not request.create:
            return None
        user = client.user
        self._check_keep(request.spec.pool, request.keep)
        copy = max((copy + 1 for _, copy in user.names.get(request.name, ())), default=0)
        if request.zeros:
            segment = self._create(client, request, now)
            segment.name, segment.variant = request.name, request.variant
            segment.keep, segment.copy = request.keep, copy
            self.bind(user, segment)
            return Grant(segment, "created")
        check_limit(self.limits, "waiters", len(user.claims), "names being filled")
        spec = _copy(request.spec)
        claim = Claim(request.request_id, client, request.name, request.variant, spec, request.keep)
        claim.copy = copy
        if spec.HasField("nbytes"):
            claim.segment = self._create(client, request, now)
        self.add_claim(claim)
        return Grant(claim.segment, "created", claimed=True)

    def allocate(self, client: Client, request: pb.AllocateRequest, now: float) -> Grant:
        check_spec(request.spec)
        if repeated := self._earlier_grant(client, request.request_id, "allocated"):
            return repeated
        if request.parent:
            _replaced_by(self.segment_of(client, request.parent), request.generation)
        return Grant(self._create(client, request, now), "allocated")

    def shortages(self, client: Client, request: Wanted, short: int = 0) -> list[eviction.Shortage]:
        """The limits that the request's new segment would pass, if it would make one."""
        user, spec, pools = client.user, request.spec, self.pools.values()
        if not (pool := self.pools.get(spec.pool)) or request.request_id in user.tickets:
            return []
        if isinstance(request, pb.AcquireRequest):
            exists = self.variants(user, request.name) and user.entry_for(request)
            if exists or not (request.create and spec.HasField("nbytes")):
                return []
        return [
            *eviction.of_tickets(pools, self.limits, user),
            *eviction.of_segments(pools, self.limits, user),
            *eviction.of_memory(pool, user, pool.round_up(spec.sparse or spec.nbytes), short),
        ]

    def protect(self, client: Client, segment_id: int, unevictable: bool, now: float) -> None:
        segment = self.segment_of(client, segment_id)
        segment.unevictable = unevictable
        self.effects.changed[segment] = True
        self.settle([segment], now, "expired")

    def grow(self, client: Client, segment_id: int, charged: int, now: float) -> None:
        """It takes only room that nothing else has, and that no loader's next batch will want."""
        segment = self.segment_of(client, segment_id)
        user, pool = segment.user, segment.pool
        if charged > segment.length:
            raise errors.InvalidRequest(
                f"{explain.title(segment)} cannot grow past its {segment.length:,} bytes"
            )
        if (more := pool.round_up(charged) - segment.size) <= 0:
            return
        if pool.over_capacity(more) > 0 or pool.over_quota(user.uid, more) > 0:
            raise explain.out_of_memory(pool, user, segment.name, more, now, self.limits, False)
        own = sum(entry.size for entry in pool.cache if entry.user is user)
        excess = max(pool.over_capacity(more + pool.cached), pool.over_quota(user.uid, more + own))
        if excess > 0 or now < segment.grows_from:
            shortage = f'other requests need the rest of the room in pool "{pool.name}".'
            raise errors.out_of_memory(explain.title(segment), more, 0, shortage)
        segment.size += more
        segment.has_regrown = segment.grows_from > -math.inf
        payers = dict.fromkeys((*client.cgroups, *segment.cgroups))
        segment.cgroups = tuple(payers)[:_MAX_PAYERS]
        pool.charge_bytes(user.uid, more)
        self.effects.changed[segment] = True

    def shrink(self, cgroup: int, wanted: int, needed: int, now: float) -> bool:
        """Cuts what that cgroup has paid for, or with 0 anything. Returns whether it did."""
        paid = [s for s in self.pools["cpu"].cuttable if not cgroup or cgroup in s.cgroups]
        cuts: dict[Segment, int] = {}
        if eviction.spare_in(paid) >= needed:
            eviction.add_cuts(cuts, paid, wanted)
        self.cut(cuts, now)
        return bool(cuts)

    def publish(self, client: Client, request: pb.PublishRequest, now: float) -> int:
        """Returns the generation."""
        check_id(request.request_id)
        if receipt := client.receipts.get(request.request_id):
            return receipt.result
        segment = self.segment_of(client, request.segment)
        if request.WhichOneof("target") == "parent":
            self._publish_generation(self.segment_of(client, request.parent), segment, request, now)
        else:
            self._publish_claim(client, segment, request.claim, now)
        self.add_receipt(Receipt(request.request_id, client, segment.generation))
        return segment.generation

    def remove(self, client: Client, request: pb.RemoveRequest, now: float) -> bool | None:
        """None means that the budget ran out: commit, and ask again."""
        if request.WhichOneof("target") == "abandon":
            return self.abandon(client, request.abandon, now)
        check_id(request.request_id)
        check_full_name(name := request.name or request.one.name)
        if receipt := client.receipts.get(request.request_id):
            return bool(receipt.result)
        user = client.user
        if request.HasField("uid") and request.uid != user.uid:
            if user.uid != 0:
                raise errors.PermissionDenied("only root may remove another user's names")
            user = self.users.get(request.uid) or User(request.uid)
        entries = list(self.variants(user, name).values())
        if request.only_segment:
            entries = [e for e in entries if e is user.segments.get(request.only_segment)]
        if not entries and not request.missing_ok:
            raise errors.NotFound(explain.missing(user, name, now))
        if request.HasField("one"):
            copies, version = _versions_in(entries), request.one.version
            entries = [e for text, e in copies if is_version(text, e.spec.pool, version)]
            if not entries and not request.missing_ok:
                raise errors.NotFound(explain.no_version(name, version, [t for t, _ in copies]))
        going = (
            g for e in entries if isinstance(e, Segment) for g in _generations_to_go(e, request)
        )
        some = list(itertools.islice(going, int(min(self.budget + 1, sys.maxsize))))
        if unfinished := len(some) > self.budget:
            some.pop()
        if unfinished or request.HasField("above"):
            entries = [*some]
        loose = []
        for entry in entries:
            if isinstance(entry, Claim):
                loose += self.drop_claim(entry, "removed")
            else:
                loose += [entry, *self.unname(entry, now, "removed")]
        self.settle(loose, now, "removed")
        if unfinished:
            return None
        self.add_receipt(Receipt(request.request_id, client, len(entries)))
        return bool(entries)

    def lend(
        self, client: Client, segment_id: int, ticket_id: str, parent_id: int, now: float
    ) -> None:
        check_id(ticket_id)
        if ticket_id in client.user.tickets:
            return
        segment = self.segment_of(client, segment_id)
        bound = self.segment_of(client, parent_id) if parent_id else client
        self._issue(Ticket(ticket_id, segment, bound, lent=True), now)

    def read_public(self, client: Client, copy: Segment, ticket_id: str) -> Grant:
        """Gives the proxy of the client's user. The caller has checked that it may have one."""
        user = client.user
        if not (
            proxy := next((p for p in copy.proxies if p.user is user and not p.condemned), None)
        ):
            proxy = Segment(self._new_id(), user, copy.pool, copy.spec, 0, client.key, client.label)
            proxy.stands_for = copy
            self._provide(proxy, None)
            self.add_segment(proxy)
        self.add_ticket(Ticket(ticket_id, proxy, client))
        return Grant(proxy, "attached")

    def segment_of(self, client: Client, segment_id: int) -> Segment:
        """Another user's segment gets the same answer as one that does not exist."""
        if (segment := client.user.segments.get(segment_id)) and not segment.condemned:
            return segment
        raise errors.NotFound(
            f"segment {segment_id:x} is gone, or is another user's. A tensor in transit lasts as "
            f"long as the queue that carries it, or {format_duration(ORPHAN_TICKET_SECONDS)} past "
            "its sender's end, and only until it is first received; keep= makes it last longer."
        )

    def _earlier_grant(self, client: Client, request_id: str, result: Result) -> Grant | None:
        check_id(request_id)
        if request_id in client.receipts:
            raise errors.InvalidRequest(f"request {request_id} has been finished or given up")
        claim = client.user.claims.get(request_id)
        if claim and claim.client is not client:
            raise errors.InvalidRequest(f"request id {request_id} is in use by another process")
        if claim:
            return Grant(claim.segment, "created", claimed=True)
        if ticket := client.user.tickets.get(request_id):
            return Grant(ticket.segment, result)
        return None

    def _issue(self, ticket: Ticket, now: float) -> None:
        """Adds a ticket for a segment that exists, within the limit on tickets."""
        user = ticket.segment.user
        if shortages := eviction.of_tickets(self.pools.values(), self.limits, user):
            plan = eviction.plan(user, shortages, now, spared=(ticket.segment, ticket.parent))
            if plan.unmet:
                raise explain.too_many(plan.unmet, user, self.limits, self.pools.values())
            self.evict(plan.victims, now)
        self.add_ticket(ticket)

    def _create(self, client: Client, request: Wanted, now: float) -> Segment:
        """Whatever can refuse comes before the first change."""
        name, recycle = getattr(request, "name", ""), getattr(request, "recycle", False)
        user, spec, pool = client.user, _copy(request.spec), self._pool(request.spec.pool)
        if spec.sparse and recycle:
            raise errors.InvalidRequest("a sparse segment cannot be recycled")
        size = pool.round_up(spec.sparse or spec.nbytes)
        parent = None if name else user.segments.get(request.parent)
        plan = eviction.plan(user, self.shortages(client, request), now, spared=[parent])
        if plan.unmet in ("quota", "capacity"):
            raise explain.out_of_memory(pool, user, name, size, now, self.limits)
        if plan.unmet:
            raise explain.too_many(plan.unmet, user, self.limits, self.pools.values())
        cached = pool.cached_for(client, size) if recycle else None
        if plan.victims and request.ask_first and not cached:
            raise eviction.WouldEvict(size, plan.victims)
        segment = Segment(self._new_id(), user, pool, spec, size, client.key, client.label)
        segment.recycled, segment.cgroups = bool(cached), client.cgroups
        segment.cache_for = client if recycle and pool.device == "cpu" else None
        self._provide(segment, cached)
        if cached:
            self.discard([cached])
        if plan.victims:
            self.evict(plan.victims, now)
        if plan.cuts:
            self.cut(plan.cuts, now)
        self.add_segment(segment)
        if pool.cache and not cached:
            self.shrink_cache(pool, user)
        self.effects.created.append(segment)
        self.add_ticket(Ticket(request.request_id, segment, client))
        return segment

    def _publish_claim(self, client: Client, segment: Segment, claim_id: str, now: float) -> None:
        claim = client.user.claims.get(claim_id)
        if claim is None or claim.client is not client:
            raise errors.NotFound(
                f"{explain.title(segment)} cannot be published: its name was removed, or its "
                "claim given up, while it was being filled."
            )
        if segment is not claim.segment and (claim.segment or segment.name):
            raise errors.InvalidRequest(f'{explain.title(segment)} cannot fill "{claim.name}"')
        if segment.spec.kind != claim.spec.kind:
            raise explain.mismatch(claim, segment.spec)
        self.drop_claim(claim)
        segment.name, segment.variant, segment.keep = claim.name, claim.variant, claim.keep
        segment.copy, segment.unnamed = claim.copy, None
        self.bind(client.user, segment)
        if not claim.segment:
            self.effects.created.append(segment)
        self.settle([segment], now, "released", client.key)

    def _publish_generation(
        self, parent: Segment, segment: Segment, request: pb.PublishRequest, now: float
    ) -> None:
        replaced = _replaced_by(parent, request.generation)
        if segment.name or parent.parent or parent.claim or not parent.name:
            raise errors.InvalidRequest("a generation is an unnamed segment under a published one")
        generation = request.generation or next(reversed(parent.generations), 0) + 1
        for old in replaced:
            self.unname(old, now, "released")
        segment.name, segment.parent, segment.generation = parent.name, parent, generation
        parent.generations[generation] = segment
        self.effects.changed[segment] = True
        self.note_revision(parent)
        outdated = list(parent.generations.values())[: -max(request.history, 1)]
        for old in outdated:
            self.unname(old, now, "released")
        self.settle(replaced + outdated, now, "released")

    def _pool(self, name: str) -> Pool:
        if name not in self.pools:
            raise errors.DeviceUnavailable(
                f'the daemon has no pool "{name}"; it has {", ".join(self.pools)}'
            )
        return self.pools[name]

    def _check_keep(self, pool_name: str, keep: float) -> None:
        pool = self._pool(pool_name)
        if keep > pool.max_keep:
            raise errors.limit_reached(
                "max_keep",
                pool.max_keep,
                f'pool "{pool.name}" allows a keep of at most {format_duration(pool.max_keep)}, '
                f"not {format_duration(keep)}. Pass keep={pool.max_keep:.15g} or less.",
            )


def _versions_in(entries: list[Segment | Claim]) -> list[tuple[str, Segment | Claim]]:
    """A name's copies with their variants, or a channel's generations with their numbers."""
    match entries:
        case [Segment() as channel] if channel.spec.kind == CHANNEL_KIND:
            return [(str(number), segment) for number, segment in channel.generations.items()]
    return [(entry.variant, entry) for entry in entries]


def _generations_above(parent: Segment, number: int) -> Iterator[Segment]:
    newest_first = reversed(parent.generations.values())
    return itertools.takewhile(lambda later: later.generation > number, newest_first)


def _generations_to_go(parent: Segment, request: pb.RemoveRequest) -> Iterable[Segment]:
    """In this order, what is left meanwhile is a history that the channel could have had."""
    if request.HasField("above"):
        return _generations_above(parent, request.above)
    return parent.generations.values()


def _replaced_by(parent: Segment, number: int) -> list[Segment]:
    """The generations that must go for `number` to be the newest. Raises if they may not.

    A restarted trainer repeats the steps that only some of its ranks had saved. Going back over
    a live publisher's work, or past the whole history, is a mistake that would lose data.
    """
    if parent.unnamed:
        raise errors.NotFound(f'"{parent.name}" was removed after this process opened it.')
    number = number or next(reversed(parent.generations), 0) + 1
    if number > _MAX_GENERATION:
        raise errors.InvalidRequest(f"a version is below 2**63, not {number}")
    replaced = list(_generations_above(parent, number - 1))
    if replaced:
        live = {client.key for client in parent.user.clients}
        # What a release before 0.3.0 stored has only the creator's pid for a key.
        live |= set(map(pid_of, live)) - {0}
        if number < next(iter(parent.generations)) or any(s.creator in live for s in replaced):
            raise errors.InvalidRequest(
                f'"{parent.name}" is at version {replaced[0].generation}, so the next must be '
                f"above that, not {number}. To go back, drop the later ones with rewind()."
            )
    return replaced


def _agree(existing: pb.Spec, asked: pb.Spec) -> bool:
    return (
        existing.pool == asked.pool
        and existing.parameters == asked.parameters
        and (
            not asked.HasField("nbytes")
            or (existing.nbytes, existing.dtype, existing.shape)
            == (asked.nbytes, asked.dtype, asked.shape)
        )
    )


def _copy(spec: pb.Spec) -> pb.Spec:
    """A field of a message keeps the whole message alive, and unknown fields can be any size."""
    spec.DiscardUnknownFields()
    return pb.Spec.FromString(spec.SerializeToString())
