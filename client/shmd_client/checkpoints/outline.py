"""What a step's metadata has beside dcp's own: how each rank's state is put together again.

dcp keeps only leaves, under keys that it has turned into text. An outline is the tree above those
leaves. It is stored in built-in types, so dcp opens the metadata without shmd.
"""

import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp

from shmd_client.checkpoints.disk import CheckpointError

FORMAT = 2
# Attributes of the metadata. The second is that of format 1, which 0.3.0 wrote.
_ATTRIBUTE, _FORMER_ATTRIBUTE = "shmd_state", "shmd_outlines"


class Unfit(Exception):
    """Says why a state does not fit a step. The user gets a `Mismatch`."""


class Node(NamedTuple):
    # A leaf is "dense", "sharded" or "pickled". A branch is "dict", "list" or "object".
    kind: str
    # Nodes that were one Python object have the same number. One that cannot be shared has -1.
    number: int = -1
    # A leaf's key in dcp.
    name: str = ""
    # For "dense": its strides, its device, its `flags`, and a pickle of its attributes. For a
    # DTensor: a pickle of its mesh and placements, its local shape, its strides and its `flags`.
    # For "pickled": True if it has generators, and none is a global one or an object's. For a
    # container other than a plain dict or list: its pickle, with a persistent id for each child.
    detail: Any = None
    # A pickle of a dict's keys. In an outline of an earlier format, the keys themselves.
    keys: Any = ()
    # As plain tuples. An object's one child is its `state_dict()`.
    children: tuple[Any, ...] = ()

    @property
    def flags(self) -> tuple[bool, ...]:
        """Of a tensor, if they were saved: `requires_grad`, and whether it is a Parameter."""
        start = {"dense": 2, "sharded": 3}.get(self.kind)
        return tuple(self.detail[start : start + 2]) if start and self.detail else ()

    def items(self) -> dict[Any, "Node"]:
        keys = pickle.loads(self.keys) if isinstance(self.keys, bytes) else self.keys
        children = [Node(*child) for child in self.children]
        return dict(zip(keys or range(len(children)), children, strict=True))

    def leaves(self) -> Iterator["Node"]:
        if self.name:
            yield self
        for child in self.children:
            yield from Node(*child).leaves()


class Outline(NamedTuple):
    rank: int
    root: Node
    # By name, an `Overlap` for each leaf that shared memory with another.
    overlaps: dict[str, Any] = {}  # noqa: RUF012
    # Pickling leaves one by one would part what they have in common. So the nodes of these numbers
    # are also in one more pickle, of a dict by number, which has this name.
    entangled: frozenset[int] = frozenset()
    joint: str = ""
    # The name under which a leaf is stored, if a lower rank had another value under its own name.
    renamed: dict[str, str] = {}  # noqa: RUF012


def store(metadata: dcp.Metadata, outlines: list[bytes], renamed: list[dict[str, str]]) -> None:
    """Each is a pickle of the fields from `root` to `joint`. Equal ones are stored once."""
    unique = {outline: outline for outline in outlines}
    setattr(metadata, _ATTRIBUTE, (FORMAT, [unique[outline] for outline in outlines], renamed))


class Outlines:
    """Those of a step, by rank. `format` is 0 for a step of `dcp.save`, which has one for all."""

    def __init__(self, metadata: dcp.Metadata, what: str) -> None:
        self._metadata = metadata
        self._opened: dict[int, Outline] = {}
        former = getattr(metadata, _FORMER_ATTRIBUTE, None)
        stored: Any = getattr(metadata, _ATTRIBUTE, (1, former) if former else (0, [None]))
        if stored[0] > FORMAT:
            raise CheckpointError(
                f"{what} has a state of format {stored[0]}: it needs a later shmd"
            )
        self.format, self._stored, *self._renamed = stored
        self.ranks = len(self._stored)

    def of(self, rank: int) -> Outline:
        if rank not in self._opened:
            if self.format == FORMAT:
                root, *rest = pickle.loads(self._stored[rank])
                fields: Any = Node(*root), *rest, self._renamed[0][rank]
            else:
                fields = (self._converted(self._stored[rank] or self._from_paths(), ()),)
            self._opened[rank] = Outline(rank, *fields)
        return self._opened[rank]

    def _converted(self, former: Any, path: tuple[str, ...]) -> Node:
        """In format 1 an outline was the state's dicts and lists, with no values."""
        if isinstance(former, list):
            children = [self._converted(inner, (*path, str(n))) for n, inner in enumerate(former)]
            return Node("list", children=tuple(children))
        if isinstance(former, dict):
            keys, children = [], []
            for key, inner in former.items():
                pickled = type(key) is tuple and key[:1] == ("shmd_pickled_key",)
                keys.append(pickle.loads(key[2]) if pickled else key)
                children.append(self._converted(inner, (*path, str(key[1] if pickled else key))))
            return Node("dict", keys=keys, children=tuple(children))
        saved: Any = self._metadata.state_dict_metadata.get(name := ".".join(path))
        if saved is None:
            return Node("dict")  # dcp keeps no trace of an empty one
        if not is_dense(saved):
            return Node("pickled", name=name)
        return Node("sharded" if len(saved.chunks) > 1 else "dense", name=name)

    def _from_paths(self) -> Any:
        root: dict[Any, Any] = {}
        paths = self._metadata.planner_data or {}
        for name in self._metadata.state_dict_metadata:
            level, path = root, paths.get(name, [name])
            for key in path[:-1]:
                level = level.setdefault(key, {})
            level[path[-1]] = None

        def restored(level: dict[Any, Any] | None, name: object) -> Any:
            if level and all(isinstance(key, int) for key in level):
                return [restored(level.get(index), index) for index in range(max(level) + 1)]
            # An optimizer numbers its parameters.
            numbered = level and name == "state" and all(key.isdecimal() for key in level)
            return level and {int(k) if numbered else k: restored(v, k) for k, v in level.items()}

        return restored(root, None)


def is_dense(saved: object) -> bool:
    """Of an entry in dcp's metadata."""
    if not isinstance(saved, dcp.TensorStorageMetadata):
        return False
    return saved.properties.layout == torch.strided and ".q" not in str(saved.properties.dtype)


def is_stateful(value: object) -> bool:
    """By its class, since a config may hold a class, or answer to any attribute."""
    kind = type(value)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


def is_stateful_entry(value: object) -> bool:
    """At the top of a state, a wrapper that passes these calls on counts too, as in dcp."""
    if isinstance(value, (type, dict, torch.Tensor)):
        return is_stateful(value)
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
