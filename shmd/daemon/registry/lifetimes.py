"""What keeps a segment alive, and how it ends: when nothing does, or to make room in its pool."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from operator import attrgetter

from shmd.daemon.registry.eviction import fair_share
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
# How many generations, and how many tickets, an ending segment lets go of at a time.
_STEP = 16
# How many condemned segments one journal entry speaks for. Their ids take 8 KiB of its packet.
_CONDEMNED_PER_ENTRY = 1024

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
        # Once a transaction has changed this many things, what remains to be freed is left for
        # `reap` in a later one, so that thousands of segments ending together stall nobody.
        self.budget = math.inf
        self.condemned: list[Freed] = []
        self._condemned_at = 0.0
        # The journal knows of this many of them, counted from the first.
        self._journaled = 0

    @property
    def within_budget(self) -> bool:
        return len(self.effects.changed) + len(self.effects.discarded) < self.budget

    def add_segment(self, segment: Segment) -> None:
        self.segments[segment.id] = segment.user.segments[segment.id] = segment
        segment.pool.charge(segment.user.uid, segment.size)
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

    def variants(self, user: User, name: str) -> dict[str, Segment | Claim]:
        """What a name points at. A condemned segment loses its name here, if it still has it."""
        if self.condemned:
            for entry in list(user.names.get(name, {}).values()):
                if isinstance(entry, Segment) and entry.condemned:
                    self._drop_name(entry, self._condemned_at, entry.condemned)
        return user.names.get(name, {})

    def unname(self, segment: Segment, now: float, reason: Reason) -> list[Segment]:
        """Take away its name and its generations. Returns those, to be settled."""
        generations = list(segment.generations.values())
        for generation in generations:
            self._drop_name(generation, now, reason)
        self._drop_name(segment, now, reason)
        return generations

    def _drop_name(self, segment: Segment, now: float, reason: Reason) -> None:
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

    def stop_keep_timer(self, segment: Segment) -> None:
        """For a segment that is held again."""
        if segment.idle_since is not None:
            segment.idle_since = None
            del segment.pool.idle[segment]
            self.timers.cancel(segment)
            self.effects.changed[segment] = True

    def settle(
        self, segments: Iterable[Segment], now: float, reason: Reason, holder: int | None = None
    ) -> None:
        """Free each of these that nothing keeps any more, and whatever ends with it."""
        self._condemn_unkept(segments, now, reason, holder)
        self.reap(now)

    def evict(self, victims: Iterable[Segment], now: float) -> None:
        self.condemn(victims, now, "evicted")
        self.reap(now)

    def reap(self, now: float) -> None:
        """Free condemned segments, the latest first, for as long as the budget lasts."""
        while self.condemned and self.within_budget:
            ending = self.condemned[-1]
            segment, reason = ending.segment, ending.reason
            self._drop_name(segment, now, reason)
            orphans = list(itertools.islice(segment.generations.values(), _STEP))
            for generation in orphans:
                self._drop_name(generation, now, reason)
            for tickets in (segment.carried, segment.tickets):
                for ticket in list(itertools.islice(tickets, _STEP)):
                    self.drop_ticket(ticket)
                    orphans.append(ticket.segment)
            if not (segment.generations or segment.carried or segment.tickets):
                self._free(self.condemned.pop(), now)
                self._journaled = min(self._journaled, len(self.condemned))
            if orphans:
                self._condemn_unkept(orphans, now, reason, ending.last_holder)
        if len(self.condemned) > self._journaled:
            self._journal_backlog()

    def _journal_backlog(self) -> None:
        """Their room is given away in this transaction, so the next server must not revive them.

        Writing each one's entry would stall every caller. So the first of each run lists the rest,
        and as it is freed after them, its entry lasts for as long as it is needed.
        """
        unknown = (ending.segment for ending in self.condemned[self._journaled :])
        for _, alike in itertools.groupby(unknown, key=attrgetter("condemned")):
            while run := list(itertools.islice(alike, _CONDEMNED_PER_ENTRY)):
                run[0].condemned_with = tuple(segment.id for segment in run[1:])
                self.effects.changed[run[0]] = True
        self._journaled = len(self.condemned)

    def _condemn_unkept(
        self, segments: Iterable[Segment], now: float, reason: Reason, holder: int | None
    ) -> None:
        # Every timer starts before any is read: one of these may be the parent of another.
        for segment in self._start_timers(segments, now):
            if not (segment.condemned or any(s.is_kept(now) for s in _with_ancestors(segment))):
                self.condemn([segment], now, reason, holder)

    def _start_timers(self, segments: Iterable[Segment], now: float) -> list[Segment]:
        """Returns those that nobody holds."""
        idle = [s for s in segments if not (s.condemned or s.held)]
        for segment in reversed(idle):
            if segment.idle_since is None:
                segment.idle_since = now
                self.effects.changed[segment] = True
            segment.pool.idle[segment] = None
            if now < segment.idle_since + segment.lifetime < math.inf:
                self.timers.set(segment, segment.idle_since + segment.lifetime)
        return idle

    def condemn(
        self, segments: Iterable[Segment], now: float, reason: Reason, holder: int | None = None
    ) -> None:
        """`reap` must follow. Kept cheap, since one request may have thousands of victims."""
        self._condemned_at = now
        for segment in segments:
            segment.condemned = reason
            del segment.pool.idle[segment]
            segment.pool.charge(segment.user.uid, -segment.size)
            self.condemned.append(Freed(segment, reason, holder))
            if segment.parent and not segment.parent.condemned:
                self._drop_name(segment, now, reason)

    def _free(self, ending: Freed, now: float) -> None:
        segment, pool, client = ending.segment, ending.segment.pool, ending.segment.cache_for
        self.timers.cancel(segment)
        del self.segments[segment.id], segment.user.segments[segment.id]
        self.effects.changed[segment] = False
        # Its room may have been given away since it was condemned.
        fits = pool.over_capacity(segment.size) + pool.cached <= 0 if client else False
        if client and fits and client in segment.user.clients and ending.reason != "evicted":
            entry = Cached(segment.id, segment.size, client, pool)
            pool.cache[entry] = None
            self.timers.set(entry, now + CACHE_SECONDS)
            if len(pool.cache) > MAX_CACHED:
                self.discard(next(iter(pool.cache)))
        else:
            self.effects.discarded.append(segment.id)
        ending.reason = segment.unnamed or ending.reason
        self.effects.freed.append(ending)

    def uncache(self, entry: Cached) -> None:
        del entry.pool.cache[entry]
        self.timers.cancel(entry)

    def discard(self, entry: Cached) -> None:
        self.uncache(entry)
        self.effects.discarded.append(entry.segment_id)

    def expire(self, now: float) -> None:
        while self.within_budget and (due := self.timers.pop_due(now)):
            if isinstance(due, Cached):
                self.discard(due)
            elif isinstance(due, Ticket):
                self.drop_ticket(due)
                self.settle([due.segment], now, "expired")
            else:
                self.settle([due], now, "expired")

    def trim(self, pool: Pool, user: User) -> None:
        """Drop the user's cached pages, and what others have cached beyond their share."""
        for entry in self._beyond_share(pool, user):
            self.discard(entry)

    def shrink_cache(self, pool: Pool, user: User) -> None:
        """Cached pages are not on the books, but they must fit the capacity and the quota too."""
        if pool.quota is not None:
            own = [entry for entry in pool.cache if entry.client.user is user]
            if pool.over_quota(user.uid, sum(entry.size for entry in own)) > 0:
                for entry in own:
                    self.discard(entry)
        if (excess := pool.over_capacity(pool.cached)) > 0:
            for entry in dict.fromkeys([*self._beyond_share(pool, user), *pool.cache]):
                if excess > 0:
                    excess -= entry.size
                    self.discard(entry)

    def _beyond_share(self, pool: Pool, user: User) -> list[Cached]:
        usage = Counter(pool.used_by)
        for entry in pool.cache:
            usage[entry.client.user.uid] += entry.size
        share, found = fair_share(pool.capacity, usage, user.uid), []
        for entry in pool.cache:
            owner = entry.client.user
            if owner is user or usage[owner.uid] > share:
                usage[owner.uid] -= entry.size
                found.append(entry)
        return found


def _with_ancestors(segment: Segment) -> Iterator[Segment]:
    # Two queues may each carry a ticket for the other, so having a parent is not enough to live.
    seen, pending = {segment}, [segment]
    while pending:
        current = pending.pop()
        yield current
        unseen = set(current.parents()) - seen
        seen |= unseen
        pending += unseen
