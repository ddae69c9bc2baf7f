"""A process's part in a group: joining, running its collectives in order, and leaving."""

import functools
import math
import os
from typing import Any

import torch

from shmd_client import process
from shmd_client.distributed import peers
from shmd_client.distributed.collectives.cluster import Cluster
from shmd_client.distributed.collectives.node import Node
from shmd_client.distributed.collectives.plans import Step
from shmd_client.distributed.p2p.message import Message
from shmd_client.distributed.p2p.over_gloo import OverGloo
from shmd_client.distributed.runner import Runner
from shmd_client.distributed.work import Work, seconds
from shmd_client.link.discovery import find_daemon
from shmd_client.link.link import link_to
from shmd_client.process.clock import Deadline
from shmd_protos.errors import InvalidRequest


class Membership:
    """It is apart from the ProcessGroup so that it can leave once that has been collected."""

    def __init__(self, request: Any) -> None:
        index, timeout = request.group_rank, seconds(request.timeout, math.inf)
        link = link_to(*find_daemon(None))
        ranks = request.global_ranks_in_group or range(request.group_size)
        self.members = members = peers.meet(link, request.store, index, ranks, timeout)
        self.spans_nodes = len({member.node for member in members}) > 1
        given = link, members, index, timeout
        self._transport: Node | None = (
            Cluster(*given, request) if self.spans_nodes else Node(*given)
        )
        self._runner, self._over_gloo = Runner(self._interrupted), OverGloo()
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
        job = functools.partial(self.transport().run, operation, steps, options)
        # Older releases of torch do not say, and the default is to return at once.
        return self._runner.run(operation, job, results, getattr(options, "asyncOp", True))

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
            self._runner.close()
            self._over_gloo.close(message_patience)
            transport.close(message_patience)

    def _interrupted(self, error: BaseException) -> None:
        if transport := self._transport:
            transport.fail(error)
