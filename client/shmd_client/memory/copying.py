"""Copies between addresses on the CPU, on as many cores as the amount is worth."""

import ctypes
from collections.abc import Callable, Sequence

from shmd_client import native
from shmd_client.process import threads

# Starting a thread takes as long as copying a tenth of this.
_CHUNK = 4 << 20
_TOO_LARGE_TO_CACHE = 16 << 20
# Passing the GIL between threads takes longer than a shorter move, so the caller does all of those.
_SHORT = 64 << 10

# The address to copy to, the address to copy from, and the length.
Move = tuple[int, int, int]
# Told how many more bytes have been copied. Any thread may call it.
Report = Callable[[int], object]


def copy(moves: Sequence[Move], report: Report = int) -> None:
    short = [move for move in moves if move[2] < _SHORT]
    pieces = [
        (target + done, source + done, min(_CHUNK, length - done))
        for target, source, length in moves
        if length >= _SHORT
        for done in range(0, length, _CHUNK)
    ]
    in_short, in_pieces = (sum(move[2] for move in kind) for kind in (short, pieces))
    # Neither holds the GIL.
    memcpy: Callable[[int, int, int], object] = ctypes.memmove
    if in_short + in_pieces >= _TOO_LARGE_TO_CACHE:
        memcpy = native.core.copy_past_cache

    def copy_piece(piece: Move) -> None:
        memcpy(*piece)
        report(piece[2])

    for target, source, length in short:
        memcpy(target, source, length)
    report(in_short)
    threads.for_each(copy_piece, pieces, worth=in_pieces // _CHUNK)
