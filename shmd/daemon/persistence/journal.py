"""The server's end of the channel to the keeper."""

import socket
from collections.abc import Callable, Mapping, Sequence

from google.protobuf.message import DecodeError

from shmd.daemon.errors import CannotStart
from shmd.daemon.persistence import handover
from shmd.daemon.registry.saving import FORMAT, encode, key_of
from shmd.daemon.registry.state import Durable, User
from shmd_protos.v1 import records_pb2 as saved

Stored = tuple[saved.Record, Sequence[int]]


class Journal:
    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        self._written: set[bytes] = set()

    def read(self) -> list[Stored]:
        """Everything that the keeper holds. It keeps its copies, whatever happens here."""
        holdings = handover.Holdings()
        while (batch := holdings.receive(self.channel)) and batch.more:
            pass
        if batch is None:
            raise CannotStart("the keeper ended before it had handed everything over")
        self._written = set(holdings.entries)
        return [(_decode(key, data), attached) for key, data, attached in holdings.changes()]

    def resend_descriptors(self, thing: Durable) -> None:
        """With its next entry, which makes the keeper replace those that it has."""
        self._written.discard(key_of(thing))

    def write(
        self,
        changed: Mapping[Durable, bool] | Mapping[User, bool],
        descriptors_of: Callable[[Durable | User], Sequence[int]],
    ) -> None:
        changes: list[handover.Change] = []
        for thing, exists in changed.items():
            key = key_of(thing)
            known = key in self._written
            if exists:
                self._written.add(key)
                changes.append((key, encode(thing), () if known else descriptors_of(thing)))
            elif known:
                self._written.remove(key)
                changes.append((key, b"", ()))
        try:
            if changes:
                handover.send(self.channel, changes)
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
