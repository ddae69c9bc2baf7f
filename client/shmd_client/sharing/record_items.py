"""One record as bytes that `pickle.loads` turns into a private copy."""

import pickle
from typing import Any

import numpy.typing as npt
import torch

from shmd_client.memory.storage import tensor_over
from shmd_client.sharing import layout, spans, unpickler
from shmd_client.sharing.copying import finish_gpu_work
from shmd_client.sharing.pickler import PROTOCOL, ArrayPickler, take_apart, view_of
from shmd_client.sharing.unpickler import PrivateMemory


def encode(item: object, what: str) -> list[Any]:
    """Pieces of one pickle. A large one may be the item's own memory, so store them at once."""
    chunks = _Chunks()
    found = _InlinePickler(chunks, PROTOCOL).run(item, what)
    if len(found) > 1 and any(len(region.spans) > 1 for region in spans.regions_of(found)):
        return [pickle.dumps(_Aliased(item, what), PROTOCOL)]
    return chunks


class _Chunks(list[Any]):
    write = list.append


class _CompactPickler(ArrayPickler):
    """Leaves out the gaps in a view: a column's span is nearly its whole matrix."""

    def reduce_dense(self, tensor: torch.Tensor) -> Any:
        return super().reduce_dense(_compact(tensor))

    def reduce_array(self, array: npt.NDArray[Any]) -> Any:
        gapless = len(spans.of_array(array)) <= array.nbytes
        return super().reduce_array(array if gapless else array.copy())


class _InlinePickler(ArrayPickler):
    """Puts each array's bytes in the pickle, which is the fastest to read but forgets overlaps."""

    def reduce_dense(self, tensor: torch.Tensor) -> Any:
        tensor = _compact(tensor)
        span = spans.of_tensor(tensor)
        self.add(span)
        first = span.start - span.owner.data_ptr()
        return private_tensor, (_bytes_of(span.owner, first, len(span)), *view_of(tensor))

    def reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        span = spans.of_storage(storage)
        finish_gpu_work([span])
        self.add(span)
        return private_storage, (_bytes_of(storage, 0, storage.nbytes()),)

    def reduce_array(self, array: npt.NDArray[Any]) -> Any:
        span = spans.of_array(array)
        if len(span) <= array.nbytes:
            self.add(span)
        # The reader's copy is its own to change, even if it was read from a read-only file.
        return (array if array.flags.writeable else array.copy("K")).__reduce_ex__(PROTOCOL)


class _Aliased:
    """An item whose arrays overlap, laid out as a whole object would be."""

    def __init__(self, item: object, what: str) -> None:
        arrangement = layout.arrange(take_apart(item, what, _CompactPickler))
        self._data = bytearray(arrangement.size)
        arrangement.write(PrivateMemory(torch.frombuffer(self._data, dtype=torch.uint8)))

    def __reduce__(self) -> Any:
        return private_object, (self._data,)


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    span = spans.of_tensor(tensor)
    finish_gpu_work([span])
    if len(span) <= tensor.numel() * tensor.element_size():
        return tensor
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _bytes_of(storage: torch.UntypedStorage, offset: int, nbytes: int) -> pickle.PickleBuffer:
    """Unpickles as a bytearray."""
    data = tensor_over(storage, torch.uint8, (nbytes,), (1,), offset if nbytes else 0)
    return pickle.PickleBuffer(data.cpu().numpy().data)


# Stored records name these three.


def private_storage(data: bytearray) -> torch.UntypedStorage:
    if not data:
        return torch.UntypedStorage(0)
    # A clone, since torch can neither resize nor share a storage that it did not allocate.
    return torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage()


def private_tensor(data: bytearray, *view: Any) -> torch.Tensor:
    return unpickler.view(private_storage(data), 0, *view)


def private_object(data: bytearray) -> Any:
    return layout.read(PrivateMemory(torch.frombuffer(data, dtype=torch.uint8)), "A record")
