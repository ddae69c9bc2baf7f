"""gloo between nodes: moving bytes among their leaders, and learning why one has gone."""

import contextlib
import datetime
import queue
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from shmd_client.distributed import gloo
from shmd_client.distributed.collectives.staging import tensor_of
from shmd_client.distributed.peers import Member
from shmd_client.distributed.views import View, blank
from shmd_client.distributed.work import Work

# The seconds that a leader goes without looking for a failure.
PAUSE = 0.1

_CLOSE_SECONDS = 2.0
_NOTE_BYTES = 1024
_NOTE_TAG, _DATA_TAG = 1, 2

# A work of gloo's, and the leader at its other end, if there is only one.
_Posted = tuple[Any, int | None]


class Leaders:
    def __init__(self, members: Sequence[Member], index: int, request: Any) -> None:
        self._members, self.index, self.size = members, index, len(members)
        store = PrefixStore(f"{members[0].nonce}/leaders", request.store)
        backend: Any = dist.ProcessGroupGloo
        self._gloo = backend(store, index, self.size, request.timeout)
        # Each leader begins with the next one, so that they do not all send to the same.
        self._others = [*range(index + 1, self.size), *range(index)]
        # A closed connection does not say why. So a leader's last act is to send a note, for which
        # the others have had a receive posted all along.
        self._notes = blank(self.size * _NOTE_BYTES).zero_().view(self.size, -1)
        self._listening = [self._gloo.recv([self._notes[i]], i, _NOTE_TAG) for i in self._others]
        self._hung_up = False
        # A leader that is killed sends none, so each also watches its connection to the next.
        self._loss: str | None = None
        # gloo tells of a work only by ending a wait for it, so we know just the first that is late.
        self._awaited: int | None = None
        self._transfers = queue.SimpleQueue[tuple[Work, list[_Posted]] | None]()
        jobs = {"shmd-listener": self._listen, "shmd-transfers": self._follow}
        self._threads = [threading.Thread(None, jobs[name], name, daemon=True) for name in jobs]
        for thread in self._threads:
            thread.start()

    def swap(self, given: Sequence[View], expected: Sequence[View]) -> Work:
        """Starts to send each other leader its staged bytes, and to receive those of each."""
        # Receives first. gloo sends only once it has heard of the receive, and that news would
        # queue behind our own bytes: the two directions of a link would then take turns.
        return self._start(
            (post([tensor_of(views[other])], other, _DATA_TAG), other)
            for post, views in ((self._gloo.recv, expected), (self._gloo.send, given))
            for other in self._others
            if views[other].nbytes
        )

    def spread(self, whole: View, sizes: list[int]) -> Work:
        """Starts an all-gather in place: `whole` is a part of each size, with ours filled in."""
        senders = [index for index, nbytes in enumerate(sizes) if nbytes]
        if len(senders) == 1 and self.size > 2:  # gloo passes it along a tree
            options = dist.BroadcastOptions()
            options.rootRank, options.timeout = senders[0], gloo.NO_TIMEOUT
            return self._start([(self._gloo.broadcast([tensor_of(whole)], options), None)])
        parts = whole.split(sizes)
        return self.swap([parts[self.index]] * self.size, parts)

    def late(self) -> list[str]:
        other = self._awaited
        return [] if other is None else [f"{self._members[other]} or a rank of its node"]

    def note(self) -> str | None:
        """Why another leader has gone, if one is known to have."""
        for row in self._notes.numpy():
            if row[-1]:
                return bytes(row[:-1]).rstrip(b"\0").decode(errors="replace")
        return self._loss

    def cause(self, error: BaseException) -> str:
        """Why a transfer has failed with this error."""
        if note := self.note():
            return note
        lost = map(self._lost, filter(self._is_closed, self._others))
        return next(lost, f"a connection between nodes has failed: {error}")

    def is_cut_off(self) -> bool:
        """gloo never ends the wait for a message that was under way when its connection closed."""
        other = self._awaited
        return other is not None and self.note() is not None and self._is_closed(other)

    def hang_up(self, reason: str) -> None:
        """Fails whatever any leader is waiting for from this one, or this one from them."""
        if self._hung_up:
            return
        self._hung_up = True
        text = reason.encode(errors="replace")[: _NOTE_BYTES - 1].ljust(_NOTE_BYTES - 1, b"\0")
        note = torch.frombuffer(bytearray(text + b"\1"), dtype=torch.uint8)
        for other in self._others:
            with contextlib.suppress(RuntimeError):
                self._gloo.send([note], other, _NOTE_TAG).wait(datetime.timedelta(seconds=PAUSE))
        gloo.abort(self._gloo, self._others)

    def close(self, reason: str) -> None:
        self.hang_up(reason)
        self._transfers.put(None)
        for thread in self._threads:
            # One that `is_cut_off` never ends. With every connection closed, it does no harm.
            thread.join(_CLOSE_SECONDS)

    def _is_closed(self, other: int) -> bool:
        try:
            self._listening.append(self._gloo.recv([blank(1)], other, gloo.UNUSED_TAG))
        except RuntimeError:
            return True
        return False

    def _listen(self) -> None:
        try:
            self._listening[0].wait(gloo.NO_TIMEOUT)
        except RuntimeError:
            self._loss = self._lost(self._others[0])

    def _lost(self, other: int) -> str:
        return f"{self._members[other]} has died or exited, or cannot be reached"

    def _start(self, works: Iterable[_Posted]) -> Work:
        transfer, posted = Work("transfer", []), list[_Posted]()
        try:
            posted.extend(works)
        except RuntimeError as error:
            transfer.finish(error)
        finally:
            # Even after an error, since gloo may be writing to their tensors.
            self._transfers.put((transfer, posted))
        return transfer

    def _follow(self) -> None:
        """A thread waits for gloo, because such a wait ignores Ctrl-C and cannot be sliced."""
        for transfer, works in iter(self._transfers.get, None):
            while works:
                self._awaited = works[0][1]
                try:
                    works.pop(0)[0].wait(gloo.NO_TIMEOUT)
                except RuntimeError as error:
                    transfer.finish(error)
            self._awaited = None
            transfer.finish()
