"""Gives the dataset to workers that are not forked, with one copy of its tensors among them."""

import ctypes
import pickle
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from shmd_client.loader import picklers
from shmd_client.loader.batches import aligned
from shmd_client.loader.picklers import Dumps
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.pickling import parts as tensors
from shmd_client.pickling import scratch, spans, walker
from shmd_client.pickling.reducers import REGISTERED, ByReference, carried_by
from shmd_protos.v1 import shmd_pb2 as pb

T = TypeVar("T")


class DatasetTransfer:
    """torch would move every tensor to /dev/shm. Workers map this copy-on-write, as after fork."""

    def __init__(self, carrier: SegmentMapping, dumps: Dumps = walker.dumps) -> None:
        self._carrier, self._dumps = carrier, dumps
        # By the id of the original, which is kept so that no other takes its id.
        self._copies: dict[int, tuple[torch.UntypedStorage, tuple[SegmentMapping, int, int]]] = {}

    def wrap(self, value: T) -> "Wrapped[T]":
        return Wrapped(value, self._carrier, self)

    def reduce(self, value: object) -> tuple[Any, ...]:
        policy = _Slots()
        # The carrier goes along, so that its own ticket is tied to it like the rest.
        with carried_by(self._carrier):
            if self._dumps is walker.dumps and picklers.unknown_one_is_running():
                carrier = walker.Call(pickle.loads, walker.dumps(self._carrier, policy))
                return Wrapped, (value, carrier)
            body = self._dumps(value, policy)
            if contested := scratch.contested([*map(spans.of_storage, policy.found)], policy.hooks):
                body = self._dumps(value, policy := _Slots(contested))
            self._copy([storage for storage in policy.found if id(storage) not in self._copies])
            places = [self._copies[id(storage)][1] for storage in policy.found]
            return _unpack, (body, walker.dumps((self._carrier, places), policy))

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
    carrier: SegmentMapping
    transfer: DatasetTransfer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        assert self.transfer
        return self.transfer.reduce(self.value)


class _Slots(ByReference):
    """What torch shares already, in /dev/shm or on a GPU, goes as with torch's loader."""

    def __init__(self, contested: scratch.Checksums | None = None) -> None:
        self.found: list[torch.UntypedStorage] = []
        # For each of those, `hooks_met` when it was found.
        self.hooks: list[int] = []
        self._contested = contested

    def tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_cuda and not tensors.involves_a_segment(tensor, self.is_shared):
            return REGISTERED[torch.Tensor](tensor)
        return super().tensor(tensor)

    def ordinary_storage(self, storage: torch.UntypedStorage) -> Any:
        if storage.device.type != "cpu":
            return super().ordinary_storage(storage)
        if storage.is_shared():
            return REGISTERED[torch.UntypedStorage](storage)
        if self._contested and scratch.will_change(spans.of_storage(storage), self._contested):
            storage = storage.clone()
        self.found.append(storage)
        self.hooks.append(self.hooks_met)
        return walker.slot, (len(self.found) - 1,)


def _unpack(body: bytes, mappings: bytes) -> Wrapped[Any]:
    carrier, places = pickle.loads(mappings)
    slots = [mapping.storage(offset, nbytes) for mapping, offset, nbytes in places]
    return Wrapped(walker.loads(body, slots), carrier)
