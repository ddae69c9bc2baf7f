"""Saves a step. Each rank puts its file in memory, and rank 0 then the metadata.

So a save that has its metadata has had all its parts, and each went to a writer. `save` takes the
ranks through that with a planner of our own, and `StepWriter` lets `dcp.save` do so with any.
"""

import contextlib
import dataclasses
import io
import os
import pickle
import reprlib
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor
from torch.futures import Future

from shmd_client.checkpoints import disk, fitting
from shmd_client.checkpoints.disk import Save
from shmd_client.checkpoints.image import Image
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.ranks import Ranks
from shmd_client.checkpoints.run import Inventory, Run, inventory_of, latest_of_each_step
from shmd_client.memory.arguments import parse_count
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest, ShmdError

# Replicated tensors up to this size are taken from the lowest rank that has them.
_SMALL_BYTES = 64 << 10

# Each item's name, its offsets in its tensor, and its offset and length in its rank's file.
_Places = list[tuple[str, tuple[int, ...] | None, int, int]]
# A rank's plan, and the outline of its state.
_Proposal = tuple[dcp.SavePlan, object]


class _Request(NamedTuple):
    step: int
    persist: bool
    folder: str
    inventory: Inventory


# Rank 0's answer to a request: that rank's part, and the saves that are whole.
_Order = tuple[Part, list[Save]]


class Saver:
    """One rank's side of one save. Its methods are in the order in which they are called."""

    def __init__(self, run: Run, step: int, persist: bool) -> None:
        self.run, self._step, self._persist = run, step, bool(persist)
        self._found: list[Part] = []
        self._order: _Order | None = None
        # If there is one, the writer does not start on this save until it is closed.
        self.delay: contextlib.ExitStack | None = None

    def request(self) -> _Request:
        step = parse_step(self._step)
        self.run.store.queue.check()
        self._found = self.run.look()
        return _Request(step, self._persist, self.run.folder.path, inventory_of(self._found))

    def answer(self, requests: list[_Request]) -> list[_Order]:
        """On rank 0."""
        first = requests[0]
        for rank, request in enumerate(requests):
            if request[:3] != first[:3]:
                raise InvalidRequest(
                    "all ranks must save the same step, with the same `persist`, to one folder: "
                    f"rank 0 has {first[:3]}, and rank {rank} has {request[:3]}"
                )
        part, whole = self.run.begin(first.step, first.persist, [r.inventory for r in requests])
        return [(part._replace(file=disk.file_of(rank)), whole) for rank in range(part.ranks)]

    @torch.no_grad()  # with autograd, getting at a DTensor's shard is slow
    def write(self, order: _Order, items: list[WriteItem], planner: dcp.SavePlanner) -> _Places:
        part, whole = self._order = order
        run, image, places = self.run, Image(), _Places()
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
        image.add_bytes(disk.ending(part.save))
        if part.persist and not disk.is_staged(part):
            raise disk.CheckpointError(
                f"{part.folder} was deleted during the save, or is not the same folder on "
                "every node. With several nodes it must be on a shared file system."
            )
        # The newest stay until this save is whole. A whole one is written before it is dropped.
        staying = self._newest(whole)
        unwanted = [old for old in run.ours_among(self._found) if old.save not in staying]
        run.store.drop(old for old in unwanted if Save.of(old) not in whole)
        run.store.make_room([old for old in unwanted if Save.of(old) in whole])
        run.saves = (run.saves & staying) | {part.save}
        run.store.put(part, image, self.delay)
        return places

    def finish(self, metadata: bytes) -> None:
        """On rank 0, once every rank has written."""
        assert self._order
        part, image = self._order[0]._replace(file=disk.METADATA), Image()
        image.add_bytes(disk.stamped(metadata, Save.of(part)))
        self.run.store.put(part, image, self.delay)

    def trim(self) -> None:
        """Once all ranks know that the save is whole. What is not yet written stays for now."""
        assert self._order
        part, whole = self._order
        staying, before = self._newest([*whole, Save.of(part)]), self._newest(whole)
        ours = self.run.ours_among(old for old in self._found if old.save in before)
        with contextlib.suppress(ShmdError):  # the next save would do it too
            self.run.store.drop_written(old for old in ours if old.save not in staying)

    def undo(self) -> None:
        """Once all ranks know that the save has failed."""
        assert self._order
        part, store = self._order[0], self.run.store
        with contextlib.suppress(ShmdError, OSError):  # the next save would do it too
            self.run.folder.discard(Save.of(part))
            store.drop([own for own in store.own if own.save == part.save])

    def _newest(self, saves: list[Save]) -> set[str]:
        return {save.id for save in latest_of_each_step(saves)[-self.run.history :]}


def save(saver: Saver, state: dict[str, Any], planner: "Planner", ranks: Ranks) -> None:
    def propose() -> tuple[_Proposal | None, _Request]:
        return planner.propose(state, ranks.rank), saver.request()

    def answer(sent: list[Any]) -> list[tuple[list[WriteItem] | None, _Order]]:
        proposals, requests = map(list, zip(*sent, strict=True))
        return list(zip(planner.share_out(proposals), saver.answer(requests), strict=True))

    def finish(places: list[_Places]) -> list[None]:
        saver.finish(planner.pickled_metadata(places))
        return [None] * ranks.size

    # The writer waits until the end, so that it takes no core from the rest of the save.
    with contextlib.ExitStack() as saver.delay:
        saver.delay.callback(setattr, planner, "state_dict", {})  # it must not hold the tensors
        items, order = ranks.coordinate(propose, answer)
        planner.items = planner.items if items is None else items
        ranks.coordinate(lambda: saver.write(order, planner.items, planner), finish, saver.undo)
        saver.trim()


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

    def propose(self, state: dict[str, Any], rank: int) -> _Proposal | None:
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

    def pickled_metadata(self, places: list[_Places]) -> bytes:
        if places != self._pickled[0]:
            self._pickled = places, _pickle(self.metadata, places)
        return self._pickled[1]


class StepWriter(dcp.StorageWriter):
    """A Saver, for `dcp.save`. `dcp.async_save` calls it from another thread."""

    def __init__(self, saver: Saver) -> None:
        self._saver, self._lock = saver, saver.run.lock

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            raise InvalidRequest("a writer has its folder and its step: leave checkpoint_id out")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidRequest("ranks must agree on a step, so use_collectives cannot be False")

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        with self._lock.held():
            return dataclasses.replace(plan, storage_data=self._saver.request())

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        with self._lock.held():
            orders = self._saver.answer([plan.storage_data for plan in plans])
        return [dataclasses.replace(p, storage_data=o) for p, o in zip(plans, orders, strict=True)]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        with self._lock.held():
            places = self._saver.write(plan.storage_data, plan.items, planner)
        # One result for the whole file. One for each item would take longer to send than to save.
        result: Future[list[WriteResult]] = Future()
        result.set_result([WriteResult(MetadataIndex(""), sum(p[3] for p in places), places)])
        return result

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        with self._lock.held():
            self._saver.finish(_pickle(metadata, [result.storage_data for (result,) in results]))


def parse_step(step: object) -> int:
    return parse_count(step, "a step", 0, 2**63 - 1)


def _pickle(metadata: dcp.Metadata, places: list[_Places]) -> bytes:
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
