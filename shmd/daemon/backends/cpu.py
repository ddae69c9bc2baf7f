"""CPU memory: sealed memfds, whose pages their creator backs."""

import fcntl
import mmap
import os

from shmd_protos.system import headroom, memfd

_SEALS = memfd.SEAL_GROW | memfd.SEAL_SHRINK | memfd.SEAL_SEAL


class CpuBackend:
    name = device = "cpu"
    default_share = 0.5
    granularity = mmap.PAGESIZE

    def __init__(self) -> None:
        self.total = min(level.limit for level in headroom.measure())

    def create(self, size: int) -> tuple[int, ...]:
        return (sealed_memfd("shmd", size),)


def sealed_memfd(label: str, size: int) -> int:
    """A file that no holder can truncate under the others, which would give them bus errors."""
    descriptor = memfd.create(label)
    try:
        # The default, 0777, would let another user's reader reopen it for writing.
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, memfd.F_ADD_SEALS, _SEALS)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
