"""What keeps a segment alive, and what happens when nothing does."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator

from shmd.daemon.registry.pools import Cached, Pool
from shmd.daemon.registry.state import Claim, Effects, Freed, Reason, Segment, Ticket, User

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
            self.wake(ticket.segment)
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

    def wake(self, segment: Segment) -> None:
        """Stop its `keep` timer, because it is held again."""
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
        self.wake(segment)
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


def parents_of(segment: Segment) -> list[Segment]:
    """The segments that keep this one alive for as long as they live."""
    return [bound for bound in (segment.parent, *segment.bounds) if isinstance(bound, Segment)]


def _with_ancestors(segment: Segment) -> Iterator[Segment]:
    # Two queues may each carry a ticket for the other, so having a parent is not enough to live.
    seen, pending = {segment}, [segment]
    while pending:
        current = pending.pop()
        yield current
        unseen = set(parents_of(current)) - seen
        seen |= unseen
        pending += unseen
