"""What shmd adds at the ends of a step's files, past where dcp stops reading.

    .metadata       the pickle, and a stamp: the step's format, its save, the pickle's CRC-32,
                    and any loss and rule of retention
    __0_0.distcp    the items, the save's id, a table of checksums, and the id again

The table came with format 2. Each row has the end of a span and its CRC-32, and the spans cover all
that is before the table. An archive's own checksums leave out its headers, which torch obeys.
"""

import bisect
import contextlib
import json
import re
import struct
import zlib
from typing import Any

from shmd_client.checkpoints import mounts

FORMAT = 2
ROW = struct.Struct("<QI")
_MARK, _TAIL_BYTES = b"\nshmd ", 256


def stamped(metadata: bytes, save: str, ranks: int, **more: object) -> bytes:
    stamp = {"format": FORMAT, "save": save, "ranks": ranks, "crc": zlib.crc32(metadata), **more}
    text = json.dumps(stamp).encode()
    return b"%b%b%b %08x\n" % (metadata, _MARK, text, zlib.crc32(text))


def stamp_in(content: bytes) -> dict[str, Any] | None:
    """None for metadata that dcp wrote."""
    with contextlib.suppress(ValueError):
        tail = content[-_TAIL_BYTES:]
        text, checksum = tail[tail.rindex(_MARK) + len(_MARK) :].rsplit(None, 1)
        if zlib.crc32(text) == int(checksum, 16):
            return dict(json.loads(text))
    return None


def stamp_of(path: str) -> dict[str, Any] | None:
    """None also for a later release's."""
    stamp = stamp_in(_tail_of(path))
    return stamp if stamp and stamp["format"] <= FORMAT else None


def crc_before_stamp(content: bytes) -> int:
    return zlib.crc32(content[: content.rindex(_MARK)])


def ending(save: str) -> bytes:
    """Ends each file of data. Checksums alone would not tell it from another save's file."""
    return b"%b%b\n" % (_MARK, save.encode())


def id_at_end(path: str) -> str:
    found = re.search(ending("([0-9a-f]{24})") + rb"\Z", _tail_of(path))
    return found[1].decode() if found else ""


def table_of(rows: bytes, save: str) -> bytes:
    return b"%b%bchecksums %d%b" % (rows, _MARK, len(rows) // ROW.size, ending(save))


class Checksums:
    """Those of one file of data. There are no `rows` in one that 0.3.0 or dcp wrote."""

    def __init__(self, content: mounts.View) -> None:
        self._content, self._good = content, set[int]()
        self.rows: list[tuple[int, int]] = []
        tail = bytes(content[-_TAIL_BYTES:])
        if found := re.search(_MARK + rb"checksums (\d+)" + ending(r"\w{24}") + rb"\Z", tail):
            end = len(content) - len(found[0])
            count = min(int(found[1]), end // ROW.size)
            self.rows = list(ROW.iter_unpack(content[end - count * ROW.size : end]))

    def hold(self, start: int, stop: int) -> bool:
        """Whether these bytes are as they were written. No span is read twice."""
        index = bisect.bisect_right(self.rows, start, key=lambda row: row[0])
        done = self.rows[index - 1][0] if index else 0
        while done < stop and index < len(self.rows):
            end, checksum = self.rows[index]
            if index not in self._good and zlib.crc32(self._content[done:end]) != checksum:
                return False
            self._good.add(index)
            done, index = end, index + 1
        return done >= stop or not self.rows


def _tail_of(path: str) -> bytes:
    with contextlib.suppress(PermissionError):
        return mounts.tail(path, _TAIL_BYTES)
    return b""
