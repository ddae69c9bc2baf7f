"""A first-in, first-out queue for any number of processes.

Items are messages in a ring (queue.c). When a ring is full a putter chains a new one, which the
queue holds by a ticket until a getter that leaves it ends that ticket.
"""

import array
import contextlib
import functools
import pickle
import queue
import struct
from typing import Any, NamedTuple

from shmd_client import native, torch_glue
from shmd_client.link.link import Link, call_timeout
from shmd_client.memory import segments, waits
from shmd_client.memory.arguments import parse_count
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.process import clock, greenlets, libc
from shmd_client.sync import items
from shmd_client.sync.primitive import Primitive
from shmd_protos.errors import InvalidRequest, NotFound, Timeout
from shmd_protos.v1 import shmd_pb2 as pb

# Before the first ring comes queue.c's state, and before each later one its ticket.
_HEADER = 4096
_FIRST_RING = 64 << 10
_MAX_RING = 4 * items.MAX_MESSAGE

_TIMED_OUT, _OTHER_RING, _NO_ROOM = range(1, 4)

_idle_encoders: list[items.Encoder] = []
# Those that are halfway through an item: the queue's address, the process's key, and the thread or
# greenlet. queue.c adds and removes them, so that no signal handler can come in between.
_readers: set[tuple[int, int, int]] = set()


class Empty(queue.Empty, Timeout):
    """No item came in time."""


class Full(queue.Full, Timeout):
    """The queue had `maxsize` items for the whole time."""


class _Ring(NamedTuple):
    id: int
    capacity: int
    # The first fields of queue.c's `struct call`.
    packed: bytes
    # Keeps it mapped. None for the first.
    mapping: SegmentMapping | None
    # A later ring that was looked for and not found.
    missing: int = 0


class _Item(NamedTuple):
    # The address, the size and the storage of each tensor, which queue.c fills.
    parts: list[tuple[int, int, object]]
    pickled: bytes
    # Holds the segments that the pickle refers to, if there are any.
    redeemed: items.Redeemed | None


class Queue(Primitive):
    """As `queue.Queue`, for any number of processes and threads. `Client.queue` opens one.

    `maxsize` is the most items that it holds. With 0, it grows until the pool is full.

    A process that is stopped in the middle of a copy holds up its end of the queue. Calls that
    should not block then give up after a second. A receiver may keep up to 32 MiB of freed heap, so
    that each item reuses the pages of the last.
    """

    KIND = "queue"
    LAYOUT = 1

    def __init__(self, mapping: SegmentMapping, timeout: float) -> None:
        super().__init__(mapping, timeout)
        self.maxsize = int(self.parameter("maxsize"))
        self._item = f"an item for {self}"
        self._prepare = functools.partial(_prepare, mapping.link)
        # Where this handle last found each end.
        self._tail = self._head = self._first = self._ring(mapping, None)

    @classmethod
    def spec_for(cls, maxsize: int) -> pb.Spec:
        """What `Client.queue` asks of the daemon. A `maxsize` of -1 means no limit too."""
        maxsize = max(parse_count(maxsize, "maxsize", -1, 2**62), 0)
        return cls.spec(_HEADER + _FIRST_RING, maxsize=maxsize)

    def put(self, item: object, block: bool = True, timeout: float | None = None) -> None:
        """Add an item. Once this returns, the item no longer depends on this process.

        shmd's tensors, arrays and handles go by reference, and all else is copied. With `block`,
        it waits for room for `timeout` seconds, by default the client's. Raises `queue.Full`
        after that, OutOfMemory if the pool is full, and InvalidRequest for what cannot be pickled.
        """
        mapping = self.mapping
        seconds = (self.timeout if timeout is None else self._seconds(timeout)) if block else 0.0
        try:
            encoder = _idle_encoders.pop()
        except IndexError:
            encoder = items.Encoder()
        parts, limit = None, call_timeout.set(seconds or self.timeout)
        try:
            parts = encoder.encode(item, mapping, self._item)
            # Here and in `_receive`, making a Deadline would add a tenth to a small item's time.
            me, ring, end, left = self._presence, self._tail, clock.now() + seconds, seconds
            while refusal := native.core.queue_put(
                me.key, me.probe, ring.packed, left, self._check, waits.pause(), parts
            ):
                status, current, _ = refusal
                if status == _TIMED_OUT:
                    raise self._full(seconds)
                if status == _NO_ROOM:
                    ring = self._tail = self._extend(mapping, ring, items.size_of(parts))
                else:
                    ring = self._tail = self._find_ring(mapping, current, ring)
                left = end - clock.now()
        except BaseException:
            # An empty list means that the item is in the queue, and Ctrl-C came just afterwards.
            if parts != []:
                encoder.abandon()
            raise
        finally:
            call_timeout.reset(limit)
        if encoder.reusable:
            _idle_encoders.append(encoder)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Remove and return the oldest item.

        With `block`, it waits for one for `timeout` seconds, by default the client's. Raises
        `queue.Empty` after that. An item that cannot be unpickled is consumed, and its error is
        raised. One that needs a daemon that is down stays in the queue.
        """
        mapping = self.mapping
        seconds = (self.timeout if timeout is None else self._seconds(timeout)) if block else 0.0
        limit = call_timeout.set(seconds or self.timeout)
        try:
            return self._receive(mapping, seconds)
        finally:
            call_timeout.reset(limit)

    def put_nowait(self, item: object) -> None:
        """As `put`, but it raises `queue.Full` at once if there is no room."""
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        """As `get`, but it raises `queue.Empty` at once if there is no item."""
        return self.get(block=False)

    def qsize(self) -> int:
        """How many items it has now."""
        mapping = self.mapping
        return native.core.queue_length(mapping.address)

    def empty(self) -> bool:
        """Whether it has no item now."""
        return not self.qsize()

    def full(self) -> bool:
        """Whether it has `maxsize` items now. Never true if that is 0."""
        return 0 < self.maxsize <= self.qsize()

    def close(self) -> None:
        """Let go. The queue and its items live on while a handle, process or `keep` holds it."""
        super().close()
        self._tail = self._head = self._first

    @classmethod
    def _has_state(cls, mapping: SegmentMapping) -> bool:
        return bool(native.core.queue_length(mapping.address))

    def _full(self, seconds: float) -> Full:
        problem = self._waited(seconds, "room") if seconds else f"{self} is full"
        return Full(
            f"{problem}. It has its maxsize of {self.maxsize:,} items: get some, or give put a "
            "longer timeout= if another process is getting them."
        )

    def _receive(self, home: SegmentMapping, seconds: float) -> Any:
        me, end, left, pause = self._presence, clock.now() + seconds, seconds, waits.pause()
        reader = home.address, me.key, greenlets.current()
        if _readers and reader in _readers:
            raise InvalidRequest(
                f"this signal handler or finalizer has interrupted a get from {self} halfway "
                "through an item. Get the next once it has returned."
            )
        while True:
            ring = self._head
            result = native.core.queue_get(
                me.key, me.probe, ring.packed, left, self._check, pause,
                self._prepare, _readers, reader,
            )  # fmt: skip
            if isinstance(result, bytes):
                return pickle.loads(result)
            if isinstance(result, _Item):
                if result.redeemed is None or result.redeemed.is_whole():
                    return pickle.loads(result.pickled, buffers=[part[2] for part in result.parts])
                continue
            status, current, previous = result
            if status == _TIMED_OUT:
                raise Empty(self._waited(seconds, "an item") if seconds else f"{self} is empty")
            # End the old ring's ticket. Every getter tries, as the first to leave may have died.
            for old in {ring.id, previous} - {0}:
                _end_ticket(home, old)
            self._head = self._find_ring(home, current, ring)
            # So that each item reuses the pages of the last. With only one item's size, torch's
            # aligned blocks would still go back to the kernel.
            libc.let_heap_keep(self._head.capacity)
            left = end - clock.now()

    def _extend(self, home: SegmentMapping, full: _Ring, needed: int) -> _Ring:
        """Returns the ring to try next."""
        wanted = min(4 * max(full.capacity, needed), max(_MAX_RING, 2 * needed))
        capacity = 1 << (wanted - 1).bit_length()
        spec = pb.Spec(kind="queue ring", pool="cpu", nbytes=_HEADER + capacity)
        fresh, me = segments.allocate(home.link, spec), self._presence
        ticket = segments.lend(fresh, home.segment.id)
        fresh.whole().data[: len(ticket)] = ticket.encode()
        if native.core.queue_extend(
            me.key, me.probe, full.packed, 0.0, self._check, waits.pause(), fresh.segment.id
        ):
            return self._ring(home, fresh)
        _end_ticket(home, fresh.segment.id)  # another putter was first
        return full

    def _find_ring(self, home: SegmentMapping, ring_id: int, known: _Ring) -> _Ring:
        try:
            return self._ring(home, segments.redeem(home.link, ring_id, "", readonly=False))
        except NotFound:
            # The ring may have been drained and freed since the queue gave its id, so ask again.
            # If the queue gives the same id twice, the ring is really lost.
            if known.missing == ring_id:
                raise
            return known._replace(missing=ring_id)

    def _ring(self, home: SegmentMapping, later: SegmentMapping | None) -> _Ring:
        """The ring in the segment `later`, or with None the first, which is in the queue's own."""
        ring_id, memory = (later.segment.id, later) if later else (0, home)
        data, capacity = memory.address + _HEADER, memory.segment.spec.nbytes - _HEADER
        packed = struct.pack("5Q", home.address, self.maxsize, ring_id, data, capacity)
        return _Ring(ring_id, capacity, packed, later)


def _prepare(link: Link, pickled: bytes, sizes: bytes, resumed: bool) -> _Item:
    """For an item with tensors or tickets, which stays in the queue if this raises."""
    parts = [_new_part(size) for size in array.array("Q", sizes)]
    has_tickets = not pickled.endswith(pickle.STOP)
    return _Item(parts, pickled, items.redeem(link, pickled, resumed) if has_tickets else None)


def _new_part(nbytes: int) -> tuple[int, int, object]:
    torch_glue.require()
    from torch import UntypedStorage

    storage = UntypedStorage(nbytes)
    return storage.data_ptr(), nbytes, storage


def _end_ticket(home: SegmentMapping, ring_id: int) -> None:
    with contextlib.suppress(NotFound):
        ring = segments.redeem(home.link, ring_id, "", readonly=False)
        ticket = ring.whole()[:_HEADER].tobytes().rstrip(b"\0").decode()
        segments.redeem(home.link, ring_id, ticket, readonly=False)
