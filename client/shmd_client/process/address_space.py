"""Finds which limit made an mmap fail. The kernel says ENOMEM for every one of them."""

import contextlib
import errno
import mmap
import os
import resource

from shmd_protos.errors import OutOfMemory
from shmd_protos.units import format_size

# A large mapping first reserves this much more, to start on a huge page.
_ALIGNMENT = 2 << 20
# A mapping may need a few entries for a moment, and Python may have freed some since it failed.
_SPARE_MAPPINGS = 16
_STRICT_OVERCOMMIT = 2


def cannot_map(what: str, size: int, error: OSError) -> OutOfMemory:
    return OutOfMemory(f"cannot map {what}: {shortage(size, error)}")


def map_file(descriptor: int, what: str) -> mmap.mmap:
    """All of a file that is not empty, for reading. Other failures stay OSErrors."""
    try:
        return mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise cannot_map(what, os.fstat(descriptor).st_size, error) from error


def shortage(size: int, error: OSError, let_go: str = "") -> str:
    """The cause and its remedy, for a mapping of `size` bytes that has just failed with `error`.

    `let_go` says how to have fewer mappings, in case it is their number that is too great.
    """
    if error.errno == errno.EAGAIN:
        return (
            "this process locks all that it maps (mlockall), and has reached its limit on that. "
            "Raise `ulimit -l`."
        )
    with contextlib.suppress(OSError, MemoryError):
        if error.errno == errno.ENOMEM and (found := _diagnose(size, let_go)):
            return found
    return f'the kernel says "{error.strerror}". `shmd doctor` shows this process\'s limits.'


def _diagnose(size: int, let_go: str) -> str | None:
    used, data = _sizes("VmSize", "VmData")
    if _exceeds(used + size + _ALIGNMENT, space := resource.getrlimit(resource.RLIMIT_AS)[0]):
        return (
            f"this process uses {format_size(used)} of its limit of {format_size(space)} on "
            "address space (ulimit -v). Let go of some memory, or raise the limit with "
            "`ulimit -v unlimited`."
        )
    if _count_mappings() + _SPARE_MAPPINGS > _setting("max_map_count"):
        remedy = f"{let_go}. Or raise the limit" if let_go else "Raise the limit"
        return (
            f"this process has reached vm.max_map_count. {remedy} with "
            "`sysctl -w vm.max_map_count=N`."
        )
    if not _has_free_range(size + _ALIGNMENT):
        return (
            f"this process's address space, of which it uses {format_size(used)}, has no free "
            "range that large. Ask for less, or let go of large mappings. A cache takes address "
            "space for its whole capacity, however little it holds."
        )
    # The last two count only copy-on-write mappings, which is how read-only segments are mapped.
    if _exceeds(data + size, limit := resource.getrlimit(resource.RLIMIT_DATA)[0]):
        return (
            f"this process uses {format_size(data)} of its limit of {format_size(limit)} on "
            "private memory (ulimit -d), which counts read-only segments too. Raise the limit with "
            "`ulimit -d unlimited`."
        )
    if _setting("overcommit_memory") == _STRICT_OVERCOMMIT:
        return (
            "the machine has reached its commit limit, which with vm.overcommit_memory=2 counts a "
            "read-only segment once for each process. Raise vm.overcommit_ratio, or use "
            "`sysctl -w vm.overcommit_memory=0`."
        )
    return None


def _exceeds(size: int, limit: int) -> bool:
    return limit != resource.RLIM_INFINITY and size > limit


def _sizes(*names: str) -> list[int]:
    with open("/proc/self/status", errors="replace") as status:
        fields = dict(line.partition(":")[::2] for line in status)
    return [int(fields.get(name, "0").split()[0]) << 10 for name in names]


def _count_mappings() -> int:
    """Line by line, as this process may be unable to map room for the whole list."""
    with open("/proc/self/maps", "rb") as maps:
        return sum(1 for _ in maps)


def _setting(name: str) -> int:
    with open(f"/proc/sys/vm/{name}") as file:
        return int(file.read())


def _has_free_range(size: int) -> bool:
    try:
        mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=0).close()
    except (OSError, OverflowError):
        return False
    return True
