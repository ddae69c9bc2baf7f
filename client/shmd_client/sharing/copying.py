"""Copies regions into a segment."""

import ctypes
from collections.abc import Callable, Iterator, Sequence

import torch

from shmd_client import native
from shmd_client.memory import threads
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
    devices = {target.device, *(region.spans[0].device for _, region in placed)} - {CPU}
    _synchronize(devices)
    base, on_host = target.data_ptr(), target.device == CPU
    plain: list[_Move] = []
    for move in _moves(placed):
        offset, span, address, length = move
        if on_host and span.device == CPU:
            plain.append(move)
        else:
            into = tensor_over(target, torch.uint8, (length,), (1,), offset)
            into.copy_(_bytes_at(span, address, length))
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
    _synchronize(devices)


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


def _synchronize(devices: set[torch.device]) -> None:
    for device in devices:
        torch.get_device_module(device).synchronize(device)
