"""Copies regions into a segment."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from shmd_client import native
from shmd_client.memory import threads
from shmd_client.memory.cuda import devices, pending
from shmd_client.memory.cuda.mapping import CudaMapping
from shmd_client.memory.mapping import containing
from shmd_client.memory.storage import tensor_over
from shmd_client.sharing.spans import CPU, Region, Span

_CHUNK = 4 << 20
_TOO_LARGE_TO_CACHE = 16 << 20
# Starting a thread takes as long as copying a tenth of this.
_BYTES_PER_THREAD = 4 << 20

# The offset to copy to, the span to copy from, the address in that span, and the length.
_Move = tuple[int, Span, int, int]
# Told the length of each piece that has been copied.
Report = Callable[[int], object]


def copy_in(
    target: torch.UntypedStorage, placed: Sequence[tuple[int, Region]], report: Report
) -> None:
    """Put each region at its offset. All GPU work, the caller's too, is over when this returns."""
    finish_gpu_work(span for _, region in placed for span in region.spans)
    base = target.data_ptr()
    on_host = target.device == CPU
    plain: list[_Move] = []
    for move in _moves(placed):
        offset, span, address, length = move
        if on_host and span.device == CPU:
            plain.append(move)
        else:
            _copy_by_gpu(target, offset, _bytes_at(span, address, length))
            report(length)

    total = sum(move[3] for move in plain)
    # Neither holds the GIL.
    memcpy: Callable[[int, int, int], object] = ctypes.memmove
    if total >= _TOO_LARGE_TO_CACHE:
        memcpy = native.core.copy_past_cache

    def copy(move: _Move) -> None:
        memcpy(base + move[0], move[2], move[3])
        report(move[3])

    threads.for_each(copy, plain, worth=total // _BYTES_PER_THREAD)
    if not on_host:
        pending.finish()


def _copy_by_gpu(target: torch.UntypedStorage, offset: int, source: torch.Tensor) -> None:
    mapping = containing(target.data_ptr())
    if isinstance(mapping, CudaMapping) and source.is_cuda:
        gpu = devices.by_ordinal(source.device.index)
        if gpu in mapping.gpus:
            # Seen through the source's GPU, even a peer's memory takes one plain copy.
            target = mapping.storage(target.data_ptr() - mapping.address, target.nbytes(), gpu.pool)
        else:
            # Between GPUs with no peer access, torch can copy only memory that it allocated.
            source = torch.empty_like(source, device=CPU, pin_memory=True).copy_(source)
    tensor_over(target, torch.uint8, (len(source),), (1,), offset).copy_(source)


def finish_gpu_work(sources: Iterable[Span]) -> None:
    """Wait for whatever may still be writing to these, on any stream."""
    pending.finish()
    if torch.cuda.is_initialized():
        for device in _writers_of(list(sources)):
            torch.get_device_module(device).synchronize(device)


def _writers_of(sources: Sequence[Span]) -> set[torch.device]:
    writers = {span.device for span in sources} - {CPU}
    # A copy with non_blocking=True may be on its way into pinned memory, from any GPU in use.
    # Waiting for one that is not in use would give this process a context on it.
    if any(map(_is_pinned, sources)):
        in_use = filter(torch.cuda.memory_reserved, range(torch.cuda.device_count()))
        writers |= {torch.device("cuda", index) for index in in_use}
    return writers


def _is_pinned(span: Span) -> bool:
    if span.device != CPU or not isinstance(span.owner, torch.UntypedStorage):
        return False
    # The storage's own method gives a DeprecationWarning in some releases of torch.
    return tensor_over(span.owner, torch.uint8, (0,)).is_pinned()


def _moves(placed: Sequence[tuple[int, Region]]) -> Iterator[_Move]:
    for offset, region in placed:
        done = region.start
        for span in region.spans:
            for address in range(done, span.stop, _CHUNK):
                length = min(_CHUNK, span.stop - address)
                yield offset + address - region.start, span, address, length
            done = max(done, span.stop)


def _bytes_at(span: Span, address: int, length: int) -> torch.Tensor:
    if span.device == CPU:
        return torch.frombuffer((ctypes.c_char * length).from_address(address), dtype=torch.uint8)
    return tensor_over(span.owner, torch.uint8, (length,), (1,), address - span.owner.data_ptr())
