"""A reusable barrier that breaks when a process that it needs has ended."""

import os
import threading
from typing import Any, NoReturn

from shmd_client import native
from shmd_client.link.link import Link
from shmd_client.memory import waits
from shmd_client.memory.arguments import parse_count
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.pickling.handle import held
from shmd_client.sync.primitive import Primitive, describe
from shmd_client.sync.roster import Role, Roster, end_of_slots, slots_for
from shmd_protos.errors import InvalidRequest, PeerDied, Timeout
from shmd_protos.v1 import shmd_pb2 as pb

MAX_PARTIES = 65536

# Two bits of barrier.c's state, which is the first word, and the offset of its wake-up word.
_BROKEN, _PASS, _WAKEUP = 1 << 19, 1 << 40, 8
_TIMED_OUT, _REENTERED = -1, -5
# The offsets of the key and the label of the process whose end broke it.
_DEAD_KEY, _DEAD_LABEL = 16, 24


class BarrierTimeout(Timeout, threading.BrokenBarrierError):
    """Caught by code written for `threading`, though the barrier stays usable."""


class Barrier(Primitive):
    """A reusable barrier for `parties` processes or threads. `Client.barrier` opens one.

    It breaks when a process that it needs has ended, and opening it again then gives a new one.
    Unlike `threading.Barrier`, it stays usable after a wait has timed out or been interrupted.

    Parties do not announce themselves, so the barrier judges by what each process has done:

    - A process that had waited is needed, unless `parties` living processes have waited too.
    - A process that had only opened the barrier is needed, unless it called `close()` or `parties`
      living processes have it open. A process that only passed the barrier on does not count among
      those, so a parent can pass one barrier to one set of workers after another.

    It keeps track of `2 * parties + 240` processes at a time. A party that has not yet had its
    PeerDied gets the broken barrier when it opens the name, so that it raises instead of waiting
    alone. A process that drops its handle lets go once it has opened 64 more barriers.

    More than `parties` callers may share a barrier, with one limit. If a waiter is stalled while
    nine other waits time out or are interrupted, it may return a number that another caller also
    got.
    """

    KIND = "barrier"
    LAYOUT = 1
    # It has no state of its own: each wait has a handle, and takes its arrival back if it raises.
    RECENT = 64

    def __init__(self, mapping: SegmentMapping, timeout: float) -> None:
        super().__init__(mapping, timeout)
        self.parties = int(self.parameter("parties"))
        self._slots = slots_for(self.parties)
        # The keys of the process that made this handle, and of the last to wait through it.
        self._opener, self._party = self._presence.key, 0
        self._opener_pid = os.getpid()
        self._join(Role.OPENED)

    @classmethod
    def spec_for(cls, parties: int) -> pb.Spec:
        """What `Client.barrier` asks of the daemon."""
        parties = parse_count(parties, "parties", 1, MAX_PARTIES)
        return cls.spec(end_of_slots(parties), parties=parties)

    @classmethod
    def open(cls, link: Link, request: pb.AcquireRequest, timeout: float) -> "Barrier":
        """Replaces a broken barrier, except for a party that has yet to hear of the death."""
        before = held(link, request.name)
        while True:
            barrier = super().open(link, request, timeout)
            mapping, me = barrier.mapping, barrier._roster().find(link.presence.key)
            # In `client.barrier(...).wait()`, a new barrier would turn the error into a hang.
            if mapping is before and me and me.role == Role.WAITED:
                barrier._party = me.key
                return barrier
            barrier._inspect(barrier._state())
            if not barrier.broken:
                return barrier
            link.remove(request.name, only_segment=mapping.segment.id, missing_ok=True)

    def wait(self, timeout: float | None = None) -> int:
        """Wait until `parties` callers have arrived. Each gets its own number, from 0 up.

        After `timeout` seconds, by default the client's, it takes its arrival back and raises
        Timeout, which is a `threading.BrokenBarrierError` too. Raises PeerDied if it is broken.
        """
        mapping, me = self.mapping, self._presence
        seconds = self.timeout if timeout is None else self._seconds(timeout)
        if self._party != me.key:
            self._become_party()
        index = native.core.barrier_wait(
            mapping.address, self.parties, self._slots, me.probe, self._inspect,
            seconds, self._check, waits.pause(),
        )  # fmt: skip
        if index < 0:
            self._fail(index, seconds)
        return index

    @property
    def n_waiting(self) -> int:
        """How many callers are waiting now. It is 0 once the barrier is broken."""
        return 0 if (state := self._state()) & _BROKEN else state % _BROKEN

    @property
    def broken(self) -> bool:
        """Whether some caller has found that a process that it needs has ended."""
        return bool(self._state() & _BROKEN)

    def close(self) -> None:
        """Let go. A process that has waited still counts as a party, so its end is noticed."""
        if (mapping := self._mapping) and self._opener_pid == os.getpid():
            roster = Roster(mapping, self.parties, self._presence.is_alive)
            if (me := roster.find(self._opener)) and me.role != Role.WAITED:
                roster.forget(me)
        super().close()

    def __reduce__(self) -> tuple[Any, ...]:
        self._roster().promote(self._presence.key, Role.LENT)
        return super().__reduce__()

    def _state(self) -> int:
        mapping = self.mapping
        return native.core.load(mapping.address)

    def _roster(self) -> Roster:
        return Roster(self.mapping, self.parties, self._presence.is_alive)

    def _join(self, role: Role) -> bool:
        roster = self._roster()
        if not roster.find(self._presence.key) and not self._state() % _BROKEN:
            roster.forget_earlier_users()
        return roster.join(self._presence.key, self._label, role)

    def _become_party(self) -> None:
        if self._opener != self._presence.key:  # inherited through fork
            self._roster().promote(self._opener, Role.LENT)
        if not self._join(Role.WAITED):
            self._inspect(self._state())  # which frees the slots of those that are not missed
            if not self._join(Role.WAITED) and not self.broken:
                raise InvalidRequest(
                    f"{self} is open in {self._slots} processes, the most for {self.parties} "
                    "parties. Close it in those that do not wait."
                )
        self._party = self._presence.key

    def _inspect(self, during: int) -> None:
        """Break the barrier if it misses someone, unless the round of state `during` has passed."""
        mapping = self.mapping
        if during & _BROKEN or not (missed := self._roster().missed()):
            return
        # Read again after looking for deaths: a process may arrive, end the round and exit.
        while (state := native.core.load(mapping.address)) ^ during < _PASS and not state & _BROKEN:
            native.core.store(mapping.address + _DEAD_LABEL, missed.label)
            native.core.store(mapping.address + _DEAD_KEY, missed.key)
            if native.core.replace(mapping.address, state, state | _BROKEN):
                native.core.notify(mapping.address + _WAKEUP)

    def _fail(self, outcome: int, seconds: float) -> NoReturn:
        if outcome == _REENTERED:
            raise InvalidRequest(
                f"this thread is already waiting at {self}, in the code that this signal "
                "handler or finalizer has interrupted. Give the handler a barrier of its own."
            )
        mapping, roster = self.mapping, self._roster()
        if outcome == _TIMED_OUT:
            names = [describe(entry.key, entry.label) for entry in roster.entries()]
            raise BarrierTimeout(
                self._waited(seconds, f"{self.parties} parties")
                + f". It is open in {', '.join(names[:16])}{' and more' * (len(names) > 16)}."
            )
        if me := roster.find(self._presence.key):
            roster.forget(me)  # it has heard, so its next open gets a new barrier
        key, label = (native.core.load(mapping.address + at) for at in (_DEAD_KEY, _DEAD_LABEL))
        raise PeerDied(
            f"{describe(key, label)} has ended, and {self} cannot have its {self.parties} "
            "parties without it. Open the barrier again to get a new one."
        )
