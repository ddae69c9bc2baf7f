"""Makes torch take memory that it did not allocate for a GPU's. None of it creates a context."""

import functools
from collections.abc import Callable

import torch

from shmd_client.torch_glue import patches
from shmd_client.torch_glue import private as torch_private


def storage_at(address: int, nbytes: int, ordinal: int, owner: object) -> torch.UntypedStorage:
    """Torch takes it to be on that GPU, wherever the memory is. It keeps `owner` alive."""
    parent = torch_private.storage_at(address, torch.device("cuda", ordinal), nbytes)
    parent.owner = owner
    # A slice holds its parent from C++. The parent itself, once caught in a reference cycle, could
    # have its attributes collected while tensors still use it.
    storage: torch.UntypedStorage = parent[:]
    return storage


@functools.cache
def allow_record_stream(is_ours: Callable[[int], object]) -> None:
    """torch's default allocator ignores memory that is not its own, and the other one asserts.

    There is nothing to record: shmd waits for every stream before it unmaps.
    """

    def record_stream(theirs: Callable[..., None], tensor: torch.Tensor, s: torch.Stream) -> None:
        if not (tensor.layout == torch.strided and is_ours(tensor.untyped_storage().data_ptr())):
            theirs(tensor, s)

    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        patches.around("torch.Tensor.record_stream", record_stream)


def tensor_over(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
) -> torch.Tensor:
    # As set_ does for a CPU tensor. Here an overrun would reach whatever is mapped next.
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    overruns = 0 not in shape and (last + 1) * dtype.itemsize > storage.nbytes()
    if overruns or min(offset, *shape, *strides, 0) < 0:
        raise ValueError(
            f"shape {shape}, strides {strides} and offset {offset} are not within a storage of "
            f"{storage.nbytes():,} bytes"
        )
    # torch.empty(0).set_() and __cuda_array_interface__ would each create a context.
    view = {"dtype": dtype, "size": shape, "stride": strides, "storage_offset": offset}
    return torch_private.cuda_tensor_over(view, storage)
