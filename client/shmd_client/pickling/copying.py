"""Copies regions into a segment."""

import ctypes
from collections.abc import Callable, Iterator, Sequence

from shmd_client import native
from shmd_client.adapters import tensors, torch_is_imported
from shmd_client.memory.mapping import Memory
from shmd_client.pickling.spans import Region, Span
from shmd_client.process import threads

_CHUNK = 4 << 20
_TOO_LARGE_TO_CACHE = 16 << 20
# Starting a thread takes as long as copying a tenth of this.
_BYTES_PER_THREAD = 4 << 20

# The offset to copy to, the span to copy from, the address in that span, and the length.
_Move = tuple[int, Span, int, int]
# Told the length of each piece that has been copied.
Report = Callable[[int], object]


def copy_in(target: Memory, placed: Sequence[tuple[int, Region]], report: Report) -> None:
    """Put each region at its offset. All GPU work, the caller's too, is over when this returns."""
    if torch_is_imported():
        tensors.finish_gpu_work(span for _, region in placed for span in region.spans)
    base = target.address
    plain: list[_Move] = []
    for move in _moves(placed):
        if target.device == move[1].device == "cpu":
            plain.append(move)
        else:
            tensors.copy_with_gpu(target, *move)
            report(move[3])

    total = sum(move[3] for move in plain)
    # Neither holds the GIL.
    memcpy: Callable[[int, int, int], object] = ctypes.memmove
    if total >= _TOO_LARGE_TO_CACHE:
        memcpy = native.core.copy_past_cache

    def copy(move: _Move) -> None:
        memcpy(base + move[0], move[2], move[3])
        report(move[3])

    threads.for_each(copy, plain, worth=total // _BYTES_PER_THREAD)
    target.finish()


def _moves(placed: Sequence[tuple[int, Region]]) -> Iterator[_Move]:
    for offset, region in placed:
        done = region.start
        for span in region.spans:
            for address in range(done, span.stop, _CHUNK):
                length = min(_CHUNK, span.stop - address)
                yield offset + address - region.start, span, address, length
            done = max(done, span.stop)
