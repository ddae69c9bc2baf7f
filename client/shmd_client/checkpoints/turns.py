"""Lets one call at a time work on checkpoints, though a signal's handler may want to save."""

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

from shmd_client.process import greenlets
from shmd_protos.errors import InvalidRequest

# What schedulers and people send to say that a job is about to end.
_WARNINGS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT)


class Turns:
    def __init__(self) -> None:
        self._lock = _thread.RLock()
        # The thread or greenlet whose turn it is, or 0.
        self._taken = 0

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        me = greenlets.current()
        if greenlets.present():  # the lock lets all of one thread's greenlets in
            greenlets.wait_until(lambda: self._taken in (0, me))
        with _handlers_put_off(), self._lock:
            if self._taken:
                raise InvalidRequest(
                    "these checkpoints are in the middle of another call in this thread. Have the "
                    "signal's handler set a flag, and save from the training loop."
                )
            try:
                self._taken = me
                yield
            finally:
                self._taken = 0


@contextlib.contextmanager
def _handlers_put_off() -> Iterator[None]:
    """Until the block ends. A signal mask would not do: any other thread can take the signal."""
    arrived: list[int] = []

    def deliver() -> None:
        for number in dict.fromkeys(arrived):
            # Not by raising it again: Python has told the wakeup descriptor, which asyncio reads.
            if callable(handler := signal.getsignal(number)):
                handler(number, sys._getframe())

    with contextlib.ExitStack() as stack:
        stack.callback(deliver)
        for number in _WARNINGS if threading.current_thread() is threading.main_thread() else ():
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: arrived.append(number))
        yield
