"""The service manager's notification socket and descriptor store (sd_notify, sd_listen_fds)."""

import array
import logging
import os
import select
import socket
from collections.abc import Sequence

log = logging.getLogger(__name__)

_FIRST_PASSED = 3
_BARRIER_MS = 5000


def supervising() -> bool:
    return bool(os.environ.get("NOTIFY_SOCKET"))


def watchdog_seconds() -> float | None:
    microseconds = os.environ.get("WATCHDOG_USEC")
    return int(microseconds) / 1e6 if microseconds else None


def notify(*assignments: str, descriptors: Sequence[int] = ()) -> None:
    if not supervising():
        return
    path = os.environ["NOTIFY_SOCKET"]
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.settimeout(_BARRIER_MS / 1000)
            manager.connect("\0" + path[1:] if path.startswith("@") else path)
            manager.sendmsg(["\n".join(assignments).encode()], rights if descriptors else [])
    except OSError as error:
        log.warning("cannot reach systemd at %s: %s", path, error)


def store(name: str, descriptor: int) -> None:
    """Replace what the store has under `name`. Returns once the manager has it."""
    forget(name)
    # Without FDPOLL=0 the manager drops a socket as soon as its other end closes.
    notify("FDSTORE=1", f"FDNAME={name}", "FDPOLL=0", descriptors=[descriptor])
    # The manager ignores a message whose sender has exited, as it cannot tell the unit.
    read_end, write_end = os.pipe()
    notify("BARRIER=1", descriptors=[write_end])
    os.close(write_end)
    closed = select.poll()
    closed.register(read_end)
    closed.poll(_BARRIER_MS)
    os.close(read_end)


def forget(name: str) -> None:
    notify("FDSTOREREMOVE=1", f"FDNAME={name}")


def stored(name: str) -> int | None:
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return None
    names = os.environ.get("LISTEN_FDNAMES", "").split(":")
    return _FIRST_PASSED + names.index(name) if name in names else None
