"""Turns a state into this rank's file, and on rank 0 into the metadata."""

import dataclasses
import io
import pickle
import reprlib
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import WriteItem, WriteItemType
from torch.distributed.tensor import DTensor

from shmd_client.checkpoints import disk, fitting
from shmd_client.checkpoints.image import Image
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest

# Replicated tensors up to this size are taken from the lowest rank that has them.
_SMALL_BYTES = 64 << 10

# Each item's name, its offsets in its tensor, and its offset and length in its rank's file.
_Places = list[tuple[str, tuple[int, ...] | None, int, int]]
# A rank's plan, and the outline of its state.
_Proposal = tuple[dcp.SavePlan, object]


class Planner(dcp.DefaultSavePlanner):
    """While a state keeps its shape, ranks exchange no plans and reuse what they worked out.

    dcp's own cache is one for the whole process, and misses a change of dtype.
    """

    def __init__(self) -> None:
        super().__init__()
        self._shape: object = None
        # What this rank is to write.
        self.items: list[WriteItem] = []
        # Only rank 0 has these: each rank's last proposal, and the metadata's places and pickle.
        self._proposals: dict[int, _Proposal] = {}
        self._pickled: tuple[list[_Places], bytes] = [], b""

    def propose(self, state: dict[str, Any], rank: int, ranks: int) -> _Proposal | None:
        """None if it would be the same as the last time."""
        check_state(state)
        state = fitting.resolved(state)
        outline = fitting.outline_of(state)
        self.set_up_planner(state, None, rank == 0)
        shape = outline, [(name, _shape_of(value)) for name, value in self.state_dict.items()]
        if shape == self._shape:
            return None
        self._shape = shape
        return self.create_local_plan(), outline

    def share_out(self, proposals: list[_Proposal | None]) -> list[list[WriteItem] | None]:
        """Each rank's items, or None if they stay the same."""
        if not any(proposals):
            return [None] * len(proposals)
        self._proposals |= {rank: new for rank, new in enumerate(proposals) if new}
        taken: set[MetadataIndex] = set()
        plans = []
        for plan, _ in self._proposals.values():
            # dcp shares out what is replicated by size. It would take half of a loader's state from
            # one rank and half from another, and BatchNorm's from a rank that DDP overwrites.
            items = [item for item in plan.items if item.index not in taken]
            taken |= {i.index for i in items if (i.tensor_storage_size() or 0) <= _SMALL_BYTES}
            plans.append(dataclasses.replace(plan, items=items))
        plans, self.metadata = self.create_global_plan(plans)
        fitting.store_outlines(self.metadata, [outline for _, outline in self._proposals.values()])
        self._pickled = [], b""
        return [plan.items for plan in plans]

    def image(self, share: list[WriteItem] | None) -> tuple[Image, _Places]:
        self.items = self.items if share is None else share
        return image_of(self.items, self)

    def release(self) -> None:
        """Let go of the state's tensors."""
        self.state_dict = {}

    def pickled_metadata(self, places: list[_Places]) -> bytes:
        if places != self._pickled[0]:
            self._pickled = places, pickled(self.metadata, places)
        return self._pickled[1]


@torch.no_grad()  # with autograd, getting at a DTensor's shard is slow
def image_of(items: list[WriteItem], planner: dcp.SavePlanner) -> tuple[Image, _Places]:
    image, places = Image(), _Places()
    # Tensors first, so that their places do not move with the size of what is pickled.
    for item in sorted(items, key=lambda item: item.type == WriteItemType.BYTE_IO):
        data = planner.resolve_data(item)
        if isinstance(data, io.BytesIO):
            span = image.add_bytes(data.getvalue())
        elif data.is_meta:
            raise InvalidRequest(f'"{item.index.fqn}" is on the meta device, and has no values')
        elif _is_the_states_own(data, item, planner):
            span = image.add_tensor(data)
        else:
            # The image reads its tensors only at the end, and a planner may have put the next
            # one in the same buffer by then.
            span = image.add_tensor(data.detach().to("cpu", copy=True))
        offsets = item.index.offset
        places.append((item.index.fqn, None if offsets is None else tuple(offsets), *span))
    return image, places


def pickled(metadata: dcp.Metadata, places: list[_Places]) -> bytes:
    metadata.storage_data = {
        MetadataIndex(name, offsets): torch_private.StorageInfo(file, offset, length)
        for file, items in zip(map(disk.file_of, range(len(places))), places, strict=True)
        for name, offsets, offset, length in items
    }
    metadata.storage_meta, metadata.version = StorageMeta(), "1.0.0"  # of dcp's format
    return pickle.dumps(metadata)


def check_state(state: object) -> None:
    if not isinstance(state, dict):
        raise InvalidRequest(
            f'a state is a dict, such as {{"model": model}}, not {reprlib.repr(state)}'
        )


def _is_the_states_own(data: torch.Tensor, item: WriteItem, planner: Any) -> bool:
    """Whether a planner has resolved an item to the memory that the state has it in."""
    if type(planner) in (Planner, dcp.DefaultSavePlanner):
        return True
    try:
        own = dcp.DefaultSavePlanner.lookup_object(planner, item.index)
        return bool(own.untyped_storage() is data.untyped_storage())
    except Exception:  # the planner has its state elsewhere, or it is no dense tensor
        return False


def _shape_of(value: object) -> object:
    """All that its plan depends on. For a kind that we do not know, it equals nothing else."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        assert isinstance(value, torch.Tensor)
        return value.shape, value.dtype, value.layout
    if type(value) is DTensor:
        return value.shape, value.dtype, value.placements, value.device_mesh
    sharded = isinstance(value, torch.Tensor) or hasattr(value, "__create_write_items__")
    return object() if sharded else None
