"""Carries out the registry's decisions: memory, leases, timers, waiters and the keeper's copy.

All of it runs on one event loop, and nothing here awaits.
"""

import asyncio
import contextlib
import math
import mmap
import os
import secrets
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager

from shmd.daemon.backends.cpu import sealed_memfd
from shmd.daemon.config import PoolSettings
from shmd.daemon.persistence.handover import close_segments, close_soon
from shmd.daemon.persistence.journal import Journal
from shmd.daemon.registry import saving
from shmd.daemon.registry.checks import check_limit
from shmd.daemon.registry.registry import Registry
from shmd.daemon.registry.state import Client, Durable, Effects, Limits, Pool, Segment, Ticket, User
from shmd.daemon.server import leases
from shmd.daemon.server.telemetry.events import Events
from shmd.daemon.server.waiters import Waiters
from shmd.daemon.server.watcher import SLICE, Watcher
from shmd_protos import locks
from shmd_protos.errors import ShmdError, UnknownToken, limit_reached

_RETRY_SECONDS = 30.0
# About 3 ms of work. A call takes several turns of the loop, and may meet this much in each.
_CHANGES_AT_ONCE = 64
# The longest that a call waits for a backlog, which others may keep from ever emptying.
_BACKLOG_SECONDS = 5.0


class Runtime:
    def __init__(self, limits: Limits, journal: Journal) -> None:
        self.registry = Registry([], limits, lambda: secrets.randbits(63) + 1, self._provide)
        self.waiters = Waiters(self.registry)
        self.events = Events()
        # Called after every change, for whoever must know that the daemon is not idle.
        self.on_change: Callable[[], None] = lambda: None
        # When each pool last freed memory, which a device may take a moment to get back.
        self.last_freed: dict[str, float] = defaultdict(lambda: -math.inf)
        self._journal = journal
        # Each segment's descriptors, by its id. Cached pages stay under their former segment's.
        self._memory: dict[int, Sequence[int]] = {}
        self._presence: dict[User, int] = {}
        self._watcher = Watcher[Segment | User](self._look, self._work_soon)
        # Done once the next slice of the backlog is.
        self._slice: asyncio.Future[None] | None = None
        # Absent names whose waiters may need room that the backlog has yet to free.
        self._put_off: dict[tuple[User, str], None] = {}
        self._loop = asyncio.get_running_loop()
        self._alarm: asyncio.TimerHandle | None = None

    def restore(self) -> None:
        """Take over from the previous server, with the holders as the kernel now has them."""
        stored = self._journal.read()
        for entry, descriptors in stored:
            if entry.HasField("presence"):
                user = self.registry.user(entry.uid)
                self._presence[user] = descriptors[0]
                self._watcher.add(user, descriptors[0], urgent=True)
            elif entry.HasField("segment"):
                self._memory[entry.segment.segment.id] = descriptors

        def watch(segment: Segment) -> set[int]:
            self._watcher.add(segment, self._file_of(segment))
            return locks.locked_keys(self._file_of(segment))

        saving.restore(self.registry, (entry for entry, _ in stored), watch, time.monotonic())
        for segment in list(self.registry.segments.values()):
            mark = os.lseek(self._file_of(segment), 0, os.SEEK_CUR) if segment.tickets else 0
            for ticket in [t for t in segment.tickets if t.client and _mark_of(t) == mark]:
                self.registry.time_ticket(ticket, time.monotonic() + _RETRY_SECONDS)
        self._look(list(self._presence))
        self.registry.budget = _CHANGES_AT_ONCE

    def everything(self) -> Iterator[tuple[bytes, bytes, Sequence[int]]]:
        """What the keeper would hold now."""
        registry = self.registry
        things: list[Durable | User] = [*self._presence, *registry.segments.values()]
        for user in registry.users.values():
            things += [*user.clients, *user.claims.values(), *user.tickets.values()]
        for client in registry.clients.values():
            things += client.receipts.values()
        return ((saving.key_of(t), saving.encode(t), self._descriptors_of(t)) for t in things)

    def transaction(self, name: str = "", token: str = "") -> AbstractContextManager[float]:
        self.catch_up(name, token)
        return self.changing()

    def catch_up(self, name: str, token: str) -> None:
        """See the latest releases. Those of the caller's `name` go ahead of any backlog."""
        self._watcher.catch_up()
        if name and self.may_miss_releases:
            entries = self.client_for(token).user.names.get(name, {}).values()
            segments = (entry for entry in entries if isinstance(entry, Segment))
            if unsure := list(filter(self._watcher.is_unsure, segments)):
                self._look(unsure)

    @property
    def may_miss_releases(self) -> bool:
        """Whether a lease may have ended that `catch_up` alone does not see."""
        return bool(self._watcher.backlog or self._watcher.suspects)

    @contextlib.contextmanager
    def changing(self) -> Iterator[float]:
        """Yields the time. What the block changes is with the keeper by the time that it ends.

        Unless it meets a bug, which ends the server: half a change must not reach the next one.
        """
        try:
            yield time.monotonic()
        except (ShmdError, OSError):
            self.commit()
            raise
        self.commit()

    @property
    def behind(self) -> bool:
        """Whether segments may have ended that are still on the books."""
        # What ends with a victim of eviction has left the books along with it.
        return bool(self._watcher.backlog) or any(
            ending.reason != "evicted" for ending in reversed(self.registry.condemned)
        )

    async def work_while(self, matters: Callable[[], object]) -> None:
        """Waits for the backlog, for as long as it `matters` to the caller's answer."""
        self._watcher.catch_up()
        deadline = time.monotonic() + _BACKLOG_SECONDS
        while self._slice and matters() and time.monotonic() < deadline:
            await asyncio.shield(self._slice)

    async def see_releases_of(self, client: Client) -> None:
        """Look at what `client` may have let go of, ahead of the rest of the backlog."""
        self._watcher.catch_up()
        unsure, key = [*self._watcher.backlog, *self._watcher.suspects], client.key
        own = list(dict.fromkeys(s for s in unsure if isinstance(s, Segment) and key in s.leases))
        for start in range(0, len(own), SLICE):
            if start:
                await asyncio.sleep(0)
            self._look(own[start : start + SLICE])

    def client_for(self, token: str) -> Client:
        if client := self.registry.tokens.get(token):
            return client
        raise UnknownToken(
            "this call needs the shmd-token that a live process got from Hello on the descriptor "
            "socket"
        )

    def admit(self, pid: int, uid: int, description: str) -> tuple[Client, list[int]]:
        """A new client, with its presence lease and a descriptor for asking about its peers."""
        user = self.registry.user(uid)
        check_limit(self.registry.limits, "clients", len(user.clients), "client processes")
        client = Client(locks.new_key(pid), secrets.token_hex(16), user)
        descriptors: list[int] = []
        try:
            if user not in self._presence:
                self._presence[user] = sealed_memfd("shmd-presence", mmap.PAGESIZE)
                self._watcher.add(user, self._presence[user], urgent=True)
                self._journal.write({user: True}, self._descriptors_of)
            descriptors.append(leases.new_lease(self._presence[user], client.key, readonly=True))
            descriptors.append(leases.reopen(self._presence[user], readonly=True))
        except OSError as error:
            close_soon(descriptors)
            raise _out_of_descriptors(error) from error
        self.registry.add_client(client, description)
        return client, descriptors

    def lease(self, client: Client, segment: Segment, readonly: bool) -> list[int]:
        """Descriptors to send. The first is the lease, which the caller closes."""
        file, *others = self._memory[segment.id]
        try:
            lease = leases.new_lease(file, client.key, readonly)
        except OSError as error:
            raise _out_of_descriptors(error) from error
        self.registry.add_lease(segment, client.key)
        return [lease, *others]

    def mark_redeeming(self, ticket: Ticket) -> None:
        """Tell the next server, should we die now, that this ticket may have been redeemed.

        It cannot end the ticket: if our reply was not sent, the lease died with us. Nor can it keep
        it: if the reply was sent, nobody will come for it. So it gives the caller time to retry.
        """
        # The keeper's descriptor shares this offset, which costs far less than a journal entry.
        os.lseek(self._file_of(ticket.segment), _mark_of(ticket), os.SEEK_SET)

    def add_pool(
        self, name: str, device: str, total: int, granularity: int, settings: PoolSettings
    ) -> Pool:
        """A GPU is found late, so restored segments may be on its pool's books already."""
        pools = self.registry.pools
        pool = pools[name] = pools.pop(name, Pool(name))
        pool.device, pool.granularity = device, granularity
        pool.capacity = settings.capacity.of(total)
        pool.quota = settings.quota.of(pool.capacity) if settings.quota else None
        pool.max_keep = settings.max_keep
        return pool

    def awaits_memory(self, segment: Segment) -> bool:
        """Whether it is a GPU's, still exists, and has only its lease page so far."""
        return segment.spec.pool != "cpu" and len(self._memory.get(segment.id, ())) == 1

    def add_descriptor(self, segment: Segment, descriptor: int) -> None:
        """Takes ownership, even if the segment has ended meanwhile."""
        with self.transaction():
            if not self.awaits_memory(segment):
                self.last_freed[segment.spec.pool] = time.monotonic()
                close_soon([descriptor])
                return
            self._memory[segment.id] = self._file_of(segment), descriptor
            self._journal.resend_descriptors(segment)
            self.registry.effects.changed[segment] = True

    def inode_of(self, segment_id: int) -> int:
        return os.fstat(self._memory[segment_id][0]).st_ino

    def _provide(self, segment: Segment, recycled_from: int | None) -> None:
        if recycled_from:
            self._memory[segment.id] = self._memory.pop(recycled_from)
        else:
            # A GPU's file is one page that carries the leases. `add_descriptor` brings its memory.
            length = segment.length if segment.spec.pool == "cpu" else mmap.PAGESIZE
            try:
                self._memory[segment.id] = (sealed_memfd("shmd", length),)
            except OSError as error:
                raise _out_of_descriptors(error) from error
        self._watcher.add(segment, self._file_of(segment))

    def _file_of(self, segment: Segment) -> int:
        return self._memory[segment.id][0]

    def _descriptors_of(self, thing: Durable | User) -> Sequence[int]:
        if isinstance(thing, User):
            return [self._presence[thing]]
        return self._memory[thing.id] if isinstance(thing, Segment) else ()

    def _look(self, subjects: Collection[Segment | User]) -> None:
        now = time.monotonic()
        for subject in subjects:
            if isinstance(subject, User):
                page = self._presence[subject]
                for client in [c for c in subject.clients if not locks.is_locked(page, c.key)]:
                    if not (self.registry.within_budget and self.registry.wind_down(client, now)):
                        self._watcher.postpone([subject])
                        break
                    self.events.client_ended(client)
                    self.registry.end_client(client, now)
                    self.waiters.dismiss(client)
            elif subject.leases:
                file = self._file_of(subject)
                for key in [key for key in subject.leases if not locks.is_locked(file, key)]:
                    self.registry.drop_lease(subject, key, now)
        self.commit()

    def commit(self) -> None:
        effects = self.registry.effects
        # Waiters get their tickets within the transaction that woke them. A creator that publishes
        # and exits at once would otherwise take the segment with it.
        while effects.woken:
            user, name = effects.woken.popitem()[0]
            if self.waiters.wait_for(user, name) and name not in user.names and self.behind:
                self._put_off[user, name] = None
            else:
                self.waiters.serve(user, name, time.monotonic())
        if effects.changed or effects.discarded:
            self.registry.effects = Effects()
            self._carry_out(effects)
        if self.registry.condemned or self._put_off:
            self._work_soon()
        deadline = self.registry.timers.earliest()
        if deadline < (self._alarm.when() if self._alarm else math.inf):
            if self._alarm:
                self._alarm.cancel()
            self._alarm = self._loop.call_at(deadline, self._expire)

    def _work_soon(self) -> None:
        if not self._slice:
            self._slice = self._loop.create_future()
            self._loop.call_soon(self._work, self._slice)

    def _work(self, done: asyncio.Future[None]) -> None:
        self._slice = None
        done.set_result(None)
        self._watcher.work()
        self.registry.reap(time.monotonic())
        put_off, self._put_off = self._put_off, {}
        self.registry.effects.woken.update(put_off)
        self.commit()
        if self._watcher.backlog:
            self._work_soon()

    def _carry_out(self, effects: Effects) -> None:
        self._journal.write(effects.changed, self._descriptors_of)
        for segment in effects.created:
            self.events.created(segment)
        for freed in effects.freed:
            self._watcher.remove(freed.segment)
            self.events.freed(freed)
            if not self.awaits_memory(freed.segment):
                self.last_freed[freed.segment.spec.pool] = time.monotonic()
        if effects.discarded:
            close_segments([self._memory.pop(segment_id) for segment_id in effects.discarded])
        self.on_change()

    def _expire(self) -> None:
        self._alarm = None
        with self.transaction() as now:
            self.registry.expire(now)


def _mark_of(ticket: Ticket) -> int:
    return zlib.crc32(ticket.id.encode()) + 1


def _out_of_descriptors(error: OSError) -> ShmdError:
    return limit_reached("descriptors", None, f"the daemon cannot make another descriptor: {error}")
