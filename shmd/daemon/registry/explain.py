"""The words of the registry's refusals. They name only what belongs to the caller."""

import heapq
import itertools
import math
import reprlib
import shlex
from collections import Counter
from collections.abc import Collection, Iterable
from typing import TypeVar

from shmd.daemon.registry.checks import past_limit
from shmd.daemon.registry.eviction import fair_share, most_evictable, spare_in
from shmd.daemon.registry.state import Claim, Limits, Pool, Segment, User
from shmd_protos import errors
from shmd_protos.advice import how_to_let_go, removal
from shmd_protos.errors import Mismatch, OutOfMemory
from shmd_protos.locks import pid_of
from shmd_protos.names import GUARD_KIND, LABEL_KIND
from shmd_protos.units import format_duration, format_size
from shmd_protos.v1 import shmd_pb2 as pb

T = TypeVar("T")

_SAMPLE = 1000
_PLACES = ("first", "second", "third")
_MORE_DESCRIPTORS = (
    "Each segment costs the daemon a descriptor: for many more, start it with a higher "
    "`ulimit -Hn` (LimitNOFILE). One that a client starts has that client's."
)
_ENDINGS = {
    "released": "when its last holder let go; pass keep= to make it outlive its holders",
    "expired": "when its keep ran out",
    "evicted": 'to make room in its pool; only keep="forever" prevents that',
    "removed": "by remove",
}


def describe(spec: pb.Spec) -> str:
    words = [spec.kind]
    if spec.dtype:
        words.append(f"of shape {tuple(spec.shape)} and dtype {spec.dtype}")
    elif spec.HasField("nbytes"):
        words.append(f"of {spec.nbytes:,} bytes")
    if spec.parameters:
        words.append(f"with {spec.parameters}")
    if spec.pool:
        words.append(f"on {spec.pool}")
    return " ".join(words)


def title(segment: Segment) -> str:
    return f'"{segment.name}"' if segment.name else f"unnamed {segment.spec.kind} {segment.id:x}"


def mismatch(entry: Segment | Claim, asked: pb.Spec) -> Mismatch:
    return Mismatch(
        f'"{entry.name}" exists as {describe(entry.spec)}, created by {entry.creator_label}, '
        f"but this call asks for {describe(asked)}. Use another name, or free this one with "
        f"{removal(entry.name)}."
    )


def out_of_memory(
    pool: Pool, user: User, name: str, size: int, now: float, limits: Limits, cuts: bool = True
) -> OutOfMemory:
    """With `cuts`, what the request could have taken from sample caches counts as free."""
    cuttable = pool.cuttable if cuts else {}
    spare = spare_in(segment for segment in cuttable if segment.user is user)
    if (quota := pool.quota_of(user.uid)) is not None and pool.over_quota(user.uid, size) > spare:
        where, limit, used = f'your quota in pool "{pool.name}"', quota, pool.used_by[user.uid]
        setting = "quota"
    else:
        where, limit, used = f'pool "{pool.name}"', pool.capacity, pool.used
        setting, spare = "capacity", spare_in(cuttable)
    free = max(limit - used + spare, 0)
    message = f"{where} has {format_size(free)} of {format_size(limit)} free. "
    if setting == "capacity" and used > pool.used_by[user.uid]:
        share = format_size(int(fair_share(limit, pool.used_by, user.uid)))
        message += f"What other users keep is safe up to a fair share of {share} each. "
    if size > limit:
        message += "Ask for less, or raise"
    elif largest := _largest(pool, user, now):
        message += f"{largest}Or raise"
    else:
        message += "None of it is yours. Raise"
    table, own_key = ("cpu", "quota") if pool.name == "cpu" else ("gpu", "gpu_quota")
    if setting == "quota" and user.uid in pool.quotas:
        message += f" your {own_key}, in your table under [users]. {limits.how_to_change}"
    else:
        message += f" the pool's {setting}, under [pools.{table}]. {limits.how_to_change}"
    lacking = size - (limit - used + spare) - most_evictable(pool, user, setting == "capacity", now)
    return errors.out_of_memory(name and f'"{name}"', size, free, message.rstrip(), lacking)


def gpu_full(
    pool: Pool,
    user: User,
    name: str,
    size: int,
    free: int | None,
    total: int,
    now: float,
    booked: Segment | None = None,
) -> OutOfMemory:
    """`booked` is the segment in question, if it is on the pool's books already."""
    left = "less than that" if free is None else format_size(free)
    used = pool.used - (size if booked else 0)
    largest = _largest(pool, user, now, booked)
    shortage = (
        f"{pool.name} has {left} of {format_size(total)} free. Its pool uses {format_size(used)}; "
        "the rest is in processes' contexts and own tensors. "
        + largest
        + "`shmd doctor` lists the processes, and torch.cuda.empty_cache() frees torch's reserve."
    )
    return errors.out_of_memory(name and f'"{name}"', size, free, shortage)


def too_many(limit: str, user: User, limits: Limits, pools: Iterable[Pool]) -> errors.LimitReached:
    """For the limit on "tickets", on one user's "segments", or on all users' "descriptors"."""
    if limit == "tickets":
        way_out = _most_tickets(user)
        return past_limit(limits, limit, len(user.tickets), "unredeemed tickets", way_out)
    way_out = _most_segments(user)
    if limit == "descriptors":
        everyones = sum(pool.descriptors // pool.descriptors_each for pool in pools)
        message = (
            f"the daemon has {everyones:,} segments, all that it can, and "
            f"{len(user.segments):,} are yours. {way_out} {_MORE_DESCRIPTORS}"
        )
        return errors.limit_reached(limit, None, message)
    count = sum(pool.descriptors_by[user.uid] for pool in pools)
    counted = "segments, counting a GPU's twice" if count > len(user.segments) else "segments"
    # This near to the daemon's own limit, a higher setting alone would gain little.
    remark = _MORE_DESCRIPTORS if limits.segments >= limits.all_segments * 3 // 4 else ""
    return past_limit(limits, limit, count, counted, way_out, remark)


def _most_segments(user: User) -> str:
    """What the user's segments mostly are, and how to have fewer."""
    owners = [_owner(s) for s in _sample(user.segments.values()) if not s.condemned]
    if not owners:
        return "Wait for other users to free some."
    kind = Counter(owner.spec.kind for owner in owners).most_common(1)[0][0]
    of_kind = Counter(owner for owner in owners if owner.spec.kind == kind)
    example, parts = of_kind.most_common(1)[0]
    carries = parts > 1
    what = f"belong to a {kind}" if carries else f'are of kind "{kind}"'
    return f"The greatest number {what}, such as {title(example)}: {_way_out(example, carries)}."


def _most_tickets(user: User) -> str:
    sample = _sample(user.tickets.values())
    carrier = Counter(t.parent and _owner(t.parent) for t in sample).most_common(1)[0][0]
    if carrier:
        where = f"{carrier.spec.kind} {title(carrier)}"
        return f"The greatest number are for what is in {where}: {_way_out(carrier, True)}."
    example = next(ticket.segment for ticket in sample if not ticket.parent)
    return (
        f"Each pickle of a shmd tensor or handle, such as {title(example)}, has one until it is "
        "unpickled: receive what was sent, or send names and attach to them."
    )


def _sample(things: Collection[T]) -> list[T]:
    """Looking at each of 100,000 would hold up other clients."""
    return list(itertools.islice(things, 0, None, len(things) // _SAMPLE + 1))


def _owner(segment: Segment) -> Segment:
    """The queue or channel that a ring, an item or a version is in. Otherwise itself."""
    if segment.parent:
        return segment.parent
    if not segment.name or segment.unnamed:
        for bound in segment.bounds:
            if isinstance(bound, Segment):
                return bound.parent or bound
    return segment


def _largest(pool: Pool, user: User, now: float, but: Segment | None = None) -> str:
    """Whole sentences, with the way to free one. Empty if the user has nothing there."""
    sizes: dict[Segment, int] = {}
    for segment in user.segments.values():
        if segment.pool is pool and not segment.condemned and segment is not but:
            owner = _owner(segment)
            sizes[owner] = sizes.get(owner, 0) + segment.size
    if not sizes:
        return ""
    largest = heapq.nlargest(len(_PLACES), sizes, key=lambda s: (sizes[s], not _gives_way(s)))
    each = (f"{title(s)} {format_size(sizes[s])} ({_why_alive(s, now)})" for s in largest)
    chosen = min(largest, key=_gives_way)
    way_out = _way_out(chosen, carries=bool(chosen.carried or chosen.generations))
    place = _PLACES[largest.index(chosen)]
    return f"Your largest: {', '.join(each)}. To free the {place}, {way_out}. "


def _gives_way(segment: Segment) -> bool:
    """Whether eviction or a cut has counted on it, so that freeing it would not help."""
    stays = segment.leases or segment.bounds or segment.unevictable or segment.keep == math.inf
    return bool(segment.spare) or not stays


def _way_out(segment: Segment, carries: bool) -> str:
    """Every step that it takes. Removing a name frees nothing that a process still holds."""
    kind, steps = segment.spec.kind, []
    if _waits_for_disk(segment):
        # The names of all of one step's parts start with these three components.
        step = shlex.quote("/".join(segment.name.split("/")[:4]))
        return (
            "let it be written: call wait() on its checkpoints, in a new job if its own has ended "
            f"(`shmd ls` shows the folder). `shmd rm --prefix {step}` gives that step up instead"
        )
    if carries and segment.leases and kind == "queue":
        return "get items from that queue; one that is created with maxsize= makes put wait instead"
    if carries and segment.leases and kind == "channel":
        return (
            "have its readers drop old versions, and lower history=; a publish needs room for "
            "one version more than that"
        )
    if segment.claim:
        return "let the call that is filling it end"
    if segment.leases:
        steps.append(how_to_let_go(kind))
    if carrier := next((b for b in segment.bounds if isinstance(b, Segment)), None):
        steps.append(f"take it out of {carrier.spec.kind} {title(carrier)}")
    elif any(ticket.lent for ticket in segment.tickets):
        steps.append("unpickle each copy that was sent")
    # What only a timer keeps gives way by itself.
    stays = segment.keep == math.inf or segment.unevictable or not steps
    if stays and segment.name and not segment.unnamed:
        version = segment.variant.removesuffix(f"@{segment.pool.name}")
        steps.append(
            f"remove {'it' if version else 'its name'} with {removal(segment.name, version)}"
        )
    return ", and ".join(steps) or how_to_let_go(kind)


def absence(user: User, request: pb.AcquireRequest, now: float) -> str:
    """Why the request cannot be granted yet, with whatever may explain it."""
    name = request.name
    entry = user.entry_for(request)
    if isinstance(entry, Claim):
        return f'"{name}" is still being filled by {entry.client.label}.'
    if entry is None and name in user.names:
        return f'"{name}" exists, but only in another version or on another device.'
    if entry is None:
        return missing(user, name, now)
    wanted = request.generation or f"above {request.after}"
    present = list(entry.generations)
    return f'"{name}" has no version {wanted}; it has {present[-20:] or "none yet"}.'


def no_version(name: str, version: str, present: list[str]) -> str:
    listed = ", ".join(map(reprlib.repr, [*dict.fromkeys(filter(None, present))][-20:]))
    return f'"{name}" has no version {reprlib.repr(version)}; it has {listed or "none"}.'


def missing(user: User, name: str, now: float) -> str:
    message = f'"{name}" does not exist.'
    if name in user.endings:
        when, reason = user.endings[name]
        message += f" It was freed {format_duration(now - when)} ago, {_ENDINGS[reason]}."
    tail = "/" + name[1:].split("/", 1)[-1]
    twins = (f'"{other}"' for other in user.names if other != name and other.endswith(tail))
    if listed := ", ".join(itertools.islice(twins, 3)):
        message += f" Another namespace has {listed}: use the full name, or the same namespace."
    return message


def _waits_for_disk(segment: Segment) -> bool:
    """A checkpoint's label is protected until its part is written. 0.3.0 gave it a guard."""
    if segment.spec.kind == LABEL_KIND and segment.unevictable and not segment.unnamed:
        return True
    guards = segment.parents() if segment.spec.kind == LABEL_KIND else [segment]
    return any(guard.spec.kind == GUARD_KIND and not guard.unnamed for guard in guards)


def _why_alive(segment: Segment, now: float) -> str:
    if _waits_for_disk(segment):
        return "a checkpoint that is still to be written to disk"
    if segment.leases:
        first, more = min(segment.leases, key=pid_of), len(segment.leases) - 1
        return f"held by {segment.user.label(first)}" + (f" and {more} more" if more else "")
    marked = ", unevictable" if segment.unevictable else ""
    if segment.lifetime == math.inf:
        return f"kept forever{marked}"
    if segment.deadline() > now:
        return f"kept for {format_duration(segment.deadline() - now)} more{marked}"
    return "in transit"
