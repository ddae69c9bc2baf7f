"""Gives the dataset to workers that are not forked, with one copy of its tensors among them."""

import ctypes
import pickle
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from shmd_client import tensors
from shmd_client.loader.batches import aligned
from shmd_client.memory import segments
from shmd_client.memory.mapping import Mapping
from shmd_client.pickling import walker
from shmd_client.pickling.reducers import REGISTERED, ByReference, carried_by
from shmd_protos.v1 import shmd_pb2 as pb

T = TypeVar("T")


class DatasetTransfer:
    """torch would move every tensor to /dev/shm. Workers map this copy-on-write, as after fork."""

    def __init__(self, carrier: Mapping) -> None:
        self._carrier = carrier
        # By the id of the original, which is kept so that no other takes its id.
        self._copies: dict[int, tuple[torch.UntypedStorage, tuple[Mapping, int, int]]] = {}

    def wrap(self, value: T) -> "Wrapped[T]":
        return Wrapped(value, self)

    def pack(self, value: object) -> tuple[bytes, bytes]:
        """Its pickle, and that of what goes in the slots."""
        policy = _Slots()
        with carried_by(self._carrier):
            body = walker.dumps(value, policy)
            self._copy([storage for storage in policy.found if id(storage) not in self._copies])
            places = [self._copies[id(storage)][1] for storage in policy.found]
            return body, walker.dumps(places, policy)

    def _copy(self, originals: list[torch.UntypedStorage]) -> None:
        if not originals:
            return
        link, offset = self._carrier.link, 0
        nbytes = sum(aligned(storage.nbytes()) for storage in originals)
        writable = segments.allocate(link, pb.Spec(kind="dataset", pool="cpu", nbytes=nbytes))
        readonly = segments.redeem(link, writable.segment.id, "", readonly=True)
        for storage in originals:
            ctypes.memmove(writable.address + offset, storage.data_ptr(), storage.nbytes())
            self._copies[id(storage)] = storage, (readonly, offset, storage.nbytes())
            offset += aligned(storage.nbytes())


@dataclass
class Wrapped(Generic[T]):
    """A forked worker inherits the value. Only for any other is it pickled, and so copied."""

    value: T
    transfer: DatasetTransfer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        assert self.transfer
        return _unpack, self.transfer.pack(self.value)


class _Slots(ByReference):
    """What torch shares already, in /dev/shm or on a GPU, goes as with torch's loader."""

    def __init__(self) -> None:
        self.found: list[torch.UntypedStorage] = []

    def tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_cuda and not tensors.involves_a_segment(tensor, self.is_shared):
            return REGISTERED[torch.Tensor](tensor)
        return super().tensor(tensor)

    def ordinary_storage(self, storage: torch.UntypedStorage) -> Any:
        if storage.device.type != "cpu":
            return super().ordinary_storage(storage)
        if storage.is_shared():
            return REGISTERED[torch.UntypedStorage](storage)
        self.found.append(storage)
        return walker.slot, (len(self.found) - 1,)


def _unpack(body: bytes, places: bytes) -> Wrapped[Any]:
    slots = [mapping.storage(offset, nbytes) for mapping, offset, nbytes in pickle.loads(places)]
    return Wrapped(walker.loads(body, slots))
