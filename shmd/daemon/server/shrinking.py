"""Takes the pages from segments that the registry has cut, whatever their holders are doing.

The header of the client's native/cache.c says why that is safe for the holders.
"""

import asyncio
import ctypes
import mmap
import os

from shmd.daemon.registry.state import Segment
from shmd.daemon.server.leases import libc
from shmd_protos.names import BOUNDS_EPOCH

# About 10 ms of work if the pages are small.
_SLICE = 64 << 20
_SWEEP_SECONDS = 1.0
_PUNCH_HOLE_AND_KEEP_SIZE = 3


class Shrinker:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # A holder that was in the middle of a copy may fault pages back in, however much later.
        self._swept: set[Segment] = set()
        # Those that have pages past their charge, and the offset below which to go on.
        self._unfinished: dict[Segment, int] = {}
        self._slice: asyncio.Handle | None = None
        self._sweep: asyncio.Handle | None = None

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def punch(self, segment: Segment, former_size: int) -> None:
        """Frees all past the segment's charge, now and from now on. `announce` must come first."""
        self._swept.add(segment)
        self._sweep = self._sweep or self._loop.call_later(_SWEEP_SECONDS, self._sweep_all)
        self._unfinished[segment] = max(former_size, self._unfinished.get(segment, 0))
        if not self._slice:
            self._work()

    def forget(self, segment: Segment) -> None:
        """Before its file is closed."""
        self._swept.discard(segment)
        self._unfinished.pop(segment, None)

    def _work(self) -> None:
        if self._unfinished:
            segment, stop = self._unfinished.popitem()
            # By its charge as it is now, since it may have grown again.
            start = max(stop - _SLICE, segment.size)
            span = ctypes.c_int64(start), ctypes.c_int64(segment.length - start)
            libc.fallocate(segment.files[0], _PUNCH_HOLE_AND_KEEP_SIZE, *span)
            if start > segment.size:
                self._unfinished[segment] = start
        self._slice = self._loop.call_soon(self._work) if self._unfinished else None

    def _sweep_all(self) -> None:
        for segment in self._swept:
            if (backed := os.fstat(segment.files[0]).st_blocks * 512) > segment.size:
                self.punch(segment, backed)
        self._sweep = (
            self._loop.call_later(_SWEEP_SECONDS, self._sweep_all) if self._swept else None
        )


def announce(segment: Segment) -> None:
    """Tells the holders where the segment now ends, as shmd.proto describes under `bounds_at`."""
    # A store, since the kernel may copy a write byte by byte. Python's mmap takes a descriptor.
    length, access = ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_WRITE
    page = libc.mmap(None, length, access, mmap.MAP_SHARED, segment.files[0], ctypes.c_long())
    if page == ctypes.c_void_p(-1).value:
        # This ends the server before the journal has the cut, so the next one knows nothing of it.
        raise RuntimeError(f"cannot map a page: {os.strerror(ctypes.get_errno())}")
    bounds = ctypes.c_uint64.from_address(page + segment.spec.bounds_at)
    epoch, end = divmod(bounds.value, BOUNDS_EPOCH)
    bounds.value = ((epoch + 1) | 1) * BOUNDS_EPOCH + min(end, segment.size)
    libc.munmap(ctypes.c_void_p(page), length)
