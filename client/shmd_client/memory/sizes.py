"""Rounds sizes up, for alignment and for the daemon's cache of pages."""

import mmap

HUGE_PAGE = 2 << 20


def round_up(nbytes: int, step: int) -> int:
    return nbytes + -nbytes % step


def size_class(nbytes: int, steps: int) -> int:
    """Up by at most one part in `steps`, a power of two, and by at most a huge page.

    The daemon recycles a segment's pages only for a request of exactly its size, so requests that
    differ by a few bytes must ask for the same.
    """
    step = (1 << nbytes.bit_length()) // (2 * steps)
    return round_up(nbytes, min(max(step, mmap.PAGESIZE), HUGE_PAGE))
