"""dcp's StorageReader. It takes each file from this node's memory, from disk, or from a peer."""

import contextlib
import io
import os
import zipfile
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor
from torch.futures import Future

from shmd_client.checkpoints import arrays, disk, image, outline
from shmd_client.checkpoints.fitting import Fit
from shmd_client.checkpoints.outline import Unfit
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.ranks import Ranks
from shmd_client.checkpoints.run import Run
from shmd_client.checkpoints.source import Source, Vanished, as_damage, parse
from shmd_client.checkpoints.survey import Placement
from shmd_client.memory import copying
from shmd_client.objects.progress import Progress
from shmd_client.pickling import spans
from shmd_protos.errors import InvalidRequest, Mismatch

_MAX_GPUS = 32


class StepReader(dcp.StorageReader):
    """It checks all that a rank is to read as it plans, so that damage stops every rank in time."""

    def __init__(self, run: Run, placement: Placement, found: list[Part], ranks: Ranks) -> None:
        """Collective. `found` is what this node had in memory."""
        self._run, self._placement, self._ranks = run, placement, ranks
        self._parts = [part for part in found if disk.Save.of(part) == placement.save]
        self.path = run.folder.step(placement.save.step)
        holder = placement.holders.get(disk.METADATA, 0)
        contents = ranks.one(lambda: self._source_of({disk.METADATA}).metadata(), holder)
        # More than one if `dcp.save` wrote the step with `use_collectives=False`.
        self.metadata_files = len(contents)
        self.metadata = parse(contents[ranks.rank % len(contents)], self.path)
        self._source: Source | None = None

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
        """Collective. No rank changes anything until all have checked what they will read."""
        ranks, plans = self._ranks, dict[int, tuple[list[ReadItem], Planner]]()
        ending = contextlib.ExitStack()

        def prepare() -> tuple[Fit, list[ReadItem]]:
            if (count := self.metadata_files) not in (1, ranks.size):
                raise Unfit(
                    f"{count} ranks saved it with use_collectives=False, so it takes {count}"
                )
            fit = Fit(state, self.metadata, ranks.rank, ranks.size, self.path)
            ending.callback(fit.close)
            items = list(map(self._whole, fit.pickles))
            for targets in fit.targets:
                (planner := Planner()).set_up_planner(targets, self.metadata)
                ending.callback(planner.state_dict.clear)  # torch 2.6 leaves it in a cycle
                plans[id(targets)] = planner.create_local_plan().items, planner
                items += plans[id(targets)][0]
            self._open(items, True)
            return fit, items

        def read(targets: dict[str, Any]) -> None:
            self._read(*plans[id(targets)])

        try:
            fit, items = ranks.each(prepare)
            self._exchange(items)
            ranks.each(lambda: fit.build(read, self._unpickle))
            ranks.each(lambda: fit.apply(read))
        except Unfit as why:
            text = f"{self.path} does not fit this state: {why}. Nothing was loaded."
            raise Mismatch(text) from None
        finally:
            ending.close()
            self._source = None

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        with Progress(self.path, "loading") as self._run.progress:
            self._open(plan.items, False)
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        try:
            # Other values first: if one cannot be unpickled, no tensor has been changed yet.
            items = sorted(plan.items, key=lambda item: item.type != LoadItemType.BYTE_IO)
            with Progress(self.path, "loading") as self._run.progress:
                self._exchange(plan.items)
                self._read(items, planner)
        finally:
            self._source = None
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _source_of(self, names: set[str]) -> Source:
        return Source(self._run, self._placement.save, (p for p in self._parts if p.file in names))

    def _open(self, items: list[ReadItem], all_are_archives: bool) -> None:
        """A planner of the user's may store values other than tensors in any way."""
        places = list(map(self._place_of, items))
        # It may have to send these.
        held = {name for name, rank in self._placement.holders.items() if rank == self._ranks.rank}
        source = self._source_of(held | {place.relative_path for place in places})
        if not all(map(source.in_memory, held)):
            raise Vanished(f"{self.path} was dropped from memory while it was read")
        stored = [
            (item, place)
            for item, place in zip(items, places, strict=True)
            if not (source.in_memory(place.relative_path) or self._is_sent(source, place))
        ]
        source.check_large([place for _, place in stored])
        for item, place in stored:
            with as_damage(self.path, place.relative_path):
                self._check(item, place, source, all_are_archives)
        self._source = source

    def _whole(self, name: str) -> ReadItem:
        """For a value that is unpickled, which a sparse or quantised tensor is too."""
        chunks = getattr(self.metadata.state_dict_metadata[name], "chunks", None)
        index, none = MetadataIndex(name, chunks[0].offsets if chunks else None), torch.Size()
        return ReadItem(LoadItemType.BYTE_IO, index, none, index, none, none)

    def _unpickle(self, name: str) -> Any:
        assert self._source
        window: Any = image.Window(self._source.item(self._place_of(self._whole(name))))
        absent = {f"cuda:{index}": "cpu" for index in range(torch.cuda.device_count(), _MAX_GPUS)}
        return torch.load(window, absent, weights_only=False)

    def _place_of(self, item: ReadItem) -> Any:
        if (place := self.metadata.storage_data.get(item.storage_index)) is None:
            raise disk.damaged(self.path, f'no file has "{item.storage_index.fqn}"')
        return place

    def _is_sent(self, source: Source, place: Any) -> bool:
        name = place.relative_path
        elsewhere = name in self._placement.holders and not source.in_memory(name)
        return self._placement.needs_sending and elsewhere

    def _shape_of(self, item: ReadItem) -> tuple[torch.dtype, torch.Size]:
        """Of the saved chunk."""
        index = item.storage_index
        saved = self.metadata.state_dict_metadata[index.fqn]
        assert isinstance(saved, dcp.TensorStorageMetadata) and index.index is not None
        return saved.properties.dtype, saved.chunks[index.index].sizes

    def _check(self, item: ReadItem, place: Any, source: Source, all_are_archives: bool) -> None:
        """torch does not look at an archive's checksums."""
        if getattr(place, "transform_descriptors", None):
            raise disk.CheckpointError(f"{self.path} is compressed: read it with dcp.load")
        content, is_tensor = source.item(place), item.type != LoadItemType.BYTE_IO
        is_archive = is_tensor or all_are_archives or bytes(content[:2]) == b"PK"
        if source.is_checked(place.relative_path) or not is_archive:
            return
        with zipfile.ZipFile(image.Window(content)) as records:
            # There are none after torch.serialization.set_crc32_options(False).
            summed = any(record.CRC for record in records.infolist())
            # torch reads nothing from a record that is marked as a folder.
            hidden = any(record.external_attr & 0x10 for record in records.infolist())
            if hidden or (summed and records.testzip()):
                why = f'"{item.storage_index.fqn}" in {place.relative_path} fails its checksum'
                raise disk.damaged(self.path, why)
        window: Any = image.Window(content)
        if is_tensor:
            saved: Any = self.metadata.state_dict_metadata[item.storage_index.fqn]
            # torch has no quantised tensors on the meta device, and checks a sparse one's indices.
            device = "meta" if outline.is_dense(saved) else "cpu"
            if torch.load(window, device, weights_only=True).shape != self._shape_of(item)[1]:
                raise ValueError(f'"{item.storage_index.fqn}" has another shape')
        elif all_are_archives:
            # A class that this program lacks is no damage, and has its own error later.
            with contextlib.suppress(ImportError, AttributeError):
                torch.load(window, "cpu", weights_only=False)

    @torch.no_grad()
    def _read(self, items: list[ReadItem], planner: dcp.LoadPlanner) -> None:
        assert self._source
        # A planner of the user's may hand out one buffer again and again.
        in_place = type(planner) in (Planner, dcp.DefaultLoadPlanner)
        moves, held = [], []
        for item in items:
            place = self._place_of(item)
            whole = item.type == LoadItemType.BYTE_IO or self._is_sent(self._source, place)
            values = None if whole else self._source.values(place)
            if values is None:
                _load(item, self._source.item(place), planner)
                continue
            (dtype, shape), source = self._shape_of(item), spans.of_buffer(values)
            if len(source) != shape.numel() * dtype.itemsize:
                raise disk.damaged(self.path, f'"{item.storage_index.fqn}" has another size')
            target = planner.resolve_tensor(item).detach()
            same = (target.dtype, target.shape) == (dtype, shape) and arrays.is_dense(target)
            if same and in_place and target.is_cpu and arrays.is_plain_memory(target):
                moves.append((target.data_ptr(), source.start, len(source)))
                held.append((target, values))
            else:
                _copy(item, image.tensor_at(source.host_bytes(), 0, dtype, shape), target, planner)
        copying.copy(moves, self._run.progress.copying(sum(move[2] for move in moves)))
        for target, _ in held:
            if not target.is_inference():
                torch.autograd.graph.increment_version(target)

    def _exchange(self, items: list[ReadItem]) -> None:
        """Collective. What only another node has goes an item at a time, to all ranks."""
        ranks, source = self._ranks, self._source
        assert source
        if not self._placement.needs_sending:
            return
        wanted = {
            item.storage_index for item in items if self._is_sent(source, self._place_of(item))
        }
        indexes: list[MetadataIndex] = ranks.coordinate(
            lambda: wanted, lambda asked: [list(set().union(*asked))] * ranks.size
        )
        for index in indexes:
            place = self.metadata.storage_data[index]
            holder = self._placement.holders[place.relative_path]
            content = ranks.one(lambda: bytes(source.item(place)), holder)  # noqa: B023
            if index in wanted:
                source.received[place.relative_path, place.offset] = content


class Planner(dcp.DefaultLoadPlanner):
    """For a flat state. It works out this rank's shard once for all DTensors that are alike."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False)

    @torch.no_grad()
    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata
        items, others = [], {}
        shards: dict[object, list[dcp.ChunkStorageMetadata]] = {}
        for name, value in self.state_dict.items():
            if arrays.is_dense(value):
                chunks = [dcp.ChunkStorageMetadata(torch.Size([0] * value.dim()), value.shape)]
            elif type(value) is not DTensor or type(value.to_local()) is not torch.Tensor:
                others[name] = value
                continue
            elif value.device_mesh.get_coordinate() is None:
                continue
            elif (kind := (value.shape, value.placements, id(value.device_mesh))) in shards:
                chunks = shards[kind]
            else:
                chunks = shards[kind] = value.__create_chunk_list__()
            saved: Any = self.metadata.state_dict_metadata[name]
            found = create_read_items_for_chunk_list(name, saved, chunks)
            if sum(item.lengths.numel() for item in found) != sum(c.sizes.numel() for c in chunks):
                raise Unfit(f'"{name}" differed between ranks, so cannot be sharded in another way')
            items += found
        return dcp.LoadPlan(items + create_default_local_load_plan(others, self.metadata).items)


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
    if type(planner) is Planner and arrays.is_dense(target) and 0 in target.stride():
        # It was saved expanded, and is so again.
        first = tuple(slice(None if stride else 1) for stride in target.stride())
        target, saved = target[first], saved[first]
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(saved)
    planner.commit_tensor(item, target)
