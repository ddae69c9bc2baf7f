"""Files in memory. Conda's Pythons have neither os.memfd_create nor the constants for seals."""

import ctypes
import os

F_ADD_SEALS, F_GET_SEALS = 1033, 1034
SEAL_SEAL, SEAL_SHRINK, SEAL_GROW = 1, 2, 4
_CLOEXEC, _ALLOW_SEALING = 1, 2

_libc = ctypes.CDLL(None, use_errno=True)


def create(label: str) -> int:
    descriptor: int = _libc.memfd_create(label.encode(), _CLOEXEC | _ALLOW_SEALING)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return descriptor
