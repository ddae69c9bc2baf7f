"""Keeps the processes of a job from all counting on the same free memory.

Past a cgroup's limit the kernel kills a process instead of failing its allocation, so a creator
first checks the headroom. It announces what it is about to take, and only then adds up everybody's
announcements: of two that race, at least one sees the other.

An announcement is a lock on the user's presence file, so it ends with its process, and no other
user can forge one. Its offset says which cgroup it is for, and its length how much.

Sample caches take all the memory that they can get, so they are asked for it back first.
"""

import contextlib
import fcntl
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping

from shmd_client.link.link import Link
from shmd_client.process import greenlets
from shmd_client.process.clock import Deadline
from shmd_protos import locks
from shmd_protos.errors import ShmdError, out_of_memory
from shmd_protos.system import headroom
from shmd_protos.units import format_size

# Left for the process itself, which the kernel would otherwise kill at its next allocation.
_MARGIN = 16 << 20
# A job would be killed at its next batch, so caches leave a tenth of a limit free, up to this much.
_MOST_LEFT_BY_CACHES = 4 << 30
# What a process has just let go of may take the daemon a moment to free.
_FREEING_SECONDS = 0.3
# What others are in the middle of taking is counted twice, and they may yet give up.
_SETTLING_SECONDS = 5.0

# Past the keys, the file's offsets are a slot for each reservation, and in each a row per cgroup.
_UNIT = 256 << 10
_ROW = 1 << 24
_ROWS = 1 << 14
_SLOT = _ROW * _ROWS
_SLOTS = (1 << 24) - 1

# The module's own generator is the user's, and every rank may have given it the same seed.
_random = random.SystemRandom()


@contextlib.contextmanager
def reserve(link: Link, nbytes: int, size: int, what: str) -> Iterator[None]:
    """Set `nbytes` aside for the block, or raise OutOfMemory: `what` needs `size` bytes."""
    with contextlib.closing(Reservation(link, what)) as room:
        room.set_aside(nbytes, size)
        yield


class Reservation:
    """Room for `what`, which errors name. It costs nothing until `set_aside`. Close it.

    One that is `for_cache` takes nothing from caches, nor from the pages that loaders recycle.
    """

    def __init__(self, link: Link, what: str = "", for_cache: bool = False) -> None:
        self._link, self.what, self._for_cache = link, what, for_cache
        self._file: int | None = None
        self._units = 0

    def set_aside(self, nbytes: int, size: int, freed: Mapping[int, int] = {}) -> None:
        """Make it `nbytes`, which is what remains to be taken of `size`, or raise OutOfMemory.

        `freed` is what each cgroup will get back before any of that is taken.
        """
        waiting, is_new = Deadline(math.inf), not self._units
        while True:
            self._announce(nbytes)
            if self._fits(nbytes, size, freed, waiting.spent):
                return
            if is_new:
                # Or those that cannot have their memory would stand in the way of those that can.
                self.close()
            self._pause()
            while is_new and not self._fits(nbytes, size, freed, waiting.spent):
                self._pause()

    def close(self) -> None:
        if self._file is not None:
            locks.set_process_lock(self._file, fcntl.F_UNLCK, self._slot, _SLOT)
        self._units = 0

    def _announce(self, nbytes: int) -> None:
        # A daemon that replaces a lost one has a new file, and newcomers look only there.
        self._link.notice_replacement()
        if (file := self._link.presence.file) != self._file:
            self.close()
            self._slot = locks.END_OF_KEYS + _random.randrange(_SLOTS) * _SLOT
            self._rows = {0, *map(_row, headroom.cgroup_ids())}
            self._file = file
        units = min(-(-nbytes // _UNIT), _ROW - 1)
        for row in self._rows:
            start = self._slot + row * _ROW
            if units > self._units:
                locks.set_process_lock(file, fcntl.F_RDLCK, start, units)
            elif units < self._units:
                locks.set_process_lock(file, fcntl.F_UNLCK, start + units, _ROW - units)
        self._units = units

    def _others(self) -> Counter[int]:
        """The bytes that are announced in each row."""
        total: Counter[int] = Counter()
        if self._file is not None and self._link.presence.sees_locks:
            everyone = locks.END_OF_KEYS, locks.END_OF_KEYS + _SLOTS * _SLOT
            for start, end in locks.locked_spans(self._file, *everyone):
                if start // _SLOT != self._slot // _SLOT:
                    total[start // _ROW % _ROWS] += (end - start) * _UNIT
        return total

    def _measure(
        self, nbytes: int, size: int, freed: Mapping[int, int]
    ) -> list[tuple[headroom.Headroom, int]]:
        """Each limit and what others are taking under it, once caches have given way."""
        while True:
            # In this order: memory that is taken in between counts twice, rather than not at all.
            others = self._others()
            levels = [(level, others[_row(level.id)]) for level in headroom.measure()]
            if self._for_cache or any(size > level.limit for level, _ in levels):
                return levels
            left = ((level, taking, freed.get(level.id, 0)) for level, taking in levels)
            if not any(self._shrink_caches(nbytes, *figures) for figures in left):
                return levels

    def _shrink_caches(
        self, nbytes: int, level: headroom.Headroom, taking: int, freed: int
    ) -> bool:
        """Once half of what they had left free would be gone, they make that whole again."""
        left, goal = level.free + freed - nbytes - _MARGIN, left_by_caches(level)
        if left - taking >= goal // 2:
            return False
        # No more than for itself at a time, since all who are short ask at once.
        wanted = min(goal - left + taking, max(nbytes, _MARGIN))
        with contextlib.suppress(ShmdError):
            return self._link.shrink(level.id, wanted, max(-left, 0))
        return False

    def _fits(self, nbytes: int, size: int, freed: Mapping[int, int], waited: float) -> bool:
        """Raises once there is no more point in waiting."""
        fits = True
        for level, taking in self._measure(nbytes, size, freed):
            spare = level.free + freed.get(level.id, 0) - nbytes - _MARGIN
            if spare >= taking:
                continue
            fits, patience = False, _SETTLING_SECONDS if spare >= 0 else _FREEING_SECONDS
            if self._for_cache or size > level.limit or waited > patience:
                promised = f" and {format_size(taking)} that others are taking" if taking else ""
                shortage = (
                    f"{level.where} has {format_size(level.free)} of {format_size(level.limit)} "
                    f"free, less {format_size(_MARGIN)} for the process itself{promised}. Pages "
                    "are charged to the job that creates them: free some, or raise its memory "
                    "limit."
                )
                raise out_of_memory(self.what, size, max(level.free - taking, 0), shortage, -spare)
        return fits

    def _pause(self) -> None:
        # Cached pages are still charged to their job. Room may also come without the daemon's help.
        with contextlib.suppress(ShmdError):
            self._link.trim()
        # The pause is random so that, of two that stood in each other's way, one goes first.
        greenlets.sleep(_random.uniform(0.005, 0.035))


def left_by_caches(level: headroom.Headroom) -> int:
    return min(level.limit // 10, _MOST_LEFT_BY_CACHES)


def _row(cgroup_id: int) -> int:
    """0 is the machine's. Two cgroups that share a row merely count each other's announcements."""
    return cgroup_id and 1 + cgroup_id % (_ROWS - 1)
