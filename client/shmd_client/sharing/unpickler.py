"""Puts an object together again. Stored pickles name what is here, so it is part of the format."""

import copy
import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from shmd_client import torch_private
from shmd_client.memory.storage import tensor_over
from shmd_protos.errors import InvalidRequest

T = TypeVar("T")


class Memory(Protocol):
    """A mapping, or private memory that stands in for one."""

    protected: bool

    def storage(self, offset: int, nbytes: int) -> torch.UntypedStorage: ...


class PrivateMemory:
    protected = False

    def __init__(self, data: torch.Tensor) -> None:
        self._storage = data.untyped_storage()

    @classmethod
    def on(cls, device: torch.device) -> "PrivateMemory":
        """Enough to tell an empty tensor its device."""
        return cls(torch.empty(1, dtype=torch.uint8, device=device))

    def storage(self, offset: int, nbytes: int) -> torch.UntypedStorage:
        if not 0 <= offset <= offset + nbytes <= self._storage.nbytes():
            raise InvalidRequest(f"{nbytes:,} bytes at {offset:,} are not within the object")
        part: torch.UntypedStorage = self._storage[offset : offset + nbytes]
        return part


# Where a span was copied to: the memory, the offset and size of its region, and its own.
Place = tuple[Memory, int, int, int, int]


def put_together(
    structure: bytes, places: Sequence[Place], buffers: int, handles: Sequence[object]
) -> tuple[Any, Callable[[], Iterable[Any]]]:
    """The object, and a function that lists every object within it."""
    arrays = _Arrays(places, handles)
    out_of_band = map(arrays.buffer, range(len(places) - buffers, len(places)))
    loader = _Unpickler(io.BytesIO(structure), buffers=out_of_band)
    loader.arrays = arrays
    return loader.load(), lambda: loader.memo.copy().values()


def host_bytes(memory: Memory, offset: int, nbytes: int) -> npt.NDArray[np.uint8]:
    """The memory itself if it is the CPU's, and a copy if it is a GPU's."""
    if not nbytes:
        return np.empty(0, np.uint8)
    data = tensor_over(memory.storage(offset, nbytes), torch.uint8, (nbytes,))
    array = data.cpu().numpy()
    if memory.protected and data.is_cpu:
        array.flags.writeable = False
    return array


class _Arrays:
    def __init__(self, places: Sequence[Place], handles: Sequence[object]) -> None:
        self._places, self._handles = places, handles
        self._storages: dict[tuple[Memory, int], torch.UntypedStorage] = {}
        self._bytes: dict[tuple[Memory, int], npt.NDArray[np.uint8]] = {}

    def tensor(
        self, index: int, dtype: torch.dtype, shape: tuple[int, ...], *rest: Any
    ) -> torch.Tensor:
        # Over its region and no more, or torch.save of one tensor would write the whole segment.
        memory, start, size, own, _ = self._places[index]
        if 0 in shape:
            return view(self.storage(index), 0, dtype, shape, *rest)
        offset, odd = divmod(own - start, dtype.itemsize)
        key = memory, start + odd
        if key not in self._storages:
            self._storages[key] = memory.storage(start + odd, size - odd)
        return view(self._storages[key], offset, dtype, shape, *rest)

    def storage(self, index: int) -> torch.UntypedStorage:
        memory, _, _, own, nbytes = self._places[index]
        if not nbytes:
            return torch.UntypedStorage(0, device=memory.storage(0, 1).device)
        return memory.storage(own, nbytes)

    def handle(self, index: int) -> object:
        return copy.copy(self._handles[index])

    def buffer(self, index: int) -> npt.NDArray[np.uint8]:
        memory, _, _, own, nbytes = self._places[index]
        return host_bytes(memory, own, nbytes)

    def array(
        self,
        index: int,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        first: int,
        writeable: bool,
    ) -> npt.NDArray[Any]:
        memory, start, size, own, _ = self._places[index]
        if not size:  # NumPy checks no bounds against an empty buffer
            raise ValueError("an array has no bytes")
        if (memory, start) not in self._bytes:
            self._bytes[memory, start] = host_bytes(memory, start, size)
        region = self._bytes[memory, start]
        result: npt.NDArray[Any] = np.ndarray(shape, dtype, region, own - start + first, strides)
        result.flags.writeable = writeable and region.flags.writeable
        return result


class _Unpickler(pickle.Unpickler):
    arrays: _Arrays

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in _SUPPLIED:
            return getattr(self.arrays, name)
        return super().find_class(module, name)


def _placeholder(name: str) -> Callable[..., Any]:
    """A name for pickles to call, for which `_Unpickler` supplies a method of `_Arrays`."""

    def function(*arguments: object) -> Any:
        raise pickle.UnpicklingError("this pickle's arrays are in a shmd segment")

    function.__name__ = function.__qualname__ = name
    return function


_SUPPLIED = ("tensor", "storage", "array", "handle")
tensor, storage, array, handle = map(_placeholder, _SUPPLIED)


def view(
    over: torch.UntypedStorage,
    offset: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    conjugated: bool,
    negated: bool,
    requires_grad: bool,
) -> torch.Tensor:
    result = tensor_over(over, dtype, shape, strides, offset)
    if conjugated:
        result = result.conj()
    if negated:
        result = torch_private.neg_view(result)
    return result.requires_grad_() if requires_grad else result


def sparse(layout: torch.layout, parts: tuple[Any, ...], requires_grad: bool) -> torch.Tensor:
    # torch's own function adds each result to a global list, which would hold the segment for good.
    options: dict[str, Any] = {"check_invariants": False, "device": parts[0].device}
    with torch.no_grad():
        if layout == torch.sparse_coo:
            result = torch.sparse_coo_tensor(*parts[:3], is_coalesced=parts[3], **options)
        else:
            result = torch.sparse_compressed_tensor(*parts, layout=layout, **options)
    return result.requires_grad_() if requires_grad else result


def masked(data: npt.NDArray[Any], mask: npt.NDArray[Any], fill_value: Any) -> Any:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, shrink=False)


def array_subclass(plain: npt.NDArray[Any], kind: type[npt.NDArray[Any]]) -> Any:
    return plain.view(kind)


def same(value: T) -> T:
    return value
