"""One record as bytes that `pickle.loads` turns into a private copy."""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from shmd_client.adapters import tensors
from shmd_client.memory.mapping import PrivateMemory
from shmd_client.pickling import layout, spans
from shmd_client.pickling.pickler import IntoSegment, take_apart, view_of
from shmd_client.pickling.walker import Call, Walker

if TYPE_CHECKING:
    import torch


def encode(item: object, what: str) -> list[Any]:
    """Pieces of one pickle. A large one may be the item's own memory, so store them at once."""
    policy = Inline()
    Walker(policy, policy).walk(item, what)
    return [encode_whole(item, what)] if policy.needs_whole_layout() else policy.chunks


def encode_whole(item: object, what: str) -> bytes:
    """For an item whose arrays overlap: it is laid out as a whole object would be."""
    arrangement = layout.arrange(take_apart(item, what, _Compact))
    data = bytearray(arrangement.size)
    arrangement.write(PrivateMemory(np.frombuffer(data, np.uint8)))
    return pickle.dumps(Call(private_object, data), 5)


class _Compact(IntoSegment):
    """Leaves out the gaps in a view: a column's span is nearly its whole matrix."""

    def tensor(self, tensor: torch.Tensor) -> Any:
        return super().tensor(compact(tensor))

    def array(self, array: npt.NDArray[Any]) -> Any:
        return super().array(array if len(spans.of_array(array)) <= array.nbytes else array.copy())


class Inline(IntoSegment):
    """Puts each array's bytes in the pickle, which is the fastest to read but forgets overlaps.

    It is also the file that the pickle is written to.
    """

    def __init__(self) -> None:
        super().__init__()
        self.chunks: list[Any] = []

    def write(self, chunk: Any) -> None:
        self.chunks.append(self.steady(chunk))

    def tensor(self, tensor: torch.Tensor) -> Any:
        tensor = compact(tensor)
        return private_tensor, (self._bytes_of(spans.of_tensor(tensor)), *view_of(tensor))

    def storage(self, storage: torch.UntypedStorage) -> Any:
        span = spans.of_storage(storage)
        tensors.finish_gpu_work([span])
        return private_storage, (self._bytes_of(span),)

    def array(self, array: npt.NDArray[Any]) -> Any:
        span = spans.of_array(array)
        if len(span) <= array.nbytes:
            self.add(span)
        # The reader's copy is its own to change, even if it was read from a read-only file.
        return (array if array.flags.writeable else array.copy("K")).__reduce_ex__(5)

    def needs_whole_layout(self) -> bool:
        regions = spans.regions_of(self.spans) if len(self.spans) > 1 else []
        return any(len(region.spans) > 1 for region in regions) or self.has_lost_bytes()

    def _bytes_of(self, span: spans.Span) -> pickle.PickleBuffer:
        """Unpickles as a bytearray."""
        self.add(span)
        first = span.start - span.owner.data_ptr()
        return pickle.PickleBuffer(tensors.host_bytes(span.owner, first, len(span)).data)


def compact(tensor: torch.Tensor) -> torch.Tensor:
    span = spans.of_tensor(tensor)
    tensors.finish_gpu_work([span])
    if len(span) <= tensor.numel() * tensor.element_size():
        return tensor
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


# Stored records name these three.


def private_storage(data: bytearray) -> torch.UntypedStorage:
    return tensors.private_storage(data)


def private_tensor(data: bytearray, *view: Any) -> torch.Tensor:
    return tensors.view(tensors.private_storage(data), 0, *view)


def private_object(data: bytearray) -> Any:
    return layout.read(PrivateMemory(np.frombuffer(data, np.uint8)), "A record")[0]
