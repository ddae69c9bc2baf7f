"""What the kernel says that this process and its descendants still have."""

import contextlib
import os
import re
import signal
import sys
from collections import Counter
from pathlib import Path

VARIABLE = "CAMPAIGN_PID"

_SEGMENT = "/memfd:shmd (deleted)"


def mark_descendants():
    """Through the environment, which follows an orphan to its new parent.

    This starts the program again, since a forked child shows the environment that it began with.
    """
    if os.environ.get(VARIABLE) != str(os.getpid()):
        os.execve(sys.executable, sys.orig_argv, os.environ | {VARIABLE: str(os.getpid())})


def descriptors(pid):
    """How many it has of each kind."""
    kinds = Counter()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            kinds[re.sub(r":\[\d+\]$", "", os.readlink(link))] += 1
    return kinds


def strays(expected):
    """Processes other than those expected, and where each is waiting."""

    def look(pid, folder):
        parent = int((folder / "stat").read_text().rpartition(") ")[2].split()[1])
        # The fork server and the resource tracker. What the fork server forks has another parent.
        stays = parent == os.getpid() and b"multiprocessing." in (folder / "cmdline").read_bytes()
        return pid not in expected and not stays and f"in {(folder / 'wchan').read_text()}"

    return _survey(look)


def kill_strays(expected):
    for pid in strays(expected):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def references():
    """The processes that have a segment, and how."""

    def look(pid, folder):
        if _SEGMENT in (folder / "maps").read_text():
            return "a mapping"
        return descriptors(pid)[_SEGMENT] and "a descriptor"

    return _survey(look)


def _survey(look):
    """By the mark, not by remembered pids, which a long campaign sees given to other programs."""
    mark, found = f"{VARIABLE}={os.getpid()}".encode(), {}
    for folder in Path("/proc").glob("[0-9]*"):
        pid = int(folder.name)
        # It may end as we look, or be another user's.
        with contextlib.suppress(OSError):
            ours = pid == os.getpid() or mark in (folder / "environ").read_bytes().split(b"\0")
            if ours and (finding := look(pid, folder)):
                found[pid] = finding
    return found
