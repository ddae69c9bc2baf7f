"""Sends the segment of a small batch back to its worker, with a later task, to be filled again.

The daemon recycles pages too, but that takes three calls for each batch, which cost more than
collating a few MB. A spare takes none once both processes have it mapped. It needs no ticket in
either direction, since the main process holds it from the offer to the answer.

The kernel tells the daemon when nobody holds a segment. Here the two processes must know that for
themselves, so each gives up on a segment that any third process could have got from it.
"""

import threading
import weakref
from collections import deque
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from shmd_client import process
from shmd_client.link.link import Link
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping, mapped
from shmd_client.pickling import reducers
from shmd_protos.errors import NotFound

KIND = "batch"
# A larger batch gains little, and its pages are better in the daemon's cache, which can drop them.
LARGEST = 4 << 20
# A batch that outlives this many more from its worker is one that the user keeps.
_WATCHED = 4

Memory = npt.NDArray[np.uint8]
# What goes with a task: a spare's id and size, or zeros; how many results the main process has had
# from the worker; and the ids of the segments that may yet be offered.
Offer = tuple[int, int, int, list[int]]
_NO_OFFER: Offer = 0, 0, 0, []


def _exposures() -> object:
    """Changes whenever another process may have got hold of one of this process's batches."""
    return process.since_last_fork(), reducers.tickets_made[KIND]


class _Batch(NamedTuple):
    mapping: SegmentMapping
    # Every storage of the batch is over this array, and keeps it alive.
    memory: weakref.ref[Memory]
    exposures: object


class Spares:
    """The main process's side, for one worker. Results may come in the thread that pins memory."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._delivered: deque[_Batch] = deque(maxlen=_WATCHED)
        self._offered: dict[int, SegmentMapping] = {}
        self._tasks = self._results = 0

    def offer(self) -> Offer:
        """For the next task: the segment of a batch that the user has finished with."""
        with self._lock:
            self._tasks += 1
            spare = None
            for batch in [batch for batch in self._delivered if batch.memory() is None]:
                self._delivered.remove(batch)
                if batch.exposures == _exposures():
                    spare = batch.mapping
            segment_id, size = (spare.segment.id, spare.size) if spare else (0, 0)
            if spare:
                self._offered[segment_id] = spare
            in_use = [*self._offered, *(batch.mapping.segment.id for batch in self._delivered)]
            return segment_id, size, self._results, in_use

    def watch(self, mapping: SegmentMapping) -> Memory:
        """The array through which a batch that has just arrived must use its segment."""
        exposures, memory = _exposures(), mapping.whole()
        if mapping.size <= LARGEST:
            with self._lock:
                self._delivered.append(_Batch(mapping, weakref.ref(memory), exposures))
        return memory

    def note_result(self, answered: int, pooled: bool) -> None:
        """`answered` is the segment that was offered with its task, or 0."""
        with self._lock:
            self._results += 1
            self._offered.pop(answered, None)
            # It may say that memory is short, or that the worker's data is at an end, after which
            # its tasks get no answer.
            if not pooled:
                self._offered.clear()
                self._delivered.clear()

    @property
    def idle(self) -> bool:
        return self._results == self._tasks

    def let_go(self) -> None:
        with self._lock:
            self._delivered.clear()


class Offers:
    """A worker's side. It keeps the spares that it has filled mapped, as they tend to return."""

    def __init__(self, link: Link) -> None:
        self._link = link
        # As of its first segment. A fork before that, as by a worker_init_fn, gave none away.
        self._exposures: object = None
        self._filled: dict[int, _Batch] = {}
        # What came with the task in hand.
        self._offer = _NO_OFFER
        self._taken = False
        self._results = 0
        # The main process drops its offers when it reads a result that has no segment. This is the
        # number of the last such result, by which to tell the offers that were made before that.
        self._withdrawn_before = 0

    def receive(self, offer: Offer | None) -> None:
        self._offer, self._taken = offer or _NO_OFFER, False
        for segment_id in self._filled.keys() - self._offer[3]:
            del self._filled[segment_id]

    def let_go(self) -> None:
        self._filled.clear()

    def take(self, size: int) -> tuple[SegmentMapping, Memory] | None:
        """The segment on offer, if it will do, and the array through which to use it.

        Call it before allocating any other.
        """
        self._exposures = self._exposures or _exposures()
        segment_id, offered_size, results, _ = self._offer
        if self._taken or offered_size != size or results < self._withdrawn_before:
            return None
        # A collate_fn may have kept the last batch that was in it, or passed that on.
        last = self._filled.get(segment_id)
        kept = last.memory() if last else mapped(segment_id, readonly=False)
        if kept is not None or _exposures() != self._exposures:
            return None
        try:
            mapping = last.mapping if last else segments.redeem(self._link, segment_id, "", False)
        except NotFound:  # the main process has stopped the loader, or the daemon was lost
            return None
        memory, self._taken = mapping.whole(), True
        self._filled[segment_id] = _Batch(mapping, weakref.ref(memory), self._exposures)
        return mapping, memory

    def is_taken(self, mapping: SegmentMapping) -> bool:
        return self._taken and self._offer[0] == mapping.segment.id

    def answer(self, pooled: bool) -> int:
        """Call it for each result that is sent, and send what it returns along."""
        self._results += 1
        if not pooled:
            self._withdrawn_before = self._results
            self.let_go()
        offer, self._offer = self._offer, _NO_OFFER
        return offer[0]
