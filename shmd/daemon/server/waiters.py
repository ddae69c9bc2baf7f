"""Acquire calls that cannot be granted yet."""

import asyncio
import math
import time
from collections import Counter
from dataclasses import dataclass

from shmd.daemon.registry import explain
from shmd.daemon.registry.checks import check_limit
from shmd.daemon.registry.registry import Registry
from shmd.daemon.registry.state import Claim, Client, Grant, User
from shmd_protos.errors import NotFound, ShmdError, Timeout, UnknownToken
from shmd_protos.units import format_duration
from shmd_protos.v1 import shmd_pb2 as pb


@dataclass(eq=False)
class _Waiter:
    client: Client
    request: pb.AcquireRequest
    since: float
    outcome: asyncio.Future[Grant]
    alarm: asyncio.TimerHandle | None = None


class Waiters:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        # First come, first served: that decides who takes over from a dead creator.
        self._by_name: dict[tuple[User, str], dict[_Waiter, None]] = {}
        self._counts: Counter[User] = Counter()

    def __len__(self) -> int:
        return self._counts.total()

    def add(self, client: Client, request: pb.AcquireRequest, now: float) -> asyncio.Future[Grant]:
        """Cancelling the future ends the wait."""
        check_limit(self._registry.limits, "waiters", self._counts[client.user], "waiting calls")
        waiter = _Waiter(client, request, now, asyncio.get_running_loop().create_future())
        self._by_name.setdefault((client.user, request.name), {})[waiter] = None
        self._counts[client.user] += 1
        waiter.outcome.add_done_callback(lambda _: self._forget(waiter))
        self._set_alarm(waiter)
        return waiter.outcome

    def wait_for(self, user: User, name: str) -> bool:
        return (user, name) in self._by_name

    def serve(self, user: User, name: str, now: float) -> None:
        unserved = []
        for waiter in self._by_name.get((user, name), ()):
            if waiter.outcome.done():
                continue
            try:
                grant = self._registry.acquire(waiter.client, waiter.request, now)
            except ShmdError as error:
                waiter.outcome.set_exception(error)
                continue
            if grant:
                waiter.outcome.set_result(grant)
            else:
                unserved.append(waiter)
        # Only now, as a later waiter may have taken over the filling that an earlier one waits for.
        for waiter in unserved:
            self._set_alarm(waiter)

    def dismiss(self, client: Client) -> None:
        if self._counts[client.user]:
            for waiters in self._by_name.values():
                for waiter in waiters:
                    if waiter.client is client and not waiter.outcome.done():
                        waiter.outcome.set_exception(UnknownToken("the calling process has ended"))

    def _set_alarm(self, waiter: _Waiter) -> None:
        """The patience that applies depends on whether somebody is filling the name."""
        request = waiter.request
        entry = waiter.client.user.names.get(request.name, {}).get(request.variant)
        patience = request.wait_filling if isinstance(entry, Claim) else request.wait
        if waiter.alarm:
            waiter.alarm.cancel()
        if request.generation or waiter.since + patience <= time.monotonic():
            self._give_up(waiter, 0 if request.generation else patience)
        elif patience < math.inf:
            loop = asyncio.get_running_loop()
            waiter.alarm = loop.call_at(waiter.since + patience, self._give_up, waiter, patience)

    def _give_up(self, waiter: _Waiter, patience: float) -> None:
        if waiter.outcome.done():
            return
        now = time.monotonic()
        why = explain.absence(waiter.client.user, waiter.request, now)
        if patience or waiter.request.create:
            waited = format_duration(now - waiter.since)
            waiter.outcome.set_exception(Timeout(f"Gave up after {waited}: {why}"))
        else:
            waiter.outcome.set_exception(NotFound(why))

    def _forget(self, waiter: _Waiter) -> None:
        key = waiter.client.user, waiter.request.name
        del self._by_name[key][waiter]
        if not self._by_name[key]:
            del self._by_name[key]
        self._counts[waiter.client.user] -= 1
        if waiter.alarm:
            waiter.alarm.cancel()
