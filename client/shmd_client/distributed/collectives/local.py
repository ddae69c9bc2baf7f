"""Collectives among the ranks that share a daemon, through one segment."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from shmd_client import native
from shmd_client.distributed import calls
from shmd_client.distributed.calls import Reduction
from shmd_client.distributed.compiling import untraced
from shmd_client.distributed.p2p.queues import Queues
from shmd_client.distributed.peers import Liveness, Member, shared_segment
from shmd_client.distributed.views import View
from shmd_client.distributed.work import detached, seconds
from shmd_client.link.link import Link
from shmd_protos.errors import InvalidRequest, PeerDied, ShmdError, Timeout
from shmd_protos.units import format_duration

Views = Sequence[View | None]


def _capacity(size: int) -> int:
    """A buffer's bytes. Small ones stay in a core's cache, and large ones need fewer rounds."""
    return max(min(size * (64 << 10), 1 << 20), size * 4096)


class LocalGroup:
    """One thread at a time may call the collectives. Roots and list indices count its members."""

    def __init__(self, link: Link, members: Sequence[Member], index: int, timeout: float) -> None:
        size = len(members)
        capacity = _capacity(size)
        queues_at = Liveness.footprint(size)
        team_at = queues_at + Queues.footprint(size)
        nbytes = team_at + native.core.Team.footprint(size, capacity)
        memory = shared_segment(link, members[0].nonce, nbytes, timeout)
        self.index, self.size = index, size
        self.liveness = Liveness(members, index, memory.address, link.presence)
        self.queues = Queues(self.liveness, index, memory.address + queues_at, memory)
        # The longest wait without progress, unless a call's options give another.
        self.timeout = timeout
        # The name and the options of the call in progress.
        self.operation = "init_process_group"
        self.options: Any = None
        # A time.monotonic() after which nothing waits any more.
        self.closing = math.inf
        self.failure: BaseException | None = None
        self.team = native.core.Team(memory, memory.address + team_at, index, size, capacity)

    def reduce(self, signature: int, reduction: Reduction, tensor: View, root: int) -> None:
        self.reduce_into(signature, reduction, tensor, tensor if root in (-1, self.index) else None)

    def reduce_into(
        self, signature: int, reduction: Reduction, source: View, target: View | None
    ) -> None:
        self._run(self.team.reduce, signature, reduction, source, target)

    def reduce_scatter(
        self, signature: int, reduction: Reduction, inputs: Sequence[View], output: View
    ) -> None:
        self._run(self.team.reduce_scatter, signature, reduction, inputs, output)

    def exchange(self, signature: int, inputs: Views, outputs: Views, alike: bool) -> None:
        self._run(self.team.exchange, signature, inputs, outputs, alike)

    @untraced
    def fail(self, error: BaseException) -> None:
        """The ranks are out of step for good. Tell the others, and refuse further collectives."""
        if self.failure is None:
            self.failure = detached(error) if isinstance(error, ShmdError) else None
            self.failure = self.failure or InvalidRequest(f"it was interrupted by {error!r}")
            self.liveness.fail(self.reason(error))

    def reason(self, error: BaseException) -> str:
        """What to tell other ranks of an error here."""
        if isinstance(error, PeerDied):
            return getattr(error, "reason", str(error))
        return f"{self.liveness.members[self.index]} gave up with {error!r}"

    def died(self, reason: str) -> PeerDied:
        error = PeerDied(f"{self.operation} cannot finish: {reason}")
        vars(error)["reason"] = reason
        return error

    def check(self) -> None:
        if isinstance(self.failure, PeerDied):
            raise self.died(self.reason(self.failure))
        if self.failure:
            raise type(self.failure)(
                f"an earlier collective failed, so this group has to be destroyed: {self.failure}"
            )

    def check_time(self, waited: float, late: Callable[[], Sequence[object]]) -> None:
        timeout = seconds(self.options and self.options.timeout, self.timeout)
        if waited >= timeout or time.monotonic() > self.closing:
            whom = ", ".join(map(str, late()[:8])) or "the other ranks"
            if waited < timeout:
                raise InvalidRequest(f"the group was closed as {self.operation} waited for {whom}")
            limit = format_duration(timeout)
            raise Timeout(f"{self.operation} reached its timeout of {limit} waiting for {whom}")

    @untraced
    def disagree(self, summaries: Sequence[Sequence[int]]) -> NoReturn:
        raise calls.disagreement((member.rank for member in self.liveness.members), summaries)

    @untraced
    def watch_call(self, operation: str, options: Any, waited: float) -> None:
        """For native/shortcut.c, between the slices of a wait."""
        self.operation, self.options = operation, options
        self._watch(waited)

    def _run(self, collective: Any, signature: int, first: Any, second: Any, third: Any) -> None:
        if self.failure:
            self.check()
        try:
            summaries = collective(signature, self._watch, first, second, third)
        except BaseException as error:
            self.fail(error)
            raise
        if summaries:
            self.disagree(summaries)

    def _watch(self, waited: float) -> None:
        reason = self.liveness.patrol()
        # Checked after the deaths, since a rank may do its part and then exit.
        if self.team.all_arrived():
            return
        self.check()
        if reason:
            raise self.died(reason)
        self.check_time(waited, self._late)

    def _late(self) -> list[Member]:
        return [m for index, m in enumerate(self.liveness.members) if self.team.is_late(index)]
