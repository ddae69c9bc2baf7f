"""Turns a state into this rank's file, and on rank 0 into the metadata.

Ranks compare checksums of what they have under one key. What they agree on is stored once. The
lowest rank's value gets the key itself, and any other gets `<key>@<rank>`.
"""

import functools
import io
import math
import pickle
import reprlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

from shmd_client.checkpoints import arrays, disk, outline
from shmd_client.checkpoints.flattening import Entry, Flat, Shape
from shmd_client.checkpoints.image import Image
from shmd_client.checkpoints.ranks import Ranks
from shmd_client.process import threads
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest

_BYTES_WORTH_A_THREAD = 16 << 20

# Each item's name, its offsets in its tensor, and its offset and length in its rank's file.
_Places = list[tuple[str, tuple[int, ...] | None, int, int]]
# A rank's outline, pickled, and its entries.
_Proposal = tuple[bytes, dict[str, Entry]]
# The items that a rank is to write: each one's name, its offsets, and which piece it is.
_Duties = list[tuple[str, Any, int]]
# A rank, and the place of one of its pieces.
_Piece = tuple[int, int]


class _Share(NamedTuple):
    # The pieces that another rank may have too. None if no rank has any such.
    contested: list[int] | None
    # Empty until those have been compared.
    duties: _Duties


class _Version(NamedTuple):
    """One value under a key, and the ranks that have it."""

    entry: Entry
    ranks: list[int]
    # By offsets: a chunk's sizes and checksum, and the pieces that are it.
    chunks: dict[Any, tuple[object, list[_Piece]]]


class Planner:
    """Its methods are in the order in which they are called.

    While a state keeps its outline, ranks exchange no plans and reuse what they worked out.
    """

    def __init__(self) -> None:
        self._pieces: list[Any] = []
        self._shape: Shape | None = None
        self._changed = True
        self._share = _Share(None, [])
        # For the duties: the plan of the tensors' part of the file, the pieces that go in its gaps,
        # those tensors' places, and the duties that are left.
        self._layout: tuple[Image, list[int], _Places, _Duties] | None = None
        # Only rank 0 has the rest. A contest is the pieces that ranks have for one chunk of a key.
        self._proposals: dict[int, _Proposal] = {}
        self._contests: list[list[_Piece]] = []
        self._verdicts: object = None
        self._metadata = dcp.Metadata({})
        self._pickled: tuple[list[_Places], bytes] = [], b""

    def take(self, state: dict[str, Any]) -> Flat:
        check_state(state)
        flat = Flat(state, self._shape)
        self._pieces, self._changed = flat.pieces, flat.shape is not self._shape
        self._shape = flat.shape
        arrays.wait_for_gpus(flat.pieces)
        return flat

    def propose(self) -> _Proposal | None:
        """None if it would be the same as the last time."""
        assert self._shape
        return (pickle.dumps(self._shape.outline), self._shape.entries) if self._changed else None

    def share_out(self, proposals: list[_Proposal | None]) -> list[_Share | None]:
        """On rank 0. Each rank's share, or None if it stays the same."""
        if not any(proposals):
            return [None] * len(proposals)
        self._proposals |= {rank: new for rank, new in enumerate(proposals) if new}
        rivals = defaultdict(list)
        for rank, (_, entries) in self._proposals.items():
            for name, entry in entries.items():
                for offsets, _, place in entry.chunks:
                    rivals[name, entry.form, offsets].append((rank, place))
        self._contests, self._verdicts = [c for c in rivals.values() if len(c) > 1], None
        if not self._contests:
            return [_Share(None, duties) for duties in self._plan([{}] * len(proposals))]
        contested: list[set[int]] = [set() for _ in proposals]
        for contest in self._contests:
            for rank, place in contest:
                contested[rank].add(place)
        return [_Share(sorted(places), []) for places in contested]

    def compare(self, share: _Share | None, ranks: Ranks, undo: Callable[[], object]) -> None:
        """Collective, if any two ranks have a chunk under the same key."""
        if share:
            self._share, self._layout = share, None
        if self._share.contested is not None:
            duties = ranks.coordinate(self._checksums, self._judge, undo)
            if duties is not None:
                self._share, self._layout = self._share._replace(duties=duties), None

    def image(self) -> tuple[Image, _Places]:
        """Tensors come first, so that their places do not move with the size of what is pickled."""
        pieces = self._pieces
        if not self._layout:
            image, duties = Image(), self._share.duties
            dense = [duty for duty in duties if type(pieces[duty[2]]) is not bytes]
            places = _added(dense, pieces, image.add_tensor)
            gaps = [place for place in sorted({duty[2] for duty in dense}) if pieces[place].numel()]
            rest = [duty for duty in duties if type(pieces[duty[2]]) is bytes]
            self._layout = image.with_tensors([]), gaps, places, rest
        plan, gaps, places, rest = self._layout
        image = plan.with_tensors([pieces[place] for place in gaps])
        return image, places + _added(rest, pieces, image.add_bytes)

    def pickled_metadata(self, places: list[_Places]) -> bytes:
        """On rank 0."""
        if places != self._pickled[0]:
            self._pickled = places, pickled(self._metadata, places)
        return self._pickled[1]

    def release(self) -> None:
        """Let go of the state's tensors."""
        self._pieces = []

    def _checksums(self) -> dict[int, bytes]:
        found, pieces, places = {}, self._pieces, self._share.contested or ()

        def add(place: int) -> None:
            found[place] = arrays.checksum(pieces[place])

        on_cpu = [place for place in places if getattr(pieces[place], "is_cpu", False)]
        large = [place for place in on_cpu if pieces[place].nbytes >= 1 << 20]
        threads.for_each(add, large, sum(pieces[p].nbytes for p in large) // _BYTES_WORTH_A_THREAD)
        threads.for_each(add, set(places) - found.keys(), 1)
        return found

    def _judge(self, checksums: list[dict[int, bytes]]) -> list[_Duties | None]:
        verdicts = []
        for contest in self._contests:
            first: dict[bytes, int] = {}
            verdicts.append([first.setdefault(checksums[r][place], r) for r, place in contest])
        before, self._verdicts = self._verdicts, verdicts
        return [None] * len(checksums) if verdicts == before else [*self._plan(checksums)]

    def _plan(self, checksums: list[dict[int, bytes]]) -> list[_Duties]:
        duties: list[_Duties] = [[] for _ in checksums]
        renamed: list[dict[str, str]] = [{} for _ in checksums]
        loads, written = [0] * len(checksums), set[_Piece]()
        self._metadata, self._pickled = dcp.Metadata({}, {}), ([], b"")
        by_name = _versions([entries for _, entries in self._proposals.values()], checksums)
        for name, versions in by_name.items():
            for entry, ranks, chunks in versions:
                stored, path = name, entry.path
                if name in self._metadata.planner_data:
                    while stored in by_name:
                        stored += f"@{ranks[0]}"
                    path = (stored,)
                    for rank in ranks:
                        renamed[rank][name] = stored
                sizes = {offsets: content[0] for offsets, (content, _) in chunks.items()}  # type: ignore[index]
                described = _described(entry.form and entry.form[:3], tuple(sizes.items()))
                self._metadata.state_dict_metadata[stored] = described
                self._metadata.planner_data[stored] = path
                for offsets, (_, pieces) in chunks.items():
                    rank, place = piece = min(pieces, key=lambda p: (p not in written, loads[p[0]]))
                    if entry.form and piece not in written:
                        loads[rank] += math.prod(sizes[offsets]) * entry.form[0].itemsize
                    written.add(piece)
                    duties[rank].append((stored, offsets, place))
        outline.store(self._metadata, [own for own, _ in self._proposals.values()], renamed)
        return duties


def _added(duties: _Duties, pieces: list[Any], add: Callable[[Any], tuple[int, int]]) -> _Places:
    spans = {place: add(pieces[place]) for place in sorted({duty[2] for duty in duties})}
    return [(name, offsets, *spans[place]) for name, offsets, place in duties]


def _versions(
    entries: list[dict[str, Entry]], checksums: list[dict[int, bytes]]
) -> dict[str, list[_Version]]:
    """By name, in the order of their lowest ranks."""
    # First the ranks of a mesh put their chunks together. Replicas that have drifted stay apart.
    by_mesh: dict[tuple[Any, ...], list[_Version]] = defaultdict(list)
    for rank, own in enumerate(entries):
        for name, entry in own.items():
            chunks = {at: ((size, checksums[rank].get(p)), p) for at, size, p in entry.chunks}
            versions = by_mesh[name, entry.form, rank if entry.holders is None else entry.holders]
            for version in versions:
                if all(version.chunks.get(at, new)[0] == new[0] for at, new in chunks.items()):
                    break
            else:
                versions.append(version := _Version(entry, [], {}))
            version.ranks.append(rank)
            for at, (content, place) in chunks.items():
                version.chunks.setdefault(at, (content, []))[1].append((rank, place))
    by_name: dict[str, dict[object, _Version]] = defaultdict(dict)
    for (name, form, _), versions in by_mesh.items():
        for version in versions:
            value = form, frozenset((at, content) for at, (content, _) in version.chunks.items())
            if (equal := by_name[name].setdefault(value, version)) is not version:
                equal.ranks.extend(version.ranks)
                for at, (_, pieces) in version.chunks.items():
                    equal.chunks[at][1].extend(pieces)
    return {name: list(versions.values()) for name, versions in by_name.items()}


@functools.lru_cache(maxsize=4096)
def _described(form: Any, sizes: Any) -> Any:
    """Tensors that are alike get one object, which keeps the metadata's pickle short."""
    if not form:
        return dcp.BytesStorageMetadata()
    dtype, shape, layout = form
    chunks = [dcp.ChunkStorageMetadata(torch.Size(at), torch.Size(size)) for at, size in sizes]
    return dcp.TensorStorageMetadata(TensorProperties(dtype, layout), torch.Size(shape), chunks)


@torch.no_grad()  # with autograd, getting at a DTensor's shard is slow
def image_of(items: list[WriteItem], planner: dcp.SavePlanner) -> tuple[Image, _Places]:
    """For `dcp.save`, with any planner."""
    image, places, tied = Image(), _Places(), dict[object, tuple[int, int]]()
    # Tensors first, so that their places do not move with the size of what is pickled.
    for item in sorted(items, key=lambda item: item.type == WriteItemType.BYTE_IO):
        data = planner.resolve_data(item)
        if isinstance(data, io.BytesIO):
            span = image.add_bytes(data.getvalue())
        elif data.is_meta:
            raise InvalidRequest(f'"{item.index.fqn}" is on the meta device, and has no values')
        elif _is_the_states_own(data, item, planner):
            key = arrays.identity_of(data) if arrays.is_dense(data) else object()
            span = tied[key] = tied.get(key) or image.add_tensor(data)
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
    if type(planner) is dcp.DefaultSavePlanner:
        return True
    try:
        own = dcp.DefaultSavePlanner.lookup_object(planner, item.index)
        return bool(own.untyped_storage() is data.untyped_storage())
    except Exception:  # the planner has its state elsewhere, or it is no dense tensor
        return False
