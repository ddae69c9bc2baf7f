"""A process's part in a group: joining, running its collectives in order, and leaving."""

import collections
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from shmd_client import process, torch_private
from shmd_client.connection.discovery import find_daemon
from shmd_client.connection.link import link_to
from shmd_client.distributed import calls, peers
from shmd_client.distributed.collectives.local import LocalGroup
from shmd_client.distributed.internode.cluster import Cluster
from shmd_client.distributed.p2p.queues import ProgressThread
from shmd_client.distributed.work import FINISHED, PendingWork, Work, seconds
from shmd_client.transport.locking import if_free
from shmd_protos.errors import InvalidRequest

Transport = LocalGroup | Cluster

# How long a process that is exiting gives to calls that it never waited for.
EXIT_SECONDS = 2.0

Job = Callable[[], object]


class Membership:
    def __init__(self, request: Any) -> None:
        index, size = request.group_rank, request.group_size
        timeout = seconds(request.timeout, math.inf)
        link = link_to(*find_daemon(None))
        ranks = request.global_ranks_in_group or range(size)
        self.members = peers.meet(link, request.store, index, ranks, timeout)
        me = self.members[index]
        near = [member for member in self.members if member.node == me.node]
        local = LocalGroup(link, near, near.index(me), timeout)
        transport = local if len(near) == size else Cluster(local, self.members, index, request)
        self._parts: tuple[LocalGroup, Transport, ProgressThread] | None
        self._parts = (local, transport, ProgressThread(local.queues))
        self._runner = Runner(self._interrupted)
        self._pid = process.pid

    def settle(self, request: Any) -> None:
        """The last step of joining. The second barrier keeps the store up until all are done."""
        transport = self.parts()[1]
        self.barrier(transport)
        peers.forget(request.store, request.group_rank)
        self.barrier(transport)

    def barrier(self, transport: Transport) -> None:
        nothing = [None] * len(self.members)
        transport.exchange(calls.BARRIER, nothing, nothing, True)

    def run(
        self,
        operation: str,
        collective: Callable[[Transport], object],
        results: list[torch.Tensor],
        options: Any,
    ) -> Work:
        local, transport, _ = self.parts()

        def job() -> None:
            local.operation, local.options = operation, options
            collective(transport)

        # Older releases of torch do not say, and the default is to return at once.
        return self._runner.run(operation, job, results, getattr(options, "asyncOp", True))

    def leave(self, patience: float, message_patience: float) -> None:
        """Give pending collectives and messages so many seconds, and then let go of everything."""
        parts, self._parts = self._parts, None
        # Not `process.pid`: a forked child may collect the group before that has been updated.
        if parts is None or self._pid != os.getpid():
            return
        local, transport, progress = parts
        local.closing = time.monotonic() + patience
        self._runner.close()
        progress.close(time.monotonic() + message_patience)
        local.liveness.leave()
        if isinstance(transport, Cluster):
            transport.close()

    def _interrupted(self, error: BaseException) -> None:
        if parts := self._parts:
            parts[0].fail(error)

    def parts(self) -> tuple[LocalGroup, Transport, ProgressThread]:
        """Raises if this process may no longer use them."""
        if self._pid != process.pid:
            raise InvalidRequest(
                f"this process group belongs to pid {self._pid}, and a forked child cannot use it"
            )
        if self._parts is None:
            raise InvalidRequest("this process group has been destroyed")
        return self._parts


class Runner:
    """Runs calls one at a time, in order: in the caller's thread if it can, or else in its own."""

    def __init__(self, interrupted: Callable[[BaseException], None]) -> None:
        self._interrupted = interrupted
        self._queue: collections.deque[_Queued] = collections.deque()
        self._turn = threading.Lock()
        self._finisher: int | None = None
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def run(self, operation: str, job: Job, tensors: list[torch.Tensor], later: bool) -> Work:
        if self._finisher and self._finishing_here():
            # Called from a future's callback, as in DDP's hooks. In a rank where that future was
            # complete already, this call ran ahead of the queue. All ranks must keep one order.
            job()
            return Work(tensors)
        if not later and not self._queue and not self._turn.locked():
            with self._turn:
                job()
            return FINISHED
        work = _Queued(self, operation, job, tensors)
        self._queue.append(work)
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
            while not work.is_completed() and self._queue:
                self._run_next()

        try:
            # Never block for the turn. Its holder may go on to a later call, in which the other
            # ranks are waiting for something that this thread has yet to do.
            if_free(self._turn, run)
            if not work.is_completed():
                work.sleep(math.inf)
        except BaseException as error:
            # The effect of Ctrl-C must not depend on which thread happened to take the call.
            if not work.is_completed():
                self._interrupted(error)
            raise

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
            if self._queue:
                with self._turn:
                    while self._queue:
                        self._run_next()

    def _run_next(self) -> None:
        work = self._queue[0]
        try:
            self._queue.popleft()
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
