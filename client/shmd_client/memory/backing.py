"""Gives a new CPU segment all its pages, so that a shortage is an error now, not a SIGBUS later."""

import contextlib
import mmap
import os
import time

from shmd_client import libc
from shmd_client.connection.link import Link, ignore_reply
from shmd_client.memory import threads
from shmd_protos.errors import OutOfMemory, ShmdError, out_of_memory
from shmd_protos.units import format_size
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_system import headroom

HUGE_PAGE = 2 << 20

_CHUNK = 16 * HUGE_PAGE
# Left for the process itself, which the kernel would otherwise kill at its next allocation.
_MARGIN = 16 << 20
_CHECK_EVERY = 4 << 20
_RECHECK_EVERY = 4 * _CHUNK
_FREEING_SECONDS = 0.3

_unchecked = _CHECK_EVERY


def back(link: Link, descriptor: int, address: int, size: int, name: str, start: int = 0) -> None:
    """Back the file from `start`, a multiple of HUGE_PAGE, up to `size`.

    `address` is a shared, writable mapping of the file from its beginning.
    """
    global _unchecked
    what = f'"{name}"' if name else "A new segment"
    # Reading the cgroup's files costs more than backing a small tensor; the margin covers those.
    _unchecked += size - start
    if _unchecked >= _CHECK_EVERY:
        check_headroom(link, size - start, size, what)
        _unchecked = 0

    def work(offset: int) -> None:
        # Other processes in the cgroup may be doing the same.
        if offset > start and not (offset - start) % _RECHECK_EVERY:
            check_headroom(link, size - offset, size, what)
        try:
            _back_chunk(descriptor, address, offset, min(_CHUNK, size - offset))
        except OSError as error:
            raise OutOfMemory(f"the kernel cannot supply {format_size(size)}: {error}") from None

    # The time goes into the kernel zeroing pages, which scales with cores.
    threads.for_each(work, range(start, size, _CHUNK), worth=(size - start) // _CHUNK)


def _back_chunk(descriptor: int, address: int, offset: int, length: int) -> None:
    huge = length - length % HUGE_PAGE
    # MADV_COLLAPSE works where shmem_enabled is "never", but skips a range with no page in it.
    for page in range(offset, offset + huge, HUGE_PAGE):
        os.posix_fallocate(descriptor, page, mmap.PAGESIZE)
    if huge:
        libc.madvise(address + offset, huge, libc.MADV_COLLAPSE)
    # Whatever it answered: where huge pages are larger than the range, it succeeds at nothing.
    os.posix_fallocate(descriptor, offset, length)


def check_headroom(link: Link, needed: int, size: int, what: str) -> None:
    """Past a cgroup's limit the kernel kills a process instead of failing the allocation."""
    deadline = time.monotonic() + _FREEING_SECONDS
    while short := [level for level in headroom.measure() if level.free < needed + _MARGIN]:
        level = short[0]
        # What this process has just let go of may take the daemon a moment to free.
        if size > level.limit or time.monotonic() > deadline:
            shortage = (
                f"{level.where} has {format_size(level.free)} of {format_size(level.limit)} free, "
                f"less {format_size(_MARGIN)} for the process itself. Pages are charged to the job "
                "that creates them: free some, or raise its memory limit."
            )
            raise out_of_memory(what, size, level.free, shortage)
        # Cached pages are still charged to their job. An older daemon refuses the call.
        with contextlib.suppress(ShmdError):
            link.exchange(wire.DescriptorRequest(trim=wire.Trim()), ignore_reply)
        time.sleep(0.02)
