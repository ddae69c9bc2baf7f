"""Reads from /proc who has locked or mapped the files of one device, on the whole machine."""

import functools
import os
import re
from typing import NamedTuple

from shmd_client.process.interrupts import ignoring_os_errors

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
    line = re.compile(rb": OFDLCK +\w+ +READ +\S+ %s:(\d+) (\d+) (\d+)\n" % _as_listed(device))
    found = set()
    for size in _READ_SIZES:
        with open("/proc/locks", "rb", buffering=0) as table:
            text = b"".join(iter(functools.partial(table.read, size), b""))
        for match in line.finditer(text):
            inode, start, last = map(int, match.groups())
            if start >= first:
                found.add(Lock(inode, start, last - start + 1))
    return found


def mappers(device: int, inodes: set[int]) -> tuple[dict[int, set[int]], set[int]]:
    """The pids that map each of these files, and the pids whose mappings we may not read.

    A lock does not say which children have inherited it, and this does. It is slow and may miss
    some, so it is only for listings and messages.
    """
    found: dict[int, set[int]] = {inode: set() for inode in inodes}
    line = re.compile(rb" %s (\d+) " % _as_listed(device))
    unreadable = set()
    with ignoring_os_errors():
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            with ignoring_os_errors():
                try:
                    with open(f"/proc/{pid}/maps", "rb") as maps:
                        for inode in inodes.intersection(map(int, line.findall(maps.read()))):
                            found[inode].add(pid)
                except PermissionError:
                    unreadable.add(pid)
    return found, unreadable


def _as_listed(device: int) -> bytes:
    return b"%02x:%02x" % (os.major(device), os.minor(device))
