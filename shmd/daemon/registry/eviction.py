"""Chooses the segments that must give way to a request. Nothing here changes anything.

Victims are chosen as if every sample cache were empty. The caches then give up what is still short.
"""

import heapq
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shmd.daemon.registry.state import Limits, Pool, Segment, User
from shmd_protos.errors import ShmdError
from shmd_protos.names import LABEL_KIND
from shmd_protos.v1 import shmd_pb2 as pb

# A cut leaves whole huge pages.
_CUT_STEP = 2 << 20
_STEP = re.compile(r"/shmd\.checkpoints/([^/]+)/([^/]+)")


class WouldEvict(ShmdError):
    """Not a refusal: the answer to a request with `ask_first`, if it has victims."""

    def __init__(self, size: int, victims: Iterable[Segment]) -> None:
        super().__init__("the request would evict")
        by_payer: dict[tuple[int, ...], int] = {}
        for victim in victims:
            if victim.pool.name == "cpu":
                by_payer[victim.cgroups] = by_payer.get(victim.cgroups, 0) + victim.size
        self.eviction = pb.Eviction(size=size, freed=sum(by_payer.values()))
        for cgroups, freed in by_payer.items():
            for cgroup in cgroups:
                self.eviction.freed_in[cgroup] += freed


@dataclass
class Shortage:
    """A limit that a request would pass."""

    limit: str
    excess: int
    # Where victims come from, and how much each helps.
    pools: Collection[Pool]
    weigh: Callable[[Segment], int]
    # For a limit on all users together: what each would have with the request, and is due.
    usage: Mapping[int, int] | None = None
    share: float = 0.0
    # Segments whose cuts would help. The figures above leave out all that they can spare.
    cuttable: Collection[Segment] = ()


@dataclass
class Plan:
    # Each comes before those that end with it.
    victims: dict[Segment, None] = field(default_factory=dict)
    # How many bytes each of these must give up.
    cuts: dict[Segment, int] = field(default_factory=dict)
    # The limit that no eviction could meet, if there is one.
    unmet: str = ""


def fair_share(total: int, usage: Mapping[int, int], uid: int) -> float:
    """An equal part for each user who has some, and for `uid`, who is asking."""
    return total / len({uid, *(other for other, used in usage.items() if used)})


def of_tickets(pools: Collection[Pool], limits: Limits, user: User) -> list[Shortage]:
    if (excess := len(user.tickets) + 1 - limits.tickets) <= 0:
        return []

    def weigh(segment: Segment) -> int:
        return len(segment.carried) + sum(not ticket.parent for ticket in segment.tickets)

    return [Shortage("tickets", excess, pools, weigh)]


def of_segments(pools: Collection[Pool], limits: Limits, user: User) -> list[Shortage]:
    own = everyones = 1
    for pool in pools:
        own += pool.descriptors_by[user.uid]
        everyones += pool.descriptors
    found = []
    if own > limits.segments:
        found.append(Shortage("segments", own - limits.segments, pools, _descriptors))
    if (excess := everyones - limits.all_segments) > 0:
        usage = sum((pool.descriptors_by for pool in pools), Counter({user.uid: 1}))
        share = fair_share(limits.all_segments, usage, user.uid)
        found.append(Shortage("descriptors", excess, pools, _descriptors, usage, share))
    return found


def of_memory(pool: Pool, user: User, size: int, short: int = 0) -> list[Shortage]:
    """`short` bytes must be freed even if the pool has room, for a device fuller than its pool."""

    def weigh(segment: Segment) -> int:
        return segment.size - segment.spare if segment.pool is pool else 0

    found = []
    if size and (excess := pool.over_quota(user.uid, size)) > 0:
        own = [segment for segment in pool.cuttable if segment.user is user]
        found.append(Shortage("quota", excess - spare_in(own), [pool], weigh, cuttable=own))
    if (excess := max(pool.over_capacity(size) if size else 0, short)) > 0:
        usage = pool.used_by + Counter({user.uid: size})
        for segment in pool.cuttable:
            usage[segment.user.uid] -= segment.spare
        # What the device can really give is what there is to share.
        share = fair_share(pool.used + size - excess, usage, user.uid)
        excess -= spare_in(pool.cuttable)
        found.append(Shortage("capacity", excess, [pool], weigh, usage, share, [*pool.cuttable]))
    return found


def spare_in(segments: Iterable[Segment]) -> int:
    return sum(segment.spare for segment in segments)


def most_evictable(pool: Pool, user: User, shared: bool, now: float) -> int:
    """An upper bound for the user's requests, however much of their own they free first."""
    share = fair_share(pool.capacity, pool.used_by, user.uid) if shared else math.inf
    idle = (s for s in pool.idle if s.user is user or pool.used_by[s.user.uid] > share)
    victims = {victim for segment in idle for victim in _ending_with(segment, {}, now)}
    return sum(victim.size - victim.spare for victim in victims if victim.pool is pool)


def add_cuts(cuts: dict[Segment, int], segments: Iterable[Segment], nbytes: int) -> None:
    """For that many more bytes: from those that nobody holds, and then from the largest."""
    for segment in sorted(segments, key=lambda segment: (segment.held, -segment.spare)):
        before = cuts.get(segment, 0)
        if nbytes > 0 and segment.spare > before:
            left = (segment.size - before - nbytes) // _CUT_STEP * _CUT_STEP
            cuts[segment] = min(segment.size - left, segment.spare)
            nbytes -= cuts[segment] - before


def plan(
    user: User, shortages: Sequence[Shortage], now: float, spared: Collection[Segment | None] = ()
) -> Plan:
    """`spared` are segments that the request itself is about."""
    chosen = Plan()
    for shortage in shortages:
        if not _meet(shortage, user.uid, chosen.victims, now, set(filter(None, spared))):
            return Plan(unmet=shortage.limit)
    for shortage in (shortage for shortage in shortages if shortage.cuttable):
        shared = shortage.usage is not None
        freed = sum(shortage.weigh(v) for v in chosen.victims if shared or v.user is user)
        staying = [segment for segment in shortage.cuttable if segment not in chosen.victims]
        uncut = sum(segment.spare - chosen.cuts.get(segment, 0) for segment in staying)
        add_cuts(chosen.cuts, staying, shortage.excess + uncut - freed)
    return chosen


def _meet(
    shortage: Shortage, asker: int, victims: dict[Segment, None], now: float, spared: set[Segment]
) -> bool:
    """Adds victims, oldest first: of users who are above their share, and then the asker's own."""
    weigh, share, shared = shortage.weigh, shortage.share, shortage.usage is not None
    usage, excess = defaultdict(int, shortage.usage or {}), shortage.excess
    for victim in victims:
        if shared or victim.user.uid == asker:
            usage[victim.user.uid] -= weigh(victim)
            excess -= weigh(victim)
    # Giving up its own may bring the asker within its share, which entitles it to more.
    for own in (False, True, False) if shared else (True,):
        if excess <= 0:
            break
        for candidates in _with_whole_steps(_oldest_first(shortage.pools)):
            uid = candidates[0].user.uid
            if (uid != asker if own else usage[uid] <= share) or candidates[0] in victims:
                continue
            groups = [_ending_with(candidate, victims, now) for candidate in candidates]
            group = [segment for one in groups for segment in one] if all(groups) else []
            gain = sum(map(weigh, group)) if spared.isdisjoint(group) else 0
            # A segment that is only partly above its user's share goes only for an asker who
            # stays within their own.
            if gain and (uid == asker or usage[uid] - gain >= share or usage[asker] <= share):
                for victim in group:
                    victims[victim] = None
                usage[uid] -= gain
                excess -= gain
                if excess <= 0:
                    break
    return excess <= 0


def _oldest_first(pools: Collection[Pool]) -> Iterable[Segment]:
    if len(pools) == 1:
        return next(iter(pools)).idle
    return heapq.merge(*(pool.idle for pool in pools), key=lambda s: s.idle_since or 0.0)


def _with_whole_steps(idle: Iterable[Segment]) -> Iterator[list[Segment]]:
    """Each by itself, except that the labels of a checkpoint go together, and after its elders.

    Part of a step is of no use, and ranks go idle at different times. A label's name has the run's
    folder, then the id of the save, which grows with time, and then the rank's file.
    """
    runs: dict[User, dict[str, dict[str, list[Segment]]]] = {}
    for segment in idle:
        if segment.spec.kind != LABEL_KIND or not (place := _STEP.match(segment.name)):
            yield [segment]
            continue
        if segment.user not in runs:
            runs[segment.user] = _steps_of(segment.user)
        steps = runs[segment.user].get(place[1], {})
        for save in list(itertools.takewhile(place[2].__ge__, steps)):
            if all(label in label.pool.idle for label in steps[save]):
                yield steps[save]
            del steps[save]


def _steps_of(user: User) -> dict[str, dict[str, list[Segment]]]:
    runs: dict[str, dict[str, list[Segment]]] = {}
    for name in sorted(filter(_STEP.match, user.names)):
        for label in user.names[name].values():
            if isinstance(label, Segment) and label.spec.kind == LABEL_KIND and not label.condemned:
                run, save = name.split("/")[2:4]
                runs.setdefault(run, {}).setdefault(save, []).append(label)
    return runs


def _ending_with(candidate: Segment, victims: dict[Segment, None], now: float) -> Sequence[Segment]:
    """`candidate` and all that would end with it. Empty unless only a timer keeps them."""
    if candidate.unevictable or candidate.keep == math.inf or candidate.parent:
        return ()
    if candidate.bounds and candidate.parents():
        return ()
    group = [candidate]
    if not (candidate.generations or candidate.carried):
        return group
    ending = {candidate}
    for segment in group:
        for child in dict.fromkeys(segment.children()):
            if child.unevictable and not child.condemned:
                return ()
            if child in ending or child in victims or child.condemned or child.is_kept(now):
                continue
            if all(parent in ending or parent in victims for parent in child.parents()):
                ending.add(child)
                group.append(child)
    return group


def _descriptors(segment: Segment) -> int:
    return segment.pool.descriptors_each
