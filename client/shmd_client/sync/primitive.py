"""What the coordination objects share: who this process is, to its peers and in errors."""

import os
import sys

from shmd_client.memory.mapping import SegmentMapping
from shmd_client.pickling.handle import Handle
from shmd_protos import locks
from shmd_protos.labels import label_of, tag_of
from shmd_protos.units import format_duration

_RANK_BITS = 32


class Primitive(Handle):
    def _revalidate(self, mapping: SegmentMapping) -> None:
        # Before the check for a replaced daemon, since this may be what connects to the new one.
        presence = mapping.link.presence
        # A call that is under way in another thread must keep the key that it began with.
        if not mapping.forgotten:
            self._presence, self._label = presence, _label_of(presence.key)
        super()._revalidate(mapping)

    def _check(self) -> SegmentMapping:
        """Called between the slices of a wait, to end it if the handle is closed or stale."""
        return self.mapping

    def _waited(self, seconds: float, what: str) -> str:
        return f"{self}: waited {format_duration(seconds)} for {what}"


def describe(key: int, label: int) -> str:
    """Names a process. The label is stored after the key, so it may still be another's."""
    owner, rank = divmod(label, 1 << _RANK_BITS)
    known = rank and owner == _owner_of(key)
    return label_of(key) + (f" (rank {rank - 1})" if known else "")


def _owner_of(key: int) -> int:
    """Its pid, or where that is 0 for everyone, a number that no pid can be."""
    return locks.pid_of(key) or 1 << 24 | tag_of(key)


def _label_of(key: int) -> int:
    """This process's pid and rank in one word, which it stores for others' error messages."""
    rank = os.environ.get("RANK", "")
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        rank = str(dist.get_rank())
    known = rank.isdecimal() and len(rank) < 10
    return _owner_of(key) << _RANK_BITS | (int(rank) + 1 if known else 0)
