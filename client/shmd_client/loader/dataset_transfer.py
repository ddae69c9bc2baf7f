"""Gives the dataset to workers that are not forked, with one copy of its tensors among them."""

import ctypes
import io
import pickle
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from shmd_client.loader.arena import aligned
from shmd_client.memory import segments
from shmd_client.memory.mapping import Mapping
from shmd_client.pickling import storages
from shmd_client.pickling.reducers import carried_by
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
        found: list[torch.UntypedStorage] = []

        def reduce(storage: torch.UntypedStorage) -> Any:
            if storage.device.type != "cpu" or not storage.nbytes():
                return storages.by_value(storage)
            found.append(storage)
            return storages.slot, (len(found) - 1,)

        reducers = storages.reducers_with(reduce)
        reducers[torch.Tensor] = _reduce_tensor

        def dumps(value: object) -> bytes:
            pickler = _Pickler(file := io.BytesIO())
            pickler.dispatch_table = reducers
            pickler.dump(value)
            return file.getvalue()

        with carried_by(self._carrier):
            body = dumps(value)
            self._copy([storage for storage in found if id(storage) not in self._copies])
            return body, dumps([self._copies[id(storage)][1] for storage in found])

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


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return storages.reduce_subclass(value, self.dispatch_table)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """A dataset on a GPU goes by CUDA's own sharing, as with torch's loader."""
    reduce = storages.registered(torch.Tensor) if tensor.is_cuda else storages.reduce_to_storages
    return reduce(tensor)


def _unpack(body: bytes, places: bytes) -> Wrapped[Any]:
    slots = [mapping.storage(offset, nbytes) for mapping, offset, nbytes in pickle.loads(places)]
    return Wrapped(storages.load(body, slots))
