"""Hands out leases, and notices when the kernel has ended one."""

import asyncio
import contextlib
import ctypes
import itertools
import logging
import mmap
import os
import select
import struct
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Generic, TypeVar

from shmd.daemon.backends.cpu import sealed_memfd
from shmd.daemon.errors import CannotStart
from shmd_protos import locks

log = logging.getLogger(__name__)
Subject = TypeVar("Subject", bound=Hashable)

_libc = ctypes.CDLL(None, use_errno=True)
_IN_CLOSE, _IN_Q_OVERFLOW = 0x18, 0x4000
_EVENT = struct.Struct("iIII")
# The kernel reports a close before it drops that file's locks, so one look is not enough.
_SECOND_LOOK, _LAST_LOOK = 0.01, 1.0
_GATHER_SECONDS, _SWEEP_SECONDS = 0.005, 0.25
# How many files are looked at in one go. Calls are served between one such slice and the next.
SLICE = 32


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
            events = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if events >= 0:
                stack.callback(os.close, events)
            # A `Watcher` that gets no instance says so, and one that gets no watch sweeps.
            watched = _libc.inotify_add_watch(events, b"/proc/self/fd/%d" % owner, _IN_CLOSE) >= 0
            _check_locks(owner)
            if watched:
                _check_close_was_reported(events)
    except (OSError, CannotStart) as error:
        needs = "shmd needs sealed memfds, /proc/self/fd and open-file-description locks: "
        sandbox = " (this process runs under gVisor)" if is_gvisor() else ""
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
    _libc.mmap.restype = ctypes.c_void_p
    length = ctypes.c_size_t(1)
    address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, lease, ctypes.c_long())
    os.close(lease)
    while_mapped = locks.is_locked(owner, 1)
    _libc.munmap(ctypes.c_void_p(address), length)
    if not while_mapped or locks.is_locked(owner, 1):
        raise CannotStart(
            "this kernel does not keep an open-file-description lock exactly as long as its file "
            "is mapped, and shmd counts references that way"
        )


def _check_close_was_reported(events: int) -> None:
    poll = select.poll()
    poll.register(events, select.POLLIN)
    if not poll.poll(1000 * _LAST_LOOK):
        raise CannotStart(
            "this kernel's inotify does not report that a memfd was closed, so shmd would never "
            "free one"
        )


class Watcher(Generic[Subject]):
    """Calls `look` with the files on which a lease may have ended.

    When there are too many for one look they join `backlog`, and it calls `on_backlog`.
    """

    def __init__(
        self,
        look: Callable[[Collection[Subject]], None],
        on_backlog: Callable[[], None] = lambda: None,
    ) -> None:
        self.backlog: dict[Subject, None] = {}
        self._look, self._on_backlog = look, on_backlog
        # Those that never wait behind others.
        self._urgent: set[Subject] = set()
        self._loop = asyncio.get_running_loop()
        self._inotify = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._inotify < 0:
            raise CannotStart(
                f"inotify: {os.strerror(ctypes.get_errno())}. Raise fs.inotify.max_user_instances."
            )
        self._poll = select.poll()
        self._poll.register(self._inotify, select.POLLIN)
        self._subjects: dict[int, Subject] = {}
        self._watches: dict[Subject, int] = {}
        self._unwatched: set[Subject] = set()
        self._recent: set[Subject] = set()
        self._older: set[Subject] = set()
        self._scheduled: set[Callable[[], None]] = set()
        self._listen()

    def add(self, subject: Subject, descriptor: int, urgent: bool = False) -> None:
        if urgent:
            self._urgent.add(subject)
        path = f"/proc/self/fd/{descriptor}".encode()
        watch = _libc.inotify_add_watch(self._inotify, path, _IN_CLOSE)
        if watch >= 0:
            self._subjects[watch], self._watches[subject] = subject, watch
            return
        if not self._unwatched:
            log.warning("out of inotify watches, so polling; raise fs.inotify.max_user_watches")
        self._unwatched.add(subject)
        self._schedule(self._sweep, _SWEEP_SECONDS)

    def remove(self, subject: Subject) -> None:
        for group in (self._unwatched, self._recent, self._older):
            group.discard(subject)
        self.backlog.pop(subject, None)
        if subject in self._watches:
            watch = self._watches.pop(subject)
            del self._subjects[watch]
            _libc.inotify_rm_watch(self._inotify, watch)

    def catch_up(self) -> None:
        """See every release that a caller made before its request, or put it in the backlog."""
        closed: list[Subject] = []
        while self._poll.poll(0):
            # Events on a file carry no name, so all have one size.
            for watch, mask, _, _ in _EVENT.iter_unpack(os.read(self._inotify, 1 << 16)):
                if mask & _IN_Q_OVERFLOW:
                    closed += self._watches
                elif watch in self._subjects:
                    closed.append(self._subjects[watch])
        self._recent.update(closed)
        if self._recent:
            self._schedule(self._look_again, _SECOND_LOOK)
            if len(self._recent) <= SLICE:
                self._look(list(self._recent))
            else:
                self._examine({*closed, *(self._urgent & self._recent)})

    def work(self) -> None:
        """Look at one slice of the backlog, the latest first."""
        self._look([self.backlog.popitem()[0] for _ in range(min(SLICE, len(self.backlog)))])

    def postpone(self, subjects: Iterable[Subject]) -> None:
        self.backlog.update(zip(subjects, itertools.repeat(None)))
        self._on_backlog()

    def _examine(self, subjects: set[Subject]) -> None:
        if len(subjects) > SLICE:
            self.postpone(subjects - self._urgent)
            subjects = subjects & self._urgent
        if subjects:
            self._look(list(subjects))

    def _listen(self) -> None:
        self._loop.add_reader(self._inotify, self._on_event)

    def _on_event(self) -> None:
        # The first close is seen at once. Those that follow hard on it are seen together, so that a
        # busy client does not wake the daemon for each.
        self._loop.remove_reader(self._inotify)
        self._loop.call_later(_GATHER_SECONDS, self._listen)
        self.catch_up()

    def _look_again(self) -> None:
        suspects, self._recent = self._recent, set()
        self._older |= suspects
        self._examine(suspects)
        if self._older:
            self._schedule(self._close_batch, _SECOND_LOOK * 10)

    def _close_batch(self) -> None:
        # Each batch waits its whole second, however late in the batch a suspect joined.
        batch, self._older = self._older, set()
        self._examine(batch)
        self._loop.call_later(_LAST_LOOK, lambda: self._examine(batch & self._watches.keys()))

    def _sweep(self) -> None:
        if not self.backlog:
            self._examine(self._unwatched)
        if self._unwatched:
            self._schedule(self._sweep, _SWEEP_SECONDS)

    def _schedule(self, step: Callable[[], None], delay: float) -> None:
        if step not in self._scheduled:
            self._scheduled.add(step)
            self._loop.call_later(delay, self._run, step)

    def _run(self, step: Callable[[], None]) -> None:
        self._scheduled.remove(step)
        step()
