"""What keeps a segment alive, and how it ends: when nothing does, or to make room in its pool."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter

from shmd.daemon.registry.eviction import fair_share
from shmd.daemon.registry.state import Claim, Client, Effects, Pool, Reason, Segment, Ticket, User

CACHE_SECONDS = 5.0
MAX_CACHED = 1024
_MAX_ENDINGS = 1024
_CUT_SOON_SECONDS, _SHORTEST_PAUSE, _LONGEST_PAUSE = 2.0, 0.5, 8.0
# How many generations, and how many tickets, an ending segment lets go of at a time.
_STEP = 16
# How many condemned segments one journal entry speaks for. Their ids take 8 KiB of its packet.
_CONDEMNED_PER_ENTRY = 1024

Timed = Segment | Ticket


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
        # Those that have `spec.public` and are no proxies, oldest first.
        self.public: dict[Segment, None] = {}
        self.timers = Timers()
        self.effects = Effects()
        # Once a transaction has changed this many things, what remains to be freed is left for
        # `reap` in a later one, so that thousands of segments ending together stall nobody.
        self.budget = math.inf
        self.condemned: list[Segment] = []
        self._condemned_at = 0.0
        # The journal knows of this many of them, counted from the first.
        self._journaled = 0

    @property
    def within_budget(self) -> bool:
        return len(self.effects.changed) + len(self.effects.discarded) < self.budget

    def add_segment(self, segment: Segment) -> None:
        self.segments[segment.id] = segment.user.segments[segment.id] = segment
        segment.pool.charge(segment.user.uid, segment.size)
        if segment.spec.bounds_at:
            segment.pool.cuttable[segment] = None
        self.effects.changed[segment] = True
        if copy := segment.stands_for:
            copy.proxies += (segment,)
            self.stop_keep_timer(copy)
        elif segment.spec.public:
            self.public[segment] = None

    def add_ticket(self, ticket: Ticket) -> None:
        segment, bound = ticket.segment, ticket.bound
        segment.user.tickets[ticket.id] = ticket
        segment.tickets.add(ticket)
        segment.bounds[bound] = segment.bounds.get(bound, 0) + 1
        if isinstance(bound, float):
            self.timers.set(ticket, bound)
        else:
            bound.carried.add(ticket)
        if isinstance(bound, Client):
            self.stop_keep_timer(segment)
        self.effects.changed[ticket] = True

    def drop_ticket(self, ticket: Ticket) -> Segment:
        """Returns its segment, to be settled."""
        segment, bound = ticket.segment, ticket.bound
        del segment.user.tickets[ticket.id]
        segment.tickets.remove(ticket)
        if others := segment.bounds.pop(bound) - 1:
            segment.bounds[bound] = others
        if isinstance(bound, float):
            self.timers.cancel(ticket)
        else:
            bound.carried.remove(ticket)
        self.effects.changed[ticket] = False
        return segment

    def bind(self, user: User, entry: Segment | Claim) -> None:
        user.names.setdefault(entry.name, {})[entry.variant, entry.copy] = entry
        self.effects.woken[user, entry.name] = None
        self.effects.changed[entry] = True

    def unbind(self, user: User, entry: Segment | Claim) -> None:
        variants = user.names[entry.name]
        del variants[entry.variant, entry.copy]
        if not variants:
            del user.names[entry.name]
        self.effects.woken[user, entry.name] = None

    def note_revision(self, parent: Segment) -> None:
        self.effects.woken[parent.user, parent.name] = self.effects.revised[parent] = None

    def variants(self, user: User, name: str) -> dict[tuple[str, int], Segment | Claim]:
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
            self.note_revision(segment.parent)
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

    def cut(self, cuts: Mapping[Segment, int], now: float) -> None:
        """Take so many bytes from the top of each.

        One that is cut just after it has grown back would be so at every step of the job that needs
        the room. So each time that happens, it must wait longer before it grows.
        """
        for segment, nbytes in cuts.items():
            if segment.has_regrown:
                soon = now < segment.grows_from + segment.pause + _CUT_SOON_SECONDS
                longer = min(max(2 * segment.pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
                segment.pause = longer if soon else 0.0
            segment.grows_from, segment.has_regrown = now + segment.pause, False
            self.effects.cut.setdefault(segment, segment.size)
            segment.size -= nbytes
            segment.pool.charge_bytes(segment.user.uid, -nbytes)
            self.effects.changed[segment] = True

    def reap(self, now: float) -> None:
        """Free condemned segments, the latest first, for as long as the budget lasts."""
        while self.condemned and self.within_budget:
            segment = self.condemned[-1]
            reason = segment.condemned or "released"
            self._drop_name(segment, now, reason)
            orphans = list(itertools.islice(segment.generations.values(), _STEP))
            for generation in orphans:
                self._drop_name(generation, now, reason)
            for tickets in (segment.carried, segment.tickets):
                orphans += map(self.drop_ticket, list(itertools.islice(tickets, _STEP)))
            if not (segment.generations or segment.carried or segment.tickets):
                self._free(self.condemned.pop(), now)
                self._journaled = min(self._journaled, len(self.condemned))
                if copy := segment.stands_for:
                    copy.proxies = tuple(other for other in copy.proxies if other is not segment)
                    orphans.append(copy)
            if orphans:
                self._condemn_unkept(orphans, now, reason, segment.last_holder)
        if len(self.condemned) > self._journaled:
            self._journal_backlog()

    def _journal_backlog(self) -> None:
        """Their room is given away in this transaction, so the next server must not revive them.

        Writing each one's entry would stall every caller. So the first of each run lists the rest,
        and as it is freed after them, its entry lasts for as long as it is needed.
        """
        unknown = self.condemned[self._journaled :]
        for _, alike in itertools.groupby(unknown, key=attrgetter("condemned")):
            while run := list(itertools.islice(alike, _CONDEMNED_PER_ENTRY)):
                run[0].condemned_with = tuple(segment.id for segment in run[1:])
                self.effects.changed[run[0]] = True
        self._journaled = len(self.condemned)

    def _condemn_unkept(
        self, segments: Iterable[Segment], now: float, reason: Reason, holder: int | None
    ) -> None:
        idle = [s for s in segments if not (s.condemned or s.held)]
        # Every timer starts before any is read: one of these may be the parent of another.
        for segment in reversed(idle):
            if segment.idle_since is None:
                segment.idle_since = now
                self.effects.changed[segment] = True
            segment.pool.idle[segment] = None
            if now < segment.idle_since + segment.lifetime < math.inf:
                self.timers.set(segment, segment.idle_since + segment.lifetime)
        for segment in idle:
            if not (segment.condemned or any(s.is_kept(now) for s in _with_ancestors(segment))):
                self.condemn([segment], now, reason, holder)

    def condemn(
        self, segments: Iterable[Segment], now: float, reason: Reason, holder: int | None = None
    ) -> None:
        """`reap` must follow. Kept cheap, since one request may have thousands of victims."""
        self._condemned_at = now
        for segment in segments:
            segment.condemned, segment.last_holder = reason, holder
            del segment.pool.idle[segment]
            segment.pool.cuttable.pop(segment, None)
            segment.pool.charge(segment.user.uid, -segment.size)
            self.condemned.append(segment)
            if segment.parent and not segment.parent.condemned:
                self._drop_name(segment, now, reason)

    def _free(self, segment: Segment, now: float) -> None:
        pool, user = segment.pool, segment.user
        del self.segments[segment.id], user.segments[segment.id]
        self.public.pop(segment, None)
        self.effects.changed[segment] = False
        self.effects.freed.append(segment)
        wanted = segment.cache_for in user.clients and segment.condemned != "evicted"
        # Its room may have been given away since it was condemned.
        if wanted and pool.over_capacity(segment.size + pool.cached) <= 0:
            pool.cache[segment] = None
            self.timers.set(segment, now + CACHE_SECONDS)
            if len(pool.cache) > MAX_CACHED:
                self.discard([next(iter(pool.cache))])
        else:
            self.discard([segment])

    def discard(self, freed: Iterable[Segment]) -> None:
        """Has their files closed, whether or not they were cached."""
        for segment in list(freed):
            segment.pool.cache.pop(segment, None)
            self.timers.cancel(segment)
            self.effects.discarded.append(segment)

    def expire(self, now: float) -> None:
        while self.within_budget and (due := self.timers.pop_due(now)):
            if isinstance(due, Ticket):
                self.settle([self.drop_ticket(due)], now, "expired")
            elif due in due.pool.cache:
                self.discard([due])
            else:
                self.settle([due], now, "expired")

    def trim(self, pool: Pool, user: User) -> None:
        """Drop the user's cached pages, and what others have cached beyond their share."""
        self.discard(_beyond_share(pool, user))

    def shrink_cache(self, pool: Pool, user: User) -> None:
        """Cached pages are not on the books, but they must fit the capacity and the quota too."""
        own = [entry for entry in pool.cache if entry.user is user]
        if pool.over_quota(user.uid, sum(entry.size for entry in own)) > 0:
            self.discard(own)
        if (excess := pool.over_capacity(pool.cached)) > 0:
            for entry in dict.fromkeys([*_beyond_share(pool, user), *pool.cache]):
                if excess > 0:
                    excess -= entry.size
                    self.discard([entry])


def _beyond_share(pool: Pool, user: User) -> Iterator[Segment]:
    usage = Counter(pool.used_by)
    for entry in pool.cache:
        usage[entry.user.uid] += entry.size
    share = fair_share(pool.capacity, usage, user.uid)
    for entry in pool.cache:
        if entry.user is user or usage[entry.user.uid] > share:
            usage[entry.user.uid] -= entry.size
            yield entry


def _with_ancestors(segment: Segment) -> Iterator[Segment]:
    # Two queues may each carry a ticket for the other, so having a parent is not enough to live.
    seen, pending = {segment}, [segment]
    while pending:
        current = pending.pop()
        yield current
        unseen = set(current.parents()) - seen
        seen |= unseen
        pending += unseen
