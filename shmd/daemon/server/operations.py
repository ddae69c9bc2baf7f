"""Everything that a client can ask of the daemon, whichever socket the request came by."""

import asyncio
import functools
import hmac
import logging
import os
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from shmd.daemon.registry.eviction import WouldEvict
from shmd.daemon.registry.listing import list_page, users_of
from shmd.daemon.registry.state import Client, Grant, Segment, Wanted
from shmd.daemon.server import public
from shmd.daemon.server.events import RESULTS
from shmd.daemon.server.gpus import Gpus
from shmd.daemon.server.runtime import Runtime
from shmd_protos.errors import InvalidRequest, OutOfMemory, ShmdError, UnknownToken
from shmd_protos.framing import close_all, fields_of
from shmd_protos.labels import MAX_DESCRIPTION_BYTES
from shmd_protos.names import check_text
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb
from shmd_protos.version import __version__

log = logging.getLogger(__name__)

_MAX_CGROUPS = 32

T = TypeVar("T")


@dataclass(slots=True)
class Caller:
    token: str = ""
    # Only the descriptor socket knows the rest.
    pid: int = -1
    uid: int = -1
    reply_to: str = ""
    label: str = "a caller that has not said hello"
    # While it is being asked for a public copy's files: the digest of those that it has sent.
    proven: bytes | None = None


@dataclass(slots=True)
class Answer:
    """A reply for the descriptor socket."""

    reply: wire.DescriptorReply
    descriptors: Sequence[int] = ()
    # Must be called once the reply has been sent, or could not be.
    afterwards: Callable[[], object] | None = None


class Operations:
    """Each public method is the call of that name in shmd.proto or descriptors.proto.

    One that returns None gets a reply with nothing in it.
    """

    def __init__(self, runtime: Runtime, gpus: Gpus, secret: bytes) -> None:
        self._runtime = runtime
        self._registry = runtime.registry
        self._gpus = gpus
        self._secret = secret

    def hello(self, caller: Caller, request: wire.Hello) -> Answer:
        descriptors: list[int] = []
        with self._runtime.transaction():
            if not request.token:
                if description := request.description:
                    check_text(description, "a description", MAX_DESCRIPTION_BYTES)
                client, descriptors = self._runtime.admit(caller.pid, caller.uid, description)
                log.debug("%s (uid %d) said hello", client.label, caller.uid)
            elif (client := self._runtime.client_for(request.token)).user.uid != caller.uid:
                raise UnknownToken("that token is another user's")
        caller.token, caller.label = client.token, client.label
        welcome = wire.Welcome(
            token=client.token, presence=client.key, pid=client.pid, reply_to=caller.reply_to
        )
        if self._secret:
            welcome.secret = hmac.digest(self._secret, b"%d" % caller.uid, "sha256")
        reply = wire.DescriptorReply(welcome=welcome)
        return Answer(reply, descriptors, functools.partial(close_all, descriptors))

    def goodbye(self, caller: Caller, request: wire.Goodbye) -> None:
        with self._runtime.call(caller.token) as (client, _):
            self._registry.say_goodbye(client)

    async def acquire(self, caller: Caller, request: Wanted) -> pb.Grant:
        try:
            return await self._grant(caller, request, _with_ticket)
        except WouldEvict as question:
            return pb.Grant(eviction=question.eviction)

    allocate = acquire

    async def submit(self, caller: Caller, submission: pb.Submission) -> Answer:
        request = submission.allocate if submission.HasField("allocate") else submission.acquire
        finish = functools.partial(self._with_lease, readonly=submission.readonly)
        self._note_cgroups(caller, submission.cgroups)
        try:
            return await self._grant(caller, request, finish)
        except WouldEvict as question:
            return Answer(wire.DescriptorReply(eviction=question.eviction))

    def open(self, caller: Caller, request: wire.Open) -> Answer | None:
        with self._runtime.call(caller.token, request.acquire.name) as (client, _):
            try:
                found = self._registry.find(client, request.acquire)
            except ShmdError:
                return None  # Acquire will say the same, and count it
            if not isinstance(found, Segment):
                return None
            self._runtime.events.acquires["attached"] += 1
            return self._with_lease(client, Grant(found, "attached"), "", request.readonly)

    def open_public(self, caller: Caller, request: wire.OpenPublic) -> Answer | None:
        proven, caller.proven = caller.proven, None
        with self._runtime.call(caller.token) as (client, _):
            copies = public.served(self._runtime, request.parameters)
            if not (copy := next((c for c in copies if c.spec.public == request.files), None)):
                outdated = any(other.name == request.name for other in copies)
                return Answer(wire.DescriptorReply(outdated=True)) if outdated else None
            if proven != copy.spec.public:
                caller.proven = proven or b""
                return Answer(wire.DescriptorReply(wants_file=True))
            grant = self._registry.read_public(client, copy, ticket := secrets.token_hex(12))
            self._runtime.events.acquires[grant.result] += 1
            return self._with_lease(client, grant, ticket, readonly=True)

    def reuse(self, caller: Caller, request: wire.Reuse) -> Answer | None:
        with self._runtime.call(caller.token) as (client, now):
            pool = self._registry.pools.get(request.spec.pool)
            if not (pool and pool.cached_for(client, pool.round_up(request.spec.nbytes))):
                return None
            ticket = secrets.token_hex(12)
            allocate = pb.AllocateRequest(request_id=ticket, spec=request.spec, recycle=True)
            grant = self._registry.allocate(client, allocate, now)
            self._runtime.events.acquires[grant.result] += 1
            return self._with_lease(client, grant, ticket)

    def redeem(self, caller: Caller, request: wire.Redeem) -> Answer:
        # Here and in `lend` no answer depends on who has just let go, so neither pays for the
        # catching up with which a transaction begins.
        client = self._runtime.client_for(caller.token)
        segment = self._registry.segment_of(client, request.segment)
        ticket = client.user.tickets.get(request.ticket)
        if ticket and ticket.segment is not segment:
            raise InvalidRequest("that ticket is for another segment")
        if request.pin:
            segment.cache_for = None
        if request.mapped:
            self._registry.end_ticket(client, request.ticket, time.monotonic())
            answer = Answer(wire.DescriptorReply())
            segment.describe(answer.reply.segment)
        else:
            grant = Grant(segment, "attached")
            answer = self._with_lease(client, grant, request.ticket, request.readonly)
        self._runtime.commit()
        return answer

    def lend(self, caller: Caller, request: wire.Lend) -> None:
        client, now = self._runtime.client_for(caller.token), time.monotonic()
        self._registry.lend(client, request.segment, request.ticket, request.parent, now)
        self._runtime.commit()

    def publish(self, caller: Caller, request: pb.PublishRequest) -> pb.PublishReply:
        with self._runtime.call(caller.token) as (client, now):
            return pb.PublishReply(generation=self._registry.publish(client, request, now))

    async def remove(self, caller: Caller, request: pb.RemoveRequest) -> pb.RemoveReply:
        name = request.name or request.one.name
        while True:
            with self._runtime.call(caller.token, name) as (client, now):
                if (removed := self._registry.remove(client, request, now)) is not None:
                    break
            await asyncio.sleep(0)
        if request.abandon:
            self._runtime.waiters.give_up(client, request.abandon)
        if removed and name and not request.HasField("above"):
            what = f'"{name}"' if request.name else f'version {request.one.version!r} of "{name}"'
            log.info("%s removed by %s (uid %d)", what, client.label, client.user.uid)
        return pb.RemoveReply(removed=removed)

    def trim(self, caller: Caller, request: wire.Trim) -> None:
        with self._runtime.call(caller.token) as (client, _):
            self._registry.trim(self._registry.pools["cpu"], client.user)

    def grow(self, caller: Caller, request: wire.Grow) -> Answer | None:
        self._note_cgroups(caller, request.cgroups)
        try:
            with self._runtime.call(caller.token) as (client, now):
                self._registry.grow(client, request.segment, request.charged, now)
        except OutOfMemory as error:
            return refusal(error)  # not logged, since a cache asks for as long as it is short
        return None

    def shrink(self, caller: Caller, request: wire.Shrink) -> Answer | None:
        with self._runtime.call(caller.token) as (_, now):
            cut = functools.partial(self._registry.shrink, request.cgroup, request.wanted)
            shrunk = self._runtime.shrinker.busy or cut(request.needed, now)
        return Answer(wire.DescriptorReply(shrunk=True)) if shrunk else None

    def keep(self, caller: Caller, request: wire.Keep) -> None:
        with self._runtime.call(caller.token) as (client, now):
            self._registry.keep(client, request.segment, request.seconds, now)

    def protect(self, caller: Caller, request: wire.Protect) -> None:
        with self._runtime.call(caller.token) as (client, now):
            self._registry.protect(client, request.segment, request.unevictable, now)

    async def list(self, caller: Caller, request: pb.ListRequest) -> pb.ListReply:
        await self._runtime.see_releases_of(self._runtime.client_for(caller.token))
        with self._runtime.call(caller.token) as (client, now):
            users = [client.user] if client.user.uid else self._registry.users.values()
            reply = list_page(users, request, now)
            for entry in reply.entries:
                if segment := self._registry.segments.get(entry.segment.id):
                    entry.inode = os.fstat(segment.files[0]).st_ino
        return reply

    async def status(self, caller: Caller, request: pb.StatusRequest) -> pb.StatusReply:
        usage = await self._gpus.usage()
        if client := self._registry.tokens.get(caller.token):
            await self._runtime.see_releases_of(client)
        with self._runtime.transaction():
            proxies = (proxy for copy in self._registry.public for proxy in copy.proxies)
            hidden = {*self._registry.condemned, *proxies}
            reply = pb.StatusReply(
                version=__version__,
                pid=os.getpid(),
                clients=len(self._registry.clients),
                waiters=len(self._runtime.waiters),
                segments=len(self._registry.segments) - len(hidden),
                gpu_problems=self._gpus.problems.values(),
                cuda_status=self._gpus.cuda_status,
            )
            for pool in self._registry.pools.values():
                shown = reply.pools.add(name=pool.name, device=pool.device)
                shown.capacity, shown.used, shown.cached = pool.capacity, pool.used, pool.cached
                if client:
                    uid = client.user.uid
                    shown.users.extend(users_of(pool, [uid], everyone=uid == 0))
                if gpu := usage.get(pool.name):
                    contexts = [pb.GpuContext(pid=p, memory=size) for p, size in gpu.contexts or ()]
                    shown.MergeFrom(pb.Pool(device_used=gpu.used, contexts=contexts))
        return reply

    def _note_cgroups(self, caller: Caller, cgroups: Sequence[int]) -> None:
        if len(cgroups) > _MAX_CGROUPS:
            raise InvalidRequest(f"at most {_MAX_CGROUPS} cgroups, not {len(cgroups)}")
        if cgroups:
            self._runtime.client_for(caller.token).cgroups = tuple(set(cgroups))

    async def _grant(
        self, caller: Caller, request: Wanted, finish: Callable[[Client, Grant, str], T]
    ) -> T:
        """Acquire or Allocate. `finish` makes the reply, within a transaction."""
        runtime, registry, result = self._runtime, self._registry, "cancelled"
        grant: Grant | None
        try:
            client = await self._get_ready(caller, request)
            with runtime.changing() as now:
                ending = len(registry.condemned)
                if isinstance(request, pb.AllocateRequest):
                    grant = registry.allocate(client, request, now)
                elif not (grant := registry.acquire(client, request, now)):
                    waiting = runtime.waiters.add(client, request, now)
                evicting = len(registry.condemned) > ending
                if grant and not (evicting or (grant.segment and grant.segment.awaits_memory)):
                    result = grant.result
                    return finish(client, grant, request.request_id)
            grant = grant or await waiting
            if evicting:
                # The caller is about to back its pages, and may need those of its victims.
                await runtime.work_while(lambda: registry.condemned)
            if grant.segment and grant.segment.awaits_memory:
                try:
                    await self._gpus.back(grant.segment)
                except ShmdError:
                    # So that the name is free again.
                    await self.remove(caller, pb.RemoveRequest(abandon=request.request_id))
                    raise
            with runtime.call(caller.token) as (client, _):
                result = grant.result
                return finish(client, grant, request.request_id)
        except ShmdError as error:
            # After WouldEvict the request comes again, and counts then.
            result = "" if isinstance(error, WouldEvict) else RESULTS.get(type(error), "refused")
            raise
        finally:
            if result:
                runtime.events.acquires[result] += 1

    async def _get_ready(self, caller: Caller, request: Wanted) -> Client:
        """Waits for whatever may change the answer: a GPU, or releases that would make room."""
        runtime, name = self._runtime, getattr(request, "name", "")
        if request.spec.public:
            public.check_publisher(runtime, runtime.client_for(caller.token).user.uid)
        if request.spec.pool != "cpu" and getattr(request, "create", True):
            await self._gpus.prepare(runtime.client_for(caller.token), request)
        client = runtime.catch_up(caller.token, name)
        lacks_room = functools.partial(self._registry.shortages, client, request)
        if (runtime.may_miss_releases or runtime.behind) and lacks_room():
            await runtime.see_releases_of(client)
            await runtime.work_while(lambda: runtime.behind and lacks_room())
            client = runtime.catch_up(caller.token, name)
        return client

    def _with_lease(
        self, client: Client, grant: Grant, ticket_id: str, readonly: bool = False
    ) -> Answer:
        """Trades the ticket, if there is one, for a lease. The caller commits."""
        if grant.segment is None:
            return Answer(wire.DescriptorReply(claimed=True))
        runtime, registry = self._runtime, self._registry
        # It may have ended during a wait, if the request was given up.
        segment = registry.segment_of(client, grant.segment.id)
        ticket = client.user.tickets.get(ticket_id)
        try:
            descriptors = runtime.lease(client, segment, readonly and not grant.claimed)
        finally:
            # The keeper need never hear of a ticket that was made in this transaction. Should the
            # lease not arrive, the request can start afresh.
            if ticket in registry.effects.changed:
                registry.end_ticket(client, ticket_id, time.monotonic())
                ticket = None
        # An older ticket may be all that keeps someone's data, and a lease that is still in this
        # process would die with it. So that one ends only after the reply.
        if ticket:
            runtime.mark_redeeming(ticket)

        def afterwards() -> None:
            os.close(descriptors[0])
            if ticket:
                registry.end_ticket(client, ticket_id, time.monotonic())
                runtime.commit()

        reply = wire.DescriptorReply(claimed=grant.claimed)
        segment.describe(reply.segment)
        return Answer(reply, descriptors, afterwards)


def refusal(error: ShmdError) -> Answer:
    return Answer(wire.DescriptorReply(code=error.code, message=str(error), error=fields_of(error)))


def _with_ticket(client: Client, grant: Grant, ticket_id: str) -> pb.Grant:
    reply = pb.Grant(claimed=grant.claimed)
    if grant.segment:
        reply.ticket, reply.recycled = ticket_id, grant.segment.recycled
        grant.segment.describe(reply.segment)
    return reply
