"""Gives a new CPU segment all its pages, so that a shortage is an error now, not a SIGBUS later."""

import contextlib
import functools
import mmap
import os
from collections.abc import Callable

from shmd_client.link.link import Link
from shmd_client.memory.reservations import Reservation
from shmd_client.memory.sizes import HUGE_PAGE, round_up
from shmd_client.process import libc, threads
from shmd_protos.errors import OutOfMemory
from shmd_protos.units import format_size

_CHUNK = 16 * HUGE_PAGE
# Reading the cgroup's files costs more than backing a small tensor. The margin that a reservation
# leaves has room for this much from each of 64 processes.
_CHECK_EVERY = 256 << 10
# The job's private memory may grow meanwhile. This is a chunk for each thread.
_RECHECK_EVERY = 8 * _CHUNK

_unchecked = _CHECK_EVERY


def back(
    link: Link,
    descriptor: int,
    address: int,
    size: int,
    name: str,
    start: int = 0,
    for_cache: bool = False,
) -> None:
    """Back the file from `start`, a multiple of HUGE_PAGE, up to `size`.

    `address` is a shared, writable mapping of the file from its beginning.
    """
    with contextlib.closing(Reservation(link, name and f'"{name}"', for_cache)) as room:
        in_stages(room, descriptor, address, size, start)(size)


def in_stages(
    room: Reservation, descriptor: int, address: int, size: int, start: int = 0
) -> Callable[[int], None]:
    """Sets aside all that `back` would take. Returns a function that backs up to an offset."""
    global _unchecked
    _unchecked += size - start
    if _unchecked >= _CHECK_EVERY:
        room.set_aside(size - start, size)
        _unchecked = 0
    backed, checked_to = start, start + _RECHECK_EVERY

    def back_chunk(end: int, offset: int) -> None:
        try:
            _back_chunk(descriptor, address, offset, min(_CHUNK, end - offset))
        except TimeoutError:
            raise  # from the caller's alarm
        except OSError as error:
            raise OutOfMemory(f"the kernel cannot supply {format_size(size)}: {error}") from None

    def back_to(stop: int) -> None:
        nonlocal backed, checked_to
        while backed < min(stop, size):
            if backed == checked_to:
                room.set_aside(size - backed, size)
                checked_to += _RECHECK_EVERY
            end = min(round_up(stop, HUGE_PAGE), checked_to, size)
            if end - backed <= _CHUNK:
                back_chunk(end, backed)
            else:
                # The time goes into the kernel zeroing pages, which scales with cores.
                work, offsets = functools.partial(back_chunk, end), range(backed, end, _CHUNK)
                threads.for_each(work, offsets, worth=(end - backed) // _CHUNK)
            backed = end

    return back_to


def _back_chunk(descriptor: int, address: int, offset: int, length: int) -> None:
    huge = length - length % HUGE_PAGE
    # MADV_COLLAPSE works where shmem_enabled is "never", but skips a range with no page in it.
    for page in range(offset, offset + huge, HUGE_PAGE):
        os.posix_fallocate(descriptor, page, mmap.PAGESIZE)
    if huge:
        libc.madvise(address + offset, huge, libc.MADV_COLLAPSE)
    # Even after a collapse: that succeeds and does nothing where huge pages exceed the range.
    os.posix_fallocate(descriptor, offset, length)
