"""gloo between nodes: moving bytes among their leaders, and learning why one has gone."""

import contextlib
import datetime
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from shmd_client.distributed.collectives.local import LocalGroup
from shmd_client.distributed.peers import Member
from shmd_client.distributed.views import blank

_NOTE_BYTES = 1024
_NOTE_TAG, _UNUSED_TAG = 1, 2
_SLICE = datetime.timedelta(milliseconds=100)
INSTANT = datetime.timedelta(milliseconds=1)
# For gloo, which closes its connections when it times out. shmd times these waits itself.
NO_TIMEOUT = datetime.timedelta(days=3650)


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

    def all_to_all(
        self, given: Tensor, gives: list[int], expects: list[int], into: Tensor | None = None
    ) -> Tensor:
        received, options = blank(sum(expects)) if into is None else into, dist.AllToAllOptions()
        options.timeout = NO_TIMEOUT
        self._wait(self._gloo.alltoall_base(received, given, expects, gives, options))
        return received

    def all_gather(self, whole: Tensor, sizes: list[int]) -> None:
        """In place. `whole` is a part of each size, with this leader's filled in."""
        parts = whole.split(sizes)
        own, senders = parts[self.index], [index for index, nbytes in enumerate(sizes) if nbytes]
        if len(senders) == 1:
            options = dist.BroadcastOptions()
            options.rootRank, options.timeout = senders[0], NO_TIMEOUT
            self._wait(self._gloo.broadcast([whole], options))
        elif self.size == 2:
            gives, expects = [len(own)] * 2, list(sizes)
            gives[self.index] = expects[self.index] = 0
            self.all_to_all(own, gives, expects, parts[1 - self.index])
        else:
            copies = blank(self.size * len(own))
            copies.view(self.size, len(own)).copy_(own)
            self.all_to_all(copies, [len(own)] * self.size, sizes, whole)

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
        self._listener.join()

    def _listen(self) -> None:
        position = self.index % len(self._others)
        try:
            self._listening[position].wait(NO_TIMEOUT)
        except RuntimeError:
            self._loss = self._lost(self._others[position])

    def _lost(self, other: int) -> str:
        return f"{self._members[other]} has died or exited, or cannot be reached"

    def _wait(self, work: Any) -> None:
        began = time.monotonic()
        while True:
            finished = work.is_completed()
            try:
                work.wait(_SLICE)
                return
            except RuntimeError as error:
                self._local.check()
                if finished:
                    raise self._local.died(self._cause(error)) from error
            waited = time.monotonic() - began
            self._local.check_time(waited, lambda: [self._members[i] for i in self._others])

    def _cause(self, error: RuntimeError) -> str:
        if reason := self._local.liveness.absence() or self.note():
            return reason
        for other in self._others:
            try:
                self._listening.append(self._gloo.recv([blank(1)], other, _UNUSED_TAG))
            except RuntimeError:
                return self._lost(other)
        return f"a connection between nodes has failed: {error}"
