"""Runs a group's calls, in a thread that is waiting for one or else in a thread of the group's."""

import queue
import threading
import time

from shmd_client.distributed.work import Work
from shmd_client.process.interrupts import Guard

_REFUSAL = (
    "this signal handler, finalizer or callback has interrupted a call of the same process group, "
    "which cannot go on until it returns. Have it set a flag, and make the call afterwards."
)


class Driver:
    """Has a thread do what is pending, unless a caller takes the `turn` and does it first.

    A caller never blocks for the turn. Its holder may go on to a later call, in which the other
    ranks are waiting for something that this caller has yet to do.
    """

    def __init__(self, name: str, head_start: float = 0.0) -> None:
        self.turn = threading.Lock()
        # Whatever takes the turn or waits for its holder runs under this.
        self.guard = Guard(_REFUSAL)
        self._name, self._head_start = name, head_start
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        # The thread that has the turn, while it runs the callbacks of a future.
        self._finisher: int | None = None

    def is_busy(self) -> bool:
        raise NotImplementedError

    def drain(self) -> None:
        """Does all that is pending. The thread calls it with the turn."""
        raise NotImplementedError

    def wake(self) -> None:
        if not self._thread:
            self.guard.run(self._start)
        if self._wakeups.empty():
            self._wakeups.put(True)

    def close(self) -> None:
        """Returns when all that is pending has ended, unless that would be a wait for itself."""
        if self._thread:
            self._wakeups.put(False)
            if self._thread is not threading.current_thread() and not self.guard.is_inside():
                self._thread.join()

    def finish(self, work: Work, error: BaseException | None) -> None:
        try:
            self._finisher = threading.get_ident()
            work.finish(error)
        finally:
            self._finisher = None

    def in_callback(self) -> bool:
        return self._finisher == threading.get_ident()

    def _start(self) -> None:
        with self._starting:
            if not self._thread:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._thread = thread

    def _serve(self) -> None:
        more = True
        while more:
            more = self._wakeups.get()
            if self._head_start:
                time.sleep(self._head_start)
            if self.is_busy():
                self.guard.run(self._drain_in_turn)

    def _drain_in_turn(self) -> None:
        with self.turn:
            self.drain()
