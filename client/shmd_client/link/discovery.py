"""Which daemon and namespace a client uses, starting a daemon, and why none may answer."""

import errno
import hashlib
import os
import shlex
import socket
import subprocess
import sys
import urllib.parse

from shmd_client.link.sockets import (
    DescriptorConnection,
    raise_if_out_of_descriptors,
    uninherited_socket,
)
from shmd_client.process import children, clock, greenlets
from shmd_protos.address import SYSTEM_FOLDER, Address
from shmd_protos.advice import SEE_DOCTOR
from shmd_protos.errors import DaemonUnavailable, InvalidRequest, PermissionDenied, with_remedy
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


def raise_if_permanent(failure: OSError, address: Address) -> None:
    """For a failure to reach the daemon that another try would not mend."""
    raise_if_out_of_descriptors(failure)
    if failure.errno == errno.EACCES:
        problem = f"this user may not open the sockets in {address}"
        remedy = f"Ask the node's operator for access to that folder. {SEE_DOCTOR}"
        raise with_remedy(PermissionDenied, problem, remedy) from failure
    if failure.errno in (errno.ENOTDIR, errno.EPROTOTYPE, errno.ENAMETOOLONG):
        raise no_answer(address, failure) from failure


def no_answer(address: Address, failure: OSError) -> DaemonUnavailable:
    # Without metrics, as another daemon on the node may have their port.
    serve = f"`shmd serve --socket-dir {shlex.quote(str(address))} --metrics off`"
    if address.location == SYSTEM_FOLDER:
        remedy = (
            "Start it with `systemctl start shmd` or `shmd serve`. If shmd is not meant to be "
            f"installed here, delete {address}, and clients will start their own."
        )
    elif address.abstract:
        remedy = f"A Client with no address starts one unless SHMD_AUTOSTART=0; or run {serve}."
    else:
        remedy = f"Start one with {serve}."
    problem = f"no daemon answers at {address} ({failure.strerror or failure})"
    return with_remedy(DaemonUnavailable, problem, remedy)


def start_if_absent(address: Address) -> float:
    """Returns how many seconds it took until a daemon, ours or a rival's, had bound the address.

    Clients take turns, or each rank of a job would load an interpreter, and all but one in vain.
    """
    deadline = clock.Deadline(_START_SECONDS)
    try:
        with uninherited_socket(socket.SOCK_STREAM) as turn:
            while nobody_listens(address):
                if deadline.expired or _take(turn, address, int(deadline.spent / _TURN_SECONDS)):
                    # A rival may have finished, and given up this turn, since the last look.
                    if nobody_listens(address):
                        _launch(address)
                    break
                greenlets.sleep(0.02)
    except OSError as error:
        raise_if_permanent(error, address)
        raise
    return deadline.spent


def nobody_listens(address: Address) -> bool:
    try:
        DescriptorConnection(address).close()
    except OSError as error:
        raise_if_out_of_descriptors(error)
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
        status, output = children.run(command, environment, _START_SECONDS, start_new_session=True)
    except TimeoutError:
        raise  # from the caller's alarm
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DaemonUnavailable(f"cannot start a daemon at {address}: {error}") from error
    if status:
        raise DaemonUnavailable(f"`{shlex.join(command)}` failed: {output.strip()[-2000:]}")
