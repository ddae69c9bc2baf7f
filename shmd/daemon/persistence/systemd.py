"""The service manager's notification socket and descriptor store (sd_notify, sd_listen_fds)."""

import logging
import os
import select
import socket
from collections.abc import Sequence

from shmd_protos.framing import send_packet

log = logging.getLogger(__name__)

_FIRST_PASSED = 3
_PATIENCE_SECONDS = 5.0
# systemd drops a whole message that is longer than 4 KiB.
_MAX_ASSIGNMENT = 500


def supervising() -> bool:
    return bool(os.environ.get("NOTIFY_SOCKET"))


def watchdog_seconds() -> float | None:
    """How long systemd lets the keeper be silent. The keeper allows its server as long."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID") in (None, str(os.getpid()), str(os.getppid()))
    return int(microseconds) / 1e6 if ours and microseconds.isdecimal() else None


def notify(*assignments: str) -> None:
    try:
        _send(assignments)
    except OSError as error:
        log.warning("cannot reach systemd: %s", error)


def store(name: str, descriptor: int) -> None:
    """Replace what the store has under `name`. Returns once systemd has it, or raises OSError."""
    _send(["FDSTOREREMOVE=1", f"FDNAME={name}"])
    _send(["FDSTORE=1", f"FDNAME={name}"], [descriptor])
    _barrier()


def forget(name: str) -> None:
    """Returns once systemd has closed what it had under `name`, or raises OSError."""
    _send(["FDSTOREREMOVE=1", f"FDNAME={name}"])
    _barrier()


def stored() -> dict[str, int]:
    """What this process was started with, by name."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return {}
    names = os.environ.get("LISTEN_FDNAMES", "").split(":")
    return {name: number for number, name in enumerate(names, _FIRST_PASSED) if name}


def _barrier() -> None:
    """systemd ignores a message whose sender has exited, as it cannot tell the unit."""
    if not supervising():
        return
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as reader:
        with open(write_end, "wb"):
            _send(["BARRIER=1"], [write_end])
        closed = select.poll()
        closed.register(reader)
        if not closed.poll(_PATIENCE_SECONDS * 1000):
            raise TimeoutError(f"systemd did not answer in {_PATIENCE_SECONDS:.0f} s")


def _send(assignments: Sequence[str], descriptors: Sequence[int] = ()) -> None:
    if not supervising():
        return
    path = os.environ["NOTIFY_SOCKET"]
    lines = (line.replace("\n", " ")[:_MAX_ASSIGNMENT] for line in assignments)
    message = "\n".join(lines).encode(errors="replace")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.settimeout(_PATIENCE_SECONDS)
        manager.connect("\0" + path[1:] if path.startswith("@") else path)
        send_packet(manager, message, descriptors)
