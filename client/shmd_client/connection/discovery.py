"""Which daemon and which namespace a client uses."""

import hashlib
import os
import urllib.parse

from shmd_protos.address import SYSTEM_FOLDER, Address
from shmd_protos.errors import InvalidRequest
from shmd_protos.names import MAX_NAMESPACE_BYTES, check_text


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
