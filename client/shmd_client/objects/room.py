"""Waits for the room that older copies are about to give up, as in a rollout."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from shmd_client.link.link import Link
from shmd_client.memory.mapping import SegmentMapping, mapped_ids
from shmd_client.memory.receiving import Prepare
from shmd_client.process import clock, greenlets
from shmd_client.process.clock import Deadline
from shmd_protos.errors import OutOfMemory, with_fields
from shmd_protos.names import WEIGHTS_PREFIX
from shmd_protos.units import format_duration, format_size
from shmd_protos.v1 import shmd_pb2 as pb

T = TypeVar("T")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25
# Room may also come from elsewhere. The daemon logs each refusal, so that is tried for less often.
_RETRY_SECONDS = 1.0


class _Rollout(NamedTuple):
    name: str
    deadline: Deadline
    # Whether to wait for copies that this very process holds.
    own: bool


_rollout = contextvars.ContextVar[_Rollout | None]("rollout", default=None)


@contextlib.contextmanager
def replacing(name: str, seconds: float, own: bool = True) -> Iterator[None]:
    """For so long, `wait_for` in the block may wait for the other copies of `name`."""
    token = _rollout.set(_Rollout(name, Deadline(seconds), own) if seconds else None)
    try:
        yield
    finally:
        _rollout.reset(token)


def wait_for(
    link: Link, like: pb.Spec, attempt: Callable[[], T], collect: Callable[[], object] = bool
) -> T:
    """Repeats `attempt` for as long as the room that it lacks may come from older copies.

    `collect` frees this process's garbage, which may be all that holds one.
    """
    older: dict[int, pb.Entry] | None = None
    while True:
        try:
            return attempt()
        except OutOfMemory as error:
            if not (rollout := _rollout.get()) or error.free is None:
                raise
            deadline = rollout.deadline
            if older is not None and sum(map(_size, older.values())) < max(error.lacking, 1):
                raise
            if older and deadline.expired:
                copies = " and ".join(map(_describe, older.values()))
                waited = f"Waited {format_duration(deadline.spent)} for {copies} to be let go"
                raise with_fields(OutOfMemory(f"{waited}. {error}"), **vars(error)) from None
        if older is None:
            collect()
        retry = Deadline(max(deadline.spent, _RETRY_SECONDS))
        while older and not (deadline.expired or retry.expired):
            pause = min(max(deadline.spent / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            greenlets.sleep(min(clock.real(pause), deadline.left))
            if _older(link, like).keys() != older.keys():
                break
        # Listed before the attempt, or a copy that went just after a refusal would not count.
        older = _older(link, like)


def largest_older(link: Link, like: pb.Spec) -> int:
    """The size of the largest copy that `wait_for` would wait for, or 0."""
    return max(map(_size, _older(link, like).values()), default=0)


def ending_the_wait(prepare: Prepare) -> Prepare:
    """A `prepare` uses up its source, so it cannot be repeated. Each of its steps may wait."""

    def wrapper(mapping: SegmentMapping, descriptor: int) -> None:
        try:
            prepare(mapping, descriptor)
        except OutOfMemory:
            _rollout.set(None)
            raise

    return wrapper


def _older(link: Link, like: pb.Spec) -> dict[int, pb.Entry]:
    """By id, the copies of the name that only their holders keep from being freed or evicted."""
    if not (rollout := _rollout.get()):
        return {}
    family, ignored = _family(rollout.name), set() if rollout.own else mapped_ids()
    return {
        entry.segment.id: entry
        for entry in link.entries(family)
        if _family(entry.segment.name) == family
        and (entry.segment.spec.kind, entry.segment.spec.pool) == (like.kind, like.pool)
        and (entry.state == "held" or entry.tickets)
        and (entry.removed or not (entry.keep == math.inf or entry.unevictable or entry.parent))
        and entry.segment.id not in ignored
    }


def _family(name: str) -> str:
    """Weights are named by their files, so the version before these may have any such name."""
    return WEIGHTS_PREFIX if name.startswith(WEIGHTS_PREFIX) else name


def _size(entry: pb.Entry) -> int:
    return entry.segment.charged or entry.segment.size


def _describe(entry: pb.Entry) -> str:
    version = entry.segment.generation or entry.variant
    which = f"version {version}" if version else "an older copy"
    holders = entry.holder_labels or [f"pid {pid}" for pid in entry.holders[:8]]
    where = f"held by {', '.join(holders)}" if holders else "in transit"
    return f'{which} of "{entry.segment.name}" ({format_size(_size(entry))}, {where})'
