"""Reads the open-file-description locks of the whole machine, which /proc/locks shows to all."""

import contextlib
import os
import re
from collections.abc import Iterator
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
    line = re.compile(rb": OFDLCK +\w+ +READ +\S+ %s:(\d+) (\d+) (\d+)\n" % _as_listed(device))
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


def mappers(device: int, inodes: set[int]) -> dict[int, set[int]]:
    """For each of these files, the pids of this user that map it, as far as /proc shows them.

    A lock does not say who has inherited it. This is slow and may miss some, so it is for messages.
    """
    found: dict[int, set[int]] = {inode: set() for inode in inodes}
    line = re.compile(rb" %s (\d+) " % _as_listed(device))
    pids: list[str] = []
    with _unless_hidden():
        pids += filter(str.isdecimal, os.listdir("/proc"))
    for pid in pids:
        with _unless_hidden():
            if os.stat(f"/proc/{pid}").st_uid == os.geteuid():
                with open(f"/proc/{pid}/maps", "rb") as maps:
                    for inode in inodes.intersection(map(int, line.findall(maps.read()))):
                        found[inode].add(int(pid))
    return found


def _as_listed(device: int) -> bytes:
    return b"%02x:%02x" % (os.major(device), os.minor(device))


@contextlib.contextmanager
def _unless_hidden() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, TimeoutError):
            raise  # from the caller's alarm
