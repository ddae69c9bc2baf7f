"""Carries journal entries between the server and the keeper, and owns their descriptors."""

import os
import socket
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from shmd_protos.framing import MAX_DESCRIPTORS, close_all, receive_packet, send_packet
from shmd_protos.v1 import records_pb2 as saved

_PACKET_BYTES = 64 << 10
# Freeing small pages takes about 0.1 ms a MiB, in whichever thread closes the last descriptor. That
# may be the server's or the keeper's, and the server waits for a keeper that falls behind.
_SLOW_TO_FREE = 8 << 20
_closer = ThreadPoolExecutor(1, "closer")

# A key, its entry (empty to delete it), and its descriptors (none to keep those it has).
Change = tuple[bytes, bytes, Sequence[int]]


def send(channel: socket.socket, changes: Iterable[Change]) -> None:
    """Send one transaction. Once this returns the kernel has it, whatever becomes of the sender."""
    batch, size = saved.Batch(), 0
    attached: list[int] = []
    for key, entry, descriptors in changes:
        cost = len(key) + len(entry) + 16
        if size + cost > _PACKET_BYTES or len(attached) + len(descriptors) > MAX_DESCRIPTORS:
            batch.more = True
            send_packet(channel, batch.SerializeToString(), attached)
            batch, size, attached = saved.Batch(), 0, []
        batch.changes.add(key=key, record=entry, descriptors=len(descriptors))
        size += cost
        attached += descriptors
    if not size:
        batch.changes.add()  # an empty packet would read as the end of the connection
    send_packet(channel, batch.SerializeToString(), attached)


def send_alive(channel: socket.socket) -> None:
    send_packet(channel, saved.Batch(alive=True).SerializeToString())


@dataclass
class Holdings:
    """The entries received so far. It owns their descriptors."""

    entries: dict[bytes, tuple[bytes, Sequence[int]]] = field(default_factory=dict)
    _unfinished: list[Change] = field(default_factory=list)

    def changes(self) -> Iterable[Change]:
        return ((key, *entry) for key, entry in self.entries.items())

    def receive(self, channel: socket.socket, flags: int = 0) -> saved.Batch | None:
        """Take in one packet. None means that the sender has gone."""
        try:
            data, attached = receive_packet(channel, 2 * _PACKET_BYTES, flags)
        except ConnectionResetError:
            # The sender left input unread. That is reported once, ahead of what it had sent.
            return self.receive(channel, flags)
        if not data:
            for _, _, descriptors in self._unfinished:
                close_all(descriptors)
            self._unfinished.clear()
            return None
        batch = saved.Batch.FromString(data)
        for change in batch.changes:
            self._unfinished.append((change.key, change.record, attached[: change.descriptors]))
            del attached[: change.descriptors]
        if not batch.more:
            close_segments([self._apply(*finished) for finished in self._unfinished])
            self._unfinished.clear()
        return batch

    def _apply(self, key: bytes, entry: bytes, descriptors: Sequence[int]) -> Sequence[int]:
        """Returns the descriptors that it no longer needs."""
        _, earlier = self.entries.get(key, (b"", ()))
        if entry:
            self.entries[key] = entry, descriptors or earlier
        else:
            self.entries.pop(key, None)
        return earlier if descriptors or not entry else ()


def close_soon(descriptors: Sequence[int]) -> None:
    _closer.submit(close_all, descriptors)


def close_segments(segments: Iterable[Sequence[int]]) -> None:
    """Leaves to a thread what would be slow: large files, or many that add up."""
    slow: list[int] = []
    allowance = _SLOW_TO_FREE
    for descriptors in filter(None, segments):
        # A second descriptor is a GPU's, which the driver may take any time to close.
        if len(descriptors) == 1 and (size := os.fstat(descriptors[0]).st_size) < allowance:
            allowance -= size
            close_all(descriptors)
        else:
            slow += descriptors
    if slow:
        close_soon(slow)
