"""Decides who builds, who sends and who receives, until every rank of a group has the object.

A *site* is a place for one copy: a daemon, a name and a variant, so each GPU is its own. In each
turn the ranks say what they have, and all draw the same conclusion from that.

No rank ever waits inside the daemon. Two jobs that each held the name's claim on one node, and
waited for it on another, would wait for ever. Claims are only tried, and while one is refused the
group keeps just those that come before it in an order of sites that all jobs share.
"""

import hashlib
import json
import math
import queue
import time
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

from shmd_client.connection.link import Link
from shmd_client.distributed import peers
from shmd_client.distributed.spread.lockstep import Lockstep
from shmd_client.distributed.spread.relay import Relay
from shmd_client.memory import segments
from shmd_client.memory.mapping import Mapping
from shmd_client.sharing import building
from shmd_client.sharing.digest import digest_of
from shmd_client.sharing.progress import Progress
from shmd_protos.errors import Mismatch, NotFound, Timeout
from shmd_protos.units import format_duration
from shmd_protos.v1 import shmd_pb2 as pb

# Covers the steps, and what the ranks say in them.
FORMAT = 1

_RETRY_SECONDS = 0.1


class Spread(Lockstep):
    """One call of `load` or `records` with a group. `name` is as the caller wrote it."""

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        super().__init__(group)
        self._name = name

    def obtain(
        self,
        link: Link,
        request: pb.AcquireRequest,
        readonly: bool,
        build: Callable[[], Mapping],
        progress: Progress,
    ) -> Mapping:
        """As `segments.obtain`, where `build` runs in one rank at most."""
        self.subject, self.doing = f'Loading "{request.name}"', progress.doing
        progress.show(lambda: self.heard)
        self._introduce(request)
        mapping = _Turns(self, link, request, readonly, build, progress).run()
        self.doing = lambda: "unpickling"
        self.begin("last")
        return mapping

    def _introduce(self, request: pb.AcquireRequest) -> None:
        spec = request.spec
        version = request.variant.removesuffix(f"@{spec.pool}")
        where = "the CPU" if spec.pool == "cpu" else "a GPU"
        # Not the full name, since nodes may have different namespaces.
        call = f'{spec.kind} "{self._name}" of version "{version}" on {where} (format {FORMAT})'
        calls = self.gather([self.titles[self.index], call])
        self.titles = [title for title, _ in calls]
        for title, other in calls:
            if other != calls[0][1]:
                raise Mismatch(
                    f"{self.titles[0]} asks for {calls[0][1]}, and {title} for {other}. All ranks "
                    "of a group make the same call."
                )


class _State(NamedTuple):
    site: str
    # Which build its copy came from, or "" if it has none.
    origin: str
    claimed: bool


class _Yield(Exception):
    """Gives up a claim."""


class _Turns:
    def __init__(
        self,
        steps: Lockstep,
        link: Link,
        request: pb.AcquireRequest,
        readonly: bool,
        build: Callable[[], Mapping],
        progress: Progress,
    ) -> None:
        self._steps, self._link, self._request = steps, link, request
        self._readonly, self._build, self._progress = readonly, build, progress
        self._deadline = time.monotonic() + request.wait_filling
        self._mapping: Mapping | None = None
        self._beacon: Mapping | None = None
        # The ranks that are to try for a claim, or to keep theirs.
        self._claimants: list[int] = []
        self._digests: dict[str, str] = {}
        self._has_claimed = self._all_have_it = False

    def run(self) -> Mapping:
        while not self._all_have_it:
            self._mapping = self._mapping or self._try()
            self._turn(claimed=False)
        assert self._mapping
        return self._mapping

    def _try(self) -> Mapping | None:
        """With a claim, the turns go on inside this call until the name is filled."""
        request = pb.AcquireRequest()
        request.CopyFrom(self._request)
        request.create = self._steps.index in self._claimants
        request.wait = request.wait_filling = 0
        self._has_claimed = False
        try:
            return segments.obtain(self._link, request, readonly=self._readonly, build=self._fill)
        except _Yield:
            return None
        except (NotFound, Timeout):
            if self._has_claimed:
                raise
            return None

    def _fill(self) -> Mapping:
        self._has_claimed = True
        while not (filled := self._turn(claimed=True)):
            if self._steps.index not in self._claimants:
                raise _Yield
        return filled

    def _turn(self, claimed: bool) -> Mapping | None:
        """Returns a segment for this rank's claim, once it has built or received one."""
        states = self._gather(claimed)
        holders = [index for index, state in enumerate(states) if state.origin]
        self._compare({states[index].origin: index for index in reversed(holders)})
        # The first rank of each site that lacks a copy acts for it.
        lacking = {s.site: index for index, s in reversed(list(enumerate(states))) if not s.origin}
        agents = [lacking[site] for site in sorted(lacking)]
        ready = sorted(index for index in agents if states[index].claimed)
        refused = [i for i in agents if i in self._claimants and not states[i].claimed]
        self._all_have_it = not agents
        self._claimants = agents
        if refused and not holders:
            self._claimants = agents[: agents.index(refused[0]) + 1]
        if holders and ready:
            return self._transfer([holders[0], *ready])
        if agents and len(ready) == len(agents):
            return self._await_build(ready[0])
        if refused:
            self._await_other_job(refused[0])
        return None

    def _gather(self, claimed: bool) -> list[_State]:
        if self._mapping:
            mine = _State("", _origin_of(self._mapping), False)
        else:
            # Only now, since making room for it could evict the very copy that is wanted.
            self._beacon = self._beacon or peers.node_beacon(self._link, self._request.wait)
            place = [self._beacon.segment.spec.note, self._request.name, self._request.variant]
            mine = _State(hashlib.sha256(repr(place).encode()).hexdigest()[:16], "", claimed)
        return [_State(*state) for state in self._steps.gather(mine)]

    def _await_build(self, builder: int) -> Mapping | None:
        self._steps.begin("long")
        filled = self._build() if builder == self._steps.index else None
        try:
            self._steps.gather(None, math.inf if filled else self._deadline)
        except queue.Empty:
            raise self._timed_out(f"{self._steps.titles[builder]} to build it") from None
        self._progress.show(lambda: self._steps.heard)
        return filled

    def _await_other_job(self, refused: int) -> None:
        whom = f"another process on the node of {self._steps.titles[refused]} to fill it"
        if time.monotonic() > self._deadline:
            raise self._timed_out(whom)
        self._steps.heard = f"waiting for {whom}"
        time.sleep(_RETRY_SECONDS)

    def _timed_out(self, whom: str) -> Timeout:
        return Timeout(f"the wait for {whom} ran out after {format_duration(self._request.wait)}")

    def _compare(self, holder_of: dict[str, int]) -> None:
        """Copies from one build are alike. Those from several have to be read."""
        if len(holder_of) < 2 or holder_of.keys() <= self._digests.keys():
            return
        steps, mine = self._steps, None
        steps.begin()
        if steps.index in holder_of.values():
            self._progress.show(lambda: "comparing its copy with the other nodes'")
            mine = digest_of(self._untouched())
            self._progress.show(lambda: steps.heard)
        digests = steps.gather(mine)
        self._digests = {origin: digests[index] for origin, index in holder_of.items()}
        first, *others = sorted(holder_of.values())
        if differing := [index for index in others if digests[index] != digests[first]]:
            raise Mismatch(
                f'{steps.titles[first]} and {steps.titles[differing[0]]} have copies of "'
                f'{self._request.name}" that were built apart and differ. Pass another version=, '
                "or free the wrong one with client.remove() or `shmd rm` on its node."
            )

    def _transfer(self, chain: list[int]) -> Mapping | None:
        """All make room before any byte moves, and nobody publishes until all have them all."""
        steps, offer, mapping = self._steps, None, None
        if steps.index == chain[0]:
            mapping = self._untouched()
            note = json.loads(mapping.segment.spec.note) | {"origin": _origin_of(mapping)}
            offer = [mapping.segment.spec.nbytes, json.dumps(note)]
        pools, offers = zip(*steps.gather([self._request.spec.pool, offer]), strict=True)
        nbytes, note = offers[chain[0]]
        steps.begin()
        if steps.index in chain[1:]:
            self._progress.show(lambda: "making room")
            like = pb.Spec(kind=self._request.spec.kind, pool=self._request.spec.pool)
            like.note = note.encode()
            mapping = building.allocate(self._link, like, nbytes, f'"{self._request.name}"')
        relay = Relay(steps, chain, [pools[i] for i in chain], mapping) if mapping else None
        steps.gather(None)
        steps.on_failure = relay.abort if relay else None
        steps.begin()
        if relay:
            relay.run(self._progress.copying(nbytes))
        self._progress.show(lambda: steps.heard)
        steps.gather(None)
        steps.on_failure = None
        return mapping if steps.index in chain[1:] else None

    def _untouched(self) -> Mapping:
        """This rank's copy, without any writes that unpickling it has made to private pages."""
        assert self._mapping
        return segments.redeem(self._link, self._mapping.segment.id, "", readonly=True)


def _origin_of(mapping: Mapping) -> str:
    """The id of the segment that was built. Ids are random, so they differ between daemons too."""
    origin: str = json.loads(mapping.segment.spec.note).get("origin", f"{mapping.segment.id:x}")
    return origin
