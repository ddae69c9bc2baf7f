"""Maps a CPU segment."""

import contextlib
import ctypes
import functools
import mmap
import os
import re
import resource
import weakref
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from shmd_client.link.link import Link
from shmd_client.memory.backing import in_stages
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.memory.reservations import Reservation
from shmd_client.process import libc
from shmd_protos.advice import SEE_DOCTOR
from shmd_protos.errors import Mismatch, PermissionDenied, ShmdError, with_remedy
from shmd_protos.v1 import shmd_pb2 as pb

# One page past the file's end. A failed resize_ leaves a tensor with its larger shape, and a write
# that then overruns should fault rather than land in whichever segment is mapped next.
_GUARD = mmap.PAGESIZE
# The driver refuses to pin 512 GiB in one call. A copy may not span two pieces, so they are large.
PIECE = 511 << 30
# In an entry of /proc/PID/pagemap.
_PRESENT, _SWAPPED, _FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
_PAGES_AT_ONCE = 1 << 18
# An entry of /proc/PID/smaps: its addresses, and the KiB of its own pages in memory and in swap.
_AREA = re.compile(rb"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?\nAnonymous: +(\d+).*?\nSwap: +(\d+)")


class CpuMapping(SegmentMapping):
    pinned = False

    def __init__(self, link: Link, segment: pb.Segment, readonly: bool, descriptor: int) -> None:
        super().__init__(link, segment, readonly)
        self._length = segment.size + _GUARD
        # torch has no read-only tensors, so a reader's writes must go somewhere: to private pages.
        flags = mmap.MAP_PRIVATE | libc.MAP_NORESERVE if readonly else mmap.MAP_SHARED
        self._region = self._map_file(descriptor, self._length, flags)
        self.address = self._region.address

    def hold_lease(self, descriptor: int) -> None:
        """For a public copy, whose lease is on another file than its memory."""
        self._lease = self._map_file(descriptor, mmap.PAGESIZE, mmap.MAP_PRIVATE)

    def unmap_with(self, unmap: Callable[[int, int], None]) -> None:
        """Have `unmap(address, length)` take the place of munmap, as pinned memory needs."""
        weakref.finalize(self, unmap, self.address, self._length).atexit = False
        self._region.detach()
        self.pinned = True

    @property
    def __array_interface__(self) -> dict[str, Any]:
        shape = (self.segment.size,)
        return {"version": 3, "typestr": "|u1", "shape": shape, "data": (self.address, False)}

    def whole(self) -> npt.NDArray[np.uint8]:
        return np.asarray(self)

    def array(self) -> npt.NDArray[Any]:
        """The whole segment, as its spec describes it."""
        spec = self.segment.spec
        if (dtype := numpy_dtype(spec.dtype)) is None:
            raise Mismatch(
                f'"{self.segment.name}" has dtype {spec.dtype}, which NumPy lacks. Use attach, '
                "which gives a torch tensor."
            )
        array: npt.NDArray[Any] = np.ndarray(tuple(spec.shape), dtype, self.whole())
        array.flags.writeable = not self.readonly
        return array

    def written(self, start: int, stop: int) -> int:
        """A write to a copy-on-write mapping replaces the file's page with an anonymous one."""
        if self.protected or not self.readonly:
            return 0
        try:
            return anonymous_bytes(start, stop)
        except PermissionDenied:  # as after setuid, which leaves smaps readable
            with contextlib.suppress(OSError):
                return _written_by_smaps(start, stop)
            raise

    def prepare(self, descriptor: int, room: Reservation) -> None:
        size = self.segment.charged or self.segment.size
        in_stages(room, descriptor, self.address, size)(size)


def numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        element: np.dtype[Any] = np.dtype(dtype)
        if dtype is not None and element.itemsize and not element.hasobject:
            return element
    return None


def is_in_a_file(address: int) -> bool:
    """Whether the byte is in a mapped file or in shared memory. True if there is no telling."""
    ctypes.string_at(address, 1)  # which brings its page in
    with contextlib.suppress(ShmdError), _open_pagemap() as pagemap:
        entry = os.pread(pagemap.fileno(), 8, 8 * (address // mmap.PAGESIZE))
        return bool(np.frombuffer(entry, np.uint64)[0] & _FILE)
    return True


def anonymous_bytes(start: int, stop: int) -> int:
    """How many between these addresses are in pages that this process has and no file has."""
    first, last = start // mmap.PAGESIZE, -(-stop // mmap.PAGESIZE)
    total = 0
    with _open_pagemap() as pagemap:
        for page in range(first, last, _PAGES_AT_ONCE):
            count = min(_PAGES_AT_ONCE, last - page)
            entries = np.frombuffer(os.pread(pagemap.fileno(), 8 * count, 8 * page), np.uint64)
            own = (entries & (_PRESENT | _SWAPPED) != 0) & (entries & _FILE == 0)
            starts = (np.flatnonzero(own) + page) * mmap.PAGESIZE
            total += int((np.minimum(starts + mmap.PAGESIZE, stop) - starts.clip(start)).sum())
    return total


def _written_by_smaps(start: int, stop: int) -> int:
    """Slower than the page map, and it counts the pages at both ends whole."""

    def within(areas: list[tuple[int, int, int]]) -> int:
        return sum(nbytes for low, high, nbytes in areas if low < stop and start < high)

    usage = resource.getrusage(resource.RUSAGE_SELF)
    if not within(_areas_after(os.getpid(), usage.ru_minflt + usage.ru_majflt)):
        return 0
    # smaps has one sum for an area, and this advice makes these pages an area of their own.
    first = start - start % mmap.PAGESIZE
    try:
        libc.madvise(first, stop - first, mmap.MADV_RANDOM)
        return min(within(_areas_with_own_pages()), stop - start)
    finally:
        libc.madvise(first, stop - first, mmap.MADV_NORMAL)


@functools.lru_cache(1)
def _areas_after(pid: int, faults: int) -> list[tuple[int, int, int]]:
    """A page becomes a process's own only through a fault, so the answer holds until the next."""
    return _areas_with_own_pages()


def _areas_with_own_pages() -> list[tuple[int, int, int]]:
    with open("/proc/self/smaps", "rb") as smaps:
        found = _AREA.findall(smaps.read())
    areas = ((int(a, 16), int(b, 16), (int(own) + int(out)) << 10) for a, b, own, out in found)
    return [area for area in areas if area[2]]


def _open_pagemap() -> BinaryIO:
    try:
        return open("/proc/self/pagemap", "rb", buffering=0)
    except (PermissionError, FileNotFoundError) as error:
        raise with_remedy(
            PermissionDenied if isinstance(error, PermissionError) else ShmdError,
            f"this process cannot read /proc/self/pagemap ({error.strerror}), so shmd cannot tell "
            "which pages of a read-only tensor it has written to",
            SEE_DOCTOR,
        ) from error
