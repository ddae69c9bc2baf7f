"""Starts a daemon for this user, where none is installed."""

import os
import subprocess
import sys

from shmd_protos import memfd
from shmd_protos.address import Address
from shmd_protos.errors import DaemonUnavailable

_START_SECONDS = 60.0
# The daemon outlives this job and serves others, so it must not see the node as this job does.
_NOT_INHERITED = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NOTIFY_SOCKET", "WATCHDOG_USEC")


def start_daemon(address: Address) -> None:
    """Returns once some daemon has bound the address: ours, or a rival's that was quicker."""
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
