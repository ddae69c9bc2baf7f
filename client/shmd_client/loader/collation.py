"""Makes a worker's `default_collate`, and code modelled on it, write into an arena."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import torch

from shmd_client import native, torch_private
from shmd_client.loader.arena import Arena
from shmd_client.loader.batches import is_plain
from shmd_client.memory.storage import tensor_over

# A batch of this size does not stay in a core's cache, so writing around the cache is faster.
_STREAM_FROM = 4 << 20


def collate_into(arena: Arena) -> None:
    """Changes torch for the whole process, so only a worker may call it."""
    thread = threading.local()

    def new_shared(nbytes: int) -> torch.UntypedStorage:
        storage = arena.storage(nbytes)
        # torch's is zeros, and a collate_fn that pads may count on it.
        if nbytes and not getattr(thread, "overwrites", False):
            ctypes.memset(storage.data_ptr(), 0, nbytes)
        return storage

    def stack(samples: Sequence[torch.Tensor], **options: Any) -> Any:
        first = samples[0]
        if _can_stream(samples):
            storage = arena.storage(len(samples) * first.nbytes)
            start, nbytes = storage.data_ptr(), first.nbytes
            for row, sample in enumerate(samples):
                native.core.copy_past_cache(start + row * nbytes, sample.data_ptr(), nbytes)
            return tensor_over(storage, first.dtype, (len(samples), *first.shape))
        thread.overwrites = type(first) is torch.Tensor
        try:
            return torch_private.collate_tensor_fn(samples, **options)
        finally:
            thread.overwrites = False

    torch_private.replace_new_shared(new_shared)
    # A function that the user has registered for tensors stays.
    if torch_private.default_collate_fn_map[torch.Tensor] is torch_private.collate_tensor_fn:
        torch_private.default_collate_fn_map[torch.Tensor] = stack


def _can_stream(samples: Sequence[torch.Tensor]) -> bool:
    first = samples[0]
    if not is_plain(first) or first.nbytes < 16 << 10 or len(samples) * first.nbytes < _STREAM_FROM:
        return False
    dtype, shape = first.dtype, first.shape
    return all(
        is_plain(sample)
        and sample.dtype == dtype
        and sample.shape == shape
        and sample.is_contiguous()
        for sample in samples
    )
