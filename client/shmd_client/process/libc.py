"""The C library's calls that Python lacks, or has only for the addresses that its `mmap` gave."""

import ctypes
import functools
import os

_libc = ctypes.CDLL(None, use_errno=True)
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mprotect.argtypes = _libc.madvise.argtypes
_libc.malloc.restype = ctypes.c_void_p
_libc.malloc.argtypes = [ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]

PROT_NONE = 0
MAP_NORESERVE = 0x4000
MADV_DONTDUMP = 16
MADV_POPULATE_WRITE = 23
MADV_COLLAPSE = 25

munmap = _libc.munmap
inotify_init, inotify_watch = _libc.inotify_init1, _libc.inotify_add_watch


def mprotect(address: int, size: int, protection: int) -> None:
    if _libc.mprotect(address, size, protection):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def trim_heap() -> None:
    """Give the kernel what malloc is keeping. Only glibc keeps much, and only it has the call."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


@functools.cache
def let_heap_keep(nbytes: int) -> None:
    """Have glibc keep twice so much freed memory for reuse, instead of a few hundred KiB.

    It keeps twice the size of the largest block that has been freed, if that is under 32 MiB. So
    this frees one, untouched. Unlike mallopt, that leaves the user's own settings in force.
    """
    _libc.free(_libc.malloc(nbytes))


def madvise(address: int, size: int, advice: int) -> bool:
    """Whether the kernel took the advice."""
    return not _libc.madvise(address, size, advice)
