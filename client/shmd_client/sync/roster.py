"""The processes that have a barrier open, and whether it can do without those that have ended.

Parties do not announce themselves, so a process's role is judged by what it has done.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shmd_client import native
from shmd_client.memory.mapping import Memory
from shmd_client.process import no_fork

# The slots start at `roster` in barrier.c, and an array of their labels follows them.
_SLOTS = 128
_KEY_BITS = 62
_SPARE_SLOTS = 240


class Role(enum.IntEnum):
    """A process's role only ever increases."""

    OPENED = 0
    # It has passed the barrier to another process, and may never wait on it itself.
    LENT = 1
    WAITED = 2


class Entry(NamedTuple):
    slot: int
    key: int
    role: Role
    label: int


def slots_for(parties: int) -> int:
    return 2 * parties + _SPARE_SLOTS


def end_of_slots(parties: int) -> int:
    return _SLOTS + 16 * slots_for(parties)


class Roster:
    def __init__(self, mapping: Memory, parties: int, is_alive: Callable[[int], bool]) -> None:
        self._parties, self._is_alive = parties, is_alive
        words = mapping.whole()[_SLOTS : end_of_slots(parties)].view(np.uint64)
        self._keys, self._labels = words.reshape(2, -1)
        self._address = mapping.address + _SLOTS

    def entries(self) -> list[Entry]:
        entries = []
        for slot in np.flatnonzero(self._keys != 0).tolist():
            role, key = divmod(native.core.load(self._address + 8 * slot), 1 << _KEY_BITS)
            if key:
                entries.append(Entry(slot, key, Role(role), int(self._labels[slot])))
        return entries

    def find(self, key: int) -> Entry | None:
        return next((entry for entry in self.entries() if entry.key == key), None)

    def join(self, key: int, label: int, role: Role) -> bool:
        """Enters the process, or raises its role. False if there is no room."""
        with no_fork:
            while True:
                # In this order, a signal handler that joins meanwhile takes the slot that is tried
                # here, and this process does not get two.
                free = np.flatnonzero(self._keys == 0)[:1].tolist()
                if entry := self.promote(key, role):
                    break
                if not free:
                    return False
                native.core.replace(self._address + 8 * free[0], 0, _word(key, role))
            self._labels[entry.slot] = label
            return True

    def promote(self, key: int, role: Role) -> Entry | None:
        while (entry := self.find(key)) and entry.role < role:
            self._replace(entry, _word(key, role))
        return entry

    def forget(self, *entries: Entry) -> None:
        for entry in entries:
            self._replace(entry, 0)

    def forget_earlier_users(self) -> None:
        """Called by a newcomer to an idle barrier, which must not break for an earlier job."""
        living, dead = self._living_and_dead()
        if all(entry.role == Role.LENT for entry in living):
            self.forget(*[entry for entry in dead if entry.role == Role.WAITED or not living])

    def missed(self) -> Entry | None:
        """A process that has ended, if those that remain are too few without it."""
        living, dead = self._living_and_dead()
        if sum(entry.role == Role.WAITED for entry in living) >= self._parties:
            self.forget(*dead)
            return None
        enough = sum(entry.role != Role.LENT for entry in living) >= self._parties
        needed = [entry for entry in dead if entry.role == Role.WAITED or not enough]
        return max(needed, key=lambda entry: entry.role, default=None)

    def _living_and_dead(self) -> tuple[list[Entry], list[Entry]]:
        living: list[Entry] = []
        dead: list[Entry] = []
        for entry in self.entries():
            (living if self._is_alive(entry.key) else dead).append(entry)
        return living, dead

    def _replace(self, entry: Entry, word: int) -> None:
        native.core.replace(self._address + 8 * entry.slot, _word(entry.key, entry.role), word)


def _word(key: int, role: Role) -> int:
    return role << _KEY_BITS | key
