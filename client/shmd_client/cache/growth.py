"""Gives a cache its memory, a piece at a time: room in the pool first, and then pages."""

import contextlib
import functools
import mmap
import os
from collections.abc import Iterator
from typing import Any

from shmd_client import native, process
from shmd_client.cache import layout
from shmd_client.link.presence import Presence
from shmd_client.memory import backing, receiving, waits
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.memory.reservations import left_by_caches
from shmd_client.memory.sizes import HUGE_PAGE, round_up
from shmd_client.pickling.values import Encoded
from shmd_client.process import threads
from shmd_client.process.clock import Deadline
from shmd_client.process.interrupts import ignoring_os_errors
from shmd_protos.errors import NotFound, OutOfMemory, ShmdError
from shmd_protos.names import BOUNDS_EPOCH
from shmd_protos.system import headroom
from shmd_protos.units import format_size

# A piece is 1/64 of what the cache has already, in whole huge pages, and at most this.
_LARGEST_PIECE = 16 * HUGE_PAGE
# How long a process waits for its turn: a fixed part, and one for a value like its own.
_TURN_SECONDS, _BYTES_PER_SECOND = 0.1, 200e6
# Pauses after a refusal double up to the second. One after a long wait may reach the third.
_SHORTEST_PAUSE, _USUAL_PAUSE, _LONGEST_PAUSE = 0.01, 1.0, 60.0
# What `put` says when other writers are in the way.
_BUSY = 1
# Stands for a writer that no daemon knows, and whose death therefore cannot be seen.
_UNKNOWN = (1 << 64) - 1
# One that has yet to reach the daemon shows this bit, its pid namespace and its pid, not its key.
_BY_PID, _PIDS = 1 << 63, 1 << 22


class Growth:
    """Stores this process's values in a cache, and grows the cache when they do not fit."""

    def __init__(self, mapping: SegmentMapping, table: native.core.CacheTable) -> None:
        self._mapping, self._table = mapping, table
        self._limit = mapping.segment.spec.nbytes // mmap.PAGESIZE * mmap.PAGESIZE
        # Until `_pause` has expired, this process does not ask to grow as far as `_refused`.
        self._pause, self._refused, self._reason = Deadline(0), 0, ""
        self._next_search = Deadline(0)

    def store(self, key: object, value: Encoded, note: bytes) -> str:
        """Returns why there is no room for the value, or ""."""
        kind, parts, _ = value
        put = functools.partial(self._put, key, kind, [*parts, note])
        if not (end := put()):
            return ""
        if reason := self._obstacle(end):
            return reason
        with self._turn(_TURN_SECONDS + (end - self._bounds()[1]) / _BYTES_PER_SECOND):
            while end := put():
                if reason := self._obstacle(end) or self._try_growing(end):
                    return reason
        return ""

    def _put(self, key: object, kind: int, parts: list[Any]) -> int:
        """How far the cache must grow first, or 0. It gives up if other writers are in the way."""
        presence = self._mapping.link.presence_if_prompt()
        if not presence:
            end = self._table.put(key, kind, parts, _pid_namespace() | process.pid)
        elif presence.daemon_id != self._mapping.daemon_id or not presence.sees_locks:
            end = self._table.put(key, kind, parts, _UNKNOWN)
        elif (end := self._table.put(key, kind, parts, presence.key)) == _BUSY:
            self._forget_dead_writers(presence)
            end = self._table.put(key, kind, parts, presence.key)
        return 0 if end == _BUSY else end

    def _forget_dead_writers(self, presence: Presence) -> None:
        if self._next_search.expired:
            self._next_search = Deadline(_SHORTEST_PAUSE)
            for offset in layout.writer_words(self._mapping.segment.spec.nbytes):
                writer = native.core.load(word := self._mapping.address + offset)
                if writer and _is_dead(writer, presence):
                    native.core.replace(word, writer, 0)

    def _bounds(self) -> tuple[int, int]:
        """The epoch, and where the usable memory ends."""
        return divmod(native.core.load(self._mapping.address + layout.BOUNDS), BOUNDS_EPOCH)

    def _extend(self, epoch: int, end: int) -> None:
        """Not after a cut, which may have taken those pages."""
        word, first = self._mapping.address + layout.BOUNDS, epoch * BOUNDS_EPOCH
        while first <= (seen := native.core.load(word)) < first + end:
            native.core.replace(word, seen, first + end)

    def _obstacle(self, end: int) -> str:
        if end > self._limit:
            capacity = format_size(self._mapping.segment.spec.nbytes)
            return f"its capacity of {capacity} is too full for it. Raise that to keep more."
        return self._reason if end >= self._refused and not self._pause.expired else ""

    @contextlib.contextmanager
    def _turn(self, seconds: float) -> Iterator[None]:
        """Waits for others to finish growing, but only for so long: one may be stopped or dead.

        The cache is correct without turns, which only save memory. Processes that back the same
        range at once spoil each other's huge pages, and those that store the same large value
        would each take room for it.
        """
        core, deadline = native.core, Deadline(seconds)
        word, wakeup = self._mapping.address + layout.TURN, self._mapping.address + layout.WAKEUP
        token = hash((process.pid, threads.caller())) % (1 << 56) + 1
        if core.load(word) == token:
            # A signal handler or a finalizer has interrupted this thread's turn, and shares it.
            yield
            return
        try:
            while not core.replace(word, 0, token):
                if deadline.expired:
                    core.store(word, token)
                    break
                if theirs := core.load(word):
                    waits.wait_while(word, theirs, wakeup, deadline.left)
            yield
        finally:
            core.replace(word, token, 0)
            core.notify(wakeup)

    def _try_growing(self, end: int) -> str:
        """Returns why it could not, or ""."""
        (epoch, start), attempt = self._bounds(), Deadline(0)
        if end <= start or epoch % 2:
            return ""
        stop = max(end, start + min(start // 64, _LARGEST_PIECE))
        stop = min(round_up(stop, HUGE_PAGE), self._limit)
        try:
            self._grow(start - start % HUGE_PAGE, stop)
        except ShmdError as error:
            doubled = min(2 * self._pause.seconds, _USUAL_PAUSE)
            seconds = max(doubled, 10 * attempt.spent, _SHORTEST_PAUSE)
            self._pause, self._reason = Deadline(min(seconds, _LONGEST_PAUSE)), _explain(error)
            # A smaller value may still find room where this one did not.
            self._refused = end if isinstance(error, OutOfMemory) else 0
            return self._reason
        self._extend(epoch, stop)
        # A pause that still runs is for a larger value, and goes on.
        if self._pause.expired:
            self._pause = Deadline(0)
        return ""

    def _grow(self, start: int, stop: int) -> None:
        """Each step is harmless to repeat, so another process can take over after any of them."""
        link, segment = self._mapping.link, self._mapping.segment
        _check_spare_memory(stop - start)
        link.grow(segment.id, stop, receiving.cgroups_for(segment.spec))
        with contextlib.closing(link.file_of(segment.id)) as file:
            backing.back(link, file.number, self._mapping.address, stop, segment.name, start, True)


def _pid_namespace() -> int:
    with ignoring_os_errors():
        return _BY_PID | os.stat("/proc/self/ns/pid").st_ino * _PIDS
    return _UNKNOWN


def _is_dead(writer: int, presence: Presence) -> bool:
    if writer < _BY_PID:
        return not presence.is_alive(writer)
    if writer != _UNKNOWN and writer - writer % _PIDS == _pid_namespace():
        try:
            os.kill(writer % _PIDS, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False


def _check_spare_memory(size: int) -> None:
    try:
        levels = headroom.measure()
    except TimeoutError:
        raise  # from the caller's alarm
    except OSError as error:
        raise OutOfMemory(f"it cannot tell how much memory is free: {error}") from None
    for level in levels:
        spare = left_by_caches(level)
        if level.free < size + spare:
            raise OutOfMemory(
                f"{level.where} has {format_size(level.free)} of {format_size(level.limit)} free, "
                f"and a cache leaves the last {format_size(spare)} to others. Free some memory, or "
                "raise the job's limit."
            )


def _explain(error: ShmdError) -> str:
    if isinstance(error, NotFound):
        return "its daemon has been replaced. client.cache() now opens a new one, which can grow."
    return (isinstance(error, OutOfMemory) and error.shortage) or str(error)
