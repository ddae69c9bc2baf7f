"""What a client started from this shell would meet."""

import contextlib
import importlib.metadata
import mmap
import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

from shmd.cli.checks import Finding, failure, judged, warning
from shmd.daemon.errors import CannotStart
from shmd.daemon.server import leases
from shmd_client import libc, native
from shmd_client.memory.backing import HUGE_PAGE
from shmd_protos.units import format_size
from shmd_system import headroom, memfd

_LITTLE_MEMORY = 256 << 20
# The setting, the least that is enough, and what depends on it.
_SYSCTLS = (
    ("vm.max_map_count", 65530, "a process maps each segment that it holds"),
    ("fs.inotify.max_user_watches", 65536, "the daemon must poll for segments past that"),
)


def findings() -> Iterator[Finding]:
    yield _software()
    yield _kernel()
    yield _huge_pages()
    yield from _limits()
    for level in headroom.measure():
        yield judged(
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
        return warning("version", f"{python}, no torch", "Clients need it: `pip install torch`.")


def _kernel() -> Finding:
    try:
        leases.check_kernel()
    except CannotStart as error:
        remedy = "Use a runtime that gives processes the host's Linux kernel, and mount /proc."
        return failure("kernel", str(error), remedy)
    return Finding("kernel", f"Linux {platform.release()} counts leases")


def _huge_pages() -> Finding:
    if mmap.PAGESIZE > 4096:
        # The probe would prove nothing: it is smaller than one of this kernel's huge pages.
        return Finding("huge pages", f"not sought, since pages are {format_size(mmap.PAGESIZE)}")
    try:
        if _collapses():
            return Finding("huge pages", "segments of 2 MiB or more get them")
    except ImportError as error:
        return failure("version", f"the native module does not load: {error}", "Reinstall shmd.")
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    if not setting.exists():
        remedy = "Use a kernel built with CONFIG_TRANSPARENT_HUGEPAGE."
    elif "[deny]" in setting.read_text():
        remedy = f"As root: echo never > {setting} (shmd does not need `always`)."
    elif "THP_enabled:\t0" in Path("/proc/self/status").read_text():
        remedy = "A parent process turned them off with PR_SET_THP_DISABLE; start without it."
    else:
        remedy = (
            "They need Linux 6.1 and unfragmented memory. As root: "
            "echo 1 > /proc/sys/vm/compact_memory"
        )
    return warning("huge pages", "unavailable, so large segments are slower to make", remedy)


def _collapses() -> bool:
    """Tries it as a client would, since the settings alone do not tell."""
    with contextlib.suppress(OSError), open(memfd.create("shmd-probe"), "wb") as file:
        size = 2 * HUGE_PAGE  # a smaller mapping need not start on a huge page
        file.truncate(size)
        os.posix_fallocate(file.fileno(), 0, mmap.PAGESIZE)
        region = native.core.Region(file.fileno(), size, mmap.MAP_SHARED)
        return libc.madvise(region.address, HUGE_PAGE, libc.MADV_COLLAPSE)
    return False


def _limits() -> Iterator[Finding]:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield judged(
        "limits",
        f"ulimit -n is {files:,}; a tensor takes no descriptor",
        "A call takes a few while it lasts: `ulimit -n 1024`.",
        good=files >= 256,
    )
    space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if space != resource.RLIM_INFINITY:
        yield warning(
            "limits",
            f"ulimit -v is {format_size(space)}, and every mapped segment counts against it",
            "`ulimit -v unlimited`; limit the job's memory with a cgroup instead.",
        )
    for name, enough, why in _SYSCTLS:
        with contextlib.suppress(OSError):
            value = int(Path("/proc/sys", *name.split(".")).read_text())
            remedy = f"Raise it, as {why}: sysctl -w {name}=524288"
            yield judged("limits", f"{name} is {value:,}", remedy, good=value >= enough)
