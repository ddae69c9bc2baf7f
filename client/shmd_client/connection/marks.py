"""Keeps a name from silently meaning two segments after its daemon has been lost.

A lost daemon's holders keep their memory, and its successor has never heard of them. So a process
that holds any name bears a mark: an abstract socket, which nobody connects to, whose name says
which daemon that was. The kernel lists it for as long as the process or a forked child has it open.
"""

import _socket
import contextlib
import functools
import hashlib
import itertools
import os
import re
import socket
import warnings
import weakref
from pathlib import Path
from typing import NamedTuple

from shmd_client import process
from shmd_client.connection.link import Link
from shmd_protos import errors
from shmd_protos.address import Address


class Mark(_socket.socket):
    """Every mapping of a name refers to it, so it is closed with the last of them.

    A process that holds one name at a time makes one for each attach. So it is the bare type,
    without `socket.socket`'s Python, which would cost more than the system calls.
    """

    __slots__ = ("__weakref__", "name")
    name: str
    # No Python either, in which a Ctrl-C would be lost.
    __del__ = _socket.socket.close


class _Holder(NamedTuple):
    mark: str
    job: str
    pid: int


_marks: dict[tuple[Link, int | None], weakref.ref[Mark]] = {}
# The daemon that each link has been checked against. Its predecessors can gain no new holders.
_checked: dict[Link, int | None] = {}
_serials = itertools.count()


def take(link: Link) -> Mark | None:
    """For a new mapping of a name to keep. Raises as `check` does."""
    key = link, link.daemon_id
    if _checked.get(link) != key[1]:
        check(link)
    if (known := _marks.get(key)) and (mark := known()):
        return mark
    # A forked child may still have the last one, so each has a new name.
    name = f"{_stem(*key, process.pid)}{next(_serials)}"
    try:
        with process.no_fork:
            mark = Mark(socket.AF_UNIX)
            mark.bind(f"\0{name}")
    except OSError:
        # With no descriptor to spare it still gets its tensor, and tries again with the next.
        return None
    mark.name, _marks[key] = name, weakref.ref(mark)
    return mark


def check(link: Link) -> None:
    """Refuse, or warn, while processes hold names of an earlier daemon at the link's address."""
    daemon_id = link.daemon_id
    if _checked.get(link) == daemon_id:
        return
    holders = _holders_of_other_daemons(link, daemon_id)
    # This process has been warned of what it holds itself, which is enough unless it is one of a
    # job's steps: there it would part from the steps that are yet to start.
    if "SLURM_STEP_ID" not in os.environ:
        own = {mark.name for known in list(_marks.values()) if (mark := known())}
        holders = [holder for holder in holders if holder.mark not in own]
    # A node's daemon serves jobs that have nothing to do with each other, and those must go on.
    job = _job()
    if ours := [each for each in holders if link.address.abstract or (job and each.job == job)]:
        raise errors.with_remedy(errors.DaemonUnavailable, _problem(link, ours), _remedy(link))
    _checked[link] = daemon_id
    if holders:
        warnings.warn(f"{_problem(link, holders)}.", RuntimeWarning, stacklevel=2)


def _holders_of_other_daemons(link: Link, daemon_id: int | None) -> list[_Holder]:
    try:
        sockets = os.fsdecode(Path("/proc/net/unix").read_bytes())
    except OSError:
        return []
    place, _, current = _prefix(link, daemon_id).rpartition("/")
    found = re.findall(rf" @({place}/(\d+)/(\w*)/(\d+)/\w+)$", sockets, re.MULTILINE)
    return [_Holder(mark, job, int(pid)) for mark, daemon, job, pid in found if daemon != current]


@functools.lru_cache(maxsize=16)
def _stem(link: Link, daemon_id: int | None, pid: int) -> str:
    """Random too, since processes in different PID namespaces may have one pid."""
    return f"{_prefix(link, daemon_id)}/{_job()}/{pid}/{os.urandom(4).hex()}"


@functools.lru_cache(maxsize=16)
def _prefix(link: Link, daemon_id: int | None) -> str:
    return f"shmd-holder/{_digest(f'{os.geteuid()} {_identity(link.address)}')}/{daemon_id}"


def _identity(address: Address) -> str:
    """Containers on the host's network may each have a folder of their own at one path."""
    with contextlib.suppress(OSError):
        if not address.abstract:
            folder = os.stat(address.location)
            return f"{os.path.realpath(address.location)} {folder.st_dev} {folder.st_ino}"
    return address.location


def _job() -> str:
    job = os.environ.get("SLURM_JOB_ID")
    return _digest(job) if job else ""


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _problem(link: Link, holders: list[_Holder]) -> str:
    pids = sorted({holder.pid for holder in holders})
    more = f" and {len(pids) - 10} more" if len(pids) > 10 else ""
    return (
        f"an earlier daemon at {link.address} has gone, and its names are still held by pid "
        f"{', '.join(map(str, pids[:10]))}{more}, or by children forked from there. The same names "
        "would now be other memory"
    )


def _remedy(link: Link) -> str:
    remedy = "End those processes, or have them drop their tensors and close their handles."
    if link.address.abstract and _job():
        remedy += (
            " Slurm kills a daemon with the step that started it. To share between steps, run "
            "`shmd serve --socket-dir DIR --metrics off &` in the batch script and export "
            "SHMD_ADDRESS=DIR."
        )
    return remedy
