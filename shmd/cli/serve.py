"""shmd serve, as an operator runs it and as a client that finds no daemon does."""

import contextlib
import dataclasses
import os
import resource
from pathlib import Path

from shmd.daemon.config import Source, parse_duration
from shmd.daemon.election import AddressTaken
from shmd.daemon.errors import CannotStart
from shmd.daemon.keeper import supervisor
from shmd.daemon.server import leases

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


def serve(
    config: str | None,
    socket_dir: str | None,
    metrics: str | None,
    capacity: str | None,
    check: bool,
    on_demand: bool,
) -> None:
    path = None if config is None else os.path.abspath(config)
    source = Source(path, socket_dir=socket_dir, metrics=metrics, capacity=capacity)
    if check:
        supervisor.check_config(source.reread())
        print("The settings are valid.")
        return
    # The server checks too, but by then no client that started this daemon is listening.
    leases.check_kernel()
    if not on_demand:
        supervisor.serve(source)
        return
    try:
        idle_exit = parse_duration(os.environ.get("SHMD_IDLE_EXIT") or 60)
    except ValueError as error:
        raise CannotStart(f"SHMD_IDLE_EXIT: {error}") from error
    with contextlib.suppress(AddressTaken):  # another client was quicker
        supervisor.serve(dataclasses.replace(source, metrics="off", idle_exit=idle_exit), _detach)


def _detach() -> None:
    """Become a daemon. The parent exits, which tells the client that the sockets are bound."""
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
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    return os.open(os.devnull, os.O_WRONLY)
