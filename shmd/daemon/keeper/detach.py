"""Turns the process that a client started into a daemon."""

import contextlib
import os
import resource
from pathlib import Path

_MAX_LOG_BYTES = 16 << 20
# The kernel drops those that the machine lacks, or that the cgroup's cpuset forbids.
_ALL_CPUS = range(8192)
# FSIZE also caps a segment, and CPU would end a daemon that had served for long enough.
_JOB_LIMITS = (
    resource.RLIMIT_AS,
    resource.RLIMIT_CPU,
    resource.RLIMIT_DATA,
    resource.RLIMIT_FSIZE,
    resource.RLIMIT_NPROC,
)


def detach() -> None:
    """The parent exits, which tells the client that the sockets are bound."""
    if os.fork():
        os._exit(0)
    _shed_job_settings()
    log = _open_log()
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)


def _shed_job_settings() -> None:
    """The daemon serves other jobs too, and should not queue for one rank's core."""
    for limit in _JOB_LIMITS:
        _, hard = resource.getrlimit(limit)
        resource.setrlimit(limit, (hard, hard))
    # Each may be refused: by a sandbox, or because it takes a privilege to gain priority.
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, _ALL_CPUS)
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, 0)


def _open_log() -> int:
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "shmd")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # By host, as clusters share home folders.
        path = folder / f"{os.uname().nodename}.log"
        if path.exists() and path.stat().st_size > _MAX_LOG_BYTES:
            path.replace(f"{path}.old")
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    return os.open(os.devnull, os.O_WRONLY)
