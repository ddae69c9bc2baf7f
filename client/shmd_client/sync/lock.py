"""Mutual exclusion that notices a dead owner."""

import functools
import math
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable

from shmd_client import native, process
from shmd_client.link.presence import Presence
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.sync import cooperative
from shmd_client.sync.primitive import Primitive, describe
from shmd_protos.errors import InvalidRequest, NotFound, PeerDied, Timeout

# Offsets. The first word is the owner's presence key, or 0.
_WAKEUP, _LABEL = 8, 16

# [the owner that `acquire` last tried to replace, whether it did], for undoing it after Ctrl-C.
_Attempt = list[int]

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
    """As `threading.Lock`, it is not reentrant, and any thread of its owner may release it."""

    KIND = "lock"
    LAYOUT = 1
    # More than of barriers: a lock that nobody else holds cannot tell of its owner's death.
    RECENT = 1024
    NBYTES = 24

    def acquire(
        self, timeout: float | None = None, recover: bool = False, *, blocking: bool = True
    ) -> bool:
        """False if `timeout` runs out. A caller that gives none expects True, and gets Timeout.

        If the owner has died this raises PeerDied, or with `recover` takes the lock over.
        """
        mapping = self.mapping
        seconds = math.inf if timeout == -1 else self._seconds(timeout)
        attempt: _Attempt = []
        try:
            if self._take(mapping.address, 0, attempt) or not (
                owner := self._contend(mapping, seconds if blocking else 0.0, recover, attempt)
            ):
                # A thread that met a lost daemon while the lock was free has given up its name.
                if mapping.forgotten:
                    self._release_lost(mapping)
                native.core.store(mapping.address + _LABEL, self._label)
                mapping.locked_by = threading.get_ident()
                return True
        except BaseException:
            if attempt[1:] == [True]:
                # A dead owner gets it back, so that the next caller is warned too.
                native.core.replace(mapping.address, self._presence.key, attempt[0])
                native.core.notify(mapping.address + _WAKEUP)
            raise
        if blocking and (timeout is None or seconds == math.inf):
            if owner == self._presence.key and _would_wait_for_itself(mapping):
                raise InvalidRequest(
                    f"{self} is held by the code that this signal handler or finalizer has "
                    "interrupted, so a wait for it would never end. Have the handler set a flag, "
                    "and take the lock once it has returned."
                )
            mine = " (this process: it is not reentrant)" if owner == self._presence.key else ""
            raise Timeout(self._waited(seconds, f"{self._who(mapping, owner)}{mine}"))
        return False

    def release(self) -> None:
        """A lock whose daemon has been replaced is released too, and then raises NotFound."""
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
        """True of a dead owner's lock too."""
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

    def _take(self, word: int, owner: int, attempt: _Attempt) -> int:
        attempt[:] = [owner]
        # Ctrl-C can come between a call and the use of its result, but not inside `extend`.
        attempt.extend(map(native.core.replace, [word], [owner], [self._presence.key]))
        return attempt[1]

    def _contend(
        self, mapping: SegmentMapping, seconds: float, recover: bool, attempt: _Attempt
    ) -> int:
        """Returns 0 with the lock taken, or the key of the process that still has it."""
        word, deadline = mapping.address, time.monotonic() + seconds

        def check() -> None:
            self._check()
            if not self._presence.is_alive(owner):
                raise _OwnerDied

        while not self._take(word, 0, attempt):
            if not (owner := native.core.load(word)):
                continue
            left = deadline - time.monotonic()
            if owner == self._presence.key and seconds and _would_wait_for_itself(mapping):
                return owner
            try:
                if not cooperative.wait_while(word, owner, word + _WAKEUP, left, check):
                    return owner
            except _OwnerDied:
                if recover and self._take(word, owner, attempt):
                    break
                # Otherwise it released the lock before it ended, or another has recovered it.
                if native.core.load(word) == owner:
                    raise PeerDied(
                        f"{self._who(mapping, owner)} ended while it held {self}, and what that "
                        "guards may be half written. Take it over with acquire(recover=True)."
                    ) from None
        return 0

    def _who(self, mapping: SegmentMapping, key: int) -> str:
        return describe(key, native.core.load(mapping.address + _LABEL))


def _would_wait_for_itself(mapping: SegmentMapping) -> bool:
    """For a lock that this process holds. Outside a handler, another thread may release it."""
    # An `acquire` that was interrupted may have the lock, and not have said so yet.
    stack = traceback.walk_stack(sys._getframe())
    calls = [frame for frame, _ in stack if frame.f_code is Lock.acquire.__code__]
    nested = any(frame.f_locals.get("mapping") is mapping for frame in calls[1:])
    return nested or (mapping.locked_by == threading.get_ident() and process.is_interrupting())
