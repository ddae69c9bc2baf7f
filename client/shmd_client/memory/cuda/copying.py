"""Copies to and from GPUs, and waits for what they may still be writing."""

from collections.abc import Iterable

import torch

from shmd_client.memory.cuda import devices, pending
from shmd_client.memory.cuda.mapping import CudaMapping
from shmd_client.memory.mapping import Memory
from shmd_client.torch_glue.tensors import bytes_of


def copy(target: Memory, offset: int, source: torch.Tensor) -> None:
    """`source` is a row of bytes. It or the target or both are on a GPU."""
    through = None
    if isinstance(target, CudaMapping) and source.is_cuda:
        gpu = devices.by_ordinal(source.device.index)
        if gpu in target.gpus:
            through = gpu.pool  # seen from there, even a peer's memory takes one plain copy
        else:
            # Between GPUs with no peer access, torch can copy only memory that it allocated.
            source = torch.empty_like(source, device="cpu", pin_memory=True).copy_(source)
    bytes_of(target.storage(offset, len(source), through), 0, len(source)).copy_(source)


def wait_for_writers(sources: Iterable[tuple[str, object]]) -> None:
    """Each source is a device, and a storage or an array on it."""
    pending.finish()
    if not torch.cuda.is_initialized():
        return
    writers, pinned = set(), False
    for device, owner in sources:
        writers.add(device)
        if device == "cpu" and not pinned and isinstance(owner, torch.UntypedStorage):
            # The storage's own method gives a DeprecationWarning in some releases of torch.
            pinned = bytes_of(owner, 0, 0).is_pinned()
    # A copy with non_blocking=True may be on its way into pinned memory, from any GPU in use.
    # Waiting for one that is not in use would give this process a context on it.
    if pinned:
        in_use = filter(torch.cuda.memory_reserved, range(torch.cuda.device_count()))
        writers |= {f"cuda:{index}" for index in in_use}
    for device in writers - {"cpu"}:
        torch.get_device_module(device).synchronize(device)
