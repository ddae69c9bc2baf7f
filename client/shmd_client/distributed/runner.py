"""Keeps a group's collectives in the order in which they were called."""

import collections
import math
import queue
import threading
from collections.abc import Callable

import torch

from shmd_client import process
from shmd_client.distributed.work import FINISHED, PendingWork, Work
from shmd_client.process.interrupts import if_free
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest

Job = Callable[[], object]


def refuse_if_interrupting() -> None:
    """For a call that finds the group in use by one of the program's own threads."""
    if process.is_interrupting():
        raise InvalidRequest(
            "this signal handler or finalizer has interrupted a call of the same process group, "
            "which cannot go on until it returns. Have it set a flag, and make the call afterwards."
        )


class Runner:
    """Runs calls one at a time, in order: in the caller's thread if it can, or else in its own."""

    def __init__(self, interrupted: Callable[[BaseException], None]) -> None:
        self._interrupted = interrupted
        self.queue: collections.deque[_Queued] = collections.deque()
        # Held by whichever thread is running a call.
        self.turn = threading.Lock()
        self._finisher: int | None = None
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        # Whether it is our own thread that has the turn.
        self._serving = False

    def run(self, operation: str, job: Job, tensors: list[torch.Tensor], later: bool) -> Work:
        if self._finisher and self._finishing_here():
            # Called from a future's callback, as in DDP's hooks. In a rank where that future was
            # complete already, this call ran ahead of the queue. All ranks must keep one order.
            job()
            return Work(tensors)
        if not later and not self.queue and not self.turn.locked():
            with self.turn:
                job()
            return FINISHED
        self._check_reentry()
        work = _Queued(self, operation, job, tensors)
        self.queue.append(work)
        self._wake()
        if not later:
            work.wait()
        elif torch_private.backward_id() != -1:
            # DDP would get the error through a future, which turns it into a bare RuntimeError.
            torch_private.after_backward(work.wait)
        return work

    def close(self) -> None:
        """Returns when everything queued has finished or failed."""
        if self._thread:
            self._wakeups.put(False)
            if self._thread is not threading.current_thread() and not self._finishing_here():
                self._thread.join()

    def run_until(self, work: "_Queued") -> None:
        """Returns when `work` has finished. Running it here saves two thread switches."""

        def run() -> None:
            while not work.is_completed() and self.queue:
                self._run_next()

        self._check_reentry()
        try:
            # Never block for the turn. Its holder may go on to a later call, in which the other
            # ranks are waiting for something that this thread has yet to do.
            if_free(self.turn, run)
            if not work.is_completed():
                work.sleep(math.inf)
        except BaseException as error:
            # The effect of Ctrl-C must not depend on which thread happened to take the call.
            if not work.is_completed():
                self._interrupted(error)
            raise

    def _check_reentry(self) -> None:
        if (self.turn.locked() and not self._serving) or self._starting.locked():
            refuse_if_interrupting()

    def _finishing_here(self) -> bool:
        return self._finisher == threading.get_ident()

    def _wake(self) -> None:
        if self._thread is None:
            with self._starting:
                if self._thread is None:
                    thread = threading.Thread(target=self._serve, name="shmd-group", daemon=True)
                    thread.start()
                    self._thread = thread
        self._wakeups.put(True)

    def _serve(self) -> None:
        more = True
        while more:
            more = self._wakeups.get()
            if self.queue:
                with self.turn:
                    self._serving = True
                    while self.queue:
                        self._run_next()
                    self._serving = False

    def _run_next(self) -> None:
        work = self.queue[0]
        try:
            self.queue.popleft()
            try:
                work.jobs.pop()()
            except Exception as error:
                self._finish(work, error)
            else:
                self._finish(work, None)
        except BaseException as error:
            # The job may not have begun, and the other ranks would take the next one for it.
            self._interrupted(error)
            self._finish(work, error)
            raise

    def _finish(self, work: "_Queued", error: BaseException | None) -> None:
        try:
            self._finisher = threading.get_ident()
            work.finish(error)
        finally:
            self._finisher = None


class _Queued(PendingWork):
    def __init__(
        self, runner: Runner, operation: str, job: Job, tensors: list[torch.Tensor]
    ) -> None:
        super().__init__(operation, tensors)
        self._runner = runner
        self.jobs = [job]

    def _advance(self, timeout: float) -> None:
        if timeout == math.inf:
            self._runner.run_until(self)
        else:
            super()._advance(timeout)
