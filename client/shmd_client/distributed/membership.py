"""A process's part in a group: joining, running its collectives in order, and leaving."""

import math
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from shmd_client import process
from shmd_client.distributed import calls, peers
from shmd_client.distributed.collectives.local import LocalGroup
from shmd_client.distributed.internode.cluster import Cluster
from shmd_client.distributed.p2p.queues import ProgressThread
from shmd_client.distributed.runner import Runner
from shmd_client.distributed.work import Work, seconds
from shmd_client.link.discovery import find_daemon
from shmd_client.link.link import link_to
from shmd_protos.errors import InvalidRequest

Transport = LocalGroup | Cluster

# How long a process that is exiting gives to calls that it never waited for.
EXIT_SECONDS = 2.0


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
        # What native/shortcut.c needs to run a blocking call itself, or None where it may not.
        self.shortcut = None
        if transport is local:
            self.shortcut = (local.team, local, self._runner.queue, self._runner.turn, self._pid)

    def settle(self, request: Any) -> None:
        """The last step of joining. It keeps the store as it is until all are done with it."""
        self.barrier(self.parts()[1])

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
        parts, self._parts, self.shortcut = self._parts, None, None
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
