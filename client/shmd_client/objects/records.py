"""A sequence of Python objects that readers do not grow by reading."""

from __future__ import annotations

import array
import collections
import contextlib
import io
import operator
import reprlib
import struct
from collections.abc import Callable, Iterator, Sequence, Sized
from pickle import loads
from typing import Any, SupportsIndex, overload

import numpy as np

from shmd_client.inputs.choosing import Choice
from shmd_client.link.link import Link
from shmd_client.memory import backing
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.memory.reservations import Reservation
from shmd_client.memory.sizes import HUGE_PAGE, round_up
from shmd_client.objects import building, room
from shmd_client.objects.progress import Progress
from shmd_client.pickling import layout, placing, spans, values
from shmd_client.process.tracebacks import releasing_on_failure
from shmd_protos.errors import InvalidRequest, OutOfMemory
from shmd_protos.units import format_size
from shmd_protos.v1 import shmd_pb2 as pb

KIND = "records"

_MAGIC = b"shmdrec\0"
# Magic, format, unused, items, offset of the index.
_HEADER = struct.Struct("<8sIIQQ")
# malloc gives a block of this size back to the kernel as soon as it is freed.
# Blocks double in size from the first to the second.
_UNCHECKED, _BLOCK = 1 << 20, 32 << 20


class Records(Sequence[Any]):
    """A sequence in shared memory, from `Client.records`. It also works as a map-style dataset.

    Each read decodes a private copy of one item, and a slice is a list. It crosses multiprocessing
    by reference, and plain pickle by value.
    """

    def __init__(self, name: str, block: Any) -> None:
        self.name = name
        # An array, so that the records go wherever and however one goes. Before 0.3, a tensor.
        self._block = block if type(block) is np.ndarray else block.cpu().numpy()
        self._data = self._block.data
        if len(self._data) < _HEADER.size:
            raise layout.damaged(f'"{name}"')
        magic, found, _, count, index = _HEADER.unpack_from(self._data)
        layout.check_format(magic == _MAGIC and found, f'"{name}"')
        if index < _HEADER.size or index + 8 * count != len(self._data):
            raise layout.damaged(f'"{name}"')
        self._starts = self._data[index:].cast("Q")

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...
    def __getitem__(self, index: Any) -> Any:
        try:
            # A pickle knows where it ends.
            data = self._data[self._starts[index] :]
        except (IndexError, TypeError, NotImplementedError):
            return self._unusual(index)
        return loads(data)

    def __iter__(self) -> Iterator[Any]:
        data = self._data
        return (loads(data[start:]) for start in self._starts)

    def __reduce__(self) -> Any:
        return Records, (self.name, self._block)

    def __deepcopy__(self, memo: object) -> Records:
        return self

    def __repr__(self) -> str:
        return f'<shmd records "{self.name}": {len(self):,} items>'

    def _unusual(self, index: object) -> list[Any]:
        if isinstance(index, slice):
            return [loads(self._data[start:]) for start in self._starts[index]]
        try:
            position = operator.index(index)  # type: ignore[arg-type]
        except TypeError:
            raise TypeError(f"an index is an int or a slice, not {reprlib.repr(index)}") from None
        raise IndexError(f'"{self.name}" has {len(self):,} records, and none at {position}')


@releasing_on_failure
def records(
    choice: Choice, build: Callable[[], Any] | None, obtain: building.Obtain | None
) -> Records:
    link, request = choice.link, choice.request

    def fill(progress: Progress) -> SegmentMapping:
        building.wait_to_build(link, request.spec)
        spool = _Spool(link, request.spec, f'"{request.name}"')
        progress.show(lambda: f"{len(spool.starts):,} records, {format_size(spool.size)}")
        choice.run(build and (lambda: spool.extend(build())))
        return spool.store(progress)

    mapping = building.once(choice, fill, True, obtain)
    choice.warn_if_stale()
    return Records(request.name, mapping.bytes(0, mapping.segment.spec.nbytes))


class _Spool:
    """Holds the encoded items until their size is known, then moves them block by block."""

    def __init__(self, link: Link, like: pb.Spec, what: str) -> None:
        self.starts = array.array("Q")
        self.size = _HEADER.size
        self._link, self._like, self._what = link, like, what
        self._blocks = collections.deque([io.BytesIO()])

    def extend(self, items: Any) -> None:
        if not hasattr(items, "__iter__") and not hasattr(items, "__getitem__"):
            raise InvalidRequest(
                f"the build of {self._what} must return an iterable, not {reprlib.repr(items)}"
            )
        if isinstance(items, Sized) and not hasattr(items, "__iter__"):
            # A map-style dataset, whose __getitem__ need not raise IndexError at the end.
            dataset: Any = items
            # Not map, which would take a StopIteration from the dataset for the end.
            items = (dataset[index] for index in range(len(dataset)))
        block, full = self._blocks[-1], self.size + _UNCHECKED
        encoder = values.RecordEncoder()
        with contextlib.closing(Reservation(self._link, self._what)) as reservation:
            for number, item in enumerate(items):
                self.starts.append(self.size)
                encoded = encoder.encode(item, f"Item {number} of {self._what}")
                self.size += block.write(encoded)
                if self.size >= full:
                    # So that a stream that is too long, or endless, is an error and not a kill.
                    self._check_pool()
                    reservation.close()
                    step = min(self.size, _BLOCK)
                    # Twice, since a block is copied into the segment before it is freed.
                    self._patiently(reservation.set_aside, 2 * step, self.size + 2 * step)
                    block, full = io.BytesIO(), self.size + step
                    self._blocks.append(block)

    def store(self, progress: Progress) -> SegmentMapping:
        index = round_up(self.size, 8)
        total = index + 8 * len(self.starts)
        header = _HEADER.pack(_MAGIC, layout.FORMAT, 0, len(self.starts), index)
        report = progress.copying(total)

        def pieces() -> Iterator[Any]:
            yield header
            while self._blocks:
                yield self._blocks.popleft().getbuffer()
            yield bytes(index - self.size)
            yield self.starts

        def move(mapping: SegmentMapping, descriptor: int) -> None:
            # Backing it all first would take as much memory again as the spool.
            offset = backed = 0
            for piece in pieces():
                region = spans.region_of(piece, offset)
                stop = offset + len(region)
                if stop > backed:
                    end = min(round_up(stop, HUGE_PAGE), mapping.segment.size)
                    self._patiently(
                        backing.back, self._link, descriptor, mapping.address, end, "", backed
                    )
                    backed = end
                placing.copy_in(mapping, [region], report)
                offset = stop

        return building.allocate(self._link, self._like, total, self._what, prepare=move)

    def _patiently(self, take_memory: Callable[..., None], *arguments: object) -> None:
        room.wait_for(self._link, self._like, lambda: take_memory(*arguments))

    def _check_pool(self) -> None:
        (pool,) = (p for p in self._link.status().pools if p.name == "cpu")
        if self.size > pool.capacity:
            raise OutOfMemory(
                f"{self._what} needs {format_size(self.size)} for its first {len(self.starts):,} "
                f'records, and pool "cpu" has a capacity of {format_size(pool.capacity)}. Store '
                "less, or use a daemon with a larger one: `shmd serve --capacity SIZE`."
            )
