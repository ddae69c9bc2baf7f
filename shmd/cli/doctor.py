"""shmd doctor"""

import contextlib
import ctypes
import dataclasses
import importlib.metadata
import mmap
import os
import platform
import re
import resource
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import typer
from rich.text import Text

from shmd.cli import output
from shmd.cli.install import CONFIG_FILE, check_config_file
from shmd.cli.options import AddressOption, JsonOption
from shmd.daemon.errors import CannotStart
from shmd.daemon.server import leases
from shmd_client import native
from shmd_client.link import listing
from shmd_client.link.discovery import find_daemon, find_namespace
from shmd_client.link.link import link_to
from shmd_client.memory.sizes import HUGE_PAGE
from shmd_client.process import libc
from shmd_protos.address import DESCRIPTOR_SOCKET, SYSTEM_FOLDER, Address
from shmd_protos.errors import ShmdError
from shmd_protos.names import user_name
from shmd_protos.system import confinement, headroom, memfd
from shmd_protos.system.cuda_driver import NOT_READY
from shmd_protos.units import format_size
from shmd_protos.v1 import shmd_pb2 as pb
from shmd_protos.version import __version__

_STYLES = {"ok": "green", "warn": "bold yellow", "fail": "bold red"}
_INDENT = 18
_NEARLY_FULL = 0.9
_LITTLE_MEMORY = 256 << 20
_SHMEM_ENABLED = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
# The setting, the least that is enough, and what depends on it.
_SYSCTLS = (
    ("vm.max_map_count", 65530, "a process maps each segment that it holds"),
    ("fs.inotify.max_user_watches", 65536, "the daemon must poll for segments past that"),
)


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    # Everything that is not "ok" has one.
    remedy: str = ""
    level: Literal["ok", "warn", "fail"] = "ok"


def _warning(subject: str, text: str, remedy: str) -> Finding:
    return Finding(subject, text, remedy, "warn")


def _failure(subject: str, text: str, remedy: str) -> Finding:
    return Finding(subject, text, remedy, "fail")


def _ok_or_warning(subject: str, text: str, remedy: str, *, good: bool) -> Finding:
    return Finding(subject, text) if good else _warning(subject, text, remedy)


def doctor(as_json: JsonOption = False, address: AddressOption = None) -> None:
    """Check the daemon, this shell's limits and the GPUs.

    Each problem comes with its remedy. Exits with 1 if a check fails; warnings do not count.
    """
    findings = [*_daemon(address), *_machine()]
    if as_json:
        output.print_json(list(map(dataclasses.asdict, findings)))
    else:
        for finding in findings:
            _print(finding)
    raise typer.Exit(int(any(finding.level == "fail" for finding in findings)))


def _print(finding: Finding) -> None:
    terminal = output.console()
    width = max(terminal.width - _INDENT, 20) if terminal.is_terminal else sys.maxsize
    lines = [
        line
        for text in (finding.text, finding.remedy and f"-> {finding.remedy}")
        # A path or a command must stay whole, to be copied.
        for line in textwrap.wrap(
            output.plain(text), width, break_long_words=False, break_on_hyphens=False
        )
    ]
    level = f"{finding.level:6}", _STYLES[finding.level]
    body = f"\n{'':{_INDENT}}".join(lines)
    terminal.print(Text.assemble(level, f"{finding.subject:12}", body), soft_wrap=True)


def _daemon(given: str | None) -> Iterator[Finding]:
    """Which daemon answers, and how much room it has."""
    address, may_start = find_daemon(given)
    own = Address.of_this_user()
    own_runs = _is_bound(own)
    if address.location == SYSTEM_FOLDER and CONFIG_FILE.exists():
        yield _settings()
    if address != own and own_runs:
        yield _warning(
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
        yield _failure("daemon", error.problem or str(error), remedy)
        return
    yield Finding("daemon", f"pid {status.pid} answers at {address} ({_origin(given, address)})")
    yield Finding("namespace", f"relative names are under /{find_namespace(None)}/")
    yield _ok_or_warning(
        "version",
        f"the daemon runs shmd {status.version}, and this command {__version__}",
        "Upgrade the older one. `systemctl reload shmd` then loads the daemon's new code.",
        good=status.version == __version__,
    )
    for pool in status.pools:
        yield _ok_or_warning(
            "pool",
            f"{pool.device} uses {format_size(pool.used)} of {format_size(pool.capacity)}",
            "`shmd top` shows the largest segments. Their holders must let go of held ones, and "
            "`shmd rm NAME` frees a kept one. Or raise the pool's capacity.",
            good=pool.used <= _NEARLY_FULL * pool.capacity,
        )
    same_pids = listing.has_our_pids(link)
    if same_pids:
        yield from _descriptors(status)
    yield from _gpus(status, same_pids)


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
        return _failure("settings", str(error), remedy)
    return Finding("settings", f"{CONFIG_FILE} is valid")


def _descriptors(status: pb.StatusReply) -> Iterator[Finding]:
    with contextlib.suppress(OSError):
        limits = Path(f"/proc/{status.pid}/limits").read_text()
        for limit in map(int, re.findall(r"Max open files +(\d+)", limits)):
            yield _ok_or_warning(
                "limits",
                f"the daemon may open {limit:,} files, and has {status.segments:,} segments",
                "Each segment takes one. Raise the daemon's hard limit (LimitNOFILE=, or "
                "`ulimit -Hn`) and restart it.",
                good=limit >= max(16384, 2 * status.segments),
            )


def _gpus(status: pb.StatusReply, same_pids: bool) -> Iterator[Finding]:
    """The daemon's GPUs, and the processes that have a CUDA context on each."""
    pools = [pool for pool in status.pools if pool.name != "cpu"]
    for problem in status.gpu_problems:
        if status.cuda_status == NOT_READY:
            yield _warning("gpu", problem, "Start the fabric manager. The daemon keeps trying.")
            continue
        yield _ok_or_warning(
            "gpu",
            problem,
            "Check that `nvidia-smi` works for the daemon's user and that cuda-bindings is "
            "installed beside the daemon, then restart the daemon.",
            good=not pools and not Path("/proc/driver/nvidia").exists(),
        )
    if not pools and not status.gpu_problems:
        yield Finding("gpu", "the daemon has no GPU pool")
    devices: dict[int, list[str]] = defaultdict(list)
    for pool in pools:
        if not pool.HasField("device_used"):
            yield _warning(
                "gpu",
                f"{pool.device} is {pool.name}; the driver does not tell its contexts",
                "Install nvidia-ml-py beside the daemon, check `nvidia-smi`, and reload.",
            )
            continue
        used = format_size(pool.device_used)
        yield Finding("gpu", f"{pool.device} has {used} in use ({pool.name})")
        for context in sorted(pool.contexts, key=lambda context: -context.memory):
            devices[context.pid].append(pool.device)
            memory = format_size(context.memory) if context.HasField("memory") else "size unknown"
            who = _process(context.pid, same_pids)
            yield Finding("context", f"{pool.device}: {who}, {memory}")
    for pid, touched in devices.items():
        if pid and len(touched) > 1:
            yield _warning(
                "context",
                f"{_process(pid, same_pids)} has contexts on {', '.join(touched)}",
                "Each costs hundreds of MiB. If it needs only one GPU, call torch.cuda.set_device "
                "first, and attach other GPUs' tensors with device= its own.",
            )


def _process(pid: int, same_pids: bool) -> str:
    if same_pids:
        with contextlib.suppress(OSError):
            folder = Path(f"/proc/{pid}")
            command = (folder / "comm").read_text(errors="replace").strip()
            return f"pid {pid} ({command}, {user_name(folder.stat().st_uid)})"
    return f"pid {pid}"


def _machine() -> Iterator[Finding]:
    """What a client started from this shell would meet."""
    yield _software()
    yield _kernel()
    yield from _identity()
    yield _huge_pages()
    yield from _limits()
    for level in headroom.measure():
        yield _ok_or_warning(
            "memory",
            f"{level.where} has {format_size(level.free)} of {format_size(level.limit)} free",
            "Pages are charged to the job that creates them. Free some, or give the job more "
            "memory (--memory in Docker, --mem in Slurm).",
            good=level.free >= max(_LITTLE_MEMORY, level.limit // 20),
        )


def _software() -> Finding:
    python = f"Python {platform.python_version()}"
    try:
        return Finding("version", f"{python}, torch {importlib.metadata.version('torch')}")
    except importlib.metadata.PackageNotFoundError:
        return Finding("version", f"{python}, no torch: NumPy arrays work, and tensors need it")


def _kernel() -> Finding:
    try:
        leases.check_kernel()
    except CannotStart as error:
        remedy = "Use a runtime that gives processes the host's Linux kernel, and mount /proc."
        return _failure("kernel", confinement.naming_sandbox(str(error)), remedy)
    return Finding("kernel", f"Linux {platform.release()} counts leases")


def _identity() -> Iterator[Finding]:
    if problem := confinement.setuid_problem():
        yield _warning("process", problem, "Start every process that shares names as one user.")
    try:
        confinement.open_pagemap().close()
    except ShmdError as error:
        yield _warning("process", error.problem, error.remedy)


def _huge_pages() -> Finding:
    if mmap.PAGESIZE > 4096:
        # The probe would prove nothing: it is smaller than one of this kernel's huge pages.
        return Finding("huge pages", f"not sought, since pages are {format_size(mmap.PAGESIZE)}")
    try:
        if _gets_a_huge_page():
            return Finding("huge pages", "segments of 2 MiB or more get them")
    except ImportError as error:
        return _failure("version", f"the native module does not load: {error}", "Reinstall shmd.")
    cause, remedy = _why_no_huge_pages()
    text = f"unavailable, so large segments are slower to make and to attach: {cause}"
    return _warning("huge pages", text, remedy)


def _gets_a_huge_page() -> bool:
    """Backs one as a client would, and looks. Neither settings nor madvise's answer tell."""
    with contextlib.suppress(OSError), open(memfd.create("shmd-probe"), "wb") as file:
        size = 2 * HUGE_PAGE  # a smaller mapping need not start on a huge page
        file.truncate(size)
        os.posix_fallocate(file.fileno(), 0, mmap.PAGESIZE)
        region = native.core.Region(file.fileno(), size, mmap.MAP_SHARED)
        libc.madvise(region.address, HUGE_PAGE, libc.MADV_COLLAPSE)
        ctypes.memset(region.address, 0, 1)
        mappings = os.fsdecode(Path("/proc/self/smaps").read_bytes())
        huge = re.search(rf"(?ms)^{region.address:08x}-.*?^ShmemPmdMapped: +(\d+)", mappings)
        return bool(huge and int(huge[1]))
    return False


def _why_no_huge_pages() -> tuple[str, str]:
    """The cause and its remedy."""
    if confinement.is_gvisor():
        return "gVisor gives none", confinement.OTHER_RUNTIME
    if not _SHMEM_ENABLED.exists():
        return (
            f"there is no {_SHMEM_ENABLED}",
            "Use a kernel built with CONFIG_TRANSPARENT_HUGEPAGE.",
        )
    if "THP_enabled:\t0" in Path("/proc/self/status").read_text(errors="replace"):
        return "a parent process turned them off with PR_SET_THP_DISABLE", "Start without it."
    setting = _SHMEM_ENABLED.read_text()
    enable = f"As root, and at each boot: echo within_size > {_SHMEM_ENABLED}"
    if "[deny]" in setting:
        return "shmem_enabled is `deny`", enable
    # For an empty range, a kernel takes any advice that it knows.
    if re.search(r"\[(never|advise)]", setting) and not libc.madvise(0, 0, libc.MADV_COLLAPSE):
        return "this kernel lacks MADV_COLLAPSE, which came with Linux 6.1", enable
    return "the kernel found no free 2 MiB", "As root: echo 1 > /proc/sys/vm/compact_memory"


def _limits() -> Iterator[Finding]:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield _ok_or_warning(
        "limits",
        f"ulimit -n is {files:,}; a tensor takes no descriptor",
        "A call takes a few while it lasts: `ulimit -n 1024`.",
        good=files >= 256,
    )
    space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if space != resource.RLIM_INFINITY:
        yield _warning(
            "limits",
            f"ulimit -v is {format_size(space)}, and every mapped segment counts against it",
            "`ulimit -v unlimited`; limit the job's memory with a cgroup instead.",
        )
    for name, enough, why in _SYSCTLS:
        with contextlib.suppress(OSError):
            value = int(Path("/proc/sys", *name.split(".")).read_text())
            remedy = f"Raise it, as {why}: sysctl -w {name}=524288"
            yield _ok_or_warning("limits", f"{name} is {value:,}", remedy, good=value >= enough)
