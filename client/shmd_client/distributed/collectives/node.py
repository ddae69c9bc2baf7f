"""Collectives among the ranks that share a daemon, through one segment."""

import math
from collections.abc import Sequence
from typing import Any

from shmd_client import native
from shmd_client.distributed import calls
from shmd_client.distributed.collectives.plans import Step
from shmd_client.distributed.p2p.queues import Queues
from shmd_client.distributed.peers import Liveness, Member, shared_segment
from shmd_client.distributed.work import detached, seconds
from shmd_client.link.link import Link
from shmd_client.process.clock import Deadline
from shmd_protos.errors import InvalidRequest, PeerDied, ShmdError, Timeout, with_fields
from shmd_protos.units import format_duration


class Node:
    """The transport of a group on one node. One thread at a time may call `run`."""

    def __init__(self, link: Link, members: Sequence[Member], index: int, timeout: float) -> None:
        self._members, self._me = members, members[index]
        near = [member for member in members if member.node == self._me.node]
        place, size = near.index(self._me), len(near)
        # A buffer's bytes. Small ones stay in a core's cache, and large ones need fewer rounds.
        capacity = max(min((size - 1) * (128 << 10), 768 << 10), 128 << 10, size * 4096)
        queues_at = Liveness.footprint(size)
        team_at = queues_at + Queues.footprint(size)
        nbytes = team_at + native.core.team_footprint(size, capacity)
        memory = shared_segment(link, near[0].nonce, nbytes, timeout)
        self.liveness = Liveness(near, place, memory.address, link.presence)
        self.queues = Queues(self.liveness, place, memory.address + queues_at, memory)
        # What native/collective.c needs. `queues` keeps the memory mapped.
        self._team = memory.address + team_at, place, size, capacity
        # The longest wait without progress, unless a call's options give another.
        self.timeout = timeout
        # Once the group is being destroyed, no wait goes on past this.
        self.closing = Deadline(math.inf)
        # The name and the options of the call in progress.
        self._operation = ""
        self._options: Any = None
        self._failure: BaseException | None = None

    def run(self, operation: str, steps: Sequence[Step], options: Any) -> None:
        self._operation, self._options = operation, options
        if self._failure:
            self._check()
        summaries = None
        try:
            for step in steps:
                if summaries := self._take(step):
                    break
        except BaseException as error:
            self.fail(error)
            raise
        if summaries:
            raise calls.disagreement([member.rank for member in self._members], summaries)

    def fail(self, error: BaseException) -> None:
        """The ranks are out of step for good. Tell the others, and refuse further collectives."""
        if self._failure is None:
            self._failure = detached(error) if isinstance(error, ShmdError) else None
            self._failure = self._failure or InvalidRequest(f"it was interrupted by {error!r}")
            self.liveness.fail(self._reason(error))

    def close(self, patience: float) -> None:
        """Pending messages get so many seconds."""
        self.queues.closing = Deadline(patience)
        self.queues.close()
        self.liveness.leave()

    def _take(self, step: Step) -> Sequence[Sequence[int]] | None:
        """If the ranks disagree, it changes no tensor and returns a summary of each one's call."""
        call, inputs, outputs = step
        return native.core.team_run(self._team, call, inputs, outputs, self._watch)

    def _watch(self, waited: float) -> None:
        """The native code calls this between the slices of a wait."""
        reason, near = self.liveness.patrol(), self.liveness.members
        # Checked after the deaths, since a rank may do its part and then exit.
        if late := [m for i, m in enumerate(near) if native.core.team_awaits(i, self._team)]:
            self._check()
            if reason:
                raise self._died(reason)
            self._check_time(waited, late)

    def _check(self) -> None:
        if isinstance(self._failure, PeerDied):
            raise self._died(self._reason(self._failure))
        if self._failure:
            raise type(self._failure)(
                f"an earlier collective failed, so this group has to be destroyed: {self._failure}"
            )

    def _check_time(self, waited: float, late: Sequence[object]) -> None:
        timeout = seconds(self._options and self._options.timeout, self.timeout)
        whom = ", ".join(map(str, late[:8])) or "the other ranks"
        if waited >= timeout:
            limit = format_duration(timeout)
            raise Timeout(f"{self._operation} reached its timeout of {limit} waiting for {whom}")
        if self.closing.expired:
            raise InvalidRequest(f"the group was closed as {self._operation} waited for {whom}")

    def _died(self, reason: str) -> PeerDied:
        return with_fields(PeerDied(f"{self._operation} cannot finish: {reason}"), reason=reason)

    def _reason(self, error: BaseException) -> str:
        """What to tell other ranks of an error here."""
        if isinstance(error, PeerDied):
            return getattr(error, "reason", str(error))
        return f"{self._me} gave up with {error!r}"
