"""Puts loaded values into the program's own tensors, arrays, generators and containers."""

import collections
import contextlib
import random
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.nn import Parameter

from shmd_client.checkpoints import arrays
from shmd_client.checkpoints.arrays import ATOMS, SEQUENCES, Overlap
from shmd_client.checkpoints.outline import is_stateful
from shmd_client.pickling.spans import Span

GENERATORS = (
    torch.Generator,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
)
# Below this depth `relinked` does not look.
_MAX_DEPTH = 100


class Filler:
    """Its tables go by id, so the caller keeps the live and the loaded values."""

    def __init__(self, tangled: dict[int, int], exact: bool) -> None:
        """`tangled` has a region for each live array that overlaps another.

        Without `exact`, the step tells neither the classes of its dicts nor what shared memory.
        """
        self._tangled, self._exact = tangled, exact
        # For a loaded array that shared memory when it was saved: where it was.
        self.origins: dict[int, Overlap] = {}
        # Each live generator that has been filled, and the loaded one.
        self.reseeded: list[tuple[Any, Any]] = []
        self._claims: dict[int, list[tuple[Span, object, Any]]] = collections.defaultdict(list)
        self._results: dict[tuple[int, int], Any] = {}
        # The loaded value that each live one was given, and the other way round.
        self._given: dict[int, tuple[Any, Any]] = {}
        self._homes: dict[int, Any] = {}
        self._relinked: dict[int, tuple[Any, Any]] = {}

    def fill(self, live: Any, value: Any) -> Any:
        """Returns `live`, now equal to `value`, or else what is to take its place."""
        if live is value or type(live) in ATOMS or type(value) in ATOMS:
            return value
        if (pair := (id(live), id(value))) in self._results:
            return self._results[pair]
        if id(live) in self._given:  # it is in the state twice, and those were saved apart
            return value
        self._given[id(live)] = live, value
        if isinstance(value, (Mapping, *SEQUENCES)):
            untyped = not self._exact and type(value) is dict and isinstance(live, MutableMapping)
            fits = untyped or _is_refillable(live, value)
            self._results[pair] = live if fits else value  # for a container that contains itself
            result = _mapped(value, lambda key, item: self.fill(item_of(live, key), item))
            if fits and type(live) is not type(result):
                result = retyped(live, result, deep=False)
            elif fits:
                result = _refilled(live, result)
            elif isinstance(live, tuple) and _has_the_same_items(live, result):
                result = live
        else:
            result = live if self._overwrite(live, value) else value
        if result is live and isinstance(live, GENERATORS):
            self.reseeded.append((live, value))
        if result is not value:
            self._homes.setdefault(id(value), result)
        self._results[pair] = result
        return result

    def relinked(self, value: Any, into_objects: bool, depth: int = 0) -> Any:
        """After `fill`: what else refers to a loaded value gets the live one that took it in."""
        value = self._homes.get(id(value), value)
        if type(value) in ATOMS or not self._homes or depth > _MAX_DEPTH or is_stateful(value):
            return value
        if id(value) not in self._relinked:
            self._relinked[id(value)] = value, value
            result = _mapped(value, lambda _, item: self.relinked(item, into_objects, depth + 1))
            self._relinked[id(value)] = value, result
            if into_objects and type(getattr(value, "__dict__", None)) is dict:
                self.relinked(vars(value), into_objects, depth + 1)
        return self._relinked[id(value)][1]

    def claim(self, live: Any, value: Any, anyway: bool = False) -> bool:
        """Whether `value` may go into `live` without spoiling what has gone into the same bytes."""
        if id(live) not in self._tangled or not (span := arrays.span_of(live)):
            return True
        # Two claims agree if they lay the same saved memory over the live memory in the same way.
        first, strides = layout = arrays.layout_of(span)
        loaded = arrays.layout_of(arrays.span_of(value) or span)
        origin = self.origins.get(id(value)) or Overlap(-1, 0, *loaded)
        stretch = strides != origin.strides and (layout, len(span), origin)
        laying = origin.region, first - origin.first, stretch
        claims = self._claims[self._tangled[id(live)]]
        for other, its_laying, its_value in claims:
            if other.start < span.stop and span.start < other.stop and not anyway:
                same = (arrays.layout_of(other), len(other)) == (layout, len(span))
                guess = not self._exact and (not same or are_equal(value, its_value))
                if not (its_laying == laying or guess):
                    return False
        claims.append((span, laying, value))
        return True

    def _overwrite(self, live: Any, value: Any) -> bool:
        if isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor):
            flag = self._exact and needs_flag(
                live, value.requires_grad, isinstance(value, Parameter)
            )
            fits = can_hold(live, value) and (live.is_leaf or not flag)
            return fits and self.claim(live, value) and _copy(live, value, flag)
        if isinstance(live, np.ndarray) and isinstance(value, np.ndarray):
            kinds = {type(live), type(value)}
            plain = kinds <= {np.ndarray, np.memmap} or len(kinds) == 1
            fits = plain and (live.shape, live.dtype) == (value.shape, value.dtype)
            if fits := fits and live.flags.writeable and self.claim(live, value):
                _assign(live, value)
            return fits
        if type(live) is not type(value):
            return False
        if isinstance(live, (set, bytearray)):
            _refilled(live, value)
            return True
        if isinstance(live, np.random.Generator):  # several may have one bit generator
            return self.fill(live.bit_generator, value.bit_generator) is live.bit_generator
        return isinstance(live, GENERATORS) and _reseed(live, value)


def replaced(value: Any, by_id: dict[int, Any]) -> Any:
    """With these in place of the bare values of those ids."""
    filler = Filler({}, True)
    filler._homes = by_id
    return filler.relinked(value, False)


def needs_flag(live: torch.Tensor, requires_grad: bool, is_parameter: bool) -> bool:
    """A parameter is not frozen by a detached copy of itself, such as a `state_dict()` has."""
    return live.requires_grad != requires_grad and is_parameter >= isinstance(live, Parameter)


def item_of(container: Any, key: Any) -> Any:
    if isinstance(container, Mapping):
        return container.get(key)
    is_there = isinstance(container, SEQUENCES) and type(key) is int and 0 <= key < len(container)
    return container[key] if is_there else None


def retyped(live: Any, value: Any, deep: bool = True) -> Any:
    """For a step that does not tell the classes of its dicts: `value`, in the live ones."""
    if deep and type(value) in (dict, list):
        value = _mapped(value, lambda key, item: retyped(item_of(live, key), item))
    if type(value) is not dict or not isinstance(live, MutableMapping):
        return value
    for key in live.keys() - value.keys():
        del live[key]
    for key, item in value.items():
        live[key] = item
    return live


def can_hold(live: torch.Tensor, value: torch.Tensor) -> bool:
    kinds = {type(live), type(value)}
    if len(kinds) > 1 and not kinds <= {torch.Tensor, Parameter}:
        return False
    forms = [
        (t.dtype, t.layout, t.is_meta, t.is_nested or t.shape, getattr(t, "placements", None))
        for t in (live, value)
    ]
    return forms[0] == forms[1] and not (arrays.is_dense(live) and not is_writable(live))


def is_writable(tensor: torch.Tensor) -> bool:
    """Whether a dense tensor has memory of its own for each element."""
    if tensor.is_contiguous():
        return not tensor.is_meta and bool(tensor.data_ptr() or not tensor.numel())
    reach = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride < reach:
            return False
        reach += (length - 1) * stride
    return bool(tensor.data_ptr())


def are_equal(first: Any, second: Any) -> bool:
    """Equal values may have different pickles, as a set of strings does in another process."""
    if type(first) is not type(second):
        return False
    if isinstance(first, torch.Tensor) and not arrays.is_sharded(first):
        first, second = first.cpu(), second.cpu()
    if arrays.is_dense(first):
        alike = (first.dtype, first.shape) == (second.dtype, second.shape)
        return alike and arrays.checksum(first) == arrays.checksum(second)
    if type(first) in (*ATOMS, set, frozenset) or isinstance(first, type) or first is second:
        return bool(first is second or first == second or repr(first) == repr(second) == "nan")
    if type(first) is dict:
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    if type(first) in (list, tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    try:
        parts = [one.__reduce_ex__(4) for one in (first, second)]
        return are_equal(*([*one[:3], *(list(rest or ()) for rest in one[3:5])] for one in parts))
    except (TypeError, RecursionError):
        return False


def _mapped(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """With `change(key, item)` for each item. Only a tuple is not changed in place."""
    if not arrays.items_in(value):
        return value
    pairs = list(value.items() if isinstance(value, Mapping) else enumerate(value))
    changed = {key: new for key, item in pairs if (new := change(key, item)) is not item}
    if changed and isinstance(value, tuple):
        return getattr(value, "_make", type(value))([changed.get(*pair) for pair in pairs])
    with contextlib.suppress(TypeError):  # a frozen one keeps its own items, which are equal
        for key, new in changed.items():
            value[key] = new
    return value


def _has_the_same_items(live: tuple[Any, ...], value: Any) -> bool:
    return type(live) is type(value) and list(map(id, live)) == list(map(id, value))


def _is_refillable(live: Any, value: Any) -> bool:
    if isinstance(live, collections.deque) and live.maxlen != getattr(value, "maxlen", None):
        return False
    # By name, since a class that was pickled by value comes back as a new one.
    alike = repr(type(live)) == repr(type(value)) and not hasattr(live, "__slots__")
    mutable = isinstance(live, (dict, list, collections.deque, collections.UserDict))
    return mutable and (alike or type(live) is type(value))


def _refilled(live: Any, value: Any) -> Any:
    """Past the methods of a subclass, which have had their say as `value` was unpickled."""
    base: Any
    for base in (collections.OrderedDict, dict, set, list, collections.deque, bytearray):
        if isinstance(live, base):
            base.clear(live)
            if isinstance(live, dict):
                for key, item in base.items(value):
                    base.__setitem__(live, key, item)
            else:
                (base.update if base is set else base.extend)(live, value)
            break
    if isinstance(live, collections.defaultdict):
        live.default_factory = value.default_factory
    if getattr(value, "__dict__", value) is not value:
        vars(live).update(vars(value))
    return live


def _copy(live: torch.Tensor, value: torch.Tensor, with_flag: bool) -> bool:
    try:
        with torch.inference_mode(live.is_inference()), torch.no_grad():
            live.copy_(value)
            if with_flag:
                live.requires_grad_(value.requires_grad)
    except RuntimeError:  # as for another number of values in CSR, or another quantisation scheme
        return False
    if not arrays.is_sharded(live):
        # A subclass has copied the tensors that it wraps.
        wraps = not arrays.is_dense(live)
        vars(live).update(
            {k: v for k, v in vars(value).items() if not (wraps and torch.is_tensor(v))}
        )
    return True


def _assign(live: Any, value: Any) -> None:
    if masked := isinstance(live, np.ma.MaskedArray):
        live.soften_mask()  # a hard mask would keep what it hides
    live[...] = value
    if masked:
        live.fill_value = value.fill_value
        if value.hardmask:
            live.harden_mask()


def _reseed(live: Any, value: Any) -> bool:
    try:
        if isinstance(live, torch.Generator):
            live.set_state(value.get_state())
        else:
            live.__setstate__(value.__getstate__())
    except (ValueError, RuntimeError):  # it has another algorithm, or another kind of device
        return False
    return True
