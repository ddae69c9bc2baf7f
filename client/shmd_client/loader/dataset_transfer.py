"""Gives the dataset to workers that are not forked, with one copy of its tensors among them."""

from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from typing import Any, Generic, TypeVar

import torch

from shmd_client.loader import packing
from shmd_client.loader.packing import Description, LoaderPacker, Loky, Placement
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.pickling import shipment
from shmd_client.pickling.by_value import Call
from shmd_client.pickling.placing import Arrangement
from shmd_client.pickling.references import REGISTERED, is_in_dev_shm
from shmd_client.pickling.spans import Region
from shmd_protos.v1 import shmd_pb2 as pb

T = TypeVar("T")


class DatasetTransfer:
    """torch would move every tensor to /dev/shm. Workers map this copy-on-write, as after fork."""

    def __init__(self, carrier: SegmentMapping, loky: Loky = None) -> None:
        self._carrier, self._loky = carrier, loky
        # By the id of the original storage, which its region keeps so that no other takes that id.
        self._copies: dict[int, tuple[SegmentMapping, int, Region]] = {}

    def wrap(self, value: T) -> "Wrapped[T]":
        return Wrapped(value, self._carrier, self)

    def reduce(self, value: object) -> tuple[Any, ...]:
        packer = _DatasetPacker(self._carrier, self._loky)
        # The carrier goes along, and its own ticket is tied to it like the rest.
        carrier = Call(shipment.receive, (packer.shipment.lend(self._carrier),))
        popen = get_spawning_popen()
        if popen and not self._loky and not type(popen).__module__.startswith("multiprocessing."):
            return Wrapped, (value, carrier)  # for a context that may have a pickler of its own
        regions = packer.pack(value).regions()
        self._copy([region for region in regions if _key(region) not in self._copies])
        placement: Placement = {None: []}
        for region in regions:
            mapping, offset, _ = self._copies[_key(region)]
            placement.setdefault(mapping, []).append((offset, region))
        return _unpack, (packer.describe(placement), carrier)

    def _copy(self, regions: list[Region]) -> None:
        if not regions:
            return
        link, arrangement = self._carrier.link, Arrangement(regions)
        spec = pb.Spec(kind="dataset", pool="cpu", nbytes=arrangement.size)
        arrangement.write(writable := segments.allocate(link, spec))
        readonly = segments.redeem(link, writable.segment.id, "", readonly=True)
        for offset, region in arrangement.placed:
            self._copies[_key(region)] = readonly, offset, region


@dataclass
class Wrapped(Generic[T]):
    """A forked worker inherits the value. Only for any other is it pickled, and so copied."""

    value: T
    carrier: SegmentMapping
    transfer: DatasetTransfer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        assert self.transfer
        return self.transfer.reduce(self.value)


class _DatasetPacker(LoaderPacker):
    def storage(self, storage: torch.UntypedStorage) -> Any:
        """What torch shares already goes as with torch's loader."""
        theirs = is_in_dev_shm(storage)
        return REGISTERED[torch.UntypedStorage](storage) if theirs else super().storage(storage)


def _key(region: Region) -> int:
    return id(region.spans[0].owner)


def _unpack(description: Description, carrier: SegmentMapping) -> Wrapped[Any]:
    return Wrapped(packing.assemble(description, bytearray()), carrier)
