"""Reads the open-file-description locks of the whole machine, which /proc/locks shows to all."""

import os
import re
from typing import NamedTuple

# The kernel finds its place again by counting, at each read. If a lock ends between two reads, the
# line at that seam is skipped. So the table is read several times, with the seams in other places.
_READ_SIZES = (4000, 3300, 2700)


class Lock(NamedTuple):
    inode: int
    start: int
    length: int


def read(device: int, first: int) -> set[Lock]:
    """The read locks from the offset `first` up, on the files of one device.

    It takes tens of milliseconds, since the kernel first waits for every core.
    """
    on_device = b"%02x:%02x" % (os.major(device), os.minor(device))
    line = re.compile(rb": OFDLCK +\w+ +READ +\S+ %s:(\d+) (\d+) (\d+)\n" % on_device)
    found = set()
    for size in _READ_SIZES:
        with open("/proc/locks", "rb", buffering=0) as table:
            pieces = []
            while piece := table.read(size):
                pieces.append(piece)
        for match in line.finditer(b"".join(pieces)):
            inode, start, last = map(int, match.groups())
            if start >= first:
                found.add(Lock(inode, start, last - start + 1))
    return found
