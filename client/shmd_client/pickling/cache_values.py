"""A cache's value as bytes, and back as a private copy.

It is pickled as a record is, except that plain tensors and arrays follow the pickle instead of
lying inside it. A hit then copies each once, straight into memory that its own library allocated.
"""

from __future__ import annotations

import itertools
import pickle
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from shmd_client import native
from shmd_client.adapters import tensors
from shmd_client.pickling import record_items, spans
from shmd_client.pickling.walker import Walker

if TYPE_CHECKING:
    import torch

# As in cache.c.
_BYTES, _PICKLE, _PICKLE_AND_ARRAYS = range(3)

# Stands in a pickle for the address of the arrays. It is pickled out of band, and unpickling puts
# in its place whatever it is given as the next buffer, which need not be a buffer.
_ARRAYS = pickle.PickleBuffer(bytearray())


# The kind; the size without the arrays; the parts, each bytes or an address and a size; and what
# keeps the memory at those addresses. That may be the value's own, so store it at once.
Encoded = tuple[int, int, tuple[bytes | tuple[int, int], ...], object]


def encode(value: object, what: str) -> Encoded:
    if type(value) is bytes:
        return _BYTES, len(value), (value,), None
    policy = _AfterPickle()
    Walker(policy, policy, buffer_callback=lambda buffer: buffer is not _ARRAYS).walk(value, what)
    chunks, arrays = policy.chunks, policy.following
    if policy.needs_whole_layout():
        chunks, arrays = [record_items.encode_whole(value, what)], []
    parts: list[bytes | tuple[int, int]] = []
    size = 0
    for chunk in chunks:
        if type(chunk) is bytes:
            parts.append(chunk)
            size += len(chunk)
        else:
            flat = np.frombuffer(pickle.PickleBuffer(chunk).raw(), np.uint8)
            parts.append((spans.address_of(flat), len(flat)))
            size += len(flat)
    parts += [(span.start, len(span)) for span in arrays]
    return _PICKLE_AND_ARRAYS if arrays else _PICKLE, size, tuple(parts), (chunks, policy)


def loads_with_arrays(data: bytes | memoryview, address: int) -> Any:
    return pickle.loads(data, buffers=itertools.repeat(address))


class _AfterPickle(record_items.Inline):
    def __init__(self) -> None:
        super().__init__()
        self.following: list[spans.Span] = []
        self._size = 0

    def tensor(self, tensor: torch.Tensor) -> Any:
        plain = tensor.is_cpu and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
        if not (plain and tensor.numel()):
            return super().tensor(tensor)
        tensor = record_items.compact(tensor)
        # By name, since unpickling the dtype itself would import torch again.
        view = (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.stride())
        return tensor_at, (*self._place(spans.of_tensor(tensor)), *view)

    def array(self, array: npt.NDArray[Any]) -> Any:
        if not (array.flags.forc and array.dtype.isbuiltin == 1):
            return super().array(array)
        view = (array.dtype.char, array.shape, array.strides)
        return array_at, (*self._place(spans.of_array(array)), *view)

    def _place(self, span: spans.Span) -> tuple[object, int, int]:
        self.add(span)
        self.following.append(span)
        self._size += len(span)
        return _ARRAYS, self._size - len(span), len(span)


# Stored values name these two.


def tensor_at(
    arrays: int, offset: int, size: int, dtype: str, shape: tuple[int, ...], strides: Any
) -> torch.Tensor:
    tensor = tensors.uninitialised(dtype, shape, strides)
    native.core.copy_bytes(tensor.data_ptr(), arrays + offset, size)
    return tensor


def array_at(
    arrays: int, offset: int, size: int, dtype: str, shape: tuple[int, ...], strides: Any
) -> npt.NDArray[Any]:
    stored = native.core.view_bytes(arrays + offset, size)
    return np.ndarray(shape, dtype, stored, 0, strides).copy("K")
