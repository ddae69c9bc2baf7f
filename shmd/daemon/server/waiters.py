"""Acquire calls that cannot be granted yet."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass

from shmd.daemon.registry import explain
from shmd.daemon.registry.checks import check_limit
from shmd.daemon.registry.registry import Registry
from shmd.daemon.registry.state import Claim, Client, Grant, User
from shmd_protos.errors import InvalidRequest, NotFound, ShmdError, Timeout, UnknownToken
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
        self._by_user: dict[User, set[_Waiter]] = defaultdict(set)

    def __len__(self) -> int:
        return sum(map(len, self._by_user.values()))

    def add(self, client: Client, request: pb.AcquireRequest, now: float) -> asyncio.Future[Grant]:
        """Cancelling the future ends the wait."""
        own = self._by_user[client.user]
        check_limit(self._registry.limits, "waiters", len(own), "waiting calls")
        waiter = _Waiter(client, request, now, asyncio.get_running_loop().create_future())
        self._by_name.setdefault((client.user, request.name), {})[waiter] = None
        own.add(waiter)
        waiter.outcome.add_done_callback(lambda _: self._forget(waiter))
        self._check_patience(waiter)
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
            self._check_patience(waiter)

    def dismiss(self, client: Client) -> None:
        for waiter in self._by_user[client.user]:
            if waiter.client is client and not waiter.outcome.done():
                waiter.outcome.set_exception(UnknownToken("the calling process has ended"))

    def give_up(self, client: Client, request_id: str) -> None:
        for waiter in self._by_user[client.user]:
            # A forked child may give up a request that is its parent's.
            own = waiter.client is client and waiter.request.request_id == request_id
            if own and not waiter.outcome.done():
                waiter.outcome.set_exception(InvalidRequest(f"request {request_id} was given up"))

    def _check_patience(self, waiter: _Waiter) -> None:
        """Ends the wait, or sets its alarm, by whether somebody is filling the name."""
        if waiter.outcome.done():
            return
        user, request, now = waiter.client.user, waiter.request, time.monotonic()
        filling = isinstance(user.entry_for(request), Claim)
        patience = 0 if request.generation else request.wait_filling if filling else request.wait
        if waiter.alarm:
            waiter.alarm.cancel()
        if (deadline := waiter.since + patience) > now:
            loop = asyncio.get_running_loop()
            waiter.alarm = loop.call_at(deadline, self._check_patience, waiter)
        elif patience or request.create:
            waited, why = format_duration(now - waiter.since), explain.absence(user, request, now)
            waiter.outcome.set_exception(Timeout(f"Gave up after {waited}: {why}"))
        else:
            waiter.outcome.set_exception(NotFound(explain.absence(user, request, now)))

    def _forget(self, waiter: _Waiter) -> None:
        key = waiter.client.user, waiter.request.name
        del self._by_name[key][waiter]
        if not self._by_name[key]:
            del self._by_name[key]
        self._by_user[waiter.client.user].remove(waiter)
        if waiter.alarm:
            waiter.alarm.cancel()
