"""Mutual exclusion that notices a dead owner."""

import functools
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from shmd_client import native
from shmd_client.link.presence import Presence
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

# The key that this process takes each lock with, and its pid, which tells it from a forked child.
# The link has another key once the daemon has been replaced.
_keys: "weakref.WeakKeyDictionary[SegmentMapping, tuple[int, int]]" = weakref.WeakKeyDictionary()


class NotOwned(InvalidRequest, RuntimeError):
    """A RuntimeError too, as from `threading`."""


class _OwnerDied(Exception):
    pass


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
            native.core.unlock, word, word + _WAKEUP, lock._presence.key, os.getpid(), then
        )


class Lock(Primitive):
    """A lock between processes, from `Client.lock`. Use it in a `with` statement.

    It is neither reentrant nor fair. It belongs to a process, any thread of which may release it.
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
        """Whether any process holds the lock, if only one that has died."""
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
        return _keys.get(mapping) == (native.core.load(mapping.address), os.getpid())

    @staticmethod
    def _has_state(mapping: SegmentMapping) -> bool:
        return False  # another process that owns it keeps the name itself

    def _identify(self, mapping: SegmentMapping, presence: Presence) -> None:
        _keys[mapping] = presence.key, os.getpid()
        super()._identify(mapping, presence)

    def _release_lost(self, mapping: SegmentMapping) -> None:
        """Gives up the name along with the lock, and raises NotFound."""
        word = mapping.address
        native.core.unlock(word, word + _WAKEUP, *_keys[mapping], bool)
        self._revalidate(mapping)

    def _after_exit(self, kept_mapped: SegmentMapping, released: bool) -> None:
        if released:
            self._check()
        else:
            self.release()

    def _take(self, mapping: SegmentMapping, owner: int, attempt: list[Any]) -> bool:
        """Takes it from `owner`. `attempt` becomes [owner], with a second item if that worked."""
        attempt[:] = [owner]
        replaced = map(native.core.replace, (mapping.address,), (owner,), (self._presence.key,))
        won = itertools.compress((mapping,), replaced)
        # One call into C takes the lock and notes the thread, so no handler can come in between.
        attempt.extend(map(setattr, won, ("locked_by",), (threading.get_ident(),)))
        return len(attempt) > 1

    def _contend(
        self, mapping: SegmentMapping, seconds: float, must: bool, recover: bool, attempt: list[Any]
    ) -> bool:
        """Whether it took the lock in time. With `must`, it raises in place of False."""
        word, deadline = mapping.address, Deadline(seconds)

        def check() -> None:
            self._check()
            if not self._presence.is_alive(owner):
                raise _OwnerDied

        def is_released(within: float) -> bool:
            return waits.wait_while(word, owner, word + _WAKEUP, within, check)

        while not self._take(mapping, 0, attempt):
            if not (owner := native.core.load(word)):
                continue
            ours = owner == self._presence.key
            try:
                if ours and mapping.locked_by == threading.get_ident():
                    if is_released(min(deadline.left, _HANDOVER_SECONDS)):
                        continue
                    if not deadline.expired and is_interrupting():
                        if not must:
                            return False
                        raise InvalidRequest(
                            f"{self} is held by the code that this signal handler or finalizer has "
                            "interrupted, so a wait for it would never end. Have the handler set a "
                            "flag, and take the lock once it has returned."
                        )
                if not is_released(deadline.left):
                    if not must:
                        return False
                    hint = " (this process: it is not reentrant)" if ours else ""
                    raise Timeout(self._waited(seconds, self._who(mapping, owner) + hint))
            except _OwnerDied:
                if recover and self._take(mapping, owner, attempt):
                    break
                # Otherwise it released the lock before it ended, or another has recovered it.
                if native.core.load(word) == owner:
                    raise PeerDied(
                        f"{self._who(mapping, owner)} ended while it held {self}, and what that "
                        "guards may be half written. Take it over with acquire(recover=True)."
                    ) from None
        return True

    def _who(self, mapping: SegmentMapping, key: int) -> str:
        return describe(key, native.core.load(mapping.address + _LABEL))
