"""Which of a node's ranks are still taking part, and why the others are not."""

import ctypes
from collections.abc import Iterable, Sequence

from shmd_client import native
from shmd_client.connection.presence import Presence
from shmd_client.distributed.rendezvous import Member

# A rank's entry is a state, and then the reason that it failed, as text.
_ENTRY = 1024
_PRESENT, _FAILED, _LEFT = range(3)


class Liveness:
    def __init__(
        self, members: Sequence[Member], index: int, address: int, presence: Presence
    ) -> None:
        self.members = members
        self._index = index
        self._entries = range(address, address + len(members) * _ENTRY, _ENTRY)
        self._presence = presence
        # The addresses of two words: a count of patrols, and whether any rank has failed or left.
        self._patrols, self._alarm = self._entries.stop, self._entries.stop + 8
        self._patrols_seen = 0

    @staticmethod
    def footprint(size: int) -> int:
        return (size + 1) * _ENTRY

    def fail(self, reason: str) -> None:
        """This rank will join no more collectives."""
        entry, text = self._entries[self._index], reason.encode(errors="replace")[: _ENTRY - 9]
        if native.core.load(entry) == _PRESENT:
            ctypes.memmove(entry + 8, text, len(text))
            native.core.store(entry, _FAILED)
            native.core.store(self._alarm, 1)

    def leave(self) -> None:
        native.core.store(self._entries[self._index], _LEFT)
        native.core.store(self._alarm, 1)

    def is_gone(self, index: int) -> bool:
        left = native.core.load(self._entries[index]) == _LEFT
        return left or not self._presence.is_alive(self.members[index].key)

    def has_died(self, index: int) -> bool:
        """Whether it ended without leaving."""
        return self.is_gone(index) and native.core.load(self._entries[index]) != _LEFT

    def patrol(self) -> str | None:
        """Returns `absence()`, or None if another rank has just looked and found all well.

        If every waiter asked the kernel about every rank, the cost would grow as ranks squared.
        """
        my_turn = native.core.replace(self._patrols, self._patrols_seen, self._patrols_seen + 1)
        self._patrols_seen = native.core.load(self._patrols)
        return self.absence() if my_turn or native.core.load(self._alarm) else None

    def absence(self, among: Iterable[int] | None = None) -> str | None:
        """Why some rank will not come. Of several, the one likeliest to have caused the others."""
        found = []
        for index in range(len(self.members)) if among is None else among:
            member, entry = self.members[index], self._entries[index]
            alive = self._presence.is_alive(member.key)
            if native.core.load(entry) == _PRESENT:
                found += [] if alive else [(0, f"{member} has died or exited")]
            elif reason := ctypes.string_at(entry + 8).decode(errors="replace"):
                found.append((1, reason))
            else:
                found.append((2, f"{member} has exited, or destroyed the group"))
        return min(found)[1] if found else None
