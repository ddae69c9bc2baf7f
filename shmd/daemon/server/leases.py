"""Makes segments' files and leases on them, and checks that this kernel counts those."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import select

from shmd.daemon.errors import CannotStart
from shmd_protos import locks
from shmd_protos.system import memfd

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
_IN_CLOSE = 0x18
_FIXED_SIZE = memfd.SEAL_GROW | memfd.SEAL_SHRINK


def sealed_memfd(label: str, size: int, *, by_path: bool = False, public: bool = False) -> int:
    """A file that no holder can truncate under the others, which would give them bus errors.

    With `by_path`, a holder can open it again as /proc/self/fd/N, for reading. If it is to be
    `public`, its creator can still add the seal against writes.
    """
    descriptor = memfd.create(label)
    try:
        # The default, 0777, would let another user's reader reopen it for writing.
        os.fchmod(descriptor, 0o644 if by_path else 0o600)
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, memfd.F_ADD_SEALS, _FIXED_SIZE | (0 if public else memfd.SEAL_SEAL))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def watch_closes(inotify: int, descriptor: int) -> int:
    """Returns the watch's number, which is negative if the kernel has none to give."""
    return int(libc.inotify_add_watch(inotify, b"/proc/self/fd/%d" % descriptor, _IN_CLOSE))


def reopen(descriptor: int, readonly: bool) -> int:
    # Not dup, which would share our open file description, and with it every lock.
    access = os.O_RDONLY if readonly else os.O_RDWR
    return os.open(f"/proc/self/fd/{descriptor}", access | os.O_NONBLOCK)


def new_lease(descriptor: int, key: int, readonly: bool) -> int:
    """A descriptor whose lock lasts until its last copy is closed and its last mapping gone."""
    lease = reopen(descriptor, readonly)
    try:
        locks.lock(lease, key)
    except OSError:
        os.close(lease)
        raise
    return lease


def check_kernel() -> None:
    """Try one lease from start to end, and refuse to run where that fails, as in some sandboxes."""
    try:
        with contextlib.ExitStack() as stack:
            owner = sealed_memfd("shmd-probe", mmap.PAGESIZE)
            stack.callback(os.close, owner)
            _check_seals(owner)
            events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if events >= 0:
                stack.callback(os.close, events)
            # A `Watcher` that gets no instance says so, and one that gets no watch sweeps.
            watched = watch_closes(events, owner) >= 0
            _check_locks(owner)
            if watched:
                _check_close_was_reported(events)
    except (OSError, CannotStart) as error:
        needs = "shmd needs sealed memfds, /proc/self/fd and open-file-description locks: "
        sandbox = " (under gVisor: use a runtime such as runc)" if is_gvisor() else ""
        raise CannotStart(f"{needs}{error}{sandbox}") from error


def is_gvisor() -> bool:
    """By the version that its kernel gives. It only words messages: what works is tried."""
    return os.uname().version == "#1 SMP Sun Jan 10 15:06:54 PST 2016"


def _check_seals(owner: int) -> None:
    with contextlib.suppress(PermissionError):
        os.ftruncate(owner, 0)
        raise CannotStart(
            "this kernel lets a sealed memfd shrink, so one holder could crash all the others"
        )


def _check_locks(owner: int) -> None:
    lease = new_lease(owner, 1, readonly=False)
    # Not Python's mmap, which keeps a descriptor and so would prove nothing.
    length = ctypes.c_size_t(1)
    address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, lease, ctypes.c_long())
    os.close(lease)
    while_mapped = locks.is_locked(owner, 1)
    libc.munmap(ctypes.c_void_p(address), length)
    if not while_mapped or locks.is_locked(owner, 1):
        raise CannotStart(
            "this kernel does not keep an open-file-description lock exactly as long as its file "
            "is mapped, and shmd counts references that way"
        )


def _check_close_was_reported(events: int) -> None:
    poll = select.poll()
    poll.register(events, select.POLLIN)
    if not poll.poll(1000):
        raise CannotStart(
            "this kernel's inotify does not report that a memfd was closed, so shmd would never "
            "free one"
        )
