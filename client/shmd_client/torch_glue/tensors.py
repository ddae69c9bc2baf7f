"""Makes storages and tensors over memory that torch did not allocate.

Nothing here gives the process a context on a GPU, unless it copies.
"""

import contextlib
import ctypes
import functools
import re
import types
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shmd_client.torch_glue import private as torch_private

_CPU = torch.device("cpu")
# Quantised types need a scale, and the narrow integers have no layout in memory.
_UNSUPPORTED = re.compile(r"q.*|u?int[1-7]")


def storage_over(memory: Any, offset: int, nbytes: int) -> torch.UntypedStorage:
    """`memory` is any buffer, which the storage keeps alive."""
    tensor = torch.frombuffer(memory, dtype=torch.uint8, count=nbytes, offset=offset)
    return tensor.untyped_storage()


def storage_at(address: int, nbytes: int, ordinal: int, owner: object) -> torch.UntypedStorage:
    """Torch takes it to be on that GPU, wherever the memory is. It keeps `owner` alive."""
    parent = torch_private.storage_at(address, torch.device("cuda", ordinal), nbytes)
    parent.owner = owner
    # A slice holds its parent from C++. The parent itself, once caught in a reference cycle, could
    # have its attributes collected while tensors still use it.
    storage: torch.UntypedStorage = parent[:]
    return storage


def storage_with(data: Any, device: str = "cpu") -> torch.UntypedStorage:
    """A copy of a buffer. torch can resize and share only a storage that it has allocated."""
    storage = torch.UntypedStorage(len(data), device=device)
    if len(data):
        source = torch.frombuffer(data, dtype=torch.uint8)
        if device == "cpu":
            # Not by torch, whose threads hang in a forked child.
            ctypes.memmove(storage.data_ptr(), source.data_ptr(), len(data))
        else:
            storage.copy_(source.untyped_storage())
    return storage


def owns_its_bytes(storage: torch.UntypedStorage) -> bool:
    """Whether they came from torch's allocator and end with it. No other thread may be using it."""
    try:
        # It copies nothing, and refuses bytes that are borrowed, mapped or pinned. Not `resizable`,
        # which is false for all that `torch.load` gives.
        torch_private.lazy_clone(bytes_of(storage, 0, 1))
    except RuntimeError:
        return False
    return True


def uninitialised(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """On the CPU, whatever the default device is."""
    return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=_CPU)


def dtype_of(dtype: torch.dtype | str) -> torch.dtype:
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def find_dtype(dtype: Any) -> torch.dtype | None:
    found: object = dtype
    if isinstance(dtype, str):
        found = vars(torch).get(dtype.removeprefix("torch."))
    elif isinstance(dtype, (np.dtype, type)):
        with contextlib.suppress(TypeError, ValueError):
            described = np.dtype(dtype)
            found = vars(torch).get(described.name) if described.isnative else None
    if isinstance(found, torch.dtype) and not _UNSUPPORTED.fullmatch(dtype_name(found)):
        return found
    return None


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensor_over(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...] = (),
    offset: int = 0,
) -> torch.Tensor:
    """Without strides, a contiguous one. `offset` counts elements."""
    if (device := storage.device).type != "cuda":
        return torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, strides)
    strides = strides or torch.empty(shape, device="meta").stride()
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


def view(
    over: torch.UntypedStorage,
    offset: int,
    dtype: torch.dtype | str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    *flags: bool,
) -> torch.Tensor:
    """Unlike torch's rebuilders, it gives the process no context on the tensor's GPU."""
    tensor = tensor_over(over, dtype_of(dtype), shape, strides, offset)
    return with_flags(tensor, *flags) if flags else tensor


def view_of_buffer(
    memory: Any,
    start: int,
    nbytes: int,
    dtype: torch.dtype | str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    *flags: bool,
) -> torch.Tensor:
    """As `view` of `storage_over`, in half the time."""
    element = dtype_of(dtype)
    flat = torch.frombuffer(memory, dtype=element, count=nbytes // element.itemsize, offset=start)
    flat.as_strided_(shape, strides)
    return with_flags(flat, *flags) if flags else flat


def with_flags(
    tensor: torch.Tensor, conjugated: bool, negated: bool, requires_grad: bool
) -> torch.Tensor:
    if conjugated:
        tensor = tensor.conj()
    if negated:
        tensor = torch_private.neg_view(tensor)
    return tensor.requires_grad_() if requires_grad else tensor


def sparse(layout: torch.layout, parts: tuple[Any, ...], requires_grad: bool) -> torch.Tensor:
    # torch's own function adds each result to a global list, which would hold the segment for good.
    options: dict[str, Any] = {"check_invariants": False, "device": parts[0].device}
    with torch.no_grad():
        if layout == torch.sparse_coo:
            result = torch.sparse_coo_tensor(*parts[:3], is_coalesced=parts[3], **options)
        else:
            result = torch.sparse_compressed_tensor(*parts, layout=layout, **options)
    return result.requires_grad_() if requires_grad else result


def bytes_of(storage: torch.UntypedStorage, offset: int, nbytes: int) -> torch.Tensor:
    return tensor_over(storage, torch.uint8, (nbytes,), (1,), offset if nbytes else 0)


def host_bytes(storage: torch.UntypedStorage, offset: int, nbytes: int) -> npt.NDArray[np.uint8]:
    """The memory itself if it is the CPU's, and a copy if it is a GPU's."""
    if storage.device != _CPU or not nbytes:
        return bytes_of(storage, offset, nbytes).cpu().numpy()
    # Not through `Tensor.numpy`, after which the caller's storage could never be resized.
    data = storage.data_ptr() + offset, False
    interface = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": data}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=storage))
