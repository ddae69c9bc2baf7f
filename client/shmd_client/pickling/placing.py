"""Gives regions their offsets in a block of memory, and copies them there."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shmd_client.memory import copying
from shmd_client.memory.cpu import PIECE
from shmd_client.memory.mapping import Memory, PrivateMemory
from shmd_client.memory.sizes import round_up
from shmd_client.pickling import spans
from shmd_client.pickling.spans import Region, Span

# As torch aligns on the CPU and on a GPU, where some kernels are chosen by alignment.
CPU_ALIGNMENT, _GPU_ALIGNMENT = 64, 512
# A copy with a GPU may pass through a temporary buffer, so it goes in pieces.
_GPU_PIECE = 4 << 20

# Where a span was put: the offset and size of its region, its own, and its kind.
Row = tuple[int, int, int, int, int]
# Each region with its offset.
Placed = Sequence[tuple[int, Region]]


class Arrangement:
    """An offset for each region, from `start` on. It holds `owners`, which keep the bytes valid."""

    def __init__(
        self, regions: Iterable[Region], start: int = 0, on_cpu: bool = True, owners: object = None
    ) -> None:
        self._owners = owners
        self.placed: list[tuple[int, Region]] = []
        self.size = start
        for region in regions:
            offset = round_up(self.size, CPU_ALIGNMENT if on_cpu else _GPU_ALIGNMENT)
            length = region.stop - region.start
            if length <= PIECE < offset % PIECE + length:
                offset = round_up(offset, PIECE)  # or it could not be copied from once it is pinned
            self.placed.append((offset, region))
            self.size = offset + length

    def write(self, memory: Memory, report: copying.Report = int) -> None:
        memory.check_range(0, self.size)
        copy_in(memory, self.placed, report)

    def move_to_host(self) -> None:
        """Copies the arrays to this process's own memory, and lets go of the originals."""
        staged = np.zeros(self.size, np.uint8)
        self.write(PrivateMemory(staged))
        self.placed, self._owners = [(0, region_of(staged))], None


def region_of(buffer: object) -> Region:
    span = spans.of_buffer(buffer)
    return Region([span], span.start, span.stop)


def rows_of(placed: Placed) -> dict[Span, Row]:
    rows = {}
    for offset, region in placed:
        size, shift = region.stop - region.start, offset - region.start
        for span in region.spans:
            rows[span] = offset, size, span.start + shift, span.stop - span.start, span.kind
    return rows


def empty_row(span: Span) -> Row:
    return 0, 0, 0, 0, span.kind


def copy_in(target: Memory, placed: Placed, report: copying.Report = int) -> None:
    """All GPU work, the caller's too, is over when this returns."""
    spans.wait_for_writers(span for _, region in placed for span in region.spans)
    moves = []
    for offset, region in placed:
        first = region.spans[0]
        if target.device == first.device == "cpu":
            to = target.address + offset + first.start - region.start
            moves.append((to, first.start, region.stop - first.start))
            continue
        from shmd_client.memory.cuda import copying as gpu
        from shmd_client.torch_glue.tensors import bytes_of, storage_over

        for span, address, length in _pieces(region):
            if span.device == "cpu":
                whole = storage_over(spans.memory_at(address, length), 0, length)
                source = bytes_of(whole, 0, length)
            else:
                source = bytes_of(span.owner, address - span.owner.data_ptr(), length)
            gpu.copy(target, offset + address - region.start, source)
            report(length)
    copying.copy(moves, report)
    target.finish()


def _pieces(region: Region) -> Iterator[tuple[Span, int, int]]:
    """Each byte once, with a span that has it: torch reaches a GPU's memory through a storage."""
    done = region.spans[0].start
    for span in region.spans:
        for address in range(done, span.stop, _GPU_PIECE):
            yield span, address, min(_GPU_PIECE, span.stop - address)
        done = max(done, span.stop)
