"""dcp's StorageReader. It takes each file from this node's memory, from disk, or from a peer."""

import contextlib
import io
import os
import zipfile
from collections import defaultdict
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor
from torch.futures import Future

from shmd_client.checkpoints import disk, image
from shmd_client.checkpoints.fitting import Fit
from shmd_client.checkpoints.source import OpenStep, Source, as_damage
from shmd_client.memory import copying
from shmd_protos.errors import InvalidRequest


class StepReader(dcp.StorageReader):
    """It checks all that a rank is to read as it plans, so that damage stops every rank in time."""

    def __init__(self, step: OpenStep) -> None:
        self._step, self._ranks, self.path = step, step.ranks, step.path
        self.metadata = step.metadata[step.ranks.rank % len(step.metadata)]
        self._source: Source | None = None
        # Whether values other than tensors are known to be in the format of `torch.save`.
        self._strict = False

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            raise InvalidRequest("a reader has its folder and its step: leave checkpoint_id out")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def load(self, state: dict[str, Any]) -> None:
        """As `dcp.load`, but no plan goes to rank 0 and back, since that would change none."""
        ranks, planner, self._strict = self._ranks, Planner(), True

        def prepare() -> tuple[Fit, dcp.LoadPlan]:
            fit = Fit(state, self.metadata, ranks.rank, ranks.size, self.path)
            planner.set_up_planner(fit.leaves, self.metadata)
            return fit, self.prepare_local_plan(planner.create_local_plan())

        try:
            fit, plan = ranks.each(prepare)
            ranks.each(lambda: self.read_data(plan, planner))
        finally:
            self._source = None
        ranks.each(fit.apply)

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        places = [self._place_of(item) for item in plan.items]
        source = self._step.open({place.relative_path for place in places})
        for item, place in zip(plan.items, places, strict=True):
            if not (source.in_memory(place.relative_path) or self._is_sent(source, place)):
                with as_damage(self.path, place.relative_path):
                    self._check(item, place, source.item(place))
        self._source = source
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    @torch.no_grad()
    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        source, self._source = self._source, None
        assert source
        local, remote = [], defaultdict(list)
        # Other values first: if one cannot be unpickled, no tensor has been changed yet.
        for item in sorted(plan.items, key=lambda item: item.type != LoadItemType.BYTE_IO):
            if self._is_sent(source, self._place_of(item)):
                remote[item.storage_index].append(item)
            else:
                local.append(item)
        if self._step.needs_sending:
            self._ranks.each(lambda: self._read_local(source, local, planner))
            self._exchange(source, remote, planner)
        else:
            self._read_local(source, local, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _place_of(self, item: ReadItem) -> Any:
        if (place := self.metadata.storage_data.get(item.storage_index)) is None:
            raise disk.damaged(self.path, f'no file has "{item.storage_index.fqn}"')
        return place

    def _is_sent(self, source: Source, place: Any) -> bool:
        name = place.relative_path
        elsewhere = self._step.holder_of(name) is not None and not source.in_memory(name)
        return self._step.needs_sending and elsewhere

    def _shape_of(self, item: ReadItem) -> tuple[torch.dtype, torch.Size]:
        """Of the saved chunk."""
        index = item.storage_index
        saved = self.metadata.state_dict_metadata[index.fqn]
        assert isinstance(saved, dcp.TensorStorageMetadata) and index.index is not None
        return saved.properties.dtype, saved.chunks[index.index].sizes

    def _check(self, item: ReadItem, place: Any, content: memoryview) -> None:
        """torch does not look at an archive's checksums."""
        if getattr(place, "transform_descriptors", None):
            raise disk.CheckpointError(f"{self.path} is compressed: read it with dcp.load")
        is_tensor = item.type != LoadItemType.BYTE_IO
        # A planner of the user's may store other values in any way.
        if not (is_tensor or self._strict or bytes(content[:2]) == b"PK"):
            return
        with zipfile.ZipFile(image.Window(content)) as records:
            # There are none after torch.serialization.set_crc32_options(False).
            if any(record.CRC for record in records.infolist()) and records.testzip():
                why = f'"{item.storage_index.fqn}" in {place.relative_path} fails its checksum'
                raise disk.damaged(self.path, why)
        window: Any = image.Window(content)
        if is_tensor:
            saved: Any = self.metadata.state_dict_metadata[item.storage_index.fqn]
            # torch checks a sparse tensor's indices, for which it must read them.
            device = "meta" if saved.properties.layout == torch.strided else "cpu"
            if torch.load(window, device, weights_only=True).shape != self._shape_of(item)[1]:
                raise ValueError(f'"{item.storage_index.fqn}" has another shape')
        elif self._strict:
            # A class that this program lacks is no damage, and has its own error later.
            with contextlib.suppress(ImportError, AttributeError):
                torch.load(window, "cpu", weights_only=False)

    def _read_local(self, source: Source, items: list[ReadItem], planner: dcp.LoadPlanner) -> None:
        # A planner of the user's may hand out one buffer again and again.
        in_place = type(planner) in (Planner, dcp.DefaultLoadPlanner)
        moves, targets = [], []
        for item in items:
            place = self._place_of(item)
            values = None if item.type == LoadItemType.BYTE_IO else source.values(place)
            if values is None:
                _load(item, source.item(place), planner)
                continue
            (mapping, offset), (dtype, shape) = values, self._shape_of(item)
            target = planner.resolve_tensor(item).detach()
            same = (target.dtype, target.shape) == (dtype, shape) and image.is_dense(target)
            if same and in_place and image.is_plain_memory(target):
                moves.append((target.data_ptr(), mapping.address + offset, target.nbytes))
                targets.append(target)
            elif shape.numel():
                _copy(item, image.tensor_at(mapping, offset, dtype, shape), target, planner)
        copying.copy(moves)
        for target in targets:
            if not target.is_inference():
                torch.autograd.graph.increment_version(target)

    def _exchange(
        self, source: Source, wanted: dict[Any, list[ReadItem]], planner: dcp.LoadPlanner
    ) -> None:
        """For what is only in another node's memory. It goes an item at a time, to all ranks."""
        ranks, failures = self._ranks, []
        indexes: list[MetadataIndex] = ranks.coordinate(
            lambda: list(wanted), lambda asked: [list(set().union(*asked))] * ranks.size
        )
        for index in indexes:
            place = self.metadata.storage_data[index]
            holder = self._step.holder_of(place.relative_path) or 0
            content = ranks.one(lambda: bytes(source.item(place)), holder)  # noqa: B023
            try:
                for item in wanted.get(index, ()):
                    _load(item, memoryview(content), planner)
            except Exception as error:  # the others expect this rank at the next item
                failures.append(error)
        if failures:
            raise failures[0]


class Planner(dcp.DefaultLoadPlanner):
    """For a flat state. It works out this rank's shard once for all DTensors that are alike."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False)

    @torch.no_grad()
    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata
        items, others = [], {}
        chunks: dict[object, list[dcp.ChunkStorageMetadata]] = {}
        for name, value in self.state_dict.items():
            if type(value) is not DTensor or type(value.to_local()) is not torch.Tensor:
                others[name] = value
            elif value.device_mesh.get_coordinate() is not None:
                kind = value.shape, value.placements, id(value.device_mesh)
                if kind not in chunks:
                    chunks[kind] = value.__create_chunk_list__()
                saved: Any = self.metadata.state_dict_metadata[name]
                items += create_read_items_for_chunk_list(name, saved, chunks[kind])
        return dcp.LoadPlan(items + create_default_local_load_plan(others, self.metadata).items)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.original_state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=False)


def _load(item: ReadItem, content: memoryview, planner: dcp.LoadPlanner) -> None:
    if item.type == LoadItemType.BYTE_IO:
        planner.load_bytes(item, io.BytesIO(content))
    else:
        saved = torch.load(image.Window(content), "cpu", weights_only=True)  # type: ignore[arg-type]
        # dcp detaches the target, but a sparse tensor does not see a copy into its detached twin.
        _copy(item, saved, planner.resolve_tensor(item), planner)


def _copy(
    item: ReadItem, saved: torch.Tensor, target: torch.Tensor, planner: dcp.LoadPlanner
) -> None:
    for dimension, (start, length) in enumerate(
        zip(item.storage_offsets, item.lengths, strict=True)
    ):
        if length < saved.size(dimension):
            saved = saved.narrow(dimension, start, length)
    if saved.shape != target.shape:
        shapes = f"{list(saved.shape)} into {list(target.shape)}"
        raise InvalidRequest(f'cannot load "{item.storage_index.fqn}" of shape {shapes}')
    target.copy_(saved)
    planner.commit_tensor(item, target)
