"""Starts a daemon for this user, where none is installed."""

import os
import socket
import subprocess
import sys
import time

from shmd_client.transport.descriptors import DescriptorConnection
from shmd_client.transport.sockets import uninherited_socket
from shmd_protos import memfd
from shmd_protos.address import Address
from shmd_protos.errors import DaemonUnavailable

_START_SECONDS = 60.0
# The client whose turn it is may be stopped. Starting out of turn is safe: only one daemon wins.
_TURN_SECONDS = 5.0
# The daemon outlives this job and serves others, so it must not see the node as this job does.
_NOT_INHERITED = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NOTIFY_SOCKET", "WATCHDOG_USEC")


def start_daemon(address: Address) -> None:
    """Returns once some daemon has bound the abstract address: ours, or a rival's.

    Clients take turns, or each rank of a job would load an interpreter, and all but one in vain.
    """
    deadline = time.monotonic() + _TURN_SECONDS
    with uninherited_socket(socket.SOCK_STREAM) as turn:
        while not _take(turn, address) and time.monotonic() < deadline and nobody_listens(address):
            time.sleep(0.02)
        if nobody_listens(address):
            _launch(address)


def nobody_listens(address: Address) -> bool:
    try:
        DescriptorConnection(address).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _take(turn: socket.socket, address: Address) -> bool:
    """The kernel frees an abstract name when its holder ends, however that happens."""
    try:
        with address.socket_path("starting") as path:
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
    # A file, not a pipe: a child forked meanwhile would keep a pipe open, and us waiting.
    with open(memfd.create("shmd-start"), "rb") as output:
        try:
            status = subprocess.run(
                command,
                env=environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                timeout=_START_SECONDS,
            ).returncode
        except (OSError, subprocess.TimeoutExpired) as error:
            raise DaemonUnavailable(f"cannot start a daemon at {address}: {error}") from error
        if status:
            output.seek(0)
            reason = output.read().decode(errors="replace").strip()[-2000:]
            raise DaemonUnavailable(f"`{' '.join(command)}` failed: {reason}")
