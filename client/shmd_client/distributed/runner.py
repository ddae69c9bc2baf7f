"""Runs a group's calls, in a thread that is waiting for one or else in a thread of the group's."""

import collections
import math
import queue
import threading
import time
from collections.abc import Callable

import torch

from shmd_client.distributed.work import FINISHED, Work
from shmd_client.process.interrupts import Guard, if_free
from shmd_client.torch_glue import private as torch_private

Job = Callable[[], object]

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
                self.guard.run(self._with_turn, self.drain)

    def _with_turn(self, job: Job) -> None:
        with self.turn:
            job()


class Runner(Driver):
    """Runs collectives one at a time, in the order in which they were called."""

    def __init__(self, interrupted: Callable[[BaseException], None]) -> None:
        super().__init__("shmd-group")
        self._interrupted = interrupted
        self._queue: collections.deque[_Queued] = collections.deque()

    def run(self, operation: str, job: Job, tensors: list[torch.Tensor], later: bool) -> Work:
        if self._finisher and self.in_callback():
            # As in DDP's hooks. In a rank where that future was complete already, this call ran
            # ahead of the queue, and all ranks must keep one order.
            try:
                self._finisher = None  # or a handler's call would run in the middle of this one
                job()
            finally:
                self._finisher = threading.get_ident()
            return Work(operation, tensors).finish()
        if not later and not self._queue and not self.turn.locked():
            self.guard.run(self._with_turn, job)
            return FINISHED
        self.guard.check()
        work = _Queued(self, operation, job, tensors)
        self._queue.append(work)
        self.wake()
        if not later:
            work.wait()
        elif torch_private.backward_id() != -1:
            # DDP would get the error through a future, which turns it into a bare RuntimeError.
            torch_private.after_backward(work.wait)
        return work

    def run_until(self, work: "_Queued") -> None:
        """Returns when `work` has finished. Running it here saves two thread switches."""
        try:
            if_free(self.turn, lambda: self.drain(work.is_completed))
            if not work.is_completed():
                work.sleep(math.inf)
        except BaseException as error:
            # The effect of Ctrl-C must not depend on which thread happened to take the call.
            if not work.is_completed():
                self._interrupted(error)
            raise

    def is_busy(self) -> bool:
        return bool(self._queue)

    def drain(self, enough: Callable[[], bool] = bool) -> None:
        while self._queue and not enough():
            work = self._queue[0]
            try:
                self._queue.popleft()
                try:
                    work.jobs.pop()()
                except Exception as error:
                    self.finish(work, error)
                else:
                    self.finish(work, None)
            except BaseException as error:
                # The job may not have begun, and the other ranks would take the next one for it.
                self._interrupted(error)
                self.finish(work, error)
                raise


class _Queued(Work):
    def __init__(
        self, runner: Runner, operation: str, job: Job, tensors: list[torch.Tensor]
    ) -> None:
        super().__init__(operation, tensors)
        self._runner = runner
        self.jobs = [job]

    def _advance(self, timeout: float) -> None:
        if timeout == math.inf:
            self._runner.guard.run(self._runner.run_until, self)
        else:
            super()._advance(timeout)
