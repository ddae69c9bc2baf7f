"""CPU memory: sealed memfds, whose pages their creator backs."""

import fcntl
import os

from shmd_protos.system import memfd

_SEALS = memfd.SEAL_GROW | memfd.SEAL_SHRINK | memfd.SEAL_SEAL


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
