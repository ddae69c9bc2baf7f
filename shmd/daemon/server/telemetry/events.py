"""Counts and logs what happened, and who caused it."""

import asyncio
import logging
from collections import Counter

from shmd.daemon.registry import explain
from shmd.daemon.registry.state import Client, Freed, Reason, Segment
from shmd_protos import errors
from shmd_protos.locks import pid_of
from shmd_protos.units import format_size

log = logging.getLogger(__name__)

# A dying process's leases and its presence end in no fixed order, but within this long.
_VERDICT_SECONDS = 0.1
_MAX_REMEMBERED_CRASHES = 4096

_RESULTS = {
    errors.Mismatch: "mismatch",
    errors.NotFound: "not_found",
    errors.Timeout: "timeout",
    errors.OutOfMemory: "out_of_memory",
}


class Events:
    def __init__(self) -> None:
        # Zeros, so that a rate over the first event of a kind is not missed.
        outcomes = ("created", "attached", "allocated", "refused", "cancelled", *_RESULTS.values())
        self.acquires = Counter(dict.fromkeys(outcomes, 0))
        self.freed_bytes: Counter[tuple[str, Reason]] = Counter()
        self.crashes = 0
        self._crashed: dict[int, None] = {}
        self._undecided: list[Freed] = []

    @staticmethod
    def result_of(error: errors.ShmdError) -> str:
        return _RESULTS.get(type(error), "refused")

    def created(self, segment: Segment) -> None:
        _log(segment, f"created by pid {segment.creator_pid}")

    def client_ended(self, client: Client) -> None:
        if client.said_goodbye:
            log.debug("pid %d (uid %d) exited", client.pid, client.user.uid)
            return
        log.warning(
            "pid %d (uid %d) crashed: it ended without goodbye", client.pid, client.user.uid
        )
        self.crashes += 1
        self._crashed[client.key] = None
        if len(self._crashed) > _MAX_REMEMBERED_CRASHES:
            del self._crashed[next(iter(self._crashed))]

    def freed(self, freed: Freed) -> None:
        if freed.last_holder is None or freed.last_holder in self._crashed:
            self._count_freed(freed)
            return
        if not self._undecided:
            asyncio.get_running_loop().call_later(_VERDICT_SECONDS, self._close_batch)
        self._undecided.append(freed)

    def _close_batch(self) -> None:
        batch, self._undecided = self._undecided, []
        asyncio.get_running_loop().call_later(_VERDICT_SECONDS, self._count_freed, *batch)

    def _count_freed(self, *batch: Freed) -> None:
        for freed in batch:
            reason, holder = freed.reason, freed.last_holder
            if holder in self._crashed:
                reason = "crash"
            self.freed_bytes[freed.segment.spec.pool, reason] += freed.segment.size
            who = "" if holder is None else f", last held by pid {pid_of(holder)}"
            _log(freed.segment, f"freed ({reason}){who}")


def log_refusal(error: errors.ShmdError) -> None:
    full = isinstance(error, errors.OutOfMemory)
    log.log(logging.WARNING if full else logging.DEBUG, "%s", error)


def _log(segment: Segment, event: str) -> None:
    # Batches and versions come by the hundred a second.
    level = logging.INFO if segment.name and not segment.generation else logging.DEBUG
    if log.isEnabledFor(level):
        size, pool, uid = format_size(segment.size), segment.spec.pool, segment.user.uid
        log.log(level, "%s (%s on %s, uid %d) %s", explain.title(segment), size, pool, uid, event)
