"""How an object lies in a segment: a header, a table of its spans, its pickle, and its regions.

docs/contributing/formats.md describes the format.
"""

import functools
import io
import pickle
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

from shmd_client import torch_glue
from shmd_client.memory.mapping import Memory
from shmd_client.pickling import spans
from shmd_client.pickling.placing import Arrangement
from shmd_client.pickling.slots import Views
from shmd_client.pickling.spans import Packed, Region, Row
from shmd_client.process.collector import without_collection
from shmd_protos.errors import InvalidRequest, Mismatch, OutOfMemory, ShmdError

FORMAT = 2

_MAGIC = b"shmdobj\0"
# Magic, format, how many rows are of buffers, rows, and bytes of pickle.
_HEADER = struct.Struct("<8sIIQQ")
_ROWS = {1: struct.Struct("<4Q"), 2: struct.Struct("<5Q")}


def arrange(
    packed: Packed, on_cpu: bool = True, regions: list[Region] | None = None
) -> Arrangement:
    """Give `regions` to choose their order."""
    length, table = sum(map(len, packed.chunks)), _ROWS[FORMAT]
    start = _HEADER.size + table.size * len(packed.spans) + length
    arrangement = Arrangement(regions or packed.regions(), start, on_cpu, packed.owners)
    buffers = [span.kind for span in packed.spans].count(spans.BUFFER)
    head = [_HEADER.pack(_MAGIC, FORMAT, buffers, len(packed.spans), length)]
    head += [table.pack(*span.row) for span in packed.spans]
    offset = 0
    for chunk in (b"".join(head), *packed.chunks):
        arrangement.regions.append(spans.region_of(chunk, offset))
        offset += len(chunk)
    return arrangement


def read(memory: Memory, what: str = "") -> tuple[Any, int]:
    """The object, and how many of the memory's bytes it refers to. See `unpack` for `what`."""
    # Its rows and slots are gone by then, and do not bring the next full collection nearer.
    return without_collection(functools.partial(_read, memory, what))


def _read(memory: Memory, what: str) -> tuple[Any, int]:
    version, rows, structure = outline(memory, what or "An item")
    views = Views(memory)
    obj = unpack(structure, list(map(views.slot, rows)), what, memory.protected, version)
    return obj, views.release()


def outline(memory: Memory, what: str) -> tuple[int, list[Row], bytes]:
    """The format, the table and the pickle."""
    magic, found, buffers, count, length = _HEADER.unpack(memory.bytes(0, _HEADER.size).data)
    check_format(magic == _MAGIC and found, what)
    table = _ROWS[found].size * count
    if buffers > count or not 0 < table + length <= memory.size - _HEADER.size:
        raise damaged(what)
    body = memory.bytes(_HEADER.size, table + length).data
    rows: list[Any] = list(_ROWS[found].iter_unpack(body[:table]))
    if found == 1:  # whose buffers come last
        kinds = [spans.VIEW] * (count - buffers) + [spans.BUFFER] * buffers
        rows = [(*row, kind) for row, kind in zip(rows, kinds, strict=True)]
    elif [row[4] for row in rows].count(spans.BUFFER) != buffers:
        raise damaged(what)
    return found, rows, bytes(body[table:])


def unpack(
    structure: bytes, slots: Sequence[Any], what: str, protected: bool, version: int = FORMAT
) -> Any:
    """With `what`, an error says that this process cannot unpickle that.

    `protected` says that a write to some of the slots would fault.
    """
    file = io.BytesIO(structure)
    try:
        loader = _Format1(file, slots) if version == 1 else pickle.Unpickler(file, buffers=slots)
        obj = without_collection(loader.load)
        if protected and torch_glue.is_imported():
            from shmd_client.pickling.buffers import make_buffers_private

            make_buffers_private(list(loader.memo.copy().values()))
        return obj
    except Exception as error:
        if not what or isinstance(error, MemoryError | ShmdError):
            raise
        if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
            raise OutOfMemory(f"{what} needs GPU memory for its private part: {error}") from None
        raise InvalidRequest(
            f"{what} cannot be unpickled in this process ({type(error).__name__}: {error}). Every "
            "process that uses an object must be able to import its classes and rebuild it."
        ) from error


class _Format1(pickle.Unpickler):
    """In format 1 an array is a call of `tensor`, `array` or `storage` with its row's number."""

    def __init__(self, file: io.BytesIO, slots: Sequence[Any]) -> None:
        super().__init__(file, buffers=[slot for slot in slots if type(slot) is not tuple])
        self._slots = slots

    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        if module != "shmd_client.sharing.unpickler" or name not in ("tensor", "array", "storage"):
            return super().find_class(module, name)  # type: ignore[no-any-return]
        slots = self._slots  # not `self`, whose memo would hold the result in a cycle

        def make(index: int, *form: Any) -> Any:
            views, row = slots[index]
            return getattr(views, name)(row, (row[3], *form)) if form else views.storage(row)

        return make


def damaged(what: str) -> InvalidRequest:
    return InvalidRequest(
        f"{what} is damaged: its header does not match its size. Free it with "
        "client.remove(name) or `shmd rm NAME`, and build it again."
    )


def check_format(found: int, what: str) -> None:
    if found not in _ROWS:
        raise Mismatch(
            f"{what} is stored in {f'format {found}' if found else 'an unknown format'}, and this "
            f"release of shmd reads formats up to {FORMAT}. Use one release for all its users, or "
            "free it with client.remove(name) or `shmd rm NAME`."
        )
