"""A process's part in a group: joining, running its collectives in order, and leaving."""

import collections
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import torch

from shmd_client import process
from shmd_client.distributed import peers
from shmd_client.distributed.collectives.cluster import Cluster
from shmd_client.distributed.collectives.node import Node
from shmd_client.distributed.collectives.plans import Step
from shmd_client.distributed.driver import Driver
from shmd_client.distributed.p2p.message import Message
from shmd_client.distributed.p2p.over_gloo import OverGloo
from shmd_client.distributed.work import FINISHED, Work, seconds
from shmd_client.link.discovery import find_daemon
from shmd_client.link.link import link_to
from shmd_client.process.clock import Deadline
from shmd_client.process.interrupts import if_free
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest


class Membership(Driver):
    """It is apart from the ProcessGroup so that it can leave once that has been collected."""

    def __init__(self, request: Any) -> None:
        super().__init__("shmd-group")
        index, timeout = request.group_rank, seconds(request.timeout, math.inf)
        link = link_to(*find_daemon(None))
        ranks = request.global_ranks_in_group or range(request.group_size)
        self.members = members = peers.meet(link, request.store, index, ranks, timeout)
        self.spans_nodes = len({member.node for member in members}) > 1
        given = link, members, index, timeout
        self._transport: Node | None = (
            Cluster(*given, request) if self.spans_nodes else Node(*given)
        )
        self._over_gloo, self._queue = OverGloo(), collections.deque[_Queued]()
        self._index, self._pid = index, process.pid

    def transport(self) -> Node:
        """Raises if this process may no longer use it."""
        if self._pid != process.pid:
            raise InvalidRequest(
                f"this process group belongs to pid {self._pid}, and a forked child cannot use it"
            )
        if (transport := self._transport) is None:
            raise InvalidRequest("this process group has been destroyed")
        return transport

    def run(
        self, operation: str, steps: list[Step], results: list[torch.Tensor], options: Any
    ) -> Work:
        """Runs collectives one at a time, in the order in which they were called."""
        transport = self.transport()
        # Older releases of torch do not say, and the default is to return at once.
        later = getattr(options, "asyncOp", True)
        if not (later or self._queue or self.turn.locked()):
            self.guard.run(self._run_now, transport, operation, steps, options)
            return FINISHED
        job = functools.partial(transport.run, operation, steps, options)
        if self.in_callback():
            # As in DDP's hooks. In a rank where that future was complete already, this call ran
            # ahead of the queue, and all ranks must keep one order.
            finisher = self._finisher
            try:
                self._finisher = None  # or a handler's call would run in the middle of this one
                job()
            finally:
                self._finisher = finisher
            return Work(operation, results).finish()
        self.guard.check()
        work = _Queued(self, operation, job, results)
        self._queue.append(work)
        self.wake()
        if not later:
            work.wait()
        elif torch_private.backward_id() != -1:
            # DDP would get the error through a future, which turns it into a bare RuntimeError.
            torch_private.after_backward(work.wait)
        return work

    def post(
        self, operation: str, tensor: torch.Tensor, peer: int | None, tag: int, gloo: Any
    ) -> Work:
        transport = self.transport()
        work = Message(operation, tensor, peer, tag, self.members, self._index, transport.timeout)
        # Even for a peer on this node, since a receive from any rank cannot wait on two transports.
        if self.spans_nodes:
            self._over_gloo.post(gloo, work, tensor)
        else:
            transport.queues.post(work)
        return work

    def leave(self, patience: float, message_patience: float) -> None:
        """Give pending collectives and messages so many seconds, and then let go of everything."""
        transport, self._transport = self._transport, None
        # Not `process.pid`: a forked child may collect the group before that has been updated.
        if transport and self._pid == os.getpid():
            transport.closing = Deadline(patience)
            self.close()
            self._over_gloo.close(message_patience)
            transport.close(message_patience)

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

    def _run_now(self, transport: Node, operation: str, steps: list[Step], options: Any) -> None:
        with self.turn:
            transport.run(operation, steps, options)

    def _interrupted(self, error: BaseException) -> None:
        if transport := self._transport:
            transport.fail(error)


class _Queued(Work):
    def __init__(
        self,
        owner: Membership,
        operation: str,
        job: Callable[[], None],
        tensors: list[torch.Tensor],
    ) -> None:
        super().__init__(operation, tensors)
        self._owner = owner
        self.jobs = [job]

    def _advance(self, timeout: float) -> None:
        if timeout == math.inf:
            self._owner.guard.run(self._owner.run_until, self)
        else:
            super()._advance(timeout)
