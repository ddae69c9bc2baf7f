"""What a daemon has: its segments and pools."""

import functools
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from shmd_client.link import lock_table
from shmd_client.link.link import Link
from shmd_client.process.interrupts import ignoring_os_errors
from shmd_protos.labels import creator_of
from shmd_protos.v1 import shmd_pb2 as pb

_COMMAND_LENGTH = 200


@dataclass(frozen=True)
class SegmentInfo:
    """One segment, as `Client.list` gives it.

    name: The full name. It is empty for a segment that never had one.
    kind, shape, dtype, device, nbytes: What it holds. A cache's `nbytes` is what it has taken.
    state: "filling", "held", or "kept" when it has no holder.
    holders, creator: Pids, as the daemon sees them. They are 0 for a process that it cannot see.
    holder_labels, creator_label: Names for people, which tell such processes apart. Where any
        holder's pid is 0, only the first few holders have one.
    expires: Seconds until a timer frees it. It is infinite for keep="forever", and None while no
        timer runs.
    keep: The seconds for which it outlives its last holder.
    id, uid: The daemon's number for it, and its owner.
    version: The number of a channel's version, or a load's `version`, with any GPU after "@".
    tickets: How many references to it are on their way to other processes.
    parent: The id of the segment that keeps this one, as a channel keeps its versions, or 0.
    removed: Its name is free again, and it lives on only until its holders let go.
    unevictable: It is never freed to make room for another.
    capacity: For a cache, the most that it may grow to.
    holder_commands: Each holder's command line, cut to 200 characters. It is empty for a process
        that this one cannot see, and for another user's unless root asks.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    nbytes: int
    state: str
    holders: list[int]
    expires: float | None
    id: int
    uid: int
    version: str | int
    keep: float
    tickets: int
    parent: int
    removed: bool
    creator: int
    creator_label: str = ""
    holder_labels: list[str] = field(default_factory=list)
    unevictable: bool = False
    capacity: int | None = None
    holder_commands: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PoolInfo:
    """The memory that the daemon has on one device, as `Client.pools` gives it.

    `name` is "cpu" or a GPU's UUID, and `device` is "cpu" or "cuda:N", or the UUID of a GPU that
    this process cannot see. Of `capacity` bytes, segments take `used`, and `cached` are freed
    pages that are kept for reuse.
    """

    name: str
    device: str
    capacity: int
    used: int
    cached: int


def pools(reply: pb.StatusReply) -> list[PoolInfo]:
    return [PoolInfo(p.name, p.device, p.capacity, p.used, p.cached) for p in reply.pools]


def segments(link: Link, prefix: str) -> list[SegmentInfo]:
    return describe(link, list(link.entries(prefix)))


def has_our_pids(link: Link) -> bool:
    """In a container our /proc numbers processes differently from the daemon's."""
    return link.presence.pid == os.getpid()


def describe(link: Link, found: Collection[pb.Entry]) -> list[SegmentInfo]:
    held = {entry.inode for entry in found if entry.holders}
    visible = held and has_our_pids(link)
    mappers, unreadable = lock_table.mappers(link.presence.device, held) if visible else ({}, set())
    command_of = functools.cache(lambda pid: _command_of(pid) if visible else "")
    listed = []
    for entry in found:
        holders = mappers.get(entry.inode, set()) | unreadable.intersection(entry.holders)
        # Our /proc lacks the holders that the daemon cannot see either.
        complete = holders and not entry.holder_labels
        pids = sorted(holders if complete else entry.holders)
        listed.append(_info(entry, pids, list(map(command_of, pids))))
    return sorted(listed, key=lambda info: (not info.name, info.name, info.uid, info.id))


def _command_of(pid: int) -> str:
    """As `ps` has it, but without the program's folder."""
    with ignoring_os_errors():
        if os.geteuid() in (0, os.stat(f"/proc/{pid}").st_uid):
            with open(f"/proc/{pid}/cmdline", "rb") as file:
                words = re.sub(rb"^/[^ \0]*/", b"", file.read(8192)).rstrip(b"\0")
            text = words.replace(b"\0", b" ").decode(errors="backslashreplace")
            return text if len(text) <= _COMMAND_LENGTH else text[: _COMMAND_LENGTH - 3] + "..."
    return ""


def _info(entry: pb.Entry, holders: list[int], commands: list[str]) -> SegmentInfo:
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
        holder_commands=commands,
    )
