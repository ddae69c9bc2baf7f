"""Files in memory. Conda's Pythons have neither os.memfd_create nor the constants for seals."""

import ctypes
import os

F_ADD_SEALS, F_GET_SEALS = 1033, 1034
SEAL_SEAL, SEAL_SHRINK, SEAL_GROW, SEAL_WRITE = 1, 2, 4, 8
_CLOEXEC, _ALLOW_SEALING = 1, 2

_libc = ctypes.CDLL(None, use_errno=True)


def create(label: str) -> int:
    return create_in([], label)


def create_in(descriptors: list[int], label: str) -> int:
    """Also appends the descriptor to the list, in a step that Ctrl-C cannot divide."""
    descriptors.extend(map(_libc.memfd_create, [label.encode()], [_CLOEXEC | _ALLOW_SEALING]))
    if descriptors[-1] < 0:
        descriptors.pop()
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return descriptors[-1]
