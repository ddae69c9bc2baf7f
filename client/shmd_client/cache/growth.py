"""Gives a cache its memory, a piece at a time: room in the pool first, and then pages."""

import contextlib
import mmap
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from shmd_client import native, process
from shmd_client.link.link import ignore_reply
from shmd_client.link.sockets import Descriptor
from shmd_client.memory import backing
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.memory.sizes import HUGE_PAGE
from shmd_client.pickling.cache_values import Encoded
from shmd_client.process import threads
from shmd_client.sync import cooperative
from shmd_protos.errors import NotFound, OutOfMemory, ShmdError
from shmd_protos.system import headroom
from shmd_protos.units import format_size
from shmd_protos.v1 import descriptors_pb2 as wire

if TYPE_CHECKING:
    from shmd_client.native._core import CacheTable

# Words of the header: the token of the thread whose turn it is to grow, and its wake-up word.
_TURN, _WAKEUP = 0, 8

# A piece is 1/64 of what the cache has already, within these bounds.
_SMALLEST_PIECE, _LARGEST_PIECE = HUGE_PAGE, 16 * HUGE_PAGE
# How long a process waits for its turn: a fixed part, and one for a value like its own.
_TURN_SECONDS, _BYTES_PER_SECOND = 0.1, 200e6
# A cache takes whatever it can get, and the job would be killed at its next batch. So it leaves
# free a tenth of a cgroup's limit, or of the machine, up to this much.
_MOST_LEFT_FREE = 4 << 30
# After a refusal, which the daemon logs, or a wait for a daemon that is not there.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 60.0


class Growth:
    """One process's means of storing into a cache."""

    def __init__(self, mapping: SegmentMapping, table: "CacheTable") -> None:
        self._mapping, self._table = mapping, table
        self._limit = mapping.segment.spec.nbytes // mmap.PAGESIZE * mmap.PAGESIZE
        # Until `_retry_at`, this process does not ask to grow as far as `_refused`.
        self._refused, self._retry_at, self._pause, self._reason = 0, 0.0, 0.0, ""

    def store(self, key: object, value: Encoded) -> str:
        """Returns why the value was not stored, or "" if the key now has one."""
        kind, size, parts, _ = value
        if not (end := self._table.put(key, kind, size, parts)):
            return ""
        if reason := self._obstacle(end):
            return reason
        with self._turn(_TURN_SECONDS + (end - self._backed) / _BYTES_PER_SECOND):
            while end := self._table.put(key, kind, size, parts):
                if reason := self._obstacle(end) or self._try_growing(end):
                    return reason
        return ""

    @property
    def _backed(self) -> int:
        return self._table.extend(0)

    def _obstacle(self, end: int) -> str:
        if end > self._limit:
            capacity = format_size(self._mapping.segment.spec.nbytes)
            return f"its capacity of {capacity} is too full for it. Raise that to keep more."
        paused = end >= self._refused and time.monotonic() < self._retry_at
        return self._reason if paused else ""

    @contextlib.contextmanager
    def _turn(self, seconds: float) -> Iterator[None]:
        """Waits for others to finish growing, but only for so long: one may be stopped or dead.

        Nothing depends on it but thrift. Processes that back the same range at once spoil each
        other's huge pages, and those that store the same large value would each take room for it.
        """
        core, word = native.core, self._mapping.address + _TURN
        wakeup = self._mapping.address + _WAKEUP
        token = hash((process.pid, threads.caller())) % (1 << 56) + 1
        deadline = time.monotonic() + seconds
        if core.load(word) == token:
            # A signal handler or a finalizer, and what it interrupted cannot go on meanwhile.
            yield
            return
        try:
            while not core.replace(word, 0, token):
                left = deadline - time.monotonic()
                if left <= 0:
                    core.store(word, token)
                    break
                if theirs := core.load(word):
                    cooperative.wait_while(word, theirs, wakeup, left, lambda: None)
            yield
        finally:
            core.replace(word, token, 0)
            core.notify(wakeup)

    def _try_growing(self, end: int) -> str:
        """Returns why it could not, or ""."""
        start, began = self._backed, time.monotonic()
        if end <= start:
            return ""
        stop = max(end, start + min(start // 64, _LARGEST_PIECE))
        stop = min(stop + -stop % _SMALLEST_PIECE, self._limit)
        try:
            self._grow(start - start % HUGE_PAGE, stop)
        except ShmdError as error:
            now = time.monotonic()
            self._pause = max(2 * self._pause, 10 * (now - began), _SHORTEST_PAUSE)
            self._retry_at = now + min(self._pause, _LONGEST_PAUSE)
            # A smaller value may still find room where this one did not.
            self._refused = end if isinstance(error, OutOfMemory) else 0
            self._reason = _explain(error)
            return self._reason
        self._pause = 0.0
        return ""

    def _grow(self, start: int, stop: int) -> None:
        """Each step is harmless to repeat, so another process can take over after any of them."""
        link, segment = self._mapping.link, self._mapping.segment
        _check_spare_memory(stop - start)
        # A daemon before 0.3.0 has charged the whole capacity already.
        if segment.HasField("charged"):
            grow = wire.Grow(segment=segment.id, charged=stop)
            link.exchange(wire.DescriptorRequest(grow=grow), ignore_reply)
        redeem = wire.DescriptorRequest(redeem=wire.Redeem(segment=segment.id))
        file = link.exchange(redeem, lambda _, descriptors: Descriptor(descriptors[0]))
        with contextlib.closing(file):
            backing.back(link, file.number, self._mapping.address, stop, segment.name, start)
        self._table.extend(stop)


def _check_spare_memory(size: int) -> None:
    try:
        levels = headroom.measure()
    except TimeoutError:
        raise  # from the caller's alarm
    except OSError as error:
        raise OutOfMemory(f"it cannot tell how much memory is free: {error}") from None
    for level in levels:
        spare = min(level.limit // 10, _MOST_LEFT_FREE)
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
