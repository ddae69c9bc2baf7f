"""Lays out the zip archive of `torch.save`, with gaps for the storages' bytes.

torch cannot do this for us: it would copy and checksum every byte while training waits. Here the
trainer copies each storage straight into its gap, and the writer fills in the checksums.
"""

import struct
import sys
import zlib
from collections.abc import Sequence
from typing import NamedTuple

# torch puts every record at a multiple of this, so that a mapped file's tensors are aligned.
ALIGNMENT = 64
# A row of the table that follows an image: where an archive starts, and one of its gaps.
ROW = struct.Struct("=5q")

# Sizes and offsets always go in zip64's extra field, and this stands in their usual places.
_SEE_ZIP64 = 0xFFFFFFFF
_ZIP64_VERSION, _JANUARY_1980 = 45, 0x21
_LOCAL = struct.Struct("<4s5H3L2H")
_CENTRAL = struct.Struct("<4s6H3L5H2L")
_LOCAL_CHECKSUM, _CENTRAL_CHECKSUM = 14, 16


class Gap(NamedTuple):
    offset: int
    length: int
    # The two places for the CRC-32 of what is put in the gap.
    local_checksum: int
    central_checksum: int


class Archive(NamedTuple):
    size: int
    # All but the gaps, as offsets and what goes there.
    frames: list[tuple[int, bytes]]
    gaps: list[Gap]


def lay_out(pickled: bytes, storages: Sequence[int], root: str = "archive") -> Archive:
    """`storages` are the sizes of those that the pickle calls "0", "1" and so on."""
    records: list[tuple[str, bytes | int]] = [
        ("data.pkl", pickled),
        ("byteorder", sys.byteorder.encode()),
        ("version", b"3\n"),
        *((f"data/{key}", size) for key, size in enumerate(storages)),
    ]
    frames, gaps = [], []
    start, frame, directory = 0, bytearray(), bytearray()
    for leaf, content in records:
        name, header = f"{root}/{leaf}".encode(), start + len(frame)
        size, crc = (
            (content, 0) if isinstance(content, int) else (len(content), zlib.crc32(content))
        )
        common = (_ZIP64_VERSION, 0, 0, 0, _JANUARY_1980, crc, _SEE_ZIP64, _SEE_ZIP64, len(name))
        extra = struct.pack("<2H2Q", 1, 16, size, size)
        padding = -(header + _LOCAL.size + len(name) + len(extra) + 4) % ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
        frame += _LOCAL.pack(b"PK\3\4", *common, len(extra)) + name + extra
        if isinstance(content, int):
            frames.append((start, bytes(frame)))
            offset = start + len(frame)
            gaps.append((offset, size, header + _LOCAL_CHECKSUM, len(directory)))
            start, frame = offset + size, bytearray()
        else:
            frame += content
        extra = struct.pack("<2H3Q", 1, 24, size, size, header)
        directory += _CENTRAL.pack(b"PK\1\2", _ZIP64_VERSION, *common, 28, 0, 0, 0, 0, _SEE_ZIP64)
        directory += name + extra

    central, count = start + len(frame), len(records)
    frame += directory
    frame += struct.pack("<4sQ2H2L", b"PK\6\6", 44, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0)
    frame += struct.pack("<4Q", count, count, len(directory), central)
    frame += struct.pack("<4sLQL", b"PK\6\7", 0, central + len(directory), 1)
    frame += struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64, 0)
    frames.append((start, bytes(frame)))
    placed = [Gap(*gap[:3], central + gap[3] + _CENTRAL_CHECKSUM) for gap in gaps]
    return Archive(start + len(frame), frames, placed)
