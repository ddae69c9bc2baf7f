"""dcp's StorageWriter over shared memory, and a planner that repeats no work from save to save."""

import dataclasses
import io
import os
import pickle
import reprlib
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor
from torch.futures import Future

from shmd_client.checkpoints import catalog, disk, fitting, parts
from shmd_client.checkpoints.catalog import Inventory
from shmd_client.checkpoints.disk import Folder, Save
from shmd_client.checkpoints.image import Image
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.store import Store
from shmd_client.memory.arguments import parse_count
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest

MAX_STEP = 2**63 - 1
# Replicated tensors up to this size are taken from the lowest rank that has them.
_SMALL_BYTES = 64 << 10
# The version of dcp's format that we write.
_DCP_VERSION = "1.0.0"

# An item's name and offsets in its tensor, and its offset and length in its rank's file.
_Place = tuple[str, tuple[int, ...] | None, int, int]


class Run:
    """What one rank remembers about a folder from one call to the next."""

    def __init__(self, folder: Folder, store: Store, history: int) -> None:
        self.folder, self.store, self.history = folder, store, history
        self.lock = threading.RLock()
        self.planner = Planner()
        # Those in memory that this job made. Each rank drops its own parts of these.
        self.saves: set[str] = set()
        # The rest is the coordinator's: the greatest id so far, the run of the last save that was
        # to persist, and the last metadata with its pickle.
        self.newest: str | None = None
        self.owed = ""
        self.pickled: tuple[object, object, bytes] = None, None, b""

    def parts(self) -> dict[Part, bool]:
        """On this node."""
        found = self.store.find(self.folder.path)
        # A daemon that was replaced has forgotten these. They count once they are on disk.
        self.store.wait([part for part in self.store.own if part not in found])
        return {part: guarded for part, guarded in found.items() if part.run}

    def ours_to_drop(self, found: Iterable[Part]) -> list[Part]:
        """This rank's parts, and any that earlier jobs left on its node."""
        return sorted({*self.store.own, *(part for part in found if part.save not in self.saves)})

    def resume(self, found: dict[Part, bool]) -> None:
        self.store.adopt({part: found[part] for part in self.ours_to_drop(found) if part in found})


def inventory_of(found: Iterable[Part]) -> Inventory:
    inventory = defaultdict(set)
    for part in found:
        inventory[part.run, Save.of(part)].add(part.file)
    return dict(inventory)


class _Request(NamedTuple):
    step: int
    persist: bool
    folder: str
    inventory: Inventory


class _Order(NamedTuple):
    """The coordinator's answer to each rank."""

    part: Part
    # The saves that stay in memory until this one is whole, oldest first.
    staying: list[Save]
    # The saves that are whole, and so must be written before they are dropped.
    whole: set[str]


class StepWriter(dcp.StorageWriter):
    """Each rank puts its file in memory, and the coordinator then the metadata.

    So a save that has its metadata has had all its parts, and each went to a writer.
    """

    def __init__(self, run: Run, step: int, persist: bool) -> None:
        self._run, self._step, self._persist = run, step, persist
        self._found: dict[Part, bool] = {}
        self._order: _Order | None = None
        self._planner: dcp.SavePlanner | None = None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            raise InvalidRequest("a writer has its folder and its step: leave checkpoint_id out")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._order = None
        if not kwargs.get("use_collectives", True):
            raise InvalidRequest("ranks must agree on a step, so use_collectives cannot be False")

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        run, step = self._run, parse_count(self._step, "a step", 0, MAX_STEP)
        with run.lock:
            run.store.check()
            self._found = run.parts()
            run.resume(self._found)
        request = _Request(step, self._persist, run.folder.path, inventory_of(self._found))
        return dataclasses.replace(plan, storage_data=request)

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        run, folder = self._run, self._run.folder
        requests: list[_Request] = [plan.storage_data for plan in plans]
        for rank, request in enumerate(requests):
            if request[:3] != requests[0][:3]:
                raise InvalidRequest(
                    "all ranks must save the same step, with the same `persist`, to one folder: "
                    f"rank 0 has {requests[0][:3]}, and rank {rank} has {request[:3]}"
                )
        with run.lock, disk.explained(f"save checkpoints in {folder.path}"):
            identity, staged = folder.run() or folder.start_run(), folder.staged()
            inventories = [request.inventory for request in requests]
            whole = catalog.in_progress(folder, identity, inventories, staged)
            for save in staged.keys() - whole.keys():
                folder.discard(save)  # a rank died in the middle of it, or a node was lost
            if run.newest is None:
                folder.sweep()
                for save in staged:
                    folder.commit(save)
                run.newest = max((save.id for save in folder.committed()), default="")
            run.newest = parts.new_save(after=max([run.newest, *(save.id for save in whole)]))
            save = Save(run.newest, requests[0].step, len(plans))
            if self._persist:
                folder.stage(save)
                run.owed = identity
        staying = catalog.latest_of_each_step(list(whole))[-run.history :]
        part = Part(save.id, folder.path, "", self._persist, identity, save.step, save.ranks)
        self._order = order = _Order(part, staying, {save.id for save in whole})
        files = (dataclasses.replace(part, file=disk.file_of(rank)) for rank in range(len(plans)))
        return [
            dataclasses.replace(plan, storage_data=order._replace(part=file))
            for plan, file in zip(plans, files, strict=True)
        ]

    @torch.no_grad()  # with autograd, getting at a DTensor's shard is slow
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        self._order, self._planner = plan.storage_data, planner
        run, (part, staying, whole) = self._run, plan.storage_data
        image = Image()
        places: list[_Place] = []
        # Tensors first, so that their places do not move with the size of what is pickled.
        for item in sorted(plan.items, key=lambda item: item.type == WriteItemType.BYTE_IO):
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
        with run.lock:
            if part.persist and not os.path.isdir(disk.staging_of(part)):
                raise disk.CheckpointError(
                    f"{part.folder} was deleted during the save, or is not the same folder on "
                    "every node. With several nodes it must be on a shared file system."
                )
            kept = {save.id for save in staying}
            unwanted = [old for old in run.ours_to_drop(self._found) if old.save not in kept]
            run.store.drop(old for old in unwanted if old.save not in whole)
            run.store.make_room([old for old in unwanted if old.save in whole])
            run.saves = (run.saves & kept) | {part.save}
            self._put(part, image)
        # One result for the whole file. One for each item would take longer to send than to save.
        result: Future[list[WriteResult]] = Future()
        result.set_result([WriteResult(MetadataIndex(part.file), image.nbytes, places)])
        return result

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        assert self._order
        run, part = self._run, dataclasses.replace(self._order.part, file=disk.METADATA)
        if isinstance(self._planner, Planner):
            metadata = self._planner.metadata
        places = {result.index.fqn: result.storage_data for (result,) in results}
        with run.lock:
            # Only our own planner is known to make new metadata when anything changes.
            same = isinstance(self._planner, Planner) and run.pickled[0] is metadata
            if not (same and run.pickled[1] == places):
                metadata.storage_data = {
                    MetadataIndex(name, offsets): torch_private.StorageInfo(file, offset, length)
                    for file, items in places.items()
                    for name, offsets, offset, length in items
                }
                metadata.storage_meta, metadata.version = StorageMeta(), _DCP_VERSION
                run.pickled = metadata, places, pickle.dumps(metadata)
            image = Image()
            image.add_bytes(disk.stamped(run.pickled[2], Save.of(part)))
            self._put(part, image)

    def trim(self) -> None:
        """Once all ranks know that the save is whole. What is not yet written stays for now."""
        assert self._order
        run, saves = self._run, [*self._order.staying, Save.of(self._order.part)]
        kept = {save.id for save in catalog.latest_of_each_step(saves)[-run.history :]}
        found = [part for part in self._found if Save.of(part) in saves]
        with run.lock:
            old = [part for part in run.ours_to_drop(found) if part.save not in kept]
            run.store.drop_written(old)

    def undo(self) -> None:
        """Once all ranks know that the save has failed."""
        if self._order:
            run, part = self._run, self._order.part
            with run.lock:
                run.folder.discard(Save.of(part))
                run.store.drop(own for own in run.store.own if own.save == part.save)

    def _put(self, part: Part, image: Image) -> None:
        part = self._run.store.put(part, image, f"Step {part.step} of {part.folder}")
        if part.persist:
            if isinstance(self._planner, Planner):
                self._run.store.hold_writer(True)  # until the end of `Checkpoints.save`
            self._run.store.submit(part)


class Planner(dcp.DefaultSavePlanner):
    """While a state keeps its shape, ranks exchange empty plans and reuse what they worked out.

    dcp's own cache is one for the whole process, and misses a change of dtype.
    """

    def __init__(self) -> None:
        super().__init__()
        # It is read here rather than by `dcp.save`, so that one rank's error reaches them all.
        self.state: Any = None
        self._shape: object = None
        self._plans: list[dcp.SavePlan] = []
        self._items: list[WriteItem] = []

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        check_state(self.state)
        state = fitting.resolved(self.state)
        self._outline = fitting.outline_of(state)
        super().set_up_planner(state, storage_meta, is_coordinator)

    def release(self) -> None:
        self.state, self.state_dict = None, {}

    def create_local_plan(self) -> dcp.SavePlan:
        shape = self._outline, [(name, _shape_of(value)) for name, value in self.state_dict.items()]
        if shape == self._shape:
            return dcp.SavePlan([])
        self._shape, plan = shape, super().create_local_plan()
        return dataclasses.replace(plan, planner_data=(plan.planner_data, self._outline))

    def create_global_plan(
        self, all_plans: list[dcp.SavePlan]
    ) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        """The metadata that it returns is empty, since dcp sends that to every rank."""
        if all(plan.planner_data is None for plan in all_plans):
            return all_plans, dcp.Metadata({})
        self._plans = [
            self._plans[rank] if plan.planner_data is None else plan
            for rank, plan in enumerate(all_plans)
        ]
        taken: set[MetadataIndex] = set()
        local = []
        for plan, latest in zip(self._plans, all_plans, strict=True):
            # dcp shares out what is replicated by size. It would take half of a loader's state from
            # one rank and half from another, and BatchNorm's from a rank that DDP overwrites.
            items = [item for item in plan.items if item.index not in taken]
            taken |= {i.index for i in items if (i.tensor_storage_size() or 0) <= _SMALL_BYTES}
            local.append(dcp.SavePlan(items, latest.storage_data, plan.planner_data[0]))
        plans, self.metadata = super().create_global_plan(local)
        fitting.store_outlines(self.metadata, [plan.planner_data[1] for plan in self._plans])
        return [dataclasses.replace(plan, planner_data="new") for plan in plans], dcp.Metadata({})

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        if new_plan.planner_data is not None:
            self._items = new_plan.items
        return dataclasses.replace(new_plan, items=self._items)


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
