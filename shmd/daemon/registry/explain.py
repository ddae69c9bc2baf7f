"""The words of the registry's refusals. They name only what belongs to the caller."""

import heapq
import itertools
import math

from shmd.daemon.registry.eviction import fair_share
from shmd.daemon.registry.state import Claim, Pool, Segment, User
from shmd_protos import errors
from shmd_protos.errors import Mismatch, OutOfMemory
from shmd_protos.locks import pid_of
from shmd_protos.units import format_duration, format_size
from shmd_protos.v1 import shmd_pb2 as pb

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
        "client.remove() or `shmd rm`."
    )


def out_of_memory(pool: Pool, user: User, name: str, size: int, now: float) -> OutOfMemory:
    if pool.quota is not None and pool.over_quota(user.uid, size) > 0:
        where, limit, used = f'your quota in pool "{pool.name}"', pool.quota, pool.used_by[user.uid]
        setting = "quota"
    else:
        where, limit, used = f'pool "{pool.name}"', pool.capacity, pool.used
        setting = "capacity"
    free = max(limit - used, 0)
    message = f"{where} has {format_size(free)} of {format_size(limit)} free. "
    if setting == "capacity" and used > pool.used_by[user.uid]:
        share = format_size(int(fair_share(limit, pool.used_by, user.uid)))
        message += f"What other users keep is safe up to a fair share of {share} each. "
    if largest := _largest(pool, user, now):
        message += f"Your largest: {largest}. Free one with `shmd rm`, or raise"
    else:
        message += "None of it is yours. Raise"
    return errors.out_of_memory(
        name and f'"{name}"', size, free, f"{message} the pool's {setting}."
    )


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
        + (f"Your largest: {largest}. " if largest else "")
        + "`shmd doctor` lists the processes, and torch.cuda.empty_cache() frees torch's reserve."
    )
    return errors.out_of_memory(name and f'"{name}"', size, free, shortage)


def _largest(pool: Pool, user: User, now: float, but: Segment | None = None) -> str:
    own = (s for s in user.segments.values() if s.pool is pool and not s.condemned and s is not but)
    largest = heapq.nlargest(3, own, key=lambda segment: segment.size)
    return ", ".join(f"{title(s)} {format_size(s.size)} ({_why_alive(s, now)})" for s in largest)


def absence(user: User, request: pb.AcquireRequest, now: float) -> str:
    """Why the request cannot be granted yet, with whatever may explain it."""
    name = request.name
    entry = user.names.get(name, {}).get(request.variant)
    if isinstance(entry, Claim):
        return f'"{name}" is still being filled by {entry.client.label}.'
    if entry is None:
        return missing(user, name, now)
    wanted = request.generation or f"above {request.after}"
    present = list(entry.generations)
    return f'"{name}" has no version {wanted}; it has {present[-20:] or "none yet"}.'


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


def _why_alive(segment: Segment, now: float) -> str:
    if segment.leases:
        first, more = min(segment.leases, key=pid_of), len(segment.leases) - 1
        return f"held by {segment.user.label(first)}" + (f" and {more} more" if more else "")
    if segment.keep == math.inf:
        return "kept forever"
    if segment.deadline() > now:
        marked = ", unevictable" if segment.unevictable else ""
        return f"kept for {format_duration(segment.deadline() - now)} more{marked}"
    return f"version {segment.generation}" if segment.parent else "in transit"
