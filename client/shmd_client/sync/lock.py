"""Mutual exclusion that notices a dead owner."""

import functools
import math
import os
import threading
from collections.abc import Callable
from itertools import compress, starmap
from typing import Any

from shmd_client import native, process
from shmd_client.memory import waits
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.process.clock import Deadline
from shmd_client.process.interrupts import is_interrupting
from shmd_client.sync.primitive import Primitive, describe
from shmd_protos.errors import InvalidRequest, NotFound, PeerDied, Timeout

# Offsets. The first word is the owner's presence key, or 0.
_WAKEUP, _LABEL = 8, 16

# A thread that asks for its own lock again waits this long for another to release it, before it
# pays for `is_interrupting`.
_HANDOVER_SECONDS = 0.05


class NotOwned(InvalidRequest, RuntimeError):
    """A RuntimeError too, as from `threading`."""


class _Exit:
    """An `__exit__` that runs no Python until it has released the lock.

    Python delivers a Ctrl-C from the block's last statement before the first line of an ordinary
    method, which would leave the lock held. `with` looks `__exit__` up before it enters the block,
    so this returns a native call that is ready to run.
    """

    def __get__(self, lock: "Lock | None", kind: object = None) -> Callable[..., None]:
        if lock is None:  # as ExitStack looks it up
            return lambda lock, *exception: lock.release()
        mapping = lock.mapping
        word, then = mapping.address, functools.partial(lock._after_exit, mapping)
        return functools.partial(
            native.core.unlock, word, word + _WAKEUP, lock._presence.key, process.pid, then
        )


class Lock(Primitive):
    """A lock between processes, from `Client.lock`. Use it in a `with` statement.

    It is neither reentrant nor fair. It belongs to a process, any thread of which may release it.

    A process that drops the handle of an unlocked lock lets go once it has opened 1,024 more locks.
    """

    KIND = "lock"
    LAYOUT = 1
    # More than of barriers: a lock that nobody else holds cannot tell of its owner's death.
    RECENT = 1024
    NBYTES = 24

    def acquire(
        self, timeout: float | None = None, recover: bool = False, *, blocking: bool = True
    ) -> bool:
        """Take the lock and return True, or return False once `timeout` seconds have passed.

        With no `timeout` it waits for the client's, and then raises Timeout. With -1 it waits for
        ever, and with `blocking=False` not at all. If the owner has died this raises PeerDied, or
        with `recover` takes the lock over. A signal handler or finalizer whose own thread holds
        the lock does not wait: it gets InvalidRequest, or False if it gave a `timeout`.

        Only a `__del__` or a `weakref.finalize` counts as a finalizer. The callback of a bare
        `weakref.ref` waits until its timeout.
        """
        mapping = self.mapping
        seconds = self.timeout
        if timeout is not None:
            seconds = math.inf if timeout == -1 else self._seconds(timeout)
        attempt: list[Any] = []
        try:
            if not self._take(mapping, 0, attempt):
                must = blocking and (timeout is None or seconds == math.inf)
                if not self._contend(mapping, seconds if blocking else 0, must, recover, attempt):
                    return False
            # A thread that met a lost daemon while the lock was free has given up its name.
            if mapping.forgotten:
                self._release_lost(mapping)
            native.core.store(mapping.address + _LABEL, self._label)
            return True
        except BaseException:
            if attempt[1:]:
                # A dead owner gets it back, so that the next caller is warned too.
                native.core.replace(mapping.address, self._presence.key, attempt[0])
                native.core.notify(mapping.address + _WAKEUP)
            raise

    def release(self) -> None:
        """Release the lock. Raises RuntimeError unless this process holds it.

        A lock whose daemon has been replaced is released too, and then this raises NotFound.
        """
        try:
            mapping = self.mapping
        except NotFound:
            if not ((lost := self._mapping) and self._is_owned(lost)):
                raise
            mapping = lost
        if mapping.forgotten:
            self._release_lost(mapping)
        word = mapping.address
        if not native.core.unlock(word, word + _WAKEUP, self._presence.key, os.getpid(), bool):
            owner = native.core.load(word)
            whom = self._who(mapping, owner) if owner else "nobody"
            raise NotOwned(f"{self} is held by {whom}, so this process cannot release it")

    def locked(self) -> bool:
        """Whether the lock is held. It is also True if its owner has died."""
        mapping = self.mapping
        return bool(native.core.load(mapping.address))

    # Not a method that calls it: Python 3.10 can raise a Ctrl-C as any call returns.
    __enter__ = acquire
    __exit__ = _Exit()

    @staticmethod
    def _is_idle(mapping: SegmentMapping) -> bool:
        return not native.core.load(mapping.address)

    @staticmethod
    def _is_owned(mapping: SegmentMapping) -> bool:
        return mapping.locked_by[:2] == (native.core.load(mapping.address), os.getpid())

    def _release_lost(self, mapping: SegmentMapping) -> None:
        """Gives up the name along with the lock, and raises NotFound."""
        # The link has another key by now.
        word, (key, pid, _) = mapping.address, mapping.locked_by
        native.core.unlock(word, word + _WAKEUP, key, pid, bool)
        self._revalidate(mapping)

    def _after_exit(self, kept_mapped: SegmentMapping, released: bool) -> None:
        if released:
            self._check()
        else:
            self.release()

    def _take(self, mapping: SegmentMapping, owner: int, attempt: list[Any]) -> bool:
        """Takes it from `owner`. `attempt` becomes [owner], with a second item if that worked."""
        attempt[:] = [owner]
        taker = self._presence.key, process.pid, threading.get_ident()
        won = starmap(native.core.replace, [(mapping.address, owner, taker[0])])
        # One call into C takes the lock and notes who did, so no handler can come in between.
        attempt.extend(starmap(setattr, compress([(mapping, "locked_by", taker)], won)))
        return len(attempt) > 1

    def _contend(
        self, mapping: SegmentMapping, seconds: float, must: bool, recover: bool, attempt: list[Any]
    ) -> bool:
        """Whether it took the lock in time. With `must`, it raises in place of False."""
        word, deadline = mapping.address, Deadline(seconds)

        def check() -> None:
            self._check()
            if self._presence.is_alive(owner):
                return
            if recover:
                self._take(mapping, owner, attempt)
            # It may have released the lock before it ended, or another may have recovered it.
            elif native.core.load(word) == owner:
                raise PeerDied(
                    f"{self._who(mapping, owner)} ended while it held {self}, and what that "
                    "guards may be half written. Take it over with acquire(recover=True)."
                )

        def changes_hands(within: float) -> bool:
            # A wait's last `check` comes after its last look, and may find that the owner has died.
            in_time = waits.wait_while(word, owner, word + _WAKEUP, within, check)
            return in_time or native.core.load(word) != owner

        while not (attempt[1:] or self._take(mapping, 0, attempt)):
            if not (owner := native.core.load(word)):
                continue
            if mapping.locked_by == (owner, process.pid, threading.get_ident()):
                if changes_hands(min(deadline.left, _HANDOVER_SECONDS)):
                    continue
                if not deadline.expired and is_interrupting():
                    if not must:
                        return False
                    raise InvalidRequest(
                        f"{self} is held by the code that this signal handler or finalizer has "
                        "interrupted, so a wait for it would never end. Have the handler set a "
                        "flag, and take the lock once it has returned."
                    )
            if not changes_hands(deadline.left):
                if not must:
                    return False
                hint = " (this process: it is not reentrant)" * (owner == self._presence.key)
                raise Timeout(self._waited(seconds, self._who(mapping, owner) + hint))
        return True

    def _who(self, mapping: SegmentMapping, key: int) -> str:
        return describe(key, native.core.load(mapping.address + _LABEL))
