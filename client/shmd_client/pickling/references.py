"""Pickles a message for another process: what is in a segment goes as a reference to it.

The exception is an array in a read-only mapping that this process has written to. Those writes are
in its private pages, so such an array goes by value.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from shmd_client.memory.mapping import SegmentMapping, containing
from shmd_client.pickling import rebuild, spans
from shmd_client.pickling.by_value import Call
from shmd_client.pickling.pack import Packer, as_view, form_of, has_own_pickling
from shmd_client.pickling.shipment import Shipment, has_changed
from shmd_client.pickling.unpicklable import attributes_of

if TYPE_CHECKING:
    import torch

# How multiprocessing pickles its pipes and sockets, and torch its own shared memory.
REGISTERED: dict[type, Callable[[Any], Any]] = vars(ForkingPickler)["_extra_reducers"]
# A view of a read-only storage is sent apart from the rest only if that has this many bytes.
_WORTH_SPARING = 64 << 10


class Sender(Packer):
    """All that is in no segment goes inside the pickle, unless a subclass makes spans of it."""

    used_in_place = False
    # Whether a storage that torch shares, as after `share_memory_()`, goes in torch's way.
    keeps_dev_shm = False

    def __init__(self, shipment: Shipment) -> None:
        super().__init__()
        self.shipment = shipment

    def pack(self, obj: object, what: str = "") -> spans.Packed:
        """A handle finds the shipment by itself, even inside a pickle that a hook makes."""
        return self.shipment.run(Packer.pack, self, obj, what)

    def start_over(self) -> None:
        self.shipment.abandon()
        super().start_over()

    def mapping_at(self, address: int) -> SegmentMapping | None:
        """The mapping that bytes at this address go by reference to."""
        return containing(address)

    def is_shared(self, address: int) -> bool:
        return self.mapping_at(address) is not None

    def has_shared_bytes(self, array: npt.NDArray[Any]) -> bool:
        masked = type(array) is not np.ndarray and np.ma.getmask(array) is not np.ma.nomask
        parts = (array, np.ma.getmask(array)) if masked else (array,)
        return any(self.is_shared(spans.address_of(np.asarray(part))) for part in parts)

    def registered(self, kind: type) -> Callable[[Any], Any] | None:
        return REGISTERED.get(kind) or super().registered(kind)

    def array(self, array: npt.NDArray[Any]) -> Any:
        address = spans.address_of(array)
        over: object = (mapping := self.mapping_at(address))
        if mapping and mapping.readonly:
            span = spans.of_array(array)
            changed = has_changed(mapping, span.start, span.stop)
            over = None if changed else _unchanged(mapping, span.start, span.stop)
        if not (mapping and over):
            return array.__reduce__()  # with protocol 5, a read-only array would arrive read-only
        view = (array.shape, array.dtype, address - mapping.address, array.strides)
        return rebuild.mapped_array, (over, *view, array.flags.writeable)

    def array_subclass(self, array: npt.NDArray[Any]) -> Any:
        if not has_own_pickling(type(array)):
            return as_view(array)
        if not self.has_shared_bytes(array):
            return NotImplemented
        # Its own pickling would copy it, and is there to keep its attributes.
        return *as_view(array), list(attributes_of(array)), None, None, rebuild.set_attributes

    def tensor(self, tensor: torch.Tensor) -> Any:
        storage, offset, form = tensor.untyped_storage(), tensor.storage_offset(), form_of(tensor)
        small = tensor.is_cpu and 0 < form[0] < storage.nbytes() - _WORTH_SPARING
        mapping = self.mapping_at(storage.data_ptr()) if small else None
        if not (mapping and mapping.readonly and 4 * form[0] < storage.nbytes()):
            # Pickle remembers the storage, so tensors that share one still do.
            return rebuild.view, (storage, offset, form)
        # Only its own bytes count: it may be one row of a very large matrix.
        start, stop = tensor.data_ptr(), tensor.data_ptr() + form[0]
        if has_changed(mapping, start, stop):
            own = mapping.storage(start - mapping.address, form[0])
            return rebuild.view, (Call(*self.ordinary_storage(own)), 0, form)
        whole = Call(*_reference(storage, mapping, _unchanged(mapping, start, stop)))
        return rebuild.view, (whole, offset, form)

    def storage(self, storage: torch.UntypedStorage) -> Any:
        address, nbytes = storage.data_ptr(), storage.nbytes()
        if nbytes and (mapping := self.mapping_at(address)):
            if has_changed(mapping, address, address + nbytes):
                return self.ordinary_storage(storage)
            return _reference(storage, mapping, _unchanged(mapping, address, address + nbytes))
        if self.keeps_dev_shm and nbytes and storage.device.type == "cpu" and storage.is_shared():
            return REGISTERED[type(storage)](storage)
        return self.ordinary_storage(storage)

    def ordinary_storage(self, storage: torch.UntypedStorage) -> Any:
        from shmd_client.torch_glue.tensors import host_bytes

        return rebuild.storage, (host_bytes(storage, 0, storage.nbytes()), str(storage.device))

    def other(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if issubclass(kind, SegmentMapping):
            # Pickle remembers objects, so all tensors over one mapping share one ticket.
            return rebuild.mapping, tuple(self.shipment.lend(obj))
        if (reduced := self.code.reduce(obj)) is not NotImplemented:
            return reduced
        theirs = self.registered(kind)
        return theirs(obj) if theirs else self.buffers_by_reference(obj)

    def buffers_by_reference(self, obj: Any) -> Any:
        """For an object that may keep bytes of a segment in no array, as Arrow's do."""
        kind: Any = type(obj)
        package = str(kind.__module__).partition(".")[0]
        if package == "pandas" and hasattr(kind, "__arrow_array__"):
            # If Arrow holds the column, its __getstate__ copies the chunks into one.
            chunks = getattr(getattr(obj, "_pa_array", None), "chunks", ())
            buffers = (buffer for chunk in chunks for buffer in chunk.buffers() if buffer)
            if any(self.mapping_at(buffer.address) for buffer in buffers):
                return object.__new__, (kind,), {**vars(obj), "_pa_array": chunks}
        plain = kind.__reduce_ex__ is object.__reduce_ex__ or package in sys.stdlib_module_names
        if plain or issubclass(kind, type):
            return NotImplemented
        # Protocol 5 is how such an object shows its memory. pickle would make the same call.
        if isinstance(reduced := obj.__reduce_ex__(5), str):
            return reduced
        return reduced[0], tuple(map(self._array_if_shared, reduced[1])), *reduced[2:]

    def _array_if_shared(self, value: object) -> object:
        array = np.frombuffer(value.raw(), np.uint8) if type(value) is pickle.PickleBuffer else None
        return array if array is not None and self.mapping_at(array.ctypes.data) else value


def _reference(storage: torch.UntypedStorage, mapping: SegmentMapping, over: object) -> Any:
    place = storage.data_ptr() - mapping.address, storage.nbytes(), mapping.reached_through(storage)
    return rebuild.mapped_storage, (over, *place)


def _unchanged(mapping: SegmentMapping, start: int, stop: int) -> object:
    """Stands for the mapping, with none of the receiver's own writes between these addresses."""
    offsets = start - mapping.address, stop - mapping.address
    return mapping if mapping.reusable else Call(rebuild.as_sent, (mapping, *offsets))
