"""How an object lies in a segment. docs/sharing.md describes the format."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmd_client.adapters import tensors, torch_is_imported
from shmd_client.memory.cpu import PIECE
from shmd_client.memory.mapping import Memory, PrivateMemory
from shmd_client.pickling import spans
from shmd_client.pickling.copying import Report, copy_in
from shmd_client.pickling.pickler import Parts
from shmd_client.pickling.spans import Region, Span
from shmd_client.pickling.unpickler import Arrays
from shmd_protos.errors import InvalidRequest, Mismatch, OutOfMemory, ShmdError

FORMAT = 1

_MAGIC = b"shmdobj\0"
# Magic, format, out-of-band buffers, spans, bytes of pickle.
_HEADER = struct.Struct("<8sIIQQ")
# For each span: the offset and size of its region, and its own.
_ROW = struct.Struct("<4Q")
# As torch aligns on the CPU and on a GPU, where some kernels are chosen by alignment.
_ALIGNMENT = {True: 64, False: 512}

Row = tuple[int, int, int, int]
NOWHERE: Row = (0, 0, 0, 0)


class Arrangement:
    """An offset for each span, from `start` on. It holds `owners`, which keep their bytes valid."""

    def __init__(
        self, members: Sequence[Span], start: int, on_cpu: bool, owners: object = None
    ) -> None:
        self._owners = owners
        self.placed: list[tuple[int, Region]] = []
        self.rows: dict[Span, Row] = {}
        self.size = start
        for region in spans.regions_of(members):
            widest = max(region.spans, key=lambda span: span.itemsize)
            offset = self.size + -self.size % _ALIGNMENT[on_cpu]
            if len(region) <= PIECE < offset % PIECE + len(region):
                offset += -offset % PIECE  # or it could not be copied from once it is pinned
            offset += (region.start - widest.start) % widest.itemsize
            self.placed.append((offset, region))
            for span in region.spans:
                own = offset + span.start - region.start
                self.rows[span] = offset, len(region), own, len(span)
            self.size = offset + len(region)

    def write(self, memory: Memory, report: Report = lambda length: None) -> None:
        memory.check_range(0, self.size)
        copy_in(memory, self.placed, report)

    def move_to_host(self) -> None:
        """Copies the arrays to this process's own memory, and lets go of the originals."""
        staged = np.zeros(self.size, np.uint8)
        self.write(PrivateMemory(staged))
        span = spans.of_array(staged)
        self.placed, self.rows = [(0, Region([span], span.start, span.stop))], {}
        self._owners = None


def arrange(parts: Parts, on_cpu: bool = True) -> Arrangement:
    """The whole object: header, table, pickle and arrays."""
    chunks = [np.frombuffer(chunk, np.uint8) for chunk in parts.chunks]
    length = sum(map(len, chunks))
    start = _HEADER.size + _ROW.size * len(parts.spans) + length
    arrangement = Arrangement(parts.spans, start, on_cpu, parts.owners)
    header = _HEADER.pack(_MAGIC, FORMAT, parts.buffers, len(parts.spans), length)
    table = b"".join(_ROW.pack(*arrangement.rows.get(span, NOWHERE)) for span in parts.spans)
    offset = 0
    for span in map(spans.of_array, [np.frombuffer(header + table, np.uint8), *chunks]):
        arrangement.placed.append((offset, Region([span], span.start, span.stop)))
        offset += len(span)
    return arrangement


def read(memory: Memory, what: str) -> tuple[Any, Arrays]:
    rows, structure, buffers = outline(memory, what)
    arrays = Arrays([(memory, *row) for row in rows])
    return rebuild(arrays, structure, buffers, what), arrays


def outline(memory: Memory, what: str) -> tuple[list[Row], bytes, int]:
    """The table, the pickle, and how many of the last rows are out-of-band buffers."""
    magic, found, buffers, count, length = _HEADER.unpack(memory.bytes(0, _HEADER.size).data)
    check_format(magic == _MAGIC and found, what)
    table = _ROW.size * count
    if buffers > count or not 0 < table + length <= memory.size - _HEADER.size:
        raise damaged(what)
    body = memory.bytes(_HEADER.size, table + length).data
    return list(_ROW.iter_unpack(body[:table])), bytes(body[table:]), buffers


def rebuild(arrays: Arrays, structure: bytes, buffers: int, what: str) -> Any:
    try:
        return arrays.put_together(structure, buffers)
    except (MemoryError, ShmdError):
        raise
    except Exception as error:
        if torch_is_imported() and isinstance(error, tensors.OutOfMemoryError):
            raise OutOfMemory(f"{what} needs GPU memory for its private part: {error}") from None
        raise InvalidRequest(
            f"{what} cannot be unpickled in this process ({type(error).__name__}: {error}). Every "
            "process that uses an object must be able to import its classes and rebuild it."
        ) from error


def damaged(what: str) -> InvalidRequest:
    return InvalidRequest(
        f"{what} is damaged: its header does not match its size. Free it with "
        "client.remove(name) or `shmd rm NAME`, and build it again."
    )


def check_format(found: int, what: str) -> None:
    if found != FORMAT:
        raise Mismatch(
            f"{what} is stored in {f'format {found}' if found else 'an unknown format'}, and this "
            f"release of shmd reads format {FORMAT}. Use one release for all its users, or free it "
            "with client.remove(name) or `shmd rm NAME`."
        )
