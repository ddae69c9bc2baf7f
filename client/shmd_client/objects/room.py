"""Waits for the room that older copies are about to give up, as in a rollout."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from shmd_client.link.link import Link
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.memory.receiving import Prepare
from shmd_client.process import clock, greenlets
from shmd_client.process.clock import Deadline
from shmd_protos.errors import OutOfMemory, with_fields
from shmd_protos.names import CACHE_KIND, WEIGHTS_PREFIX
from shmd_protos.units import format_duration, format_size
from shmd_protos.v1 import shmd_pb2 as pb

T = TypeVar("T")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25
# Room may also come from elsewhere. The daemon logs each refusal, so that is tried for less often.
_RETRY_SECONDS = 1.0

_replacing = contextvars.ContextVar[tuple[str, Deadline] | None]("replacing", default=None)


@contextlib.contextmanager
def replacing(name: str, seconds: float) -> Iterator[None]:
    """For so long, `wait_for` in the block may wait for the other copies of `name`."""
    token = _replacing.set((name, Deadline(seconds)) if seconds else None)
    try:
        yield
    finally:
        _replacing.reset(token)


def for_request(request: pb.AcquireRequest) -> contextlib.AbstractContextManager[None]:
    """Only with a timeout of its own, as the older copy may be one that the caller never drops."""
    return replacing(request.name, request.wait if request.wait == request.wait_filling else 0)


def wait_for(
    link: Link, like: pb.Spec, attempt: Callable[[], T], collect: Callable[[], object] = bool
) -> T:
    """Repeats `attempt` for as long as the room that it lacks may come from older copies.

    `collect` frees this process's garbage, which may be all that holds one.
    """
    waiting, entries = Deadline(math.inf), None
    while True:
        try:
            return attempt()
        except OutOfMemory as error:
            if not (wanted := _replacing.get()) or error.needed is None or error.free is None:
                raise
            name, deadline = wanted
            older = _older(entries or (), name, like)
            if entries is not None:
                coming = _size(e for e in entries if e.segment.id in older or _gives_way(e))
                if not older or error.free + coming < error.needed:
                    raise
                if deadline.expired:
                    copies = " and ".join(map(_describe, older.values()))
                    waited = f"Waited {format_duration(waiting.spent)} for {copies} to be let go"
                    raise with_fields(OutOfMemory(f"{waited}. {error}"), **vars(error)) from None
        if entries is None:
            collect()
        retry = Deadline(max(waiting.spent, _RETRY_SECONDS))
        while older and not (deadline.expired or retry.expired):
            pause = min(max(waiting.spent / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            greenlets.sleep(min(clock.real(pause), deadline.left))
            if _older(link.entries(_family(name)), name, like).keys() != older.keys():
                break
        # Listed before the attempt, or a copy that went just after a refusal would not count.
        entries = [entry for entry in link.entries() if entry.segment.spec.pool == like.pool]


def ending_the_wait(prepare: Prepare) -> Prepare:
    """A `prepare` may use up its source, so the attempt that reaches it must be the last."""

    def wrapper(mapping: SegmentMapping, descriptor: int) -> None:
        _replacing.set(None)
        prepare(mapping, descriptor)

    return wrapper


def _older(entries: Iterable[pb.Entry], name: str, like: pb.Spec) -> dict[int, pb.Entry]:
    """By id, the copies of the name that only their holders keep from being freed or evicted."""
    return {
        entry.segment.id: entry
        for entry in entries
        if _family(entry.segment.name) == _family(name)
        and (entry.segment.spec.kind, entry.segment.spec.pool) == (like.kind, like.pool)
        and (entry.state == "held" or entry.tickets)
        and (entry.removed or not _stays(entry))
    }


def _family(name: str) -> str:
    """Weights are named by their files, so the version before these may have any such name."""
    return WEIGHTS_PREFIX if name.startswith(WEIGHTS_PREFIX) else name


def _stays(entry: pb.Entry) -> bool:
    return bool(entry.keep == math.inf or entry.unevictable or entry.parent)


def _gives_way(entry: pb.Entry) -> bool:
    idle = entry.HasField("expires") and not _stays(entry)
    return idle or entry.segment.spec.kind == CACHE_KIND


def _size(entries: Iterable[pb.Entry]) -> int:
    return sum(entry.segment.charged or entry.segment.size for entry in entries)


def _describe(entry: pb.Entry) -> str:
    version = entry.segment.generation or entry.variant
    which = f"version {version}" if version else "an older copy"
    holders = entry.holder_labels or [f"pid {pid}" for pid in entry.holders[:8]]
    where = f"held by {', '.join(holders)}" if holders else "in transit"
    return f'{which} of "{entry.segment.name}" ({format_size(_size([entry]))}, {where})'
