"""Passes a segment's bytes along a chain of ranks, each into a segment of its own.

A rank sends one piece on while it receives the next. So every link carries the bytes once, and any
number of nodes take about as long as two. In a broadcast's tree the root sends them several times.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shmd_client.distributed import gloo
from shmd_client.distributed.views import blank
from shmd_client.link.link import Link
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.objects import room
from shmd_client.objects.progress import Progress
from shmd_client.spread import routes
from shmd_client.spread.reports import TAG, Reports
from shmd_client.torch_glue.tensors import bytes_of, storage_at
from shmd_protos.errors import PeerDied, Timeout
from shmd_protos.v1 import shmd_pb2 as pb

# Each piece costs a few messages, and over gloo the ranks' reports may have to wait behind two.
MIN_PIECE, MAX_PIECE = 4 << 20, 32 << 20

_PIECE_TAG, _SIGNAL_TAG = TAG + 1, TAG + 2
# One piece is arriving, and the two before it are leaving.
_IN_FLIGHT = 3
_POLL_SECONDS = 0.0002


def transfer(
    reports: Reports,
    chain: Sequence[int],
    source: SegmentMapping | None,
    link: Link,
    wanted: pb.Spec,
    progress: Progress,
) -> SegmentMapping | None:
    """Every rank of the group calls this. Those that receive get a segment to publish.

    `chain` lists ranks by their index in the group. The first one has the `source`.
    """
    # The source says what it has.
    mapping, back_to = source, None
    offer = [wanted.pool, source and source.segment.spec.nbytes]
    pools, sizes = zip(*reports.gather(offer), strict=True)
    nbytes = sizes[chain[0]]
    with contextlib.ExitStack() as stack:
        # All receivers make room before any byte moves.
        reports.begin()
        if reports.index in chain[1:]:
            progress.show(lambda: "making room")
            spec = pb.Spec(kind=wanted.kind, pool=wanted.pool, nbytes=nbytes, note=wanted.note)
            mapping, back_to = room.wait_for(
                link, spec, lambda: stack.enter_context(segments.allocate_in_stages(link, spec))
            )
        relay = Relay(reports, chain, [pools[i] for i in chain], mapping) if mapping else None
        reports.gather(None)
        # The bytes move.
        reports.on_failure = relay.abort if relay else None
        reports.begin()
        if relay:
            relay.run(progress.copying(nbytes), back_to)
    # Nobody publishes until all have every byte.
    progress.show(lambda: reports.heard)
    reports.gather(None)
    reports.on_failure = None
    return None if source else mapping


class Relay:
    """This rank's link in the chain. `pools` has the pool of each segment along it."""

    def __init__(
        self, reports: Reports, chain: Sequence[int], pools: Sequence[str], mapping: SegmentMapping
    ) -> None:
        self._reports, self._position = reports, chain.index(reports.index)
        self._before = chain[self._position - 1] if self._position else None
        self._after = chain[self._position + 1] if self._position + 1 < len(chain) else None
        self._neighbours = [peer for peer in (self._before, self._after) if peer is not None]
        nbytes = mapping.segment.spec.nbytes
        whole = bytes_of(mapping.storage(0, nbytes), 0, nbytes)
        self._backend, self._device = routes.for_bytes(reports.group, whole.device, pools)
        self._over_gloo = self._device.type == "cpu"
        self._mapping = mapping
        if whole.is_cuda and not self._over_gloo:
            # NCCL keeps the tensors of an aborted call, and those must not keep the segment.
            borrowed = storage_at(whole.data_ptr(), nbytes, whole.device.index, None)
            whole = bytes_of(borrowed, 0, nbytes)
        # The last rank is one piece late for each link, which should be a small part of the whole.
        piece = nbytes // (8 * (len(chain) - 1) * MIN_PIECE) * MIN_PIECE
        self._pieces = whole.split(min(max(piece, MIN_PIECE), MAX_PIECE))
        # Pieces pass through these where the backend cannot reach the segment.
        self._stages: list[Tensor] = []
        if self._device != whole.device:
            options: dict[str, Any] = {"device": self._device, "pin_memory": self._over_gloo}
            self._stages = [torch.empty_like(p, **options) for p in self._pieces[:_IN_FLIGHT]]
        # Kept until they end, even if `run` raises: gloo stalls on a buffer that has gone.
        self._pending: dict[tuple[int, int], list[Any]] = {}

    def run(self, report: Callable[[int], None], back_to: Callable[[int], None] | None) -> None:
        """Calls `report` with the length of each piece.

        A receiver has `back_to`, and gets the pages for a piece while the one before it arrives.
        """
        before, after, count = self._before, self._after, len(self._pieces)
        if not self._over_gloo:
            self._connect()
        for number in range(count + 2):
            self._reports.check()
            if back_to and before is not None and number < count:
                # NCCL is quicker than one thread can zero pages, so many do them all beforehand.
                back_to((number + 1 if self._over_gloo else count) * len(self._pieces[0]))
                self._post(before, number, self._buffer(number))
            if 0 <= number - 1 < count:
                report(self._pass_on(number - 1))
            if after is not None and number >= 2:
                self._finish(after, number - 2)

    def abort(self) -> None:
        """Ends whatever is pending, in this rank and its neighbours. The backend is then closed."""
        if self._over_gloo:
            gloo.abort(self._backend, self._neighbours)
        else:
            self._backend.abort()

    def _connect(self) -> None:
        """NCCL connects two ranks at their first message. Not in turn, which would take long."""
        for peer in self._neighbours[:: -1 if self._position % 2 else 1]:
            self._post(peer, -1, torch.empty(1, dtype=torch.uint8, device=self._device))
            self._finish(peer, -1)

    def _buffer(self, number: int) -> Tensor:
        piece = self._pieces[number]
        return self._stages[number % _IN_FLIGHT][: len(piece)] if self._stages else piece

    def _pass_on(self, number: int) -> int:
        piece, buffer = self._pieces[number], self._buffer(number)
        if self._before is not None:
            self._finish(self._before, number)
        elif self._stages:
            buffer.copy_(piece)
        if self._after is not None:
            self._post(self._after, number, buffer)
        if self._before is not None and self._stages:
            piece.copy_(buffer)
        return len(piece)

    def _post(self, peer: int, number: int, buffer: Tensor) -> None:
        """gloo does not end the wait for a message that is under way when its peer dies.

        So each piece is followed by a signal, and answered by one, and those are waited for first.
        """
        backend, sending = self._backend, peer == self._after
        works = self._pending[peer, number] = []
        try:
            works.append((backend.send if sending else backend.recv)([buffer], peer, _PIECE_TAG))
            if self._over_gloo:
                if sending:
                    works.append(backend.send([blank(1).zero_()], peer, _SIGNAL_TAG))
                works.append(backend.recv([blank(1).zero_()], peer, _SIGNAL_TAG))
        except RuntimeError as error:
            raise self._lost(peer, error) from None

    def _finish(self, peer: int, number: int) -> None:
        try:
            for work in reversed(self._pending[peer, number]):
                # NCCL's `wait` only orders the GPU's streams.
                while not self._over_gloo and not work.is_completed():
                    self._reports.check()
                    time.sleep(_POLL_SECONDS)
                work.wait()
            if self._over_gloo and peer == self._before:
                self._backend.send([blank(1).zero_()], peer, _SIGNAL_TAG).wait()
        except RuntimeError as error:
            self._reports.check()
            raise self._lost(peer, error) from None
        del self._pending[peer, number]

    def _lost(self, peer: int, error: RuntimeError) -> Exception:
        kind = Timeout if gloo.has_timed_out(error) else PeerDied
        return kind(f"the connection to {self._reports.titles[peer]} failed: {error}")
