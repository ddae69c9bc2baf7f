"""Which daemon and namespace a client uses, and starting a daemon where none is installed."""

import errno
import hashlib
import os
import shlex
import socket
import subprocess
import sys
import time
import urllib.parse

from shmd_client.link.sockets import DescriptorConnection, uninherited_socket
from shmd_client.process import children, greenlets
from shmd_protos.address import SYSTEM_FOLDER, Address
from shmd_protos.errors import DaemonUnavailable, InvalidRequest
from shmd_protos.names import MAX_NAMESPACE_BYTES, check_text

_START_SECONDS = 60.0
# The client whose turn it is may be stopped, so one more gets a turn this often. One daemon wins.
_TURN_SECONDS = 5.0
# The daemon outlives this job and serves others, so it must not see the node as this job does.
_NOT_INHERITED = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NOTIFY_SOCKET", "WATCHDOG_USEC")


def find_daemon(given: "str | os.PathLike[str] | None") -> tuple[Address, bool]:
    """The address, and whether this process may start a daemon there."""
    if given is None:
        given = os.environ.get("SHMD_ADDRESS") or None
    if given is not None:
        return Address.parse(given), False
    # Even while that daemon is down: starting another would split names silently.
    if os.path.lexists(SYSTEM_FOLDER):
        return Address(SYSTEM_FOLDER), False
    setting = os.environ.get("SHMD_AUTOSTART", "").strip().lower()
    return Address.of_this_user(), setting not in ("0", "false", "no", "off")


def find_namespace(given: str | None) -> str:
    if given is None:
        given = os.environ.get("SHMD_NAMESPACE") or ".".join(_job()) or "default"
    if check_text(given, "a namespace", MAX_NAMESPACE_BYTES) != given.strip("/"):
        raise InvalidRequest(f"a namespace neither starts nor ends with a slash, unlike {given!r}")
    return given


def _job() -> list[str]:
    parts = []
    if job := os.environ.get("SLURM_JOB_ID"):
        parts.append(f"slurm-{_short(job)}")
    run = os.environ.get("TORCHELASTIC_RUN_ID")
    if run == "none":
        # Two jobs can have one port only in different network namespaces.
        network = os.stat("/proc/self/ns/net").st_ino
        parts.append(f"torchrun-{_short(os.environ.get('MASTER_PORT', ''))}-{network}")
    elif run:
        parts.append(f"torchrun-{_short(run)}")
    return parts


def _short(text: str) -> str:
    quoted = urllib.parse.quote(os.fsencode(text), safe="")
    return quoted if len(quoted) <= 64 else hashlib.sha256(quoted.encode()).hexdigest()[:32]


def start_daemon(address: Address) -> None:
    """Returns once some daemon has bound the abstract address: ours, or a rival's.

    Clients take turns, or each rank of a job would load an interpreter, and all but one in vain.
    """
    began = time.monotonic()
    with uninherited_socket(socket.SOCK_STREAM) as turn:
        while nobody_listens(address):
            waited = time.monotonic() - began
            if waited > _START_SECONDS or _take(turn, address, int(waited / _TURN_SECONDS)):
                break
            greenlets.sleep(0.02)
        if nobody_listens(address):
            _launch(address)


def nobody_listens(address: Address) -> bool:
    try:
        DescriptorConnection(address).close()
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        return isinstance(error, ConnectionRefusedError)
    return False


def _take(turn: socket.socket, address: Address, number: int = 0) -> bool:
    """The kernel frees an abstract name when its holder ends, however that happens."""
    try:
        with address.socket_path(f"starting.{number}" if number else "starting") as path:
            turn.bind(path)
    except OSError:
        return False
    return True


def _launch(address: Address) -> None:
    environment = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
    if search_path := environment.get("PYTHONPATH"):
        folders = map(os.path.abspath, search_path.split(os.pathsep))
        environment["PYTHONPATH"] = os.pathsep.join(folders)
    command = [sys.executable, "-m", "shmd", "serve", "--on-demand", f"--socket-dir={address}"]
    try:
        launcher = children.run(command, environment, _START_SECONDS, start_new_session=True)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DaemonUnavailable(f"cannot start a daemon at {address}: {error}") from error
    if launcher.returncode:
        reason = (launcher.stdout + launcher.stderr).strip()[-2000:]
        raise DaemonUnavailable(f"`{shlex.join(command)}` failed: {reason}")
