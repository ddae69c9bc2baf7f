"""Makes arrays over the bytes that a writer has placed, for a pickle that has slots for them.

A pickle from `pack` asks for one out-of-band buffer for each span, in order, and hands it to a
function of `rebuild`. pickle accepts any object as that buffer, so a reader gives it a slot: a
source, and a place that only the source understands.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from shmd_client import native
from shmd_client.memory.mapping import Memory
from shmd_client.pickling import spans
from shmd_client.pickling.spans import Row

if TYPE_CHECKING:
    import torch

# A tensor's is its span's length, dtype, shape and strides, and only if any of them is set, whether
# it is conjugated, negated and requires a gradient. An array's is its span's length, dtype, shape
# and strides, the offset of its first element in the span, and whether it is writable.
Form = tuple[Any, ...]


class Views:
    """A source whose arrays are views of `memory`, and whose places are rows.

    Each region gets a storage of its own size, or torch.save of one tensor would write them all.
    """

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._whole = memory.whole().data if memory.device == "cpu" else None
        # By offset and size.
        self._storages: dict[tuple[int, int], torch.UntypedStorage] = {}
        self._arrays: dict[tuple[int, int], npt.NDArray[np.uint8]] = {}

    def slot(self, row: Row) -> object:
        if row[4] != spans.BUFFER:
            return self, row
        # Only a buffer may be empty. NumPy checks no bounds for an array over an empty one.
        return self._bytes(row[2], row[3]) if row[3] else np.empty(0, np.uint8)

    def tensor(self, row: Row, form: Form) -> torch.Tensor:
        start, size, own, _, kind = row
        if kind == spans.CONTIGUOUS:
            form = (*form[:3], (), *form[4:])
        elif 0 < size == form[0] and self._whole and (start, size) not in self._storages:
            tensor = self._over_region(start, form)
            self._storages[start, size] = tensor.untyped_storage()
            return tensor
        import shmd_client.torch_glue.tensors as tensors

        if 0 in form[2]:
            return tensors.view(self.storage(row), 0, *form[1:])
        offset, odd = divmod(own - start, tensors.dtype_of(form[1]).itemsize)
        return tensors.view(self._storage(start + odd, size - odd), offset, *form[1:])

    def storage(self, row: Row) -> torch.UntypedStorage:
        import torch

        _, _, own, nbytes, _ = row
        if not nbytes:
            return torch.UntypedStorage(0, device=self.memory.device)
        return self._storage(own, nbytes)

    def array(self, row: Row, form: Form) -> npt.NDArray[Any]:
        (start, size, own, _, _), (_, dtype, shape, strides, first, writeable) = row, form
        region = self._bytes(start, size)
        array: npt.NDArray[Any] = np.ndarray(shape, dtype, region, own - start + first, strides)
        array.flags.writeable = writeable and region.flags.writeable
        return array

    def release(self) -> int:
        """Returns how many bytes the object still refers to. It may have copied the others."""
        given: list[tuple[int, Callable[[], object]]] = [
            (size, weakref.ref(storage)) for (_, size), storage in self._storages.items()
        ]
        if self.memory.device == "cpu":
            # Every view of a part has the part's own base.
            given += [(size, weakref.ref(part.base)) for (_, size), part in self._arrays.items()]
        self._storages, self._arrays = {}, {}
        return sum(size for size, reference in given if reference() is not None)

    def _over_region(self, offset: int, form: Form) -> torch.Tensor:
        """The usual tensor, which fills its region. This is quicker than a view of a storage."""
        import shmd_client.torch_glue.tensors as tensors

        return tensors.view_of_buffer(self._whole, offset, *form)

    def _storage(self, offset: int, nbytes: int) -> torch.UntypedStorage:
        if (offset, nbytes) not in self._storages:
            self._storages[offset, nbytes] = self.memory.storage(offset, nbytes)
        return self._storages[offset, nbytes]

    def _bytes(self, offset: int, nbytes: int) -> npt.NDArray[np.uint8]:
        if (offset, nbytes) not in self._arrays:
            self._arrays[offset, nbytes] = self.memory.bytes(offset, nbytes)
        return self._arrays[offset, nbytes]


class Copies(Views):
    """As `Views`, but each region is a copy that its own library allocated, and so can resize."""

    def _over_region(self, offset: int, form: Form) -> torch.Tensor:
        return InOrder.tensor([self.memory.address + offset], form)

    def _storage(self, offset: int, nbytes: int) -> torch.UntypedStorage:
        import shmd_client.torch_glue.tensors as tensors

        if (offset, nbytes) not in self._storages:
            self._storages[offset, nbytes] = tensors.storage_with(self.memory.bytes(offset, nbytes))
        return self._storages[offset, nbytes]

    def _bytes(self, offset: int, nbytes: int) -> npt.NDArray[np.uint8]:
        return super()._bytes(offset, nbytes).copy()


class InOrder:
    """A source of private copies of spans that lie end to end. A place is [the next address]."""

    @staticmethod
    def tensor(cursor: list[int], form: Form) -> torch.Tensor:
        import shmd_client.torch_glue.tensors as tensors

        tensor = tensors.uninitialised(form[1], form[2], form[3])
        native.core.copy_bytes(tensor.data_ptr(), cursor[0], form[0])
        cursor[0] += form[0]
        return tensor if len(form) == 4 else tensors.with_flags(tensor, *form[4:])

    @staticmethod
    def array(cursor: list[int], form: Form) -> npt.NDArray[Any]:
        nbytes, dtype, shape, strides, first, _ = form
        stored = native.core.view_bytes(cursor[0], nbytes)
        cursor[0] += nbytes
        return np.ndarray(shape, dtype, stored, first, strides).copy("K")
