"""Chooses the tensor that each saved one is read into.

Most get new memory, as from `torch.load`. A live tensor is the target only where that can make no
difference, or where it says how the saved one is to be sharded.
"""

import dataclasses
import pickle
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shmd_client.checkpoints import arrays, filling
from shmd_client.checkpoints.outline import Node, Outline, Unfit
from shmd_client.checkpoints.owners import Owner
from shmd_client.torch_glue.tensors import tensor_over


@dataclasses.dataclass
class Place:
    """A place in the live state. Within an object, `path` starts at its `state_dict()`."""

    live: Any
    name: str
    owner: Owner | None = None
    path: tuple[Any, ...] = ()

    def at(self, key: Any) -> "Place":
        name = f"{self.name}.{key}" if self.name else str(key)
        return Place(filling.item_of(self.live, key), name, self.owner, (*self.path, key))

    @property
    def in_module(self) -> bool:
        return self.owner is not None and isinstance(self.owner.live, torch.nn.Module)

    @property
    def is_only_copied(self) -> bool:
        """Whether a module will just copy the value into its tensor of that name, or else raise."""
        return self.owner is not None and len(self.path) == 1 and self.owner.only_copies(*self.path)


@dataclasses.dataclass
class Leaf:
    """A saved value, and the place that it is for."""

    place: Place
    outline: Outline
    node: Node
    # Its name in dcp.
    stored: str
    value: Any = None


class Targets:
    """Gives each leaf that is a tensor its `value`. `saved` is dcp's metadata, by name."""

    def __init__(
        self, leaves: list[Leaf], saved: dict[str, Any], rank: int, ranks: int, same_ranks: bool
    ) -> None:
        self._rank, self._ranks, self._same_ranks = rank, ranks, same_ranks
        # By name in dcp: new tensors, and bare live ones. Each `Owner` has its own live ones.
        self.new: dict[str, Any] = {}
        self.bare: dict[str, Any] = {}
        self._regions: dict[object, torch.UntypedStorage] = {}
        live = [array for leaf in leaves for array in arrays.arrays_in(leaf.place.live)]
        # By id, a region for each live array that overlaps another.
        overlaps = arrays.overlaps_among(live)
        self.tangled = {id(live[n]): overlap.region for n, overlap in overlaps.items()}
        for leaf in leaves:
            if leaf.node.kind != "pickled":
                self._choose(leaf, saved[leaf.stored].properties.dtype, saved[leaf.stored].size)

    def _choose(self, leaf: Leaf, dtype: torch.dtype, size: torch.Size) -> None:
        place, live, owner = leaf.place, leaf.place.live, leaf.place.owner
        sharded = arrays.is_sharded(live) and not arrays.is_partial(live)
        shape = live.size() if sharded or arrays.is_dense(live) else None
        # A module takes a tensor of one element for a scalar.
        strict = (place.is_only_copied or (sharded and place.in_module)) and (shape, size) != (
            (),
            (1,),
        )
        if strict and shape not in (None, size):
            raise Unfit(f'its "{place.name}" has shape {list(size)}, not {list(live.size())}')
        if shape == size and self._is_direct(leaf, dtype):
            leaf.value = (owner.targets if owner else self.bare)[leaf.stored] = live
            return
        like: Any = live if shape == size else owner and owner.parameter_of(place.path)
        like = like if like is not None and like.size() == size else None
        tensor = self._new(leaf, like, dtype, size)
        if flags := leaf.node.flags:
            tensor = torch.nn.Parameter(tensor, flags[0]) if flags[1] else tensor
            tensor.requires_grad_(flags[0])
        if leaf.node.kind == "dense" and leaf.node.detail and leaf.node.detail[-1]:
            vars(tensor).update(pickle.loads(leaf.node.detail[-1]))
        leaf.value = self.new[leaf.stored] = tensor

    def _is_direct(self, leaf: Leaf, dtype: torch.dtype) -> bool:
        live, node, outline = leaf.place.live, leaf.node, leaf.outline
        if not (arrays.is_dense(live) or isinstance(live, DTensor)):
            return True  # we cannot make another of its kind
        if live.dtype != dtype or id(live) in self.tangled:
            return False
        if not leaf.place.owner and node.flags and filling.needs_flag(live, *node.flags):
            return False
        if isinstance(live, DTensor):
            return True
        if leaf.place.owner:
            return leaf.place.is_only_copied and filling.is_writable(live)
        shared = node.name in outline.overlaps or node.number in outline.entangled
        has_attributes = node.kind == "dense" and node.detail and node.detail[-1]
        return filling.is_writable(live) and not (shared or has_attributes)

    def _new(self, leaf: Leaf, like: Any, dtype: torch.dtype, size: torch.Size) -> Any:
        """`like` is a live tensor of this size that the value has to do with, if there is one."""
        place, node = leaf.place, leaf.node
        if isinstance(like, DTensor):
            return torch.empty_like(like, dtype=dtype, requires_grad=False)
        # A module copies its parameters, so they need no room on the GPU meanwhile.
        on_cpu = place.is_only_copied or (place.in_module and isinstance(like, torch.nn.Parameter))
        if node.kind == "dense" and node.detail:
            return self._as_saved(leaf, dtype, size, on_cpu)
        if node.kind == "sharded" and like is None and self._same_ranks and node.detail:
            mesh, placements = pickle.loads(node.detail[0])
            local = torch.empty(node.detail[1], dtype=dtype, device=mesh.device_type)
            return DTensor.from_local(local, mesh, placements, shape=size, stride=node.detail[2])
        if node.kind == "sharded" and like is None and self._ranks > 1:
            raise Unfit(
                f'its "{place.name}" is sharded, and this state has no tensor there to say how. '
                "Give the optimizer itself, or use torch.distributed.checkpoint.state_dict."
                "get_state_dict"
            )
        if like is None or on_cpu or like.is_meta:
            return torch.empty(size, dtype=dtype, device="cpu")
        return torch.empty_like(like, dtype=dtype, requires_grad=False)

    def _as_saved(self, leaf: Leaf, dtype: torch.dtype, size: torch.Size, on_cpu: bool) -> Any:
        strides, where, *_ = leaf.node.detail
        device = torch.device("cpu" if on_cpu else where)
        own = self._same_ranks and leaf.outline.rank == self._rank
        if device.type == "cuda" and not (own and device.index < torch.cuda.device_count()):
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if overlap := leaf.outline.overlaps.get(leaf.node.name):
            region, nbytes, first, _ = overlap
            if (key := (leaf.outline.rank, region, device)) not in self._regions:
                self._regions[key] = torch.UntypedStorage(nbytes, device=device)
            return tensor_over(self._regions[key], dtype, size, strides, first // dtype.itemsize)
        return torch.empty_strided(size, strides, dtype=dtype, device=device)
