"""What a daemon has: its segments and pools."""

import contextlib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from shmd_client.link.link import Link
from shmd_protos.labels import creator_of
from shmd_protos.v1 import shmd_pb2 as pb


@dataclass(frozen=True)
class SegmentInfo:
    # The full name; empty for a segment that never had one.
    name: str
    kind: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    nbytes: int
    # "filling", "held", or "kept" when it has no holder.
    state: str
    holders: list[int]
    # Seconds until a timer frees it: infinite for keep="forever", None while no timer runs.
    expires: float | None
    id: int
    uid: int
    version: str | int
    keep: float
    tickets: int
    # The id of the segment that keeps this one, as a channel keeps its versions; else 0.
    parent: int
    # The name is free again, and this segment lives on only until its holders let go.
    removed: bool
    creator: int
    # For people. They tell processes apart also where the daemon sees pid 0 for them, and there
    # only the first few holders have one.
    creator_label: str = ""
    holder_labels: list[str] = field(default_factory=list)
    unevictable: bool = False
    # For a cache, the most that it may grow to. Its `nbytes` is what it has taken so far.
    capacity: int | None = None


@dataclass(frozen=True)
class PoolInfo:
    name: str
    device: str
    capacity: int
    used: int
    cached: int


def status(link: Link) -> pb.StatusReply:
    return link.status()


def pools(reply: pb.StatusReply) -> list[PoolInfo]:
    return [PoolInfo(p.name, p.device, p.capacity, p.used, p.cached) for p in reply.pools]


def entries(link: Link, prefix: str) -> Iterator[pb.Entry]:
    return link.entries(prefix)


def segments(link: Link, prefix: str) -> list[SegmentInfo]:
    return describe(link, list(entries(link, prefix)))


def has_our_pids(link: Link) -> bool:
    """In a container our /proc numbers processes differently from the daemon's."""
    return link.presence.pid == os.getpid()


def describe(link: Link, found: Collection[pb.Entry]) -> list[SegmentInfo]:
    held = {entry.inode for entry in found if entry.holders}
    mappers, unreadable = _mappers(held) if held and has_our_pids(link) else ({}, set())
    listed = []
    for entry in found:
        holders = mappers.get(entry.inode, set()) | unreadable.intersection(entry.holders)
        # Our /proc lacks the holders that the daemon cannot see either.
        listed.append(
            _info(entry, sorted(entry.holders if entry.holder_labels else holders or entry.holders))
        )
    return sorted(listed, key=lambda info: (not info.name, info.name, info.uid, info.id))


def _info(entry: pb.Entry, holders: list[int]) -> SegmentInfo:
    segment, spec = entry.segment, entry.segment.spec
    return SegmentInfo(
        name=segment.name,
        kind=spec.kind,
        shape=tuple(spec.shape),
        dtype=spec.dtype,
        device=spec.pool,
        nbytes=segment.charged or spec.nbytes,
        capacity=spec.nbytes if segment.charged else None,
        state=entry.state,
        holders=holders,
        expires=entry.expires if entry.HasField("expires") else None,
        id=segment.id,
        uid=entry.uid,
        version=segment.generation or entry.variant,
        keep=entry.keep,
        tickets=entry.tickets,
        parent=entry.parent,
        removed=entry.removed,
        creator=segment.creator_pid,
        creator_label=creator_of(segment),
        holder_labels=list(entry.holder_labels) or [f"pid {pid}" for pid in holders],
        unevictable=entry.unevictable,
    )


def _mappers(inodes: Collection[int]) -> tuple[dict[int, set[int]], set[int]]:
    """Who maps each file, and the live processes whose mappings we may not read.

    A lease names the process that took it, so a child that inherited one shows only here.
    """
    mappers: dict[int, set[int]] = {}
    unreadable = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            try:
                with open(f"/proc/{pid}/maps", "rb") as file:
                    lines = file.read().split(b" /memfd:shmd ")[:-1]
            except PermissionError:
                unreadable.add(pid)
                continue
            for line in lines:
                inode = line.rsplit(None, 1)[-1]
                if inode.isdigit() and int(inode) in inodes:
                    mappers.setdefault(int(inode), set()).add(pid)
    return mappers, unreadable
