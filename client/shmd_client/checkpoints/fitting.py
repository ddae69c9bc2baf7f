"""Builds a state again as it was saved, and hands it to the program.

`Fit` first matches the live state with the outlines, which tells what is to be read. `build` makes
each entry's value, as `torch.load` would have. Up to there nothing of the program's has changed.
`apply` then fills what is bare, and calls each object's `load_state_dict`.
"""

import collections
import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from shmd_client.checkpoints import arrays, filling, flattening, outline, owners, pickles
from shmd_client.checkpoints.arrays import Overlap
from shmd_client.checkpoints.filling import Filler, item_of
from shmd_client.checkpoints.outline import Node, Outline, Unfit
from shmd_client.checkpoints.owners import Owner
from shmd_client.checkpoints.random_state import RandomState
from shmd_client.checkpoints.targets import Leaf, Place, Targets

# A node, as each of the saved ranks that count had it. The first is the one that is loaded.
_Found = list[tuple[Outline, Node]]
_Build = Callable[[], Any]
# Reads into tensors, by their names in dcp.
Read = Callable[[dict[str, Any]], object]


class Fit:
    """It raises `Unfit`."""

    def __init__(
        self, state: dict[str, Any], metadata: dcp.Metadata, rank: int, ranks: int, what: str
    ) -> None:
        self._state, self._rank, self._ranks = state, rank, ranks
        self._outlines = outline.Outlines(metadata, what)
        self._exact = self._outlines.format == outline.FORMAT
        self._same_ranks = self._outlines.ranks == ranks
        self._is_new = self._exact and rank >= self._outlines.ranks
        # A step of `dcp.save` does not say which rank had which key.
        files = {place.relative_path for place in metadata.storage_data.values()}
        self._anybodys = not self._outlines.format and len(files) > 1
        # The values to unpickle, by their names in dcp.
        self.pickles: dict[str, Any] = {}
        self._leaves: list[Leaf] = []
        self._owners: list[Owner] = []
        self._checks: list[_Build] = []
        # What has been built, by saved rank and number.
        self._built: dict[object, Any] = {}
        self._bare_arrays = arrays.arrays_in(list(state.values()))
        self._builds = {key: self._entry(key) for key in state}
        saved = metadata.state_dict_metadata
        self._targets = Targets(self._leaves, saved, rank, ranks, self._same_ranks)

    @property
    def targets(self) -> list[dict[str, Any]]:
        """Each argument that `build` and `apply` will give to `read`."""
        return [self._targets.new, self._targets.bare, *(owner.targets for owner in self._owners)]

    def build(self, read: Read, unpickle: Callable[[str], Any]) -> None:
        self.pickles = {name: unpickle(name) for name in self.pickles}
        read(self._targets.new)
        for check in self._checks:
            check()
        self._values = {key: build() for key, build in self._builds.items()}
        self._states = [owner.build() for owner in self._owners]
        for owner, state in zip(self._owners, self._states, strict=True):
            self._check_groups(owner, state)

    def apply(self, read: Read) -> None:
        filler = Filler(self._targets.tangled, self._exact)
        for leaf in self._leaves:
            if overlap := leaf.outline.overlaps.get(leaf.node.name):
                region = overlap[0] * self._outlines.ranks + leaf.outline.rank
                filler.origins[id(leaf.value)] = Overlap(region, *overlap[1:])
        for leaf in self._leaves if self._targets.tangled else ():
            if leaf.place.owner:  # what an object loads into is the object's
                pairs = arrays.arrays_in(leaf.place.live), arrays.arrays_in(leaf.value)
                for live, value in zip(*pairs, strict=False):
                    filler.claim(live, value, anyway=True)
        flagged = [leaf.value for leaf in self._leaves if leaf.node.detail is True]
        lone = set(map(id, arrays.leaves_of(flagged)))
        read(self._targets.bare)
        filled = {key: filler.fill(self._state[key], value) for key, value in self._values.items()}
        entangled = any(leaf.outline.joint for leaf in self._leaves)
        for key, value in filled.items():
            self._state[key] = filler.relinked(value, entangled)
        apart = [
            (live, own, copy.deepcopy(live)) for live, own in filler.reseeded if id(own) in lone
        ]
        for owner, state in zip(self._owners, self._states, strict=True):
            read(owner.targets)
            state = filler.relinked(state, entangled)
            if not self._exact and owner.template is not owner.tensors:
                state = filling.retyped(owner.template, state)
            # torch would copy each tensor onto itself, in quadratic time for a long Sequential.
            if not owner.has_loaded(state):
                owner.live.load_state_dict(state)
        # A generator that an object has just set too, though the two were saved apart.
        lost = {id(live): own for live, own, was in apart if not filling.are_equal(live, was)}
        for key, value in self._state.items() if lost else ():
            self._state[key] = filling.replaced(value, lost)

    def close(self) -> None:
        """Its closures are in cycles, which would keep what was loaded until a collection."""
        for part in (*self._owners, self):
            vars(part).clear()

    # Matching.

    @functools.cached_property
    def _own_entries(self) -> dict[Any, _Found]:
        own = self._outlines.of(self._rank)
        return self._children([(own, own.root)], self._state)

    @functools.cached_property
    def _all_entries(self) -> dict[Any, _Found]:
        everyones = map(self._outlines.of, range(self._outlines.ranks))
        return self._children([(one, one.root) for one in everyones], self._state)

    def _entry(self, key: Any) -> _Build:
        place, outlines = Place(self._state, "").at(key), self._outlines
        # A rank may load a key that only others had.
        found = (self._same_ranks and self._own_entries.get(key)) or self._all_entries.get(key)
        if not found:
            if self._is_new and _is_generator(place):
                return lambda: place.live
            if outlines.format or not isinstance(place.live, dict) or place.live:
                raise Unfit(f'it has no "{place.name}"')
            return dict  # dcp keeps no trace of an empty one
        stateful = outline.is_stateful_entry(place.live)
        return self._object(found, place) if stateful else self._match(found, place)

    def _match(self, found: _Found, place: Place) -> _Build:
        if not found:
            return lambda: place.live
        if not place.owner and outline.is_stateful(place.live):
            if found[0][1].kind == "pickled":
                why = "was pickled whole, so cannot be loaded in place"
                raise Unfit(f'its "{place.name}" {why}')
            return self._object(found, place)
        found = _unwrapped(found)
        first, node = found[0]
        if any(other.kind != node.kind for _, other in found):
            raise self._differed(place)
        if first.joint and node.number in first.entangled:
            self.pickles[_stored(first, first.joint)] = None
        objects = not place.owner and flattening.holds_objects(place.live)
        if objects and (node.name or isinstance(place.live, Mapping) != (node.kind == "dict")):
            raise Unfit(f'its "{place.name}" has no state for the objects there')
        if node.name:
            return self._leaf(found, place)
        children = self._children(found, place.live)
        if node.kind == "dict":
            children = self._wanted(children, found, place)
        elif any(len(other.children) != len(children) for _, other in found):
            raise self._differed(place)
        elif objects and len(children) != len(place.live):
            raise Unfit(f'it has {len(children)} of "{place.name}", not {len(place.live)}')
        builds = {key: self._match(inner, place.at(key)) for key, inner in children.items()}

        def build() -> Any:
            items = {key: build() for key, build in builds.items()}
            if node.kind == "list" and objects and not self._exact:
                return getattr(place.live, "_make", type(place.live))(items.values())
            return self._container(found, items, place)

        return lambda: self._once(first, node, build)

    def _children(self, found: _Found, live: Any) -> dict[Any, _Found]:
        # Earlier formats have only the text of some keys.
        by_text = {str(k): k for k in live} if isinstance(live, Mapping) and not self._exact else {}
        children = collections.defaultdict(list)
        for one, node in found:
            for key, child in node.items().items():
                children[by_text.get(str(key), key) if by_text else key].append((one, child))
        return dict(children)

    def _wanted(self, saved: dict[Any, _Found], found: _Found, place: Place) -> dict[Any, _Found]:
        """Those of a dict's saved keys that this rank gets."""
        live = place.live if isinstance(place.live, Mapping) else {}
        of_module, by_dcp = place.in_module and not place.path, not self._outlines.format
        # A key that only some ranks had, as in a pipeline, goes to a rank that asks for it.
        optional = {key for key, inner in saved.items() if len(inner) < len(found)}
        by_rank = bool(optional)
        had_some = any(one.rank == self._rank for key in optional for one, _ in saved[key])
        if had_some and not (of_module or any(key in live for key in optional)):
            raise self._differed(place)
        of_optimizer = bool(place.owner and place.owner.groups)
        if live and by_dcp and (self._anybodys or of_module) and not of_optimizer:
            optional = set(saved)
        # Like an entry at the top, an object may be left out.
        optional |= {key for key, inner in saved.items() if live and inner[0][1].kind == "object"}
        wanted = {key: inner for key, inner in saved.items() if key in live or key not in optional}
        for key in wanted if of_module else ():
            if key not in live and place.at(key).is_only_copied:
                raise Unfit(f'it has "{place.at(key).name}", which this module lacks')
        for inner in [place.at(key) for key in live if key not in wanted]:
            bare = not place.owner and (by_rank or flattening.holds_objects(inner.live))
            if self._is_new and _is_generator(inner):
                wanted[inner.path[-1]] = []  # it stays as it is
            elif bare or inner.is_only_copied:
                raise Unfit(f'it has no "{inner.name}"')
            # dcp keeps no trace of an empty dict. A parameter with no state has no dict at all.
            if by_dcp and isinstance(inner.live, Mapping) and not (of_optimizer and place.path):
                wanted[inner.path[-1]] = [(found[0][0], Node("dict"))]
        return wanted

    def _object(self, found: _Found, place: Place) -> _Build:
        found, owner = _unwrapped(found), Owner(place.live, place.name)
        self._owners.append(owner)
        if self._must_ask(owner, found):
            try:
                owner.template = owner.live.state_dict()
            except Exception:
                # It may have no state yet. If that leaves a doubt, the matching raises.
                if not self._outlines.format:
                    raise
        owner.build = self._match(found, Place(owner.template, place.name, owner))
        return lambda: owner.live

    def _must_ask(self, owner: Owner, found: _Found) -> bool:
        """Whether its `state_dict()` is needed. Asking a loader starts it, and others may raise."""
        live, leaves = owner.live, list(found[0][1].leaves())
        is_loader = isinstance(live, Iterable) and not isinstance(live, torch.nn.Module)
        if not self._exact and not (self._outlines.format and is_loader):
            return True  # for the classes of its dicts and of their keys
        if owner.groups is not None:
            return False
        if isinstance(live, RandomState) or any(leaf.kind == "sharded" for leaf in leaves):
            return True
        names = {leaf.name for leaf in leaves}
        if any({leaf.name for leaf in node.leaves()} != names for _, node in found[1:]):
            return True  # for which ranks' keys are its own
        if any(leaf.kind == "dense" for leaf in leaves) and any(map(arrays.is_sharded, owner.held)):
            return True
        # Whether it loads into memory that a bare entry has too.
        count = len(self._bare_arrays)
        if not count or isinstance(live, torch.optim.Optimizer):
            return False
        shared = arrays.overlaps_among(self._bare_arrays + owner.held)
        return any(index >= count > overlap.region for index, overlap in shared.items())

    def _leaf(self, found: _Found, place: Place) -> _Build:
        names = list(dict.fromkeys(_stored(one, node.name) for one, node in found))
        first, node = found[0]
        if _is_generator(place) and (
            len(names) > 1 or (self._is_new and self._outlines.ranks == 1)
        ):
            if not (own := [pair for pair in found if pair[0].rank == self._rank]):
                return lambda: place.live
            first, node = own[0]
        elif len(names) > 1 and not owners.is_buffer(place.owner, place.path):
            if node.kind != "pickled":
                raise self._differed(place)
            self.pickles |= dict.fromkeys(names)
            self._checks.append(lambda: self._check_equal(map(self.pickles.get, names), place))
        self._leaves.append(leaf := Leaf(place, first, node, _stored(first, node.name)))
        if node.kind == "pickled":
            self.pickles[leaf.stored] = None

        def build() -> Any:
            if node.kind == "pickled":
                leaf.value = self._once(first, node, lambda: self.pickles[leaf.stored])
            elif isinstance(value := leaf.value, DTensor):
                # The program's own are one only within an object, which gets them all at once.
                scope = leaf.stored in self._targets.new or id(place.owner or leaf)
                sharding = scope, value.device_mesh, value.placements
                leaf.value = self._once(first, node, lambda: value, sharding)
            elif leaf.stored in self._targets.new and not arrays.is_sharded(value):
                leaf.value = self._once(first, node, lambda: value)
            return leaf.value

        return build

    # Building.

    def _once(self, one: Outline, node: Node, build: _Build, form: object = None) -> Any:
        """What was one object when it was saved is one again, if it is to have one `form`."""
        if node.number < 0:
            return build()
        if node.number in one.entangled and _stored(one, one.joint) in self.pickles:
            return self.pickles[_stored(one, one.joint)][node.number]
        if (key := (one.rank, node.number, form)) not in self._built:
            self._built[key] = build()
        return self._built[key]

    def _container(self, found: _Found, items: dict[Any, Any], place: Place) -> Any:
        node, values = found[0][1], list(items.values())
        if not node.detail:
            return items if node.kind == "dict" else values
        shells = [pickles.loads(d, _nothing) for d in {n.detail for _, n in found[1:]} if d]
        if len(items) == len(node.children) and all(n.keys == node.keys for _, n in found):
            if shells:
                self._check_equal([pickles.loads(node.detail, _nothing), *shells], place)
            return pickles.loads(node.detail, values.__getitem__)
        container = pickles.loads(node.detail, _nothing)
        for shell in shells:  # a module's state has the versions of its submodules there
            getattr(container, "_metadata", {}).update(getattr(shell, "_metadata", {}))
        return filling.retyped(container, items, deep=False)

    def _check_equal(self, values: Iterable[Any], place: Place) -> None:
        first, *others = values
        if not all(filling.are_equal(first, other) for other in others):
            raise self._differed(place)

    def _check_groups(self, owner: Owner, state: Any) -> None:
        """An optimizer would find this out itself, but only after the model has been loaded."""
        saved, live = item_of(state, "param_groups"), owner.groups
        usual = live and type(owner.live).load_state_dict is torch.optim.Optimizer.load_state_dict
        if not (live and usual and saved) or owner.live._optimizer_load_state_dict_pre_hooks:
            return
        counts = [("", len(saved), len(live))]
        for index, (group, parameters) in enumerate(zip(saved, live, strict=False)):
            counts.append((f".{index}.params", len(group["params"]), len(parameters)))
        for name, had, has in counts:
            if had != has:
                raise Unfit(f'it has {had} of "{owner.name}.param_groups{name}", not {has}')

    def _differed(self, place: Place) -> Unfit:
        return Unfit(
            f'"{place.name}" differed between the {self._outlines.ranks} ranks that saved it, and '
            f"rank {self._rank} of {self._ranks} has none of its own. Leave that entry out"
        )


def _stored(one: Outline, name: str) -> str:
    return one.renamed.get(name, name)


def _unwrapped(found: _Found) -> _Found:
    return [(one, Node(*n.children[0]) if n.kind == "object" else n) for one, n in found]


def _nothing(place: int) -> None:
    return None


def _is_generator(place: Place) -> bool:
    if place.owner:
        return isinstance(place.owner.live, RandomState) and place.live is not None
    several = isinstance(place.live, (list, tuple)) and place.live
    kinds = *filling.GENERATORS, RandomState
    return all(isinstance(one, kinds) for one in several or [place.live])
