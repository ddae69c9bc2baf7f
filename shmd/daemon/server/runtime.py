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
from collections.abc import Callable, Iterable, Iterator, Sequence

from shmd.daemon.config import Settings
from shmd.daemon.persistence.handover import close_segments, close_soon
from shmd.daemon.persistence.journal import Journal
from shmd.daemon.registry import saving
from shmd.daemon.registry.checks import check_limit
from shmd.daemon.registry.registry import Registry
from shmd.daemon.registry.state import Client, Effects, Limits, Pool, Segment, Ticket, User
from shmd.daemon.server import leases, shrinking
from shmd.daemon.server.events import Events
from shmd.daemon.server.waiters import Waiters
from shmd.daemon.server.watcher import SLICE, Watcher
from shmd_protos import locks, news
from shmd_protos.errors import ShmdError, UnknownToken, limit_reached
from shmd_protos.names import WEIGHTS_KIND

_RETRY_SECONDS = 30.0
# About 3 ms of work. A call takes several turns of the loop, and may meet this much in each.
_CHANGES_AT_ONCE = 64
# The longest that a call waits for a backlog, which others may keep from ever emptying.
_BACKLOG_SECONDS = 5.0


class Runtime:
    def __init__(self, settings: Settings, limits: Limits, journal: Journal) -> None:
        self.registry = Registry([], limits, lambda: secrets.randbits(63) + 1, self._provide)
        self.waiters = Waiters(self.registry)
        self.events = Events()
        self.shrinker = shrinking.Shrinker()
        # Called after every change, for whoever must know that the daemon is not idle.
        self.on_change: Callable[[], None] = lambda: None
        # When each pool last freed memory, which a device may take a moment to get back.
        self.last_freed: dict[str, float] = defaultdict(lambda: -math.inf)
        self.settings, self._journal = settings, journal
        # Of the users whom the settings name, as far as the name service has told.
        self.uids: dict[str, int] = {}
        self._watcher = Watcher[Segment | User](self._look)
        # The next slice of the backlog, while there is one.
        self._slice: asyncio.Handle | None = None
        # Absent names whose waiters may need room that the backlog has yet to free.
        self._put_off: dict[tuple[User, str], None] = {}
        self._loop = asyncio.get_running_loop()
        self._alarm: asyncio.TimerHandle | None = None

    def restore(self) -> None:
        """Take over from the previous server, with the holders as the kernel now has them."""
        registry, stored, files = self.registry, self._journal.read(), {}
        for entry, descriptors in stored:
            if entry.HasField("presence"):
                self._watch(registry.user(entry.uid), descriptors)
            elif entry.HasField("segment"):
                files[entry.segment.segment.id] = descriptors
                self._pool(entry.segment.segment.spec.pool)

        def leases_on(segment: Segment) -> set[int]:
            self._watch(segment, files[segment.id])
            if segment.spec.public and not segment.stands_for:
                # Any reader can put locks on this file, so only its publisher's keys count.
                keys = (client.key for client in segment.user.clients)
                return {key for key in keys if locks.is_locked(segment.files[0], key)}
            return locks.locked_keys(segment.files[0])

        saving.restore(registry, (entry for entry, _ in stored), leases_on, time.monotonic())
        for segment in list(registry.segments.values()):
            mark = os.lseek(segment.files[0], 0, os.SEEK_CUR) if segment.tickets else 0
            for ticket in list(segment.tickets):
                if isinstance(ticket.bound, Client) and _mark_of(ticket) == mark:
                    registry.time_ticket(ticket, time.monotonic() + _RETRY_SECONDS)
        # The last server may have died between its journal and these.
        _write_news(registry.segments.values())
        for segment in (segment for pool in registry.pools.values() for segment in pool.cuttable):
            self.shrinker.punch(segment, os.fstat(segment.files[0]).st_blocks * 512)
        self._look([user for user in registry.users.values() if user.files])
        registry.budget = _CHANGES_AT_ONCE

    def transaction(self) -> contextlib.AbstractContextManager[float]:
        self._watcher.catch_up()
        return self.changing()

    @contextlib.contextmanager
    def call(self, token: str, name: str = "") -> Iterator[tuple[Client, float]]:
        """A transaction for the client that has `token`. Yields that client, and the time."""
        client = self.catch_up(token, name)
        with self.changing() as now:
            yield client, now

    def catch_up(self, token: str, name: str) -> Client:
        """Sees the latest releases, those of `name` ahead of any backlog. Returns the caller."""
        self._watcher.catch_up()
        client = self.client_for(token)
        if name and self.may_miss_releases:
            entries = client.user.names.get(name, {}).values()
            if unsure := [
                e for e in entries if isinstance(e, Segment) and self._watcher.is_unsure(e)
            ]:
                self._look(unsure)
        return client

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
            segment.condemned != "evicted" for segment in reversed(self.registry.condemned)
        )

    async def work_while(self, matters: Callable[[], object]) -> None:
        """Waits for the backlog, for as long as it `matters` to the caller's answer."""
        self._watcher.catch_up()
        deadline = time.monotonic() + _BACKLOG_SECONDS
        while self._slice and matters() and time.monotonic() < deadline:
            await asyncio.sleep(0)  # each turn of the loop does one slice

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
        with _making_descriptors(), contextlib.ExitStack() as on_failure:
            if not user.files:
                self._watch(user, (leases.sealed_memfd("shmd-presence", mmap.PAGESIZE),))
                self._journal.write({user: True})
            presence = leases.new_lease(user.files[0], client.key, readonly=True)
            on_failure.callback(os.close, presence)
            descriptors = [presence, leases.reopen(user.files[0], readonly=True)]
            on_failure.pop_all()
        self.registry.add_client(client, description)
        return client, descriptors

    def lease(self, client: Client, segment: Segment, readonly: bool) -> list[int]:
        """Descriptors to send. The first is the lease, which the caller closes."""
        with _making_descriptors():
            lease = leases.new_lease(segment.files[0], client.key, readonly)
        self.registry.add_lease(segment, client.key)
        return [lease, *segment.files[1:]]

    def mark_redeeming(self, ticket: Ticket) -> None:
        """Tell the next server, should we die now, that this ticket may have been redeemed.

        It cannot end the ticket: if our reply was not sent, the lease died with us. Nor can it keep
        it: if the reply was sent, nobody will come for it. So it gives the caller time to retry.
        """
        # The keeper's descriptor shares this offset, which costs far less than a journal entry.
        os.lseek(ticket.segment.files[0], _mark_of(ticket), os.SEEK_SET)

    def add_pool(self, name: str, device: str, total: int, granularity: int) -> Pool:
        """A GPU is found late, so restored segments may be on its pool's books already."""
        pool, settings = self._pool(name), self.settings.pool(name)
        self.registry.pools[name] = self.registry.pools.pop(name)  # listed in the order found
        pool.device, pool.granularity = device, granularity
        pool.capacity = settings.capacity.of(total)
        pool.quota = settings.quota.of(pool.capacity) if settings.quota else None
        for user in self.uids:
            self._set_own_quota(pool, user)
        return pool

    def add_uid(self, user: str, uid: int) -> None:
        self.uids[user] = uid
        for pool in self.registry.pools.values():
            self._set_own_quota(pool, user)

    def _set_own_quota(self, pool: Pool, user: str) -> None:
        own = self.settings.users.get(user, {})
        if quota := own.get("quota" if pool.name == "cpu" else "gpu_quota"):
            pool.quotas[self.uids[user]] = quota.of(pool.capacity)

    def add_descriptor(self, segment: Segment, descriptor: int) -> None:
        """Takes ownership, even if the segment has ended meanwhile."""
        with self.transaction() as now:
            if segment.awaits_memory:
                segment.files = (*segment.files, descriptor)
                self.registry.effects.changed[segment] = True
            else:
                self.last_freed[segment.spec.pool] = now
                close_soon([descriptor])

    def _pool(self, name: str) -> Pool:
        """Restored segments are served before their GPU is found, and within the same rules."""
        if name not in self.registry.pools:
            self.registry.pools[name] = Pool(name, max_keep=self.settings.pool(name).max_keep)
        return self.registry.pools[name]

    def _provide(self, segment: Segment, cached: Segment | None) -> None:
        if cached:
            files, cached.files = cached.files, ()
        elif copy := segment.stands_for:
            with _making_descriptors(), contextlib.ExitStack() as on_failure:
                on_failure.callback(os.close, page := leases.sealed_memfd("shmd", mmap.PAGESIZE))
                files = (page, leases.reopen(copy.files[0], readonly=True))
                on_failure.pop_all()
        else:
            # A GPU's file is one page that carries the leases. `add_descriptor` brings its memory.
            length = segment.length if segment.spec.pool == "cpu" else mmap.PAGESIZE
            by_path, public = segment.spec.kind == WEIGHTS_KIND, bool(segment.spec.public)
            with _making_descriptors():
                files = (leases.sealed_memfd("shmd", length, by_path=by_path, public=public),)
        self._watch(segment, files)

    def _watch(self, subject: Segment | User, files: Sequence[int]) -> None:
        subject.files = files
        self._watcher.add(subject, files[0], urgent=isinstance(subject, User))

    def _look(self, subjects: Iterable[Segment | User]) -> None:
        now = time.monotonic()
        for subject in subjects:
            if isinstance(subject, User):
                page = subject.files[0]
                for client in [c for c in subject.clients if not locks.is_locked(page, c.key)]:
                    if not (self.registry.within_budget and self.registry.wind_down(client, now)):
                        self._watcher.backlog[subject] = None
                        break
                    self.events.client_ended(client)
                    self.registry.end_client(client, now)
                    self.waiters.dismiss(client)
            elif subject.leases:
                file = subject.files[0]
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
        if self.registry.condemned or self._put_off or self._watcher.backlog:
            self._slice = self._slice or self._loop.call_soon(self._work)
        deadline = self.registry.timers.earliest()
        if deadline < (self._alarm.when() if self._alarm else math.inf):
            if self._alarm:
                self._alarm.cancel()
            self._alarm = self._loop.call_at(deadline, self._expire)

    def _work(self) -> None:
        self._slice = None
        self._watcher.work()
        self.registry.reap(time.monotonic())
        self.registry.effects.woken.update(self._put_off)
        self._put_off.clear()
        self.commit()

    def _carry_out(self, effects: Effects) -> None:
        # Before the journal has a cut, or the next server would punch pages that are still in use.
        for segment in effects.cut:
            shrinking.announce(segment)
        self._journal.write(effects.changed)
        _write_news([*effects.changed, *effects.revised])
        for segment, former_size in effects.cut.items():
            self.shrinker.punch(segment, former_size)
        self.events.note(effects)
        for segment in effects.freed:
            self._watcher.remove(segment)
            self.shrinker.forget(segment)
            if not segment.awaits_memory:
                self.last_freed[segment.spec.pool] = time.monotonic()
        close_segments(segment.files for segment in effects.discarded)
        for segment in effects.discarded:
            segment.files = ()
        self.on_change()

    def _expire(self) -> None:
        self._alarm = None
        with self.transaction() as now:
            self.registry.expire(now)


def _write_news(things: Iterable[object]) -> None:
    """Tells the readers of the channels among these, before any publisher has its reply."""
    for channel in things:
        if isinstance(channel, Segment) and channel.spec.kind == news.CHANNEL_KIND:
            newest = (0, 0) if channel.unnamed else (channel.newest.id, channel.newest.generation)
            for file in channel.files[:1]:  # one that has ended may have none
                os.pwrite(file, news.encode(*newest), 0)


def _mark_of(ticket: Ticket) -> int:
    return zlib.crc32(ticket.id.encode()) + 1


@contextlib.contextmanager
def _making_descriptors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"the daemon cannot make another descriptor: {error}"
        raise limit_reached("descriptors", None, message) from error
