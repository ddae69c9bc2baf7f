"""Notices when the kernel has ended a lease."""

import asyncio
import ctypes
import logging
import os
import select
import struct
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from shmd.daemon.errors import CannotStart
from shmd.daemon.server.leases import libc, watch_closes

log = logging.getLogger(__name__)
Subject = TypeVar("Subject", bound=Hashable)

_IN_Q_OVERFLOW = 0x4000
_EVENT = struct.Struct("iIII")
# The kernel reports a close before it drops that file's locks, so one look is not enough. These are
# the pauses before each further one.
_PAUSES = (0.01, 0.1, 1.0)
_GATHER_SECONDS, _SWEEP_SECONDS = 0.005, 0.25
# How many files are looked at in one go. Calls are served between one such slice and the next.
SLICE = 32


class Watcher(Generic[Subject]):
    """Calls `look` with the files on which a lease may have ended.

    When there are too many for one look they join `backlog`. A `look` that finds one must have
    `work` called soon.
    """

    def __init__(self, look: Callable[[list[Subject]], None]) -> None:
        self.backlog: dict[Subject, None] = {}
        # The files that are due for a further look, each with the batch of its latest close.
        self.suspects: dict[Subject, set[Subject]] = {}
        self._look = look
        # Those that never wait behind others.
        self._urgent: set[Subject] = set()
        self._loop = asyncio.get_running_loop()
        self._inotify = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._inotify < 0:
            raise CannotStart(
                f"inotify: {os.strerror(ctypes.get_errno())}. Raise fs.inotify.max_user_instances."
            )
        self._poll = select.poll()
        self._poll.register(self._inotify, select.POLLIN)
        self._subjects: dict[int, Subject] = {}
        self._watches: dict[Subject, int] = {}
        self._unwatched: set[Subject] = set()
        self._sweeping = self._gathering = False
        # The batch that closes join until its first pause is over. `catch_up` looks at all of it.
        self._recent: set[Subject] = set()
        self._listen()

    def add(self, subject: Subject, descriptor: int, urgent: bool = False) -> None:
        if urgent:
            self._urgent.add(subject)
        watch = watch_closes(self._inotify, descriptor)
        if watch >= 0:
            self._subjects[watch], self._watches[subject] = subject, watch
            return
        self._unwatched.add(subject)
        if not self._sweeping:
            log.warning("out of inotify watches, so polling; raise fs.inotify.max_user_watches")
            self._sweeping = True
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)

    def remove(self, subject: Subject) -> None:
        self._unwatched.discard(subject)
        self._recent.discard(subject)
        self.suspects.pop(subject, None)
        self.backlog.pop(subject, None)
        if subject in self._watches:
            watch = self._watches.pop(subject)
            del self._subjects[watch]
            libc.inotify_rm_watch(self._inotify, watch)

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
        if closed:
            if not self._gathering:
                self._gathering = True
                self._loop.call_later(_PAUSES[0], self._look_again, self._recent, _PAUSES[1:])
            self._recent.update(closed)
            self.suspects.update(dict.fromkeys(closed, self._recent))
        if len(self._recent) > SLICE:
            self._examine({*closed, *(self._urgent & self._recent)})
        elif self._recent:
            self._examine(self._recent)

    def is_unsure(self, subject: Subject) -> bool:
        """Whether it may have lost a lease that `catch_up` has not seen."""
        just_seen = subject in self._recent and len(self._recent) <= SLICE
        return subject in self.backlog or (subject in self.suspects and not just_seen)

    def work(self) -> None:
        """Look at one slice of the backlog, the latest first."""
        self._look([self.backlog.popitem()[0] for _ in range(min(SLICE, len(self.backlog)))])

    def _examine(self, subjects: set[Subject]) -> None:
        if len(subjects) > SLICE:
            self.backlog.update(dict.fromkeys(subjects - self._urgent))
            subjects = subjects & self._urgent
        self._look(list(subjects))

    def _listen(self) -> None:
        self._loop.add_reader(self._inotify, self._on_event)

    def _on_event(self) -> None:
        # The first close is seen at once. Those that follow hard on it are seen together, so that a
        # busy client does not wake the daemon for each.
        self._loop.remove_reader(self._inotify)
        self._loop.call_later(_GATHER_SECONDS, self._listen)
        self.catch_up()

    def _look_again(self, batch: set[Subject], pauses: tuple[float, ...]) -> None:
        if batch is self._recent:
            self._recent, self._gathering = set(), False
        # The others have been freed, or have had a later close and belong to its batch.
        batch -= {subject for subject in batch if self.suspects.get(subject) is not batch}
        if batch and pauses:
            self._loop.call_later(pauses[0], self._look_again, batch, pauses[1:])
        else:
            for subject in batch:
                del self.suspects[subject]
        self._examine(batch)

    def _sweep(self) -> None:
        if not self.backlog:
            self._examine(self._unwatched)
        self._sweeping = bool(self._unwatched)
        if self._sweeping:
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)
