"""Gives regions their offsets in a block of memory, and copies them there."""

import mmap
from collections.abc import Iterator

import numpy as np

from shmd_client.link.link import Link
from shmd_client.memory import arguments, copying, segments
from shmd_client.memory.cpu import PIECE
from shmd_client.memory.mapping import Memory, PrivateMemory, SegmentMapping
from shmd_client.memory.sizes import round_up
from shmd_client.pickling import spans
from shmd_client.pickling.spans import Region, Span
from shmd_protos.v1 import shmd_pb2 as pb

# As torch aligns on the CPU and on a GPU, where some kernels are chosen by alignment.
CPU_ALIGNMENT, GPU_ALIGNMENT = 64, 512
# A copy with a GPU may pass through a temporary buffer, so it goes in pieces.
_GPU_PIECE = 4 << 20
# A region of this size has its pages to itself. Writes to a read-only object are known only by
# page, so one to a small neighbour would make all of the region count as changed.
_OWN_PAGES = 64 * mmap.PAGESIZE


class Arrangement:
    """An offset for each region, from `start` on. It holds `owners`, which keep the bytes valid."""

    def __init__(
        self, regions: list[Region], start: int = 0, on_cpu: bool = True, owners: object = None
    ) -> None:
        self.regions, self.size, self._owners = regions, start, owners
        # The devices that the arrays came from.
        self.sources = {region.spans[0].device for region in regions}
        alignment, previous = CPU_ALIGNMENT if on_cpu else GPU_ALIGNMENT, 0
        for region in regions:
            length = region.stop - region.start
            apart = on_cpu and max(length, previous) >= _OWN_PAGES
            offset, previous = round_up(self.size, mmap.PAGESIZE if apart else alignment), length
            offset += _misalignment_of(region) if on_cpu else 0
            if length <= PIECE < offset % PIECE + length:
                offset = round_up(offset, PIECE)  # or it could not be copied from once it is pinned
            region.put(offset)
            self.size = offset + length

    def write(self, memory: Memory, report: copying.Report = int) -> None:
        memory.check_range(0, self.size)
        copy_in(memory, self.regions, report)

    def move_to_host(self) -> None:
        """Copies the arrays to this process's own memory, and lets go of the originals."""
        staged = np.zeros(self.size, np.uint8)
        self.write(PrivateMemory(staged))
        self.regions, self._owners = [spans.region_of(staged)], None


def _misalignment_of(region: Region) -> int:
    """A tensor keeps that, as one mapped from a file has, or BLAS would round in another way."""
    first = region.spans[0]
    is_tensor = first.form and not isinstance(first.owner, np.ndarray)
    return region.start % CPU_ALIGNMENT if is_tensor and not first.start % first.itemsize else 0


def to_new_segment(link: Link, kind: str, regions: list[Region], readonly: bool) -> SegmentMapping:
    """The regions must all be on one device, and the segment is on it too."""
    device = regions[0].spans[0].device
    arrangement = Arrangement(regions, on_cpu=device == "cpu")
    spec = pb.Spec(kind=kind, pool=arguments.pool_of(device), nbytes=arrangement.size)
    arrangement.write(mapping := segments.allocate(link, spec))
    return segments.redeem(link, mapping.segment.id, "", readonly=True) if readonly else mapping


def copy_in(target: Memory, regions: list[Region], report: copying.Report = int) -> None:
    """All GPU work, the caller's too, is over when this returns."""
    spans.wait_for_writers(span for region in regions for span in region.spans)
    moves = []
    for region in regions:
        first, shift = region.spans[0], region.offset - region.start
        if target.device == first.device == "cpu":
            to = target.address + first.start + shift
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
            gpu.copy(target, address + shift, source)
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
