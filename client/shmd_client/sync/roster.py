"""The processes that have a barrier open, and whether it can do without those that have ended.

Parties do not announce themselves, so a process's role is judged by what it has done.
"""

import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from shmd_client import native
from shmd_client.memory.cpu import CpuMapping
from shmd_client.process import no_fork

# The slots start at `members` in barrier.c, and each one's signature follows the last of them.
_SLOTS = 128
_KEY_BITS = 62
_SPARE_SLOTS = 240


class Role(enum.IntEnum):
    """A process only moves down this list."""

    OPENED = 0
    # It has handed the barrier on, so others may be all the parties.
    LENT = 1
    WAITED = 2


class Member(NamedTuple):
    slot: int
    key: int
    role: Role
    signature: int


def slots_for(parties: int) -> int:
    return 2 * parties + _SPARE_SLOTS


def end_of_slots(parties: int) -> int:
    return _SLOTS + 16 * slots_for(parties)


class Roster:
    def __init__(self, mapping: CpuMapping, parties: int, is_alive: Callable[[int], bool]) -> None:
        self._parties, self._is_alive = parties, is_alive
        self._keys = mapping.bytes()[_SLOTS:].view(np.uint64)[: slots_for(parties)]
        self._address = mapping.address + _SLOTS

    def members(self) -> list[Member]:
        return list(self._members_where(self._keys != 0))

    def find(self, key: int) -> Member | None:
        candidates = self._members_where(self._keys & np.uint64((1 << _KEY_BITS) - 1) == key)
        return next((member for member in candidates if member.key == key), None)

    def join(self, key: int, signature: int, role: Role) -> bool:
        """False if there is no room."""
        with no_fork:
            if not (member := self.promote(key, role)):
                for slot in np.flatnonzero(self._keys == 0).tolist():
                    if native.core.replace(self._address + 8 * slot, 0, _word(key, role)):
                        member = Member(slot, key, role, signature)
                        break
                else:
                    return False
            native.core.store(self._signature(member.slot), signature)
            return True

    def promote(self, key: int, role: Role) -> Member | None:
        while (member := self.find(key)) and member.role < role:
            self._replace(member, _word(key, role))
        return member

    def forget(self, members: list[Member]) -> None:
        for member in members:
            self._replace(member, 0)

    def forget_earlier_users(self) -> None:
        """For a newcomer to an idle barrier: a set of parties that has all gone is not missed."""
        living, dead = self._census()
        if all(member.role == Role.LENT for member in living):
            self.forget([member for member in dead if member.role == Role.WAITED or not living])

    def missed(self) -> Member | None:
        """A process that has ended, if those that remain are too few without it."""
        living, dead = self._census()
        if sum(member.role == Role.WAITED for member in living) >= self._parties:
            self.forget(dead)
            return None
        enough = sum(member.role != Role.LENT for member in living) >= self._parties
        needed = [member for member in dead if member.role == Role.WAITED or not enough]
        return max(needed, key=lambda member: member.role, default=None)

    def _members_where(self, chosen: npt.NDArray[np.bool_]) -> Iterator[Member]:
        for slot in np.flatnonzero(chosen).tolist():
            role, key = divmod(native.core.load(self._address + 8 * slot), 1 << _KEY_BITS)
            if key:
                yield Member(slot, key, Role(role), native.core.load(self._signature(slot)))

    def _census(self) -> tuple[list[Member], list[Member]]:
        living: list[Member] = []
        dead: list[Member] = []
        for member in self.members():
            (living if self._is_alive(member.key) else dead).append(member)
        return living, dead

    def _replace(self, member: Member, word: int) -> None:
        native.core.replace(self._address + 8 * member.slot, _word(member.key, member.role), word)

    def _signature(self, slot: int) -> int:
        return self._address + 8 * (len(self._keys) + slot)


def _word(key: int, role: Role) -> int:
    return role << _KEY_BITS | key
