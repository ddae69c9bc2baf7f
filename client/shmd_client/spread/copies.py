"""Decides who builds, who sends and who receives, until every rank of a group has the object.

A *site* is a place for one copy: a daemon, a name and a variant, so each GPU is its own. In each
turn the ranks say what they have, and all draw the same conclusion from that.

No rank ever waits inside the daemon. Two jobs that each held the name's claim on one node, and
waited for it on another, would wait for ever. Claims are only tried, and while one is refused the
group keeps just those that come before it in an order of sites that all jobs share.
"""

import hashlib
import queue
import time
from collections.abc import Callable
from typing import NamedTuple

from shmd_client.distributed import peers
from shmd_client.inputs.choosing import Choice
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.objects.progress import Progress
from shmd_client.process.clock import Deadline
from shmd_client.spread.agreement import agree
from shmd_client.spread.reports import Reports
from shmd_client.spread.transfer import transfer
from shmd_protos.errors import Mismatch, NotFound, Timeout
from shmd_protos.units import format_duration
from shmd_protos.v1 import shmd_pb2 as pb

# Covers the steps, and what the ranks say in them.
FORMAT = 2

_RETRY_SECONDS = 0.1


class _State(NamedTuple):
    site: str
    has_copy: bool
    claimed: bool


class _GiveUpClaim(Exception):
    """Raised through `segments.obtain`, which then frees the name."""


class Spread:
    """This rank's turns in one call of `load` or `records`, until every site has a copy."""

    def __init__(
        self,
        reports: Reports,
        choice: Choice,
        readonly: bool,
        build: Callable[[], SegmentMapping],
        progress: Progress,
    ) -> None:
        self._reports, self._choice = reports, choice
        self._link, self._request = choice.link, choice.request
        self._readonly, self._build, self._progress = readonly, build, progress
        self._deadline = Deadline(self._request.wait_filling)
        self._mapping: SegmentMapping | None = None
        self._beacon: SegmentMapping | None = None
        # The ranks that are to try for a claim, or to keep theirs.
        self._claimants: list[int] = []
        self._has_claimed = self._all_have_it = False

    def obtain(self, name: str) -> SegmentMapping:
        """As `segments.obtain`, where one rank at most builds. `name` is as the caller wrote it."""
        reports, request = self._reports, self._request
        reports.subject, reports.doing = f'Loading "{request.name}"', self._progress.doing
        self._progress.show(lambda: reports.heard)
        self._choice.writable = self._introduce(name)
        self._choice.describe()
        while not self._all_have_it:
            self._mapping = self._mapping or self._try()
            self._turn(claimed=False)
        reports.doing = lambda: "unpickling"
        reports.begin("last")
        assert self._mapping
        return self._mapping

    def _introduce(self, name: str) -> bool:
        """Returns whether any rank is to get a copy that it can write to."""
        reports, spec = self._reports, self._request.spec
        version = self._request.variant.removesuffix(f"@{spec.pool}")
        where = "the CPU" if spec.pool == "cpu" else "a GPU"
        # Not the full name, since nodes may have different namespaces.
        how = f"{'checked' if self._choice.inputs else 'unchecked'}, format {FORMAT}"
        call = f'{spec.kind} "{name}" of version "{version}" on {where} ({how})'
        calls = reports.gather([reports.titles[reports.index], call, self._readonly])
        reports.titles = [title for title, *_ in calls]
        for title, other, _ in calls:
            if other != calls[0][1]:
                raise Mismatch(
                    f"{reports.titles[0]} asks for {calls[0][1]}, and {title} for {other}. All "
                    "ranks of a group make the same call."
                )
        return not all(readonly for *_, readonly in calls)

    def _try(self) -> SegmentMapping | None:
        """With a claim, the turns go on inside this call until the name is filled."""
        request = pb.AcquireRequest()
        request.CopyFrom(self._request)
        request.create = self._reports.index in self._claimants
        request.wait = request.wait_filling = 0
        self._has_claimed = False
        try:
            return self._choice.obtain(request, self._readonly, self._fill)
        except _GiveUpClaim:
            return None
        except (NotFound, Timeout):
            if self._has_claimed:
                raise
            return None

    def _fill(self) -> SegmentMapping:
        self._has_claimed = True
        while not (filled := self._turn(claimed=True)):
            if self._reports.index not in self._claimants:
                raise _GiveUpClaim
        return filled

    def _turn(self, claimed: bool) -> SegmentMapping | None:
        """Returns a segment for this rank's claim, once it has built or received one."""
        states = self._gather(claimed)
        holders = [index for index, state in enumerate(states) if state.has_copy]
        # The first rank of each site that lacks a copy acts for it.
        lacking = {s.site: i for i, s in reversed(list(enumerate(states))) if not s.has_copy}
        agents = [lacking[site] for site in sorted(lacking)]
        ready = sorted(index for index in agents if states[index].claimed)
        refused = [i for i in agents if i in self._claimants and not states[i].claimed]
        self._all_have_it = not agents
        self._claimants = agents
        if refused and not holders:
            self._claimants = agents[: agents.index(refused[0]) + 1]
        if holders and ready:
            chain = [holders[0], *ready]
            source = self._untouched() if self._reports.index == chain[0] else None
            if self._choice.inputs:
                agree(self._reports, chain, source, self._choice)
            wanted = self._request.spec
            return transfer(self._reports, chain, source, self._link, wanted, self._progress)
        if agents and len(ready) == len(agents):
            return self._await_build(ready[0])
        if refused:
            self._await_other_job(refused[0])
        return None

    def _gather(self, claimed: bool) -> list[_State]:
        if self._mapping:
            mine = _State("", True, False)
        else:
            # The beacon is made only now, since making room for it could evict the wanted copy.
            self._beacon = self._beacon or peers.node_beacon(self._link, self._request.wait)
            place = [self._beacon.segment.spec.note, self._request.name, self._request.variant]
            mine = _State(hashlib.sha256(repr(place).encode()).hexdigest()[:16], False, claimed)
        return [_State(*state) for state in self._reports.gather(mine)]

    def _await_build(self, builder: int) -> SegmentMapping | None:
        self._reports.begin("long")
        filled = self._build() if builder == self._reports.index else None
        try:
            self._reports.gather(None, None if filled else self._deadline)
        except queue.Empty:
            raise self._timed_out(f"{self._reports.titles[builder]} to build it") from None
        self._progress.show(lambda: self._reports.heard)
        return filled

    def _await_other_job(self, refused: int) -> None:
        whom = f"another process on the node of {self._reports.titles[refused]} to fill it"
        if self._deadline.expired:
            raise self._timed_out(whom)
        self._reports.heard = f"waiting for {whom}"
        time.sleep(_RETRY_SECONDS)

    def _timed_out(self, whom: str) -> Timeout:
        return Timeout(f"the wait for {whom} ran out after {format_duration(self._request.wait)}")

    def _untouched(self) -> SegmentMapping:
        """This rank's copy, without any writes that unpickling it has made to private pages."""
        assert self._mapping
        return segments.redeem(self._link, self._mapping.segment.id, "", readonly=True)
