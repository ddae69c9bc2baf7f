"""The pool memory in which a worker builds its next batch."""

import threading

import torch

from shmd_client.connection.link import Link
from shmd_client.memory import segments
from shmd_client.memory.backing import HUGE_PAGE
from shmd_client.memory.mapping import Mapping
from shmd_protos.v1 import shmd_pb2 as pb

KIND = "batch"
# Up to here, copying through the socket costs less than the calls that a segment takes.
SMALL = 1_000_000

_ALIGNMENT = 64


class Arena:
    """Each batch gets new segments, so one that the user keeps is never written again.

    Their pages are reused all the same: the daemon caches them when the last holder lets go.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.RLock()
        self._open: Mapping | None = None
        self._used = 0
        self._fresh: set[int] = set()
        # Collation asks for one tensor at a time, so the last batch is the guess at the total.
        self._expected = 0

    def take(self, nbytes: int, more: int = 0) -> tuple[Mapping, int]:
        """A segment and an offset. The bytes are an old batch's: the caller writes all of them.

        `more` is what the caller knows that it will take next.
        """
        with self._lock:
            if self._open is None or self._used + nbytes > self._open.segment.size:
                wanted = max(nbytes + more, self._expected if self._open is None else 0)
                self._open = None
                spec = pb.Spec(kind=KIND, pool="cpu", nbytes=_size_class(wanted))
                self._open, self._used = segments.allocate(self._link, spec, recycle=True), 0
                self._fresh.add(self._open.segment.id)
            offset = self._used
            self._used += aligned(nbytes)
            return self._open, offset

    def is_fresh(self, mapping: Mapping) -> bool:
        """Whether it was taken for this batch, and so has not been sent before."""
        return mapping.segment.id in self._fresh

    def finish_batch(self, nbytes: int) -> None:
        with self._lock:
            self._open, self._expected = None, nbytes
            self._fresh.clear()

    def storage(self, nbytes: int) -> torch.UntypedStorage:
        """Its bytes are not cleared. A small one is ordinary memory, as it travels by value."""
        if nbytes <= SMALL:
            return torch.UntypedStorage(nbytes, device="cpu")
        mapping, offset = self.take(nbytes)
        return mapping.storage(offset, nbytes)


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _size_class(nbytes: int) -> int:
    """The cache matches sizes exactly, so batches of nearly one size must ask for the same."""
    step = 1 << max(nbytes.bit_length() - 4, 12)
    if nbytes > HUGE_PAGE // 2:
        step = max(step, HUGE_PAGE)
    return nbytes + -nbytes % step
