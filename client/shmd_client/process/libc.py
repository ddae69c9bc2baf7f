"""The C library's calls that Python lacks, or has only for the addresses that its `mmap` gave."""

import ctypes
import functools
import mmap
import os

_libc = ctypes.CDLL(None, use_errno=True)
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mprotect.argtypes = _libc.madvise.argtypes
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [*_libc.madvise.argtypes, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.malloc.restype = ctypes.c_void_p
_libc.malloc.argtypes = [ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]

PROT_NONE = 0
_MAP_FIXED = 0x10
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


def share_read_only(address: int, size: int, file: int) -> None:
    """Maps the file's own pages in place of what is at the address."""
    if _libc.mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, file, 0) != address:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def set_exit_status(status: int) -> None:
    """Whatever the program passes to `exit`, which Python calls once it has closed its files."""
    _libc.__cxa_atexit(_libc._exit, ctypes.c_void_p(status), None)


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
