"""Which daemon answers, and how much room it has."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from shmd.cli.checks import Finding, failure, judged, warning
from shmd.cli.checks.gpus import gpus
from shmd.cli.install import CONFIG_FILE, check_config_file
from shmd.daemon.errors import CannotStart
from shmd_client.connection import listing
from shmd_client.connection.discovery import find_daemon, find_namespace
from shmd_client.connection.link import link_to
from shmd_protos.address import DESCRIPTOR_SOCKET, SYSTEM_FOLDER, Address
from shmd_protos.errors import ShmdError
from shmd_protos.units import format_size
from shmd_protos.v1 import shmd_pb2 as pb
from shmd_protos.version import __version__

_NEARLY_FULL = 0.9


def findings(given: str | None) -> Iterator[Finding]:
    address, may_start = find_daemon(given)
    own = Address.of_this_user()
    own_runs = _is_bound(own)
    if address.location == SYSTEM_FOLDER and CONFIG_FILE.exists():
        yield _settings()
    if address != own and own_runs:
        yield warning(
            "daemon",
            f"a second daemon of yours runs at {own}, and its clients see other names",
            f"Let the jobs that use it end, and it exits. `shmd ls --address {own}` shows them.",
        )
    if may_start and not own_runs:
        yield Finding("daemon", f"none is running; the first client will start one at {own}")
        return
    link = link_to(address)
    try:
        status = listing.status(link)
    except ShmdError as error:
        remedy = error.remedy or "Ask the node's operator for access to it."
        yield failure("daemon", error.problem or str(error), remedy)
        return
    yield Finding("daemon", f"pid {status.pid} answers at {address} ({_origin(given, address)})")
    yield Finding("namespace", f"relative names are under /{find_namespace(None)}/")
    yield judged(
        "version",
        f"the daemon runs shmd {status.version}, and this command {__version__}",
        "Upgrade the older one. `systemctl reload shmd` then loads the daemon's new code.",
        good=status.version == __version__,
    )
    for pool in status.pools:
        yield judged(
            "pool",
            f"{pool.device} uses {format_size(pool.used)} of {format_size(pool.capacity)}",
            "`shmd top` shows the largest segments. Free some with `shmd rm`, or raise the "
            "pool's capacity.",
            good=pool.used <= _NEARLY_FULL * pool.capacity,
        )
    same_pids = listing.has_our_pids(link)
    if same_pids:
        yield from _descriptors(status)
    yield from gpus(status, same_pids)


def _origin(given: str | None, address: Address) -> str:
    if given is not None:
        return "from --address"
    if os.environ.get("SHMD_ADDRESS"):
        return "from SHMD_ADDRESS"
    return "your own" if address.abstract else "the node's"


def _is_bound(address: Address) -> bool:
    """Without connecting, which would put off an idle daemon's exit."""
    with contextlib.suppress(OSError):
        name = os.fsencode(f" {address}/{DESCRIPTOR_SOCKET}\n")
        return name in Path("/proc/net/unix").read_bytes()
    return False


def _settings() -> Finding:
    if not os.access(CONFIG_FILE, os.R_OK):
        return Finding("settings", f"only another user may read {CONFIG_FILE}")
    try:
        check_config_file()
    except CannotStart as error:
        remedy = "Correct it and run `systemctl reload shmd`, or shmd will not start at boot."
        return failure("settings", str(error), remedy)
    return Finding("settings", f"{CONFIG_FILE} is valid")


def _descriptors(status: pb.StatusReply) -> Iterator[Finding]:
    with contextlib.suppress(OSError):
        limits = Path(f"/proc/{status.pid}/limits").read_text()
        for limit in map(int, re.findall(r"Max open files +(\d+)", limits)):
            yield judged(
                "limits",
                f"the daemon may open {limit:,} files, and has {status.segments:,} segments",
                "Each segment takes one. Raise the daemon's hard limit (LimitNOFILE=, or "
                "`ulimit -Hn`) and restart it.",
                good=limit >= max(16384, 2 * status.segments),
            )
