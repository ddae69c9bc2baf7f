"""gloo between nodes: moving bytes among their leaders, and learning why one has gone."""

import contextlib
import datetime
import queue
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from shmd_client.distributed.collectives.local import LocalGroup
from shmd_client.distributed.peers import Member
from shmd_client.distributed.views import blank
from shmd_client.distributed.work import PendingWork

_NOTE_BYTES = 1024
_NOTE_TAG, _UNUSED_TAG, _DATA_TAG = 1, 2, 3
_SLICE = datetime.timedelta(milliseconds=100)
INSTANT = datetime.timedelta(milliseconds=1)
# For gloo, which closes its connections when it times out. shmd times these waits itself.
NO_TIMEOUT = datetime.timedelta(days=3650)

# A work of gloo's, and the leader at its other end, if there is only one.
_Posted = tuple[Any, int | None]


class Leaders:
    def __init__(
        self, local: LocalGroup, members: Sequence[Member], index: int, request: Any
    ) -> None:
        self._local, self._members, self.index, self.size = local, members, index, len(members)
        store = PrefixStore(f"{members[0].nonce}/leaders", request.store)
        backend: Any = dist.ProcessGroupGloo
        self._gloo = backend(store, index, self.size, request.timeout)
        self._others = [other for other in range(self.size) if other != index]
        # A closed connection does not say why. So a leader's last act is to send a note, for which
        # the others have had a receive posted all along.
        self._notes = blank(self.size * _NOTE_BYTES).zero_().view(self.size, -1)
        self._listening = [self._gloo.recv([self._notes[i]], i, _NOTE_TAG) for i in self._others]
        self._hung_up = False
        # A leader that is killed sends none, so each also watches its connection to the next.
        self._loss: str | None = None
        self._listener = threading.Thread(target=self._listen, name="shmd-listener", daemon=True)
        self._listener.start()
        # gloo tells of a work only by ending a wait for it, so we know just the first that is late.
        self._awaited: int | None = None
        self._transfers: queue.SimpleQueue[tuple[PendingWork, list[_Posted]] | None]
        self._transfers = queue.SimpleQueue()
        self._follower = threading.Thread(target=self._follow, name="shmd-transfers", daemon=True)
        self._follower.start()

    def swap(self, given: Sequence[Tensor], expected: Sequence[Tensor]) -> PendingWork:
        """Starts to send each other leader its tensor, and to receive one from each."""
        # Receives first. gloo sends only once it has heard of the receive, and that news would
        # queue behind our own bytes: the two directions of a link would then take turns.
        return self._start(
            (post([tensors[other]], other, _DATA_TAG), other)
            for post, tensors in ((self._gloo.recv, expected), (self._gloo.send, given))
            # Each begins with the next one, so that they do not all send to the same.
            for other in self._others[self.index :] + self._others[: self.index]
            if len(tensors[other])
        )

    def spread(self, whole: Tensor, sizes: list[int]) -> PendingWork:
        """Starts an all-gather in place: `whole` is a part of each size, with ours filled in."""
        senders = [index for index, nbytes in enumerate(sizes) if nbytes]
        if len(senders) == 1 and self.size > 2:  # gloo passes it along a tree
            options = dist.BroadcastOptions()
            options.rootRank, options.timeout = senders[0], NO_TIMEOUT
            return self._start([(self._gloo.broadcast([whole], options), None)])
        parts = whole.split(sizes)
        return self.swap([parts[self.index]] * self.size, parts)

    def wait(self, transfer: PendingWork) -> None:
        began = time.monotonic()
        while not transfer.sleep(_SLICE.total_seconds()):
            self._local.check()
            waited = time.monotonic() - began
            self._local.check_time(waited, self._late)
        if error := transfer.exception():
            self._local.check()
            raise self._local.died(self._cause(error)) from error

    def note(self) -> str | None:
        """Why another leader has gone, if one is known to have."""
        for row in self._notes.numpy():
            if row[-1]:
                return bytes(row[:-1]).rstrip(b"\0").decode(errors="replace")
        return self._loss

    def hang_up(self, reason: str) -> None:
        """Fails whatever any leader is waiting for from this one, or this one from them."""
        if self._hung_up:
            return
        self._hung_up = True
        text = reason.encode(errors="replace")[: _NOTE_BYTES - 1].ljust(_NOTE_BYTES - 1, b"\0")
        note = torch.frombuffer(bytearray(text + b"\1"), dtype=torch.uint8)
        for other in self._others:
            with contextlib.suppress(RuntimeError):
                self._gloo.send([note], other, _NOTE_TAG).wait(_SLICE)
        # gloo has no abort, but it closes every connection when a receive times out.
        for other in self._others:
            with contextlib.suppress(RuntimeError):
                self._gloo.recv([blank(1)], other, _UNUSED_TAG).wait(INSTANT)

    def close(self, reason: str) -> None:
        self.hang_up(reason)
        self._transfers.put(None)
        self._listener.join()
        self._follower.join()

    def _listen(self) -> None:
        position = self.index % len(self._others)
        try:
            self._listening[position].wait(NO_TIMEOUT)
        except RuntimeError:
            self._loss = self._lost(self._others[position])

    def _lost(self, other: int) -> str:
        return f"{self._members[other]} has died or exited, or cannot be reached"

    def _late(self) -> list[str]:
        other = self._awaited
        return [] if other is None else [f"{self._members[other]} or a rank of its node"]

    def _start(self, works: Iterable[_Posted]) -> PendingWork:
        transfer, posted = PendingWork("transfer", []), list[_Posted]()
        try:
            posted.extend(works)
        except RuntimeError as error:
            transfer.finish(error)
        finally:
            # Even after an error: gloo may be writing to their tensors.
            self._transfers.put((transfer, posted))
        return transfer

    def _follow(self) -> None:
        """A wait for gloo's send or receive ignores Ctrl-C, and cannot be taken in slices."""
        for transfer, works in iter(self._transfers.get, None):
            while works:
                self._awaited = works[0][1]
                try:
                    works.pop(0)[0].wait(NO_TIMEOUT)
                except RuntimeError as error:
                    transfer.finish(error)
            transfer.finish()

    def _cause(self, error: BaseException) -> str:
        if reason := self._local.liveness.absence() or self.note():
            return reason
        for other in self._others:
            try:
                self._listening.append(self._gloo.recv([blank(1)], other, _UNUSED_TAG))
            except RuntimeError:
                return self._lost(other)
        return f"a connection between nodes has failed: {error}"
