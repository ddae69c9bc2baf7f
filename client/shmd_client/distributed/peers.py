"""Who is in a group, which of them share a daemon, and which have gone."""

import ctypes
import dataclasses
import os
import socket
from collections.abc import Iterable, Sequence

from torch.distributed import Store  # type: ignore[attr-defined]

from shmd_client import native
from shmd_client.distributed import rendezvous
from shmd_client.link.link import Link, new_id
from shmd_client.link.presence import Presence
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_protos.errors import Mismatch
from shmd_protos.v1 import shmd_pb2 as pb

# Covers joining, the segment's layout, the signatures and what leaders send each other.
FORMAT = 4

# A rank's entry is a state, and then the reason that it failed, as text.
_ENTRY = 1024
_PRESENT, _FAILED, _LEFT = range(3)


@dataclasses.dataclass(frozen=True)
class Member:
    # In the default group, as users know it.
    rank: int
    pid: int
    # Its presence key.
    key: int
    # Equal for the ranks of one daemon.
    node: str
    # Equal for ranks that can reach each other on loopback, if they are on one node. 0 for none.
    network: int
    host: str
    # New for each group. The first member's names the group's segment and keys in the store.
    nonce: str

    def __str__(self) -> str:
        return f"rank {self.rank} (pid {self.pid} on {self.host})"


def shared_segment(link: Link, name: str, nbytes: int, timeout: float) -> SegmentMapping:
    """Gets or creates it. Its note is a random token, which its creator chose."""
    spec = pb.Spec(kind="group", pool="cpu", nbytes=nbytes, note=new_id().encode())
    request = pb.AcquireRequest(
        name=f"/torch.distributed/{name}", spec=spec, create=True, wait_filling=timeout
    )
    return segments.obtain(link, request)


def node_beacon(link: Link, timeout: float) -> SegmentMapping:
    """Its note names this node, for as long as any process holds it.

    Host names, boot ids and inode numbers all repeat among containers and cloned machines. Ranks
    that read the same note do share memory.
    """
    return shared_segment(link, "node", 1, timeout)


def meet(
    link: Link, store: Store, index: int, ranks: Sequence[int], timeout: float
) -> list[Member]:
    """Finds the members through torch's store."""
    beacon = node_beacon(link, timeout)
    me = Member(
        rank=ranks[index],
        pid=os.getpid(),
        key=link.presence.key,
        node=beacon.segment.spec.note.decode(),
        network=_network(),
        host=os.uname().nodename,
        nonce=new_id(),
    )
    members = []
    entries = rendezvous.gather(store, index, len(ranks), [FORMAT, dataclasses.asdict(me)])
    for rank, (their_format, fields) in zip(ranks, entries, strict=True):
        if their_format != FORMAT:
            raise Mismatch(
                f"rank {rank} has a shmd with group format {their_format}, and rank {me.rank} one "
                f"with format {FORMAT}. Install the same release for every rank."
            )
        members.append(Member(**fields))
    return members


def _network() -> int:
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.bind(("127.0.0.1", 0))
            probe.connect(probe.getsockname())  # sends nothing, and fails if loopback is down
        return os.stat("/proc/self/ns/net").st_ino
    except OSError:
        return 0


class Liveness:
    """Which of a node's ranks are still taking part, and why the others are not."""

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
