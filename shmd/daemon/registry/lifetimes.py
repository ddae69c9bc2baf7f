"""What keeps a segment alive, and how it ends: when nothing does, or to make room in its pool."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator

from shmd.daemon.registry.state import (
    Cached,
    Claim,
    Effects,
    Freed,
    Pool,
    Reason,
    Segment,
    Ticket,
    User,
)

CACHE_SECONDS = 5.0
MAX_CACHED = 1024
_MAX_ENDINGS = 1024

Timed = Segment | Ticket | Cached


class Timers:
    """Deadlines, each for one thing."""

    def __init__(self) -> None:
        self._current: dict[Timed, tuple[float, int, Timed]] = {}
        self._heap: list[tuple[float, int, Timed]] = []
        self._order = itertools.count()

    def set(self, key: Timed, deadline: float) -> None:
        self._current[key] = entry = (deadline, next(self._order), key)
        heapq.heappush(self._heap, entry)
        # Replaced entries stay in the heap, where a long timer that is set often would pile up.
        if len(self._heap) > 2 * len(self._current) + 64:
            self._heap = sorted(self._current.values())

    def cancel(self, key: Timed) -> None:
        self._current.pop(key, None)

    def earliest(self) -> float:
        while self._heap and self._current.get(self._heap[0][2]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def pop_due(self, now: float) -> Timed | None:
        if self.earliest() > now:
            return None
        key = heapq.heappop(self._heap)[2]
        del self._current[key]
        return key


class Lifetimes:
    """Every change here leaves the books straight, except that `settle` must follow a loss."""

    def __init__(self, pools: Iterable[Pool]) -> None:
        self.pools = {pool.name: pool for pool in pools}
        self.segments: dict[int, Segment] = {}
        self.timers = Timers()
        self.effects = Effects()

    def add_segment(self, segment: Segment) -> None:
        self.segments[segment.id] = segment.user.segments[segment.id] = segment
        self.pools[segment.spec.pool].charge(segment.user.uid, segment.size)
        self.effects.changed[segment] = True

    def add_ticket(self, ticket: Ticket) -> None:
        ticket.segment.user.tickets[ticket.id] = ticket
        ticket.segment.tickets.add(ticket)
        bounds, bound = ticket.segment.bounds, ticket.bound
        bounds[bound] = bounds.get(bound, 0) + 1
        if ticket.client:
            ticket.client.tickets.add(ticket)
            self.stop_keep_timer(ticket.segment)
        if ticket.parent:
            ticket.parent.carried.add(ticket)
        if ticket.expires is not None:
            self.timers.set(ticket, ticket.expires)
        self.effects.changed[ticket] = True

    def drop_ticket(self, ticket: Ticket) -> None:
        del ticket.segment.user.tickets[ticket.id]
        ticket.segment.tickets.remove(ticket)
        bounds, bound = ticket.segment.bounds, ticket.bound
        if others := bounds.pop(bound) - 1:
            bounds[bound] = others
        if ticket.client:
            ticket.client.tickets.remove(ticket)
        if ticket.parent:
            ticket.parent.carried.remove(ticket)
        self.timers.cancel(ticket)
        self.effects.changed[ticket] = False

    def bind(self, user: User, entry: Segment | Claim) -> None:
        user.names.setdefault(entry.name, {})[entry.variant] = entry
        self.effects.woken[user, entry.name] = None
        self.effects.changed[entry] = True

    def unbind(self, user: User, entry: Segment | Claim) -> None:
        variants = user.names[entry.name]
        del variants[entry.variant]
        if not variants:
            del user.names[entry.name]
        self.effects.woken[user, entry.name] = None

    def unname(self, segment: Segment, now: float, reason: Reason) -> list[Segment]:
        """Take away its name and its generations. Returns those, to be settled."""
        generations = list(segment.generations.values())
        for generation in generations:
            self.unname(generation, now, reason)
        if segment.parent:
            del segment.parent.generations[segment.generation]
            segment.parent = None
        elif segment.name and not segment.unnamed:
            self.unbind(segment.user, segment)
            endings = segment.user.endings
            endings.pop(segment.name, None)
            endings[segment.name] = now, reason
            if len(endings) > _MAX_ENDINGS:
                del endings[next(iter(endings))]
        segment.unnamed, segment.keep = segment.unnamed or reason, 0.0
        self.effects.changed[segment] = True
        return generations

    def stop_keep_timer(self, segment: Segment) -> None:
        """For a segment that is held again, or is ending."""
        if segment.idle_since is not None:
            segment.idle_since = None
            del self.pools[segment.spec.pool].idle[segment]
            self.timers.cancel(segment)
            self.effects.changed[segment] = True

    def settle(
        self, segments: Iterable[Segment], now: float, reason: Reason, holder: int | None = None
    ) -> None:
        """Free each of these that nothing keeps any more, and whatever ends with it."""
        # Every timer starts before any is read: one of these may be the parent of another.
        pending = self._start_timers(segments, now)
        while pending:
            segment = pending.pop()
            if segment.id in self.segments and not any(
                s.held or s.deadline() > now for s in _with_ancestors(segment)
            ):
                pending += self._start_timers(self.free(segment, now, reason, holder), now)

    def _start_timers(self, segments: Iterable[Segment], now: float) -> list[Segment]:
        """Returns those that nobody holds."""
        idle = [s for s in segments if s.id in self.segments and not s.held]
        for segment in reversed(idle):
            if segment.idle_since is None:
                segment.idle_since = now
                self.effects.changed[segment] = True
            self.pools[segment.spec.pool].idle[segment] = None
            if now < segment.idle_since + segment.keep < math.inf:
                self.timers.set(segment, segment.idle_since + segment.keep)
        return idle

    def free(
        self, segment: Segment, now: float, reason: Reason, holder: int | None = None
    ) -> list[Segment]:
        """Returns the segments that it was keeping, to be settled."""
        pool = self.pools[segment.spec.pool]
        orphans = self.unname(segment, now, reason) + [t.segment for t in segment.carried]
        for ticket in segment.tickets | segment.carried:
            self.drop_ticket(ticket)
        self.stop_keep_timer(segment)
        del self.segments[segment.id], segment.user.segments[segment.id]
        pool.charge(segment.user.uid, -segment.size)
        self.effects.changed[segment] = False
        self.effects.freed.append(Freed(segment, segment.unnamed or reason, holder))
        client = segment.cache_for
        if client and client in segment.user.clients and reason != "evicted":
            entry = Cached(segment.id, segment.size, client, pool)
            pool.cache[entry] = None
            self.timers.set(entry, now + CACHE_SECONDS)
            if len(pool.cache) > MAX_CACHED:
                self.discard(next(iter(pool.cache)))
        else:
            self.effects.discarded.append(segment.id)
        return orphans

    def uncache(self, entry: Cached) -> None:
        del entry.pool.cache[entry]
        self.timers.cancel(entry)

    def discard(self, entry: Cached) -> None:
        self.uncache(entry)
        self.effects.discarded.append(entry.segment_id)

    def expire(self, now: float) -> None:
        while due := self.timers.pop_due(now):
            if isinstance(due, Cached):
                self.discard(due)
            elif isinstance(due, Ticket):
                self.drop_ticket(due)
                self.settle([due.segment], now, "expired")
            else:
                self.settle([due], now, "expired")

    def make_room(self, pool: Pool, user: User, size: int, now: float) -> bool:
        """Drop cached pages, then timed segments, until `size` fits. If it cannot, drop nothing."""
        over_quota, over_capacity = pool.over_quota(user.uid, size), pool.over_capacity(size)
        victims = _choose_victims(pool, user, over_quota, over_capacity, now)
        if victims is None:
            return False
        self._evict_each(victims, now)
        excess = pool.over_capacity(size) + pool.cached
        for entry in list(pool.cache):
            if excess > 0 or victims:
                excess -= entry.size
                self.discard(entry)
        if pool.quota is not None:
            own = [entry for entry in pool.cache if entry.client.user is user]
            if pool.over_quota(user.uid, size) + sum(entry.size for entry in own) > 0:
                for entry in own:
                    self.discard(entry)
        return True

    def evict(self, pool: Pool, user: User, size: int, now: float) -> bool:
        """Drop timed segments of at least `size` bytes, for a device fuller than its pool."""
        victims = _choose_victims(pool, user, 0, size, now)
        self._evict_each(victims or [], now)
        return victims is not None

    def _evict_each(self, victims: list[Segment], now: float) -> None:
        for victim in victims:
            if victim.id in self.segments:
                self.settle(self.free(victim, now, "evicted"), now, "evicted")


def _parents_of(segment: Segment) -> list[Segment]:
    """The segments that keep this one alive for as long as they live."""
    return [bound for bound in (segment.parent, *segment.bounds) if isinstance(bound, Segment)]


def _with_ancestors(segment: Segment) -> Iterator[Segment]:
    # Two queues may each carry a ticket for the other, so having a parent is not enough to live.
    seen, pending = {segment}, [segment]
    while pending:
        current = pending.pop()
        yield current
        unseen = set(_parents_of(current)) - seen
        seen |= unseen
        pending += unseen


def could_make_room(pool: Pool, user: User, size: int, short: int, now: float) -> bool:
    """Whether `size` could be made to fit the pool, while freeing at least `short` bytes."""
    over_capacity = max(pool.over_capacity(size), short)
    victims = _choose_victims(pool, user, pool.over_quota(user.uid, size), over_capacity, now)
    return victims is not None


def _choose_victims(
    pool: Pool, user: User, over_quota: int, over_capacity: int, now: float
) -> list[Segment] | None:
    victims: dict[Segment, None] = {}
    # Only the user's own segments help with a quota, and those help with the capacity too.
    for own_only in (True, False):
        for candidate in pool.idle:
            if (over_quota if own_only else over_capacity) <= 0:
                break
            if candidate in victims or (own_only and candidate.user is not user):
                continue
            if candidate.deadline() < math.inf and not _parents_of(candidate):
                added = _add_victim(candidate, victims, now)
                gain = sum(segment.size for segment in added if segment in pool.idle)
                over_capacity -= gain
                over_quota -= gain if candidate.user is user else 0
    return list(victims) if over_quota <= 0 and over_capacity <= 0 else None


def _add_victim(candidate: Segment, victims: dict[Segment, None], now: float) -> list[Segment]:
    """Add `candidate` to the victims, with all that would end with it. Returns those added."""
    victims[candidate] = None
    added = [candidate]
    for segment in added:
        for child in (*segment.generations.values(), *(t.segment for t in segment.carried)):
            spared = child in victims or child.held or child.deadline() > now
            if not spared and all(parent in victims for parent in _parents_of(child)):
                victims[child] = None
                added.append(child)
    return added
