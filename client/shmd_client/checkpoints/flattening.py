"""Takes one rank's state apart, into the leaves that dcp would store and their outline."""

import enum
import functools
import io
import operator
import pickle
import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from shmd_client.checkpoints import archive, arrays, pickles
from shmd_client.checkpoints.arrays import ATOMS
from shmd_client.checkpoints.filling import GENERATORS
from shmd_client.checkpoints.outline import is_stateful, is_stateful_entry
from shmd_client.checkpoints.owners import Owner
from shmd_client.checkpoints.pickles import Path

_MAX_DEPTH = 100
# dcp has a key for each way to a leaf, so containers that share containers multiply the keys.
# This many may be met again within one that is met again, and one more for each node.
_MAX_REPEATS = 5000
# It makes no difference whether two leaves have one of these in common, or one each.
_IMMUTABLE = *pickles.NAMED, *ATOMS, tuple, frozenset, enum.Enum, np.dtype, np.generic, torch.device
_FORM = operator.attrgetter("dtype", "shape", "device", "requires_grad", "__class__")


class Entry(NamedTuple):
    """One of dcp's keys."""

    path: Path
    # A tensor's dtype, shape and layout, and how it is sharded. None for other values.
    form: tuple[Any, ...] | None
    # The offsets and sizes of each chunk that this rank has, and its place in `Flat.pieces`.
    chunks: tuple[tuple[Any, Any, int], ...]
    # The ranks that have the other chunks. None if this rank has all.
    holders: object = None


class Shape(NamedTuple):
    """All about a state but its values."""

    # The fields of an `Outline`, from `root` to `joint`.
    outline: tuple[Any, ...]
    entries: dict[str, Entry]
    # Which of the simple tensors are pieces, and not tied to an earlier one.
    distinct: list[int]
    # All that the fields above were worked out from.
    facts: object


class Flat:
    """Dense tensors are not read. All else is pickled at once."""

    def __init__(self, state: dict[str, Any], before: Shape | None = None) -> None:
        """If the state still has the shape `before`, that is its `shape`."""
        self.pieces: list[Any] = []
        # The objects that have a `state_dict`, and each dense tensor or DTensor.
        self.objects: list[object] = []
        self.tensors: list[torch.Tensor] = []
        self._entries: dict[str, Entry] = {}
        # Simple tensors are most of a state, and are described only if its shape has changed. Until
        # then the node of one is its index here. Each has its container's path, and its key.
        self._simple: list[torch.Tensor] = []
        self._simple_paths: list[tuple[Path, Any]] = []
        # By id, each node's number and value. Holding the value keeps its id from being used again.
        self._met: dict[int, tuple[int, Any]] = {}
        # By id, the containers that are being taken apart, and whether each was met before.
        self._open: dict[int, bool] = {}
        self._repeats = 0
        # A piece's place, by the id of a pickled value or by the memory of a tensor.
        self._places: dict[object, int] = {}
        # By name, the tensors and arrays that are not simple.
        self._arrays: dict[str, Any] = {}
        self._shardings: dict[object, Any] = {}
        # By the id of each pickled value: the objects and storages that its pickle has copies of.
        self._contents: dict[int, dict[object, object]] = {}
        children = (
            self._object(value, (str(key),))
            if type(value) not in arrays.PLAIN_TENSORS and is_stateful_entry(value)
            else self._child(value, (), str(key), True)
            for key, value in state.items()
        )
        root = "dict", -1, "", None, self._keys(state, ()), tuple(children)
        self.shape = self._shape(root, before)
        self.tensors += self._simple

    def _shape(self, root: tuple[Any, ...], before: Shape | None) -> Shape:
        simple, met, names = self._simple, self._met, list(self._arrays)
        numbers = [met.setdefault(id(tensor), (len(met), tensor))[0] for tensor in simple]
        sharded = {n: _form_of_dtensor(t) for n, t in enumerate(simple) if type(t) is DTensor}
        dense = list(map(arrays.local_part, simple)) if sharded else simple
        found = arrays.overlaps_among(list(self._arrays.values()), dense)
        entangled = dict(self._entangled())
        joint = self._pickled(entangled, ("shmd_entangled",)) if entangled else ""
        forms = list(map(_FORM, dense)), list(map(torch.Tensor.stride, dense)), sharded
        generators = {
            met[leaf][0]: ids
            for leaf, contents in self._contents.items()
            if leaf in met
            and (ids := {k for k, v in contents.items() if isinstance(v, GENERATORS)})
        }
        facts = root, dict(self._entries), numbers, forms, found, set(entangled), generators
        if before and before.facts == facts:
            self.pieces += [dense[index] for index in before.distinct]
            return before
        nodes, distinct = [], []
        for index, (path, key) in enumerate(self._simple_paths):
            count, describe = len(self.pieces), self._sharded if index in sharded else self._dense
            nodes.append(describe(simple[index], (*path, key), numbers[index]))
            distinct += [index] * (len(self.pieces) - count)
        names += [node[2] for node in nodes]
        overlaps = {names[index]: tuple(overlap) for index, overlap in found.items()}
        shared = _shared_generators(self.objects) if generators else set()
        lone = {number for number, ids in generators.items() if ids.isdisjoint(shared)}
        outline = _completed(root, nodes, lone), overlaps, frozenset(entangled), joint
        return Shape(outline, self._entries, distinct, facts)

    def _child(self, value: Any, path: Path, key: Any, bare: bool) -> Any:
        if arrays.is_simple(value) or _is_simple_dtensor(value):
            self._simple.append(value)
            self._simple_paths.append((path, key))
            return len(self._simple) - 1
        return self._node(value, (*path, key), bare)

    def _object(self, value: Any, path: Path) -> tuple[Any, ...]:
        self.objects.append(value)
        return "object", -1, "", None, (), (self._node(value.state_dict(), path, False),)

    def _node(self, value: Any, path: Path, bare: bool) -> tuple[Any, ...]:
        """As the fields of a `Node`. `bare` is false within an object's `state_dict()`."""
        if (kind := type(value)) in ATOMS:
            return "pickled", -1, self._pickled(value, path)
        if bare and is_stateful(value):
            return self._object(value, path)
        new = len(self._met), value
        number, _ = known = self._met.setdefault(id(value), new)
        if arrays.is_dense(value) and not (value.is_conj() or value.is_neg()):
            return self._not_simple(self._dense(value, path, number), value)
        if kind is not dict and arrays.is_sharded(value) and not arrays.is_partial(value):
            return self._not_simple(self._sharded(value, path, number), value)
        is_mapping, again = isinstance(value, (dict, Mapping)), known is not new
        if not (is_mapping or _is_taken_apart(value, bare)):
            return "pickled", number, self._pickled(value, path)
        if id(value) in self._open:
            raise pickles.refusal(path, "it contains itself")
        self._repeats += again and any(self._open.values())
        if len(path) > _MAX_DEPTH or self._repeats > _MAX_REPEATS + len(self._met):
            raise pickles.refusal(
                path[:3], "its containers are nested too deeply, or repeat too often"
            )
        self._open[id(value)] = again
        keys = self._keys(value, path) if is_mapping else ()
        steps: Any = map(str, value) if is_mapping else range(len(value))
        items = [value[key] for key in value] if is_mapping else list(value)
        pairs = zip(steps, items, strict=True)
        children = tuple([self._child(item, path, step, bare) for step, item in pairs])
        del self._open[id(value)]
        shell = None if kind in (dict, list) else pickles.dumps(value, path, items)
        return "dict" if is_mapping else "list", number, "", shell, keys, children

    def _not_simple(self, node: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
        self._arrays[node[2]] = value
        self.tensors += [value] * arrays.is_dense(arrays.local_part(value))
        return node

    def _keys(self, mapping: Mapping[Any, Any], path: Path) -> bytes:
        keys = list(mapping)
        return (
            pickle.dumps(keys)
            if ATOMS.issuperset(map(type, keys))
            else pickles.dumps(keys, path, [])
        )

    def _dense(self, tensor: torch.Tensor, path: Path, number: int) -> tuple[Any, ...]:
        attributes = pickles.dumps(vars(tensor), path, []) if vars(tensor) else None
        form, offsets, detail = _described(_FORM(tensor), tensor.stride(), attributes)
        name = self._add(path, form, ((offsets, form[1], self._place_of(tensor, path)),))
        return "dense", number, name, detail

    def _sharded(self, value: Any, path: Path, number: int) -> tuple[Any, ...]:
        local = value._local_tensor if type(value) is DTensor else None
        if type(local) is torch.Tensor:
            # It takes longer to work out a shard's place than to copy most shards.
            kind = id(value.device_mesh), value.placements, value.shape, value.stride(), local.dtype
            if not (known := self._shardings.get(kind)):
                known = self._shardings[kind] = _sharding_of(value, local)
            spans, form, holders, detail = known
            chunks = [(*span, self._place_of(local, path)) for span in spans]
            detail = *detail, value.requires_grad, isinstance(value, torch.nn.Parameter)
        else:
            (planner := dcp.DefaultSavePlanner()).set_up_planner({"": value})
            with torch.no_grad():
                items: list[Any] = planner.create_local_plan().items
                shards: list[Any] = [(i.tensor_data.chunk, planner.resolve_data(i)) for i in items]
            chunks = [(c.offsets, c.sizes, self._place_of(t, path)) for c, t in shards if t.numel()]
            form = value.dtype, value.size(), torch.strided, type(value).__name__
            holders, detail = "all", None
        return "sharded", number, self._add(path, form, tuple(chunks), None, holders), detail

    def _place_of(self, tensor: torch.Tensor, path: Path) -> int:
        """Tied weights are one piece."""
        if not arrays.is_dense(tensor):  # the shard of a subclass
            self.pieces.append(archive.to_bytes(tensor.detach().cpu())[0])
            return len(self.pieces) - 1
        if not tensor.data_ptr() and tensor.numel():
            raise pickles.refusal(path, "it has no values, as on the meta device")
        place = self._places.setdefault(arrays.identity_of(tensor), len(self.pieces))
        if place == len(self.pieces):
            self.pieces.append(tensor)
        return place

    def _pickled(self, value: Any, path: Path) -> str:
        # Which atoms are one object changes from step to step, and would change the plan.
        key = object() if type(value) in ATOMS else id(value)
        if (place := self._places.setdefault(key, len(self.pieces))) == len(self.pieces):
            if type(value) in (type(None), bool, int, float):
                self.pieces.append(_archive_of(pickle.dumps(value)))
            else:
                with pickles.refusing(path):
                    # dcp reads a tensor only in protocol 2, where an array is slow and under 4 GiB.
                    protocol = 4 if isinstance(value, np.ndarray) else 2
                    content, met, storages = archive.to_bytes(
                        value, protocol, pickles.refuse_handle
                    )
                    pickles.try_loading(
                        met, lambda: torch.load(io.BytesIO(content), "cpu", weights_only=False)
                    )
                self.pieces.append(content)
                self._contents[id(value)] = {
                    **{id(obj): obj for obj in met if not isinstance(obj, _IMMUTABLE)},
                    **{_key_of(storage): storage for storage in storages if storage.nbytes()},
                }
        if isinstance(value, torch.Tensor) and not (value.is_nested or isinstance(value, DTensor)):
            form = value.dtype, value.shape, value.layout, None
            return self._add(path, form, (((0,) * value.dim(), value.shape, place),), value)
        return self._add(path, None, ((None, None, place),), value)

    def _add(
        self, path: Path, form: Any, chunks: Any, value: object = None, holders: object = None
    ) -> str:
        name = ".".join(map(str, path))
        while name in self._entries or not name:  # as for the keys 1 and "1"
            path = (name := f"{name}'",)
        self._entries[name] = Entry(path, form, chunks, holders)
        if isinstance(value, arrays.ARRAYS):
            self._arrays[name] = value
        return name

    def _entangled(self) -> Iterator[tuple[int, object]]:
        """The nodes of which a pickled leaf has a copy, or a copy of a part, and those leaves."""
        owners: dict[object, set[int]] = {}
        for leaf, contents in self._contents.items():
            for key in contents:
                owners.setdefault(key, set()).add(leaf)
        has_storages = any(type(key) is tuple for key in owners)
        for own, (_, value) in self._met.items() if owners else ():
            dense = has_storages and arrays.is_dense(value)
            key = _key_of(value.untyped_storage()) if dense else own
            if key in owners and not arrays.is_sharded(value):
                owners[key].add(own)
        for own in set().union(*(found for found in owners.values() if len(found) > 1)):
            # The program's own objects are loaded, and a copy of their container would have copies.
            if not holds_objects((node := self._met[own])[1]) or own in self._contents:
                yield node


def holds_objects(value: object) -> bool:
    return any(map(is_stateful, arrays.leaves_of(value)))


def _is_simple_dtensor(value: Any) -> bool:
    whole = type(value) is DTensor and not arrays.is_partial(value)
    return whole and arrays.is_simple(value._local_tensor)


def _form_of_dtensor(tensor: DTensor) -> object:
    """Not with the mesh itself, which would keep its process groups."""
    sharding = (
        id(mesh := tensor.device_mesh),
        hash(mesh),
        tensor.placements,
        tensor.shape,
        tensor.stride(),
    )
    return *sharding, tensor.requires_grad, isinstance(tensor, torch.nn.Parameter)


def _is_taken_apart(value: object, bare: bool) -> bool:
    """dcp does that to a list with a tensor or a dict in it. We also do it to get at objects."""
    seen, pending = set(), [value] if isinstance(value, list) else []
    while pending:
        for item in arrays.items_in(pending.pop()):
            if isinstance(item, (Mapping, torch.Tensor)):
                return True
            if isinstance(item, list) and id(item) not in seen:
                seen.add(id(item))
                pending.append(item)
    return bare and isinstance(value, arrays.SEQUENCES) and holds_objects(value)


@functools.lru_cache(maxsize=4096)
def _described(form: tuple[Any, ...], strides: object, attributes: object) -> tuple[Any, ...]:
    """Tensors that are alike get the same tuples, which are then pickled once."""
    dtype, shape, device, requires_grad, kind = form
    detail = strides, str(device), requires_grad, kind is torch.nn.Parameter, attributes
    return (dtype, shape, torch.strided, None), (0,) * len(shape), detail


def _completed(node: Any, simple: list[tuple[Any, ...]], lone: set[int]) -> tuple[Any, ...]:
    """With the simple tensors' nodes in place of their indexes, and lone generators marked."""
    if type(node) is int:
        return simple[node]
    if node[0] in ("dense", "sharded", "pickled"):
        return (*node, True) if node[1] in lone else node
    return *node[:-1], tuple([_completed(child, simple, lone) for child in node[-1]])


def _shared_generators(objects: list[object]) -> set[int]:
    """The ids of those that are global, or that one of the objects has, among others."""
    held = [part for one in objects for part in Owner(one, "").held]
    held += random.random.__self__, np.random.random.__self__, np.random.get_bit_generator()  # type: ignore[attr-defined]
    return set(map(id, [*held, torch.default_generator, *torch.cuda.default_generators]))


def _sharding_of(tensor: DTensor, local: torch.Tensor) -> tuple[Any, ...]:
    mesh, placements = tensor.device_mesh, tensor.placements
    chunks = tensor.__create_chunk_list__() if local.numel() else []
    detail = pickle.dumps((mesh, placements)), tuple(local.shape), tensor.stride()
    form = tensor.dtype, tensor.shape, torch.strided, repr((mesh.shape, placements))
    return [(c.offsets, c.sizes) for c in chunks], form, mesh.mesh.flatten()[0].item(), detail


@functools.lru_cache(maxsize=1024)
def _archive_of(number: bytes) -> bytes:
    """By its pickle, which tells 0.0 from -0.0. Most of an optimizer's settings never change."""
    return archive.to_bytes(pickle.loads(number))[0]


def _key_of(storage: torch.UntypedStorage) -> tuple[object, int]:
    return storage.device, storage.data_ptr()
