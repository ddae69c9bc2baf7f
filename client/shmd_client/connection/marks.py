"""Keeps a name from silently meaning two segments after its daemon has been lost.

A lost daemon's holders keep their memory, and its successor has never heard of them. So a process
that holds any name bears a mark: an abstract socket, which nobody connects to, whose name says
which daemon that was. The kernel lists it for as long as the process or a forked child has it open.
"""

import contextlib
import functools
import hashlib
import os
import re
import socket
import warnings
import weakref
from pathlib import Path
from typing import NamedTuple

from shmd_client import native, process
from shmd_client.connection.link import Link
from shmd_protos import errors
from shmd_protos.address import Address


class Mark(native.core.Descriptor):
    """Every mapping of a name refers to it, so it is closed with the last of them."""

    name: str


class _Holder(NamedTuple):
    mark: str
    job: str
    pid: int


_marks: dict[tuple[Link, int | None], weakref.ref[Mark]] = {}
# The daemon that each link has been checked against. Its predecessors can gain no new holders.
_checked: dict[Link, int | None] = {}


def take(link: Link) -> Mark | None:
    """For a new mapping of a name to keep. Raises as `check` does."""
    check(link)
    key = link, link.daemon_id
    if (known := _marks.get(key)) and (mark := known()):
        return mark
    name = f"{_prefix(*key)}/{_job()}/{process.pid}/{os.urandom(4).hex()}"
    # A process with no descriptor to spare still gets its tensor, and tries again with the next.
    with contextlib.suppress(OSError), process.no_fork, socket.socket(socket.AF_UNIX) as bound:
        bound.bind(f"\0{name}")
        mark = Mark(bound.fileno())
        mark.name, _marks[key] = name, weakref.ref(mark)
        return mark
    return None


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
