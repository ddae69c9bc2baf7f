"""Puts an object together again. Stored pickles name what is here, so it is part of the format."""

from __future__ import annotations

import copy
import io
import pickle
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from shmd_client.adapters import tensors, torch_is_imported
from shmd_client.memory.mapping import Memory
from shmd_client.pickling.walker import Unpickler
from shmd_client.process.collector import without_collection

if TYPE_CHECKING:
    import torch

# Where a span was copied to: the memory, the offset and size of its region, and its own.
Place = tuple[Memory, int, int, int, int]


class Arrays:
    """Makes the arrays that a pickle refers to by their index in `places`."""

    def __init__(self, places: Sequence[Place], handles: Sequence[object] = ()) -> None:
        self._places, self._handles = places, handles
        self._storages: dict[tuple[Memory, int], torch.UntypedStorage] = {}
        self._bytes: dict[tuple[Memory, int], npt.NDArray[np.uint8]] = {}
        # For each range that was handed out: its size, and whether anything still uses it.
        self._given: list[tuple[int, Callable[[], object]]] = []

    def put_together(self, structure: bytes, buffers: int) -> Any:
        count = len(self._places)
        out_of_band = map(self._buffer, range(count - buffers, count))
        loader = Unpickler(io.BytesIO(structure), buffers=out_of_band)
        loader.supplied = {(__name__, name): getattr(self, name) for name in _SUPPLIED}
        obj = without_collection(loader.load)
        if torch_is_imported() and any(place[0].protected for place in self._places):
            tensors.make_buffers_private(list(loader.memo.copy().values()))
        self._storages, self._bytes = {}, {}
        return obj

    def in_use(self) -> int:
        """How many of the bytes the object refers to. It may have copied others, or have none."""
        return sum(size for size, is_alive in self._given if is_alive() is not None)

    def tensor(self, index: int, dtype: torch.dtype, shape: tuple[int, ...], *rest: Any) -> Any:
        # Over its region and no more, or torch.save of one tensor would write the whole segment.
        memory, start, size, own, _ = self._places[index]
        if 0 in shape:
            return tensors.view(self.storage(index), 0, dtype, shape, *rest)
        offset, odd = divmod(own - start, dtype.itemsize)
        key = memory, start + odd
        if key not in self._storages:
            self._storages[key] = self._storage(memory, start + odd, size - odd)
        return tensors.view(self._storages[key], offset, dtype, shape, *rest)

    def storage(self, index: int) -> torch.UntypedStorage:
        memory, _, _, own, nbytes = self._places[index]
        if not nbytes:
            return tensors.UntypedStorage(0, device=memory.device)
        return self._storage(memory, own, nbytes)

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
        if (memory, start) not in self._bytes:
            self._bytes[memory, start] = self._host_bytes(memory, start, size)
        region = self._bytes[memory, start]
        result: npt.NDArray[Any] = np.ndarray(shape, dtype, region, own - start + first, strides)
        result.flags.writeable = writeable and region.flags.writeable
        return result

    def handle(self, index: int) -> object:
        return copy.copy(self._handles[index])

    def _buffer(self, index: int) -> npt.NDArray[np.uint8]:
        memory, _, _, own, nbytes = self._places[index]
        return self._host_bytes(memory, own, nbytes) if nbytes else np.empty(0, np.uint8)

    def _storage(self, memory: Memory, offset: int, nbytes: int) -> torch.UntypedStorage:
        storage = memory.storage(offset, nbytes)
        self._given.append((nbytes, weakref.ref(storage)))  # alive while any tensor has it
        return storage

    def _host_bytes(self, memory: Memory, offset: int, nbytes: int) -> npt.NDArray[np.uint8]:
        part = memory.bytes(offset, nbytes)
        if memory.device == "cpu":
            self._given.append((nbytes, weakref.ref(part.base)))  # every view has this as its base
        return part


def _placeholder(name: str) -> Callable[..., Any]:
    """A name for pickles to call, for which `put_together` supplies a method of `Arrays`."""

    def function(*arguments: object) -> Any:
        raise pickle.UnpicklingError("this pickle's arrays are in a shmd segment")

    function.__name__ = function.__qualname__ = name
    return function


_SUPPLIED = ("tensor", "storage", "array", "handle")
tensor, storage, array, handle = map(_placeholder, _SUPPLIED)


def sparse(*arguments: Any) -> torch.Tensor:
    return tensors.sparse(*arguments)


def same(value: object) -> object:
    return value


def masked(data: npt.NDArray[Any], mask: npt.NDArray[Any], fill_value: Any) -> Any:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, shrink=False)


def array_subclass(plain: npt.NDArray[Any], kind: type[npt.NDArray[Any]]) -> Any:
    """Releases before 0.3 stored calls of this."""
    return plain.view(kind)
