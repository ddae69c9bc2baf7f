"""Lets one call at a time work on checkpoints, though a signal's handler may want to save."""

import _thread
import contextlib
from collections.abc import Iterator

from shmd_client.checkpoints import background
from shmd_client.process import greenlets
from shmd_client.process.interrupts import handlers_put_off
from shmd_protos.errors import InvalidRequest


class CallLock:
    def __init__(self) -> None:
        self._lock = _thread.RLock()
        # The thread or greenlet that has it, or 0.
        self._holder = 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        me = greenlets.current()
        if greenlets.present():  # the lock lets all of one thread's greenlets in
            greenlets.wait_until(lambda: self._holder in (0, me))
        with handlers_put_off(), self._lock:
            if self._holder:
                raise InvalidRequest(
                    "these checkpoints are in the middle of another call in this thread. Have the "
                    "signal's handler set a flag, and save from the training loop."
                )
            try:
                self._holder = me
                background.wait()
                yield
            finally:
                self._holder = 0
