"""Copies to and from GPUs, and waits for what they may still be writing."""

import ctypes
from collections.abc import Iterable, Sequence

import torch

from shmd_client.memory.cuda import devices, pending
from shmd_client.memory.cuda.mapping import CudaMapping
from shmd_client.memory.mapping import Memory
from shmd_client.pickling.spans import Span
from shmd_client.torch_glue.tensors import bytes_of


def copy_with_gpu(target: Memory, offset: int, span: Span, address: int, length: int) -> None:
    """From `address` in the span. One side or both are a GPU's."""
    through = None
    if span.device == "cpu":
        source = torch.frombuffer((ctypes.c_char * length).from_address(address), dtype=torch.uint8)
    else:
        source = bytes_of(span.owner, address - span.owner.data_ptr(), length)
    if isinstance(target, CudaMapping) and source.is_cuda:
        gpu = devices.by_ordinal(source.device.index)
        if gpu in target.gpus:
            through = gpu.pool  # seen from there, even a peer's memory takes one plain copy
        else:
            # Between GPUs with no peer access, torch can copy only memory that it allocated.
            source = torch.empty_like(source, device="cpu", pin_memory=True).copy_(source)
    bytes_of(target.storage(offset, length, through), 0, length).copy_(source)


def finish_gpu_work(sources: Iterable[Span]) -> None:
    """Wait for whatever may still be writing to these, on any stream."""
    pending.finish()
    if torch.cuda.is_initialized():
        for device in _writers_of(list(sources)):
            torch.get_device_module(device).synchronize(device)


def _writers_of(sources: Sequence[Span]) -> set[str]:
    writers = {span.device for span in sources} - {"cpu"}
    # A copy with non_blocking=True may be on its way into pinned memory, from any GPU in use.
    # Waiting for one that is not in use would give this process a context on it.
    if any(map(_is_pinned, sources)):
        in_use = filter(torch.cuda.memory_reserved, range(torch.cuda.device_count()))
        writers |= {f"cuda:{index}" for index in in_use}
    return writers


def _is_pinned(span: Span) -> bool:
    if span.device != "cpu" or not isinstance(span.owner, torch.UntypedStorage):
        return False
    # The storage's own method gives a DeprecationWarning in some releases of torch.
    return bytes_of(span.owner, 0, 0).is_pinned()
