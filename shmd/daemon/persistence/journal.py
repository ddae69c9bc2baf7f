"""The server's end of the channel to the keeper."""

import socket
from collections.abc import Mapping, Sequence

from google.protobuf.message import DecodeError

from shmd.daemon.errors import CannotStart
from shmd.daemon.persistence import handover
from shmd.daemon.registry.saving import FORMAT, encode, key_of
from shmd.daemon.registry.state import Durable
from shmd_protos.v1 import records_pb2 as saved


class Journal:
    def __init__(self, channel: socket.socket) -> None:
        """Takes in all that the keeper holds. It keeps its copies, whatever happens here."""
        self._channel = channel
        # What the keeper has, or would have if it still ran.
        self.holdings = handover.Holdings()
        while (batch := self.holdings.receive(channel)) and batch.more:
            pass
        if batch is None:
            raise CannotStart("the keeper ended before it had handed everything over")

    def read(self) -> list[tuple[saved.Record, Sequence[int]]]:
        return [(_decode(key, data), files) for key, data, files in self.holdings.changes()]

    def write(self, changed: Mapping[Durable, bool]) -> None:
        changes: list[handover.Change] = []
        entries = self.holdings.entries
        for thing, exists in changed.items():
            key = key_of(thing)
            if exists:
                earlier = entries.get(key)
                entry, files = entries[key] = encode(thing), getattr(thing, "files", ())
                changes.append((key, entry, () if earlier and earlier[1] == files else files))
            elif entries.pop(key, None):
                changes.append((key, b"", ()))
        try:
            if changes:
                handover.send(self._channel, changes)
        except ConnectionError:
            pass  # with the keeper gone the server is about to stop, and has the whole state itself
        except OSError as error:
            # This ends the server. Later entries would refer to those that the keeper never got.
            raise RuntimeError(f"cannot hand entries to the keeper: {error}") from error


def _decode(key: bytes, data: bytes) -> saved.Record:
    try:
        entry = saved.Record.FromString(data)
    except DecodeError:
        raise CannotStart(f"the entry {key!r} is damaged") from None
    if entry.format != FORMAT or not entry.WhichOneof("body"):
        raise CannotStart(
            f"the entry {key!r} has format {entry.format}, and this release reads format "
            f"{FORMAT}: install the release that wrote it"
        )
    return entry
