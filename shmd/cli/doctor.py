"""shmd doctor"""

import contextlib
import ctypes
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
from pathlib import Path
from typing import NamedTuple

from shmd.cli import output, views
from shmd.cli.install import CONFIG_FILE, check_config_file
from shmd.daemon.errors import CannotStart
from shmd.daemon.server import leases
from shmd_client import native
from shmd_client.link import listing
from shmd_client.link.discovery import find_daemon, find_namespace
from shmd_client.link.link import link_to
from shmd_client.memory.sizes import HUGE_PAGE
from shmd_client.process import libc
from shmd_protos.address import DESCRIPTOR_SOCKET, SYSTEM_FOLDER, Address
from shmd_protos.advice import SEE_DOCTOR
from shmd_protos.errors import PermissionDenied, ShmdError
from shmd_protos.system import headroom, memfd
from shmd_protos.system.cuda_driver import NOT_READY
from shmd_protos.units import format_size
from shmd_protos.users import user_name
from shmd_protos.v1 import shmd_pb2 as pb
from shmd_protos.version import __version__

_STYLES = {"ok": output.GREEN, "warn": output.BOLD_YELLOW, "fail": output.BOLD_RED}
_INDENT = 18
_NEARLY_FULL = 0.9
_LITTLE_MEMORY = 256 << 20
_SHMEM_ENABLED = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
# The setting, the least that is enough, and what depends on it.
_SYSCTLS = (
    ("vm.max_map_count", 65530, "a process maps each segment that it holds"),
    ("fs.inotify.max_user_watches", 65536, "the daemon must poll for segments past that"),
)
_OTHER_RUNTIME = "Use a runtime that gives processes a Linux kernel, such as runc or Kata."
_IF_DENIED = (
    "Under SELinux, `ausearch -m avc -ts recent` shows a denial, and audit2allow makes a rule of "
    "it; a container may instead run with `--security-opt label=disable`. If it shows none, ask "
    "the node's operator for access to the daemon's folder."
)


class Finding(NamedTuple):
    """It is a problem if it has a remedy and is not `good`: a warning, unless it is `fatal`."""

    subject: str
    text: str
    remedy: str = ""
    good: bool = False
    fatal: bool = False

    def report(self) -> dict[str, str]:
        remedy = "" if self.good else self.remedy
        level = "ok" if not remedy else "fail" if self.fatal else "warn"
        return {"subject": self.subject, "text": self.text, "remedy": remedy, "level": level}


def doctor(address: str | None, as_json: bool) -> None:
    reports = [finding.report() for finding in (*_daemon(address), *_machine())]
    if as_json:
        output.print_json(reports)
    else:
        for report in reports:
            _print(**report)
    sys.exit(int(any(report["level"] == "fail" for report in reports)))


def _print(subject: str, text: str, remedy: str, level: str) -> None:
    # A path or a command must stay whole, to be copied.
    wrapper = textwrap.TextWrapper(
        max(output.screen_width() - _INDENT, 20), break_long_words=False, break_on_hyphens=False
    )
    lines = wrapper.wrap(output.plain(text)) + wrapper.wrap(output.plain(remedy and f"-> {remedy}"))
    label = output.styled(f"{level:6}", _STYLES[level])
    print(f"{label}{subject:12}" + f"\n{'':{_INDENT}}".join(lines))


def _daemon(given: str | None) -> Iterator[Finding]:
    """Which daemon answers, and how much room it has."""
    address, may_start = find_daemon(given)
    own = Address.of_this_user()
    own_runs = _is_bound(own)
    if address.location == SYSTEM_FOLDER and CONFIG_FILE.exists():
        yield _settings()
    if address != own and own_runs:
        yield Finding(
            "daemon",
            f"a second daemon of yours runs at {own}, and its clients see other names",
            f"Let the jobs that use it end, and it exits. `shmd ls --address {own}` shows them.",
        )
    if may_start and not own_runs:
        yield Finding("daemon", f"none is running; the first client will start one at {own}")
        return
    link = link_to(address)
    try:
        status = link.status()
    except ShmdError as error:
        remedy = error.remedy
        if not remedy or SEE_DOCTOR in remedy:
            remedy = _IF_DENIED if isinstance(error, PermissionDenied) else "See the daemon's log."
        yield Finding("daemon", error.problem or str(error), remedy, fatal=True)
        return
    yield Finding("daemon", f"pid {status.pid} answers at {address} ({_origin(given, address)})")
    yield Finding("namespace", f"relative names are under /{find_namespace(None)}/")
    yield Finding(
        "version",
        f"the daemon runs shmd {status.version}, and this command {__version__}",
        "Upgrade the older one. `systemctl reload shmd` then loads the daemon's new code.",
        good=status.version == __version__,
    )
    for pool in status.pools:
        yield Finding(
            "pool",
            f"{pool.device} uses {format_size(pool.used)} of {format_size(pool.capacity)}",
            "`shmd top` shows the largest segments. Their holders must let go of held ones, and "
            "`shmd rm NAME` frees a kept one. Or raise the pool's capacity.",
            good=pool.used <= _NEARLY_FULL * pool.capacity,
        )
        for user in pool.users:
            if user.HasField("quota"):
                name, _, used, quota, _ = views.user_row(pool, user)
                yield Finding(
                    "quota",
                    f"{name} uses {used} of {quota} on {pool.device}",
                    "`shmd ls` shows what to free. Or raise the quota, under [users].",
                    good=user.used <= _NEARLY_FULL * user.quota,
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
        return Finding("settings", str(error), remedy, fatal=True)
    return Finding("settings", f"{CONFIG_FILE} is valid")


def _descriptors(status: pb.StatusReply) -> Iterator[Finding]:
    with contextlib.suppress(OSError):
        limits = Path(f"/proc/{status.pid}/limits").read_text()
        for limit in map(int, re.findall(r"Max open files +(\d+)", limits)):
            yield Finding(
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
            yield Finding("gpu", problem, "Start the fabric manager. The daemon keeps trying.")
            continue
        yield Finding(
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
            yield Finding(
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
            yield Finding(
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
    try:
        torch = f"torch {importlib.metadata.version('torch')}"
    except importlib.metadata.PackageNotFoundError:
        torch = "no torch: NumPy arrays work, and tensors need it"
    yield Finding("version", f"Python {platform.python_version()}, {torch}")
    yield _kernel()
    yield from _identity()
    yield _huge_pages()
    yield from _limits()
    for level in headroom.measure():
        yield Finding(
            "memory",
            f"{level.where} has {format_size(level.free)} of {format_size(level.limit)} free",
            "Pages are charged to the job that creates them. Free some, or give the job more "
            "memory (--memory in Docker, --mem in Slurm).",
            good=level.free >= max(_LITTLE_MEMORY, level.limit // 20),
        )


def _kernel() -> Finding:
    try:
        leases.check_kernel()
    except CannotStart as error:
        remedy = "Use a runtime that gives processes the host's Linux kernel, and mount /proc."
        return Finding("kernel", str(error), remedy, fatal=True)
    return Finding("kernel", f"Linux {platform.release()} counts leases")


def _identity() -> Iterator[Finding]:
    """The causes behind the client's errors that point here."""
    if (real := os.getuid()) != (effective := os.geteuid()):
        text = (
            f"this process has real uid {real} and effective uid {effective}, as under a setuid "
            f"launcher, so it has the names and access of uid {effective} and not those of {real}"
        )
        yield Finding("process", text, "Start every process that shares names as one user.")
    if leases.is_gvisor():
        text = "gVisor hides the locks of a daemon outside it, so deaths of peers go unnoticed"
        yield Finding("process", text, _OTHER_RUNTIME)
    try:
        open("/proc/self/pagemap", "rb").close()
    except PermissionError:
        pass  # as after a change of uid, where smaps serves instead
    except OSError as error:
        cause, remedy = error.strerror, "Mount /proc, on a kernel with PROC_PAGE_MONITOR."
        if leases.is_gvisor():
            cause, remedy = "gVisor has none", _OTHER_RUNTIME
        text = f"private_bytes cannot read /proc/self/pagemap: {cause}"
        yield Finding("process", text, remedy)


def _huge_pages() -> Finding:
    if mmap.PAGESIZE > 4096:
        # The probe would prove nothing: it is smaller than one of this kernel's huge pages.
        return Finding("huge pages", f"not sought, since pages are {format_size(mmap.PAGESIZE)}")
    if _gets_a_huge_page():
        return Finding("huge pages", "segments of 2 MiB or more get them")
    cause, remedy = _why_no_huge_pages()
    text = f"unavailable, so large segments are slower to make and to attach: {cause}"
    return Finding("huge pages", text, remedy)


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
    if leases.is_gvisor():
        return "gVisor gives none", _OTHER_RUNTIME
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
    yield Finding(
        "limits",
        f"ulimit -n is {files:,}; a tensor takes no descriptor",
        "A call takes a few while it lasts: `ulimit -n 1024`.",
        good=files >= 256,
    )
    space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if space != resource.RLIM_INFINITY:
        yield Finding(
            "limits",
            f"ulimit -v is {format_size(space)}, and every mapped segment counts against it",
            "`ulimit -v unlimited`; limit the job's memory with a cgroup instead.",
        )
    for name, enough, why in _SYSCTLS:
        with contextlib.suppress(OSError):
            value = int(Path("/proc/sys", *name.split(".")).read_text())
            remedy = f"Raise it, as {why}: sysctl -w {name}=524288"
            yield Finding("limits", f"{name} is {value:,}", remedy, good=value >= enough)
