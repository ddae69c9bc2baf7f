"""Copies between addresses on the CPU, on as many cores as the amount is worth."""

import ctypes
from collections.abc import Callable, Sequence

from shmd_client import native
from shmd_client.process import threads

# Starting a thread takes as long as copying a tenth of this.
_CHUNK = 4 << 20
_TOO_LARGE_TO_CACHE = 16 << 20

# The address to copy to, the address to copy from, and the length.
Move = tuple[int, int, int]
# Told the length of each piece that has been copied.
Report = Callable[[int], object]


def copy(moves: Sequence[Move], report: Report = int) -> None:
    total = sum(length for _, _, length in moves)
    # Neither holds the GIL.
    memcpy: Callable[[int, int, int], object] = ctypes.memmove
    if total >= _TOO_LARGE_TO_CACHE:
        memcpy = native.core.copy_past_cache

    def copy_piece(piece: Move) -> None:
        memcpy(*piece)
        report(piece[2])

    pieces = (
        (target + done, source + done, min(_CHUNK, length - done))
        for target, source, length in moves
        for done in range(0, length, _CHUNK)
    )
    threads.for_each(copy_piece, pieces, worth=total // _CHUNK)
