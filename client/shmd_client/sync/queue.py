"""A first-in, first-out queue for any number of processes.

Items are messages in a ring (queue.c). When a ring is full a putter chains a new one, which the
queue holds by a ticket until a getter that leaves it ends that ticket.
"""

import contextlib
import functools
import pickle
import queue
import time
from typing import Any, NamedTuple

import numpy as np

from shmd_client import native, torch_glue
from shmd_client.link.link import call_timeout
from shmd_client.memory import segments
from shmd_client.memory.arguments import parse_count
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.process import greenlets
from shmd_client.sync import cooperative, message
from shmd_client.sync.primitive import Primitive
from shmd_protos.errors import InvalidRequest, NotFound, Timeout
from shmd_protos.v1 import shmd_pb2 as pb

# Before the first ring comes queue.c's state, and before each later one its ticket.
_HEADER = 4096
_FIRST_RING = 64 << 10
_MAX_RING = 4 * message.MAX_MESSAGE

_TIMED_OUT, _OTHER_RING, _NO_ROOM, _REENTERED = range(1, 5)

_idle_encoders: list[message.Encoder] = []


class Empty(queue.Empty, Timeout):
    pass


class Full(queue.Full, Timeout):
    pass


class _Ring(NamedTuple):
    id: int
    address: int
    capacity: int
    # Keeps it mapped. None for the first.
    mapping: SegmentMapping | None
    # A later ring that was looked for and not found.
    missing: int = 0


class Queue(Primitive):
    KIND = "queue"
    LAYOUT = 1

    def __init__(self, mapping: SegmentMapping, timeout: float) -> None:
        super().__init__(mapping, timeout)
        self.maxsize = int(self.parameter("maxsize"))
        self._first = _Ring(0, mapping.address + _HEADER, _FIRST_RING, None)
        self._item = f"an item for {self}"
        self._redeem = functools.partial(message.redeem, mapping.link)
        # Where this handle last found each end.
        self._tail = self._head = self._first

    @classmethod
    def spec_for(cls, maxsize: int) -> pb.Spec:
        # Negative means no limit too, as in the standard library.
        maxsize = max(parse_count(maxsize, "maxsize", -1, 2**62), 0)
        return cls.spec(_HEADER + _FIRST_RING, maxsize=maxsize)

    def put(self, item: object, block: bool = True, timeout: float | None = None) -> None:
        """Once this returns, the item no longer depends on this process.

        A shmd tensor goes by reference, and all else is copied.
        """
        mapping = self.mapping
        seconds = (self.timeout if timeout is None else self._seconds(timeout)) if block else 0.0
        try:
            encoder = _idle_encoders.pop()
        except IndexError:
            encoder = message.Encoder()
        parts, limit = None, call_timeout.set(seconds or self.timeout)
        try:
            parts = encoder.encode(item, mapping, self._item)
            self._send(mapping, parts, seconds)
        except BaseException:
            # An empty list means that the item is in the queue, and Ctrl-C came just afterwards.
            if parts != []:
                encoder.abandon()
            raise
        finally:
            call_timeout.reset(limit)
        if encoder.reusable:
            encoder.tickets.clear()
            _idle_encoders.append(encoder)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        mapping = self.mapping
        seconds = (self.timeout if timeout is None else self._seconds(timeout)) if block else 0.0
        limit = call_timeout.set(seconds or self.timeout)
        try:
            return self._receive(mapping, seconds)
        finally:
            call_timeout.reset(limit)

    def put_nowait(self, item: object) -> None:
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def qsize(self) -> int:
        mapping = self.mapping
        return native.core.queue_length(mapping.address)

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return 0 < self.maxsize <= self.qsize()

    def close(self) -> None:
        super().close()
        self._tail = self._head = self._first

    @staticmethod
    def _has_state(mapping: SegmentMapping) -> bool:
        return bool(native.core.queue_length(mapping.address))

    def _receive(self, mapping: SegmentMapping, seconds: float) -> Any:
        presence, began, left = self._presence, time.monotonic(), seconds
        get = cooperative.queue_get if greenlets.present() else native.core.queue_get
        while True:
            ring = self._head
            result = get(
                mapping.address, self.maxsize, presence.key, presence.probe,
                ring.id, ring.address, ring.capacity, left, self._check, _new_storage, self._redeem,
            )  # fmt: skip
            if isinstance(result, list):
                redeemed = result.pop()  # kept until the item is unpickled
                if redeemed is None or redeemed.is_whole():
                    return pickle.loads(result.pop(0), buffers=result)
                continue
            status, current, previous = result
            if status == _TIMED_OUT:
                raise Empty(self._waited(seconds, "an item") if seconds else f"{self} is empty")
            if status == _REENTERED:
                raise InvalidRequest(
                    f"this signal handler or finalizer has interrupted a get from {self} halfway "
                    "through an item. Get the next once it has returned."
                )
            # End the old ring's ticket. Every getter tries, as the first to leave may have died.
            if ring.mapping:
                segments.redeem(mapping.link, ring.id, _ticket_of(ring.mapping), readonly=False)
            if previous not in (0, ring.id):
                with contextlib.suppress(NotFound):
                    old = segments.redeem(mapping.link, previous, "", readonly=False)
                    segments.redeem(mapping.link, previous, _ticket_of(old), readonly=False)
                    del old
            self._head = _find_ring(mapping, current, ring)
            _keep_freed_pages(self._head.capacity)
            left = began + seconds - time.monotonic()

    def _send(self, mapping: SegmentMapping, parts: list[Any], seconds: float) -> None:
        presence, began, left = self._presence, time.monotonic(), seconds
        put = cooperative.queue_put if greenlets.present() else native.core.queue_put
        while True:
            ring = self._tail
            result = put(
                mapping.address, self.maxsize, presence.key, presence.probe,
                ring.id, ring.address, ring.capacity, left, self._check, parts,
            )  # fmt: skip
            if result is None:
                return
            status, current, _ = result
            if status == _TIMED_OUT:
                problem = self._waited(seconds, "room") if seconds else f"{self} is full"
                raise Full(
                    f"{problem}. It has its maxsize of {self.maxsize:,} items: get some, or give "
                    "put a longer timeout= if another process is getting them."
                )
            if status == _NO_ROOM:
                self._extend(mapping, ring, message.size_of(parts))
            else:
                self._tail = _find_ring(mapping, current, ring)
            left = began + seconds - time.monotonic()

    def _extend(self, mapping: SegmentMapping, full: _Ring, needed: int) -> None:
        wanted = min(4 * max(full.capacity, needed), max(_MAX_RING, 2 * needed))
        capacity = 1 << (wanted - 1).bit_length()
        spec = pb.Spec(kind="queue ring", pool="cpu", nbytes=_HEADER + capacity)
        fresh = segments.allocate(mapping.link, spec)
        ticket = segments.lend(fresh, mapping.segment.id)
        fresh.whole().data[: len(ticket)] = ticket.encode()
        extend = cooperative.queue_extend if greenlets.present() else native.core.queue_extend
        if extend(
            mapping.address, self.maxsize, self._presence.key, self._presence.probe,
            full.id, full.address, full.capacity, 0.0, self._check, fresh.segment.id,
        ):  # fmt: skip
            self._tail = _ring_in(fresh)
        else:  # another putter was first
            segments.redeem(mapping.link, fresh.segment.id, ticket, readonly=False)


def _new_storage(nbytes: int) -> object:
    """For a tensor in an item. In a process that has no torch it raises, and the item stays."""
    torch_glue.require()
    from torch import UntypedStorage

    return UntypedStorage(nbytes)


def _find_ring(home: SegmentMapping, ring_id: int, known: _Ring) -> _Ring:
    try:
        return _ring_in(segments.redeem(home.link, ring_id, "", readonly=False))
    except NotFound:
        # The ring may have been drained and freed since the queue gave its id, so ask again. If the
        # queue gives the same id twice, the ring is really lost.
        if known.missing == ring_id:
            raise
        return known._replace(missing=ring_id)


def _ring_in(mapping: SegmentMapping) -> _Ring:
    capacity = mapping.segment.spec.nbytes - _HEADER
    return _Ring(mapping.segment.id, mapping.address + _HEADER, capacity, mapping)


def _ticket_of(ring: SegmentMapping) -> str:
    return ring.whole()[:_HEADER].tobytes().rstrip(b"\0").decode()


def _keep_freed_pages(nbytes: int) -> None:
    """Lets one item's memory serve for the next, rather than go back to the kernel in between.

    glibc keeps twice the largest block that it has seen freed, unless its thresholds were set by
    hand (mallopt(3), M_MMAP_THRESHOLD). Twice one item is too little for torch's aligned blocks.
    The block is never touched, so it takes no memory itself.
    """
    np.empty(nbytes, np.uint8)
