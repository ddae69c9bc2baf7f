"""Counts and logs what happened, and who caused it."""

import asyncio
import logging
from collections import Counter

from shmd.daemon.registry import explain
from shmd.daemon.registry.state import Client, Effects, Reason, Segment
from shmd_protos import errors
from shmd_protos.units import format_size

log = logging.getLogger(__name__)

# A dying process's leases and its presence end in no fixed order, but within this long.
_VERDICT_SECONDS = 0.1
_MAX_REMEMBERED_CRASHES = 4096

RESULTS = {
    errors.Mismatch: "mismatch",
    errors.NotFound: "not_found",
    errors.Timeout: "timeout",
    errors.OutOfMemory: "out_of_memory",
}


class Events:
    def __init__(self) -> None:
        # Zeros, so that a rate over the first event of a kind is not missed.
        outcomes = ("created", "attached", "allocated", "refused", "cancelled", *RESULTS.values())
        self.acquires = Counter(dict.fromkeys(outcomes, 0))
        self.freed_bytes: Counter[tuple[str, Reason | None]] = Counter()
        self.crashes = 0
        self._crashed: dict[int, None] = {}

    def note(self, effects: Effects) -> None:
        for segment in effects.created:
            _log(segment, f"created by {segment.creator_label}")
        for segment, former_size in effects.cut.items():
            _log(segment, f"gave up {format_size(former_size - segment.size)}")
        undecided = []
        for segment in effects.freed:
            if segment.last_holder is None or segment.last_holder in self._crashed:
                self._count_freed(segment)
            else:
                undecided.append(segment)
        if undecided:
            asyncio.get_running_loop().call_later(_VERDICT_SECONDS, self._count_freed, *undecided)

    def client_ended(self, client: Client) -> None:
        if client.said_goodbye:
            log.debug("%s (uid %d) exited", client.label, client.user.uid)
            return
        log.warning("%s (uid %d) crashed: it ended without goodbye", client.label, client.user.uid)
        self.crashes += 1
        self._crashed[client.key] = None
        if len(self._crashed) > _MAX_REMEMBERED_CRASHES:
            del self._crashed[next(iter(self._crashed))]

    def _count_freed(self, *segments: Segment) -> None:
        for segment in segments:
            holder = segment.last_holder
            reason = "crash" if holder in self._crashed else segment.unnamed
            self.freed_bytes[segment.pool.name, reason] += segment.size
            who = "" if holder is None else f", last held by {segment.user.label(holder)}"
            _log(segment, f"freed ({reason}){who}")


def log_refusal(error: errors.ShmdError) -> None:
    full = isinstance(error, errors.OutOfMemory)
    log.log(logging.WARNING if full else logging.DEBUG, "%s", error)


def _log(segment: Segment, event: str) -> None:
    # Batches and versions come by the hundred a second.
    level = logging.INFO if segment.name and not segment.generation else logging.DEBUG
    if log.isEnabledFor(level):
        size, pool, uid = format_size(segment.size), segment.spec.pool, segment.user.uid
        log.log(level, "%s (%s on %s, uid %d) %s", explain.title(segment), size, pool, uid, event)
