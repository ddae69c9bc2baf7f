"""Making room in a pool."""

import math

from shmd.daemon.registry.lifetimes import Lifetimes, parents_of
from shmd.daemon.registry.pools import Pool
from shmd.daemon.registry.state import Segment, User


def make_room(lifetimes: Lifetimes, pool: Pool, user: User, size: int, now: float) -> bool:
    """Drop cached pages, then timed segments, until `size` fits. If it cannot, drop nothing."""
    over_quota, over_capacity = pool.over_quota(user.uid, size), pool.over_capacity(size)
    victims = _choose_victims(pool, user, over_quota, over_capacity, now)
    if victims is None:
        return False
    _free(lifetimes, victims, now)
    excess = pool.over_capacity(size) + pool.cached
    for entry in list(pool.cache):
        if excess > 0 or victims:
            excess -= entry.size
            lifetimes.discard(entry)
    if pool.quota is not None:
        own = [entry for entry in pool.cache if entry.client.user is user]
        if pool.over_quota(user.uid, size) + sum(entry.size for entry in own) > 0:
            for entry in own:
                lifetimes.discard(entry)
    return True


def could_make_room(pool: Pool, user: User, size: int, short: int, now: float) -> bool:
    """Whether `size` could be made to fit the pool, while freeing at least `short` bytes."""
    over_capacity = max(pool.over_capacity(size), short)
    victims = _choose_victims(pool, user, pool.over_quota(user.uid, size), over_capacity, now)
    return victims is not None


def evict(lifetimes: Lifetimes, pool: Pool, user: User, size: int, now: float) -> bool:
    """Drop timed segments of at least `size` bytes, for a device that is fuller than its pool."""
    victims = _choose_victims(pool, user, 0, size, now)
    _free(lifetimes, victims or [], now)
    return victims is not None


def _free(lifetimes: Lifetimes, victims: list[Segment], now: float) -> None:
    for victim in victims:
        if victim.id in lifetimes.segments:
            lifetimes.settle(lifetimes.free(victim, now, "evicted"), now, "evicted")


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
            if candidate.deadline() < math.inf and not parents_of(candidate):
                gain = sum(s.size for s in _fall(candidate, victims, now) if s in pool.idle)
                over_capacity -= gain
                over_quota -= gain if candidate.user is user else 0
    return list(victims) if over_quota <= 0 and over_capacity <= 0 else None


def _fall(candidate: Segment, victims: dict[Segment, None], now: float) -> list[Segment]:
    """Add `candidate` to the victims, with all that would end with it. Returns those added."""
    victims[candidate] = None
    fallen = [candidate]
    for segment in fallen:
        for child in (*segment.generations.values(), *(t.segment for t in segment.carried)):
            spared = child in victims or child.held or child.deadline() > now
            if not spared and all(parent in victims for parent in parents_of(child)):
                victims[child] = None
                fallen.append(child)
    return fallen
