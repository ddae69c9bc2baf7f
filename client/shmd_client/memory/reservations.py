"""Keeps the processes of a job from all counting on the same free memory.

Past a cgroup's limit the kernel kills a process instead of failing its allocation, so a creator
first checks the headroom. It announces what it is about to take, and only then adds up everybody's
announcements: of two that race, at least one sees the other.

An announcement is a lock on the user's presence file, so it ends with its process, and no other
user can forge one. Its offset says which cgroup it is for, and its length how much.
"""

import contextlib
import contextvars
import fcntl
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from shmd_client.link.link import Link, ignore_reply
from shmd_client.process import greenlets
from shmd_protos import locks
from shmd_protos.errors import ShmdError, out_of_memory
from shmd_protos.system import headroom
from shmd_protos.units import format_size
from shmd_protos.v1 import descriptors_pb2 as wire

# Left for the process itself, which the kernel would otherwise kill at its next allocation.
_MARGIN = 16 << 20
# What a process has just let go of may take the daemon a moment to free.
_FREEING_SECONDS = 0.3
# Others count twice what they are in the middle of taking, and they may yet give up.
_SETTLING_SECONDS = 5.0

# Past the keys, the file's offsets are a slot for each reservation, and in each a row per cgroup.
_UNIT = 256 << 10
_ROW = 1 << 24
_ROWS = 1 << 14
_SLOT = _ROW * _ROWS
_SLOTS = (1 << 24) - 1

# The module's own generator is the user's, and every rank may have given it the same seed.
_random = random.SystemRandom()
# What `reserve_ahead` has set aside for the next `reserve` of this thread or greenlet.
_ahead = contextvars.ContextVar["_Reservation | None"]("ahead", default=None)


@contextlib.contextmanager
def reserve(link: Link, nbytes: int, size: int, what: str) -> Iterator[Callable[[int], None]]:
    """Set `nbytes` aside for the block, or raise OutOfMemory about `what`, which has `size` bytes.

    Yields a function to call with what is still to be taken, which checks the headroom again.
    """
    if ahead := _ahead.get():
        _ahead.set(None)
    reservation = ahead or _Reservation(link, size, what)
    try:
        (reservation.renew if ahead else reservation.admit)(nbytes)
        yield reservation.renew
    finally:
        reservation.withdraw()


@contextlib.contextmanager
def reserve_ahead(link: Link, size: int, what: str, freed: Mapping[int, int]) -> Iterator[None]:
    """For a segment that does not exist yet. The first `reserve` in the block takes this over.

    `freed` is what each cgroup will have got back by then.
    """
    reservation = _Reservation(link, size, what)
    try:
        reservation.expected = freed
        reservation.admit(size)
        reservation.expected = {}
        _ahead.set(reservation)
        yield
    finally:
        _ahead.set(None)
        reservation.withdraw()


class _Reservation:
    def __init__(self, link: Link, size: int, what: str) -> None:
        self._link, self._size, self._what = link, size, what
        self._file = link.presence.file
        self._slot = locks.END_OF_KEYS + _random.randrange(_SLOTS) * _SLOT
        self._rows = {0, *map(_row, headroom.cgroup_ids())}
        self._announced = 0
        self.expected: Mapping[int, int] = {}

    def admit(self, nbytes: int) -> None:
        began = time.monotonic()
        self._announce(nbytes)
        while not self._fits(nbytes, began):
            # Or those that cannot have their memory would stand in the way of those that can.
            self.withdraw()
            self._pause()
            while not self._fits(nbytes, began):
                self._pause()
            self._announce(nbytes)

    def renew(self, nbytes: int) -> None:
        began = time.monotonic()
        self._announce(nbytes)
        while not self._fits(nbytes, began):
            self._pause()
            self._announce(nbytes)

    def withdraw(self) -> None:
        locks.set_process_lock(self._file, fcntl.F_UNLCK, self._slot, _SLOT)
        self._announced = 0

    def _announce(self, nbytes: int) -> None:
        # A daemon that replaces a lost one has a new file, and newcomers look only there.
        self._link.notice_replacement()
        if (file := self._link.presence.file) != self._file:
            self.withdraw()
            self._file = file
        units = min(-(-nbytes // _UNIT), _ROW - 1)
        for row in self._rows:
            start = self._slot + row * _ROW
            if units > self._announced:
                locks.set_process_lock(self._file, fcntl.F_RDLCK, start, units)
            elif units < self._announced:
                locks.set_process_lock(self._file, fcntl.F_UNLCK, start + units, _ROW - units)
        self._announced = units

    def _others(self) -> Counter[int]:
        """The bytes that are announced in each row."""
        total: Counter[int] = Counter()
        if not self._link.presence.sees_locks:
            return total
        everyone = locks.END_OF_KEYS, locks.END_OF_KEYS + _SLOTS * _SLOT
        for start, end in locks.locked_spans(self._file, *everyone):
            if start // _SLOT != self._slot // _SLOT:
                total[start // _ROW % _ROWS] += (end - start) * _UNIT
        return total

    def _fits(self, nbytes: int, began: float) -> bool:
        """Raises once there is no more point in waiting."""
        # In this order: memory that is taken in between counts twice, rather than not at all.
        others, levels = self._others(), headroom.measure()
        fits = True
        for level in levels:
            taking = others[_row(level.id)]
            spare = level.free + self.expected.get(level.id, 0) - nbytes - _MARGIN
            if spare >= taking:
                continue
            fits, patience = False, _SETTLING_SECONDS if spare >= 0 else _FREEING_SECONDS
            if self._size > level.limit or time.monotonic() > began + patience:
                promised = f" and {format_size(taking)} that others are taking" if taking else ""
                shortage = (
                    f"{level.where} has {format_size(level.free)} of {format_size(level.limit)} "
                    f"free, less {format_size(_MARGIN)} for the process itself{promised}. Pages "
                    "are charged to the job that creates them: free some, or raise its memory "
                    "limit."
                )
                raise out_of_memory(self._what, self._size, max(level.free - taking, 0), shortage)
        return fits

    def _pause(self) -> None:
        # Cached pages are still charged to their job. An older daemon refuses the call.
        with contextlib.suppress(ShmdError):
            self._link.exchange(wire.DescriptorRequest(trim=wire.Trim()), ignore_reply)
        # Of two that stood in each other's way, one is then first.
        greenlets.sleep(_random.uniform(0.005, 0.035))


def _row(cgroup_id: int) -> int:
    """0 is the machine's. Two cgroups that share a row merely count each other's announcements."""
    return cgroup_id and 1 + cgroup_id % (_ROWS - 1)
