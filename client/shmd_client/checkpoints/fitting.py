"""Fits a live state to a saved one.

dcp loads only the keys that a state already has, and turns keys into strings. A new optimizer has
no moments yet, so dcp would leave it without any, and say nothing. We therefore store each rank's
outline, which is its state with None for every leaf, and rebuild from that. The one other leaf is
the number of "params" in each of an optimizer's groups.
"""

import contextlib
import pickle
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp

from shmd_protos.errors import Mismatch

# An attribute of the metadata. It has only built-in types, so dcp opens it without shmd.
_OUTLINES = "shmd_outlines"
# In an outline, a key of any other type is a tuple of this, its text and its pickle.
_PICKLED = "shmd_pickled_key"

Path = tuple[Any, ...]
# Gives a value once its leaves have been loaded. Until it is called, no container is changed.
Finish = Callable[[], Any]


def is_stateful(value: object) -> bool:
    """As `isinstance(value, Stateful)`, which takes longer than to copy a small tensor."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _has_stateful(value: object) -> bool:
    if is_stateful(type(value)):  # a config may hold a class, or answer to any attribute
        return True
    if isinstance(value, (list, tuple)):
        return any(map(_has_stateful, value))
    return isinstance(value, Mapping) and any(map(_has_stateful, value.values()))


def resolved(state: dict[str, Any]) -> dict[str, Any]:
    """With each object's `state_dict()` in its place.

    dcp does that only at the top. It would pickle a list of optimizers, and load copies that the
    program does not use.
    """

    def inner(value: Any) -> Any:
        if not _has_stateful(value):
            return value
        if is_stateful(type(value)):
            return value.state_dict()
        if isinstance(value, Mapping):
            return {key: inner(item) for key, item in value.items()}
        return list(map(inner, value))

    return {k: v.state_dict() if is_stateful(v) else inner(v) for k, v in state.items()}


def outline_of(value: object, name: object = None) -> Any:
    if isinstance(value, torch.Tensor):
        return None
    if isinstance(value, Mapping):
        return {_plain(key): outline_of(inner, key) for key, inner in value.items()}
    if isinstance(value, list) and _is_taken_apart(value):
        return [outline_of(inner) for inner in value]
    return len(value) if isinstance(value, list) and name == "params" else None


def _is_taken_apart(value: object) -> bool:
    """By dcp, which pickles any other list whole."""
    if isinstance(value, list):
        return any(map(_is_taken_apart, value))
    return isinstance(value, (Mapping, torch.Tensor))


def _plain(key: object) -> object:
    if type(key) is tuple and all(_plain(inner) is inner for inner in key):
        return key
    if type(key) in (str, int, float, bool, bytes, type(None)):
        return key
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        return _PICKLED, str(key), pickle.dumps(key)
    return str(key)


def _is_pickled(key: object) -> bool:
    return type(key) is tuple and key[:1] == (_PICKLED,)


def _text_of(key: Any) -> str:
    return str(key[1] if _is_pickled(key) else key)


def _original(key: Any) -> object:
    return pickle.loads(key[2]) if _is_pickled(key) else key


def store_outlines(metadata: dcp.Metadata, outlines: Sequence[Any]) -> None:
    """Equal ones become one object, which pickle stores once."""
    setattr(metadata, _OUTLINES, [outlines[0] if one == outlines[0] else one for one in outlines])


class _OfSomeRanks(NamedTuple):
    """The outline under a key that not all ranks had. Only a state that has the key gets it."""

    outline: Any


def _merged(outlines: Sequence[Any]) -> Any:
    if not all(isinstance(outline, dict) for outline in outlines):
        return outlines[0]
    by_key: dict[Any, list[Any]] = {}
    for outline in outlines:
        for key, inner in outline.items():
            by_key.setdefault(key, []).append(inner)
    return {
        key: _merged(found) if len(found) == len(outlines) else _OfSomeRanks(_merged(found))
        for key, found in by_key.items()
    }


def _from_paths(metadata: dcp.Metadata) -> Any:
    """For a checkpoint that has no outlines, from the paths that dcp keeps."""
    root: dict[Any, Any] = {}
    for path in (metadata.planner_data or {}).values():
        level = root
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


class Fit:
    """`leaves` is the flat state for dcp to load, after which `apply` puts it in place."""

    def __init__(
        self, state: dict[str, Any], metadata: dcp.Metadata, rank: int, ranks: int, what: str
    ) -> None:
        self.leaves: dict[str, Any] = {}
        self._state, self._saved, self._what = state, metadata.state_dict_metadata, what
        outlines = getattr(metadata, _OUTLINES, None)
        # With no outlines, we cannot tell this rank's keys from those of another pipeline stage.
        self._exact = bool(outlines)
        if outlines:
            outline = outlines[rank] if len(outlines) == ranks else _merged(outlines)
        else:
            outline = _from_paths(metadata)
        # The object whose `state_dict()` is being fitted. Paths then start with its whole name.
        self._owner: Any = None
        self._finishes = {}
        for key, value in state.items():
            fit = self._fit_object if is_stateful(value) else self._fit
            self._finishes[key] = fit(value, outline.get(_plain(key)), (key,))

    def apply(self) -> None:
        for key, finish in self._finishes.items():
            self._state[key] = finish()

    def _fit_object(self, live: Any, outline: Any, path: Path) -> Finish:
        self._owner = live
        finish = self._fit(live.state_dict(), outline, (".".join(map(str, path)),))
        self._owner = None

        def load() -> Any:
            live.load_state_dict(finish())
            return live

        return load

    def _fit(self, live: Any, outline: Any, path: Path) -> Finish:
        name = ".".join(map(str, path))
        if isinstance(outline, _OfSomeRanks):
            outline = outline.outline
        if isinstance(self._owner, torch.optim.Optimizer) and path[1:2] == ("param_groups",):
            count = len(outline) if len(path) == 2 and isinstance(outline, list) else outline
            if isinstance(count, int) and isinstance(live, list) and count != len(live):
                raise self._mismatch(f'it has {count} of "{name}", not {len(live)}')
        if self._owner is None and _has_stateful(live):
            if name in self._saved:
                raise self._mismatch(
                    f'its "{name}" was pickled whole, so cannot be loaded in place'
                )
            if is_stateful(type(live)):
                return self._fit_object(live, outline, path)
            if isinstance(outline, list) and len(outline) != len(live):
                raise self._mismatch(f'it has {len(outline)} of "{name}", not {len(live)}')
            if isinstance(live, tuple):
                items_of = self._fit(list(live), outline, path)
                return lambda: getattr(live, "_make", tuple)(items_of())
        if name in self._saved and not isinstance(outline, (dict, list)):
            self.leaves[name] = self._leaf(live, name, path)
            return lambda: self.leaves[name]
        if isinstance(outline, list):
            items = live if isinstance(live, list) else []
            finishes = [
                self._fit(items[index] if index < len(items) else None, inner, (*path, index))
                for index, inner in enumerate(outline)
            ]
            return lambda: _refilled(items, [finish() for finish in finishes])
        if isinstance(outline, dict) or isinstance(live, Mapping):
            return self._fit_mapping(live if isinstance(live, Mapping) else {}, outline, path)
        if isinstance(live, list) and live and _is_taken_apart(live):
            return self._fit(live, [None] * len(live), path)
        raise self._mismatch(f'it has no "{name}"')

    def _fit_mapping(self, live: Mapping[Any, Any], outline: Any, path: Path) -> Finish:
        saved = {_text_of(key): key for key in outline or ()}
        keys = {str(key): key for key in live}
        if isinstance(self._owner, torch.optim.Optimizer) and path[1:] == ("state",):
            # A parameter that had not been stepped has no state, whatever it has now.
            keys = {text: key for text, key in keys.items() if text in saved}
        extra = [
            text
            for text, key in saved.items()
            if text not in keys and not isinstance(outline[key], _OfSomeRanks)
        ]
        if isinstance(self._owner, torch.nn.Module) and len(path) == 1:
            if extra and self._exact:
                raise self._mismatch(f'it has "{path[0]}.{extra[0]}", which this module lacks')
        elif not keys or (self._exact and self._owner is not None):
            keys |= {text: _original(saved[text]) for text in extra}
        finishes = {
            key: self._fit(
                live.get(key), outline[saved[text]] if text in saved else None, (*path, key)
            )
            for text, key in keys.items()
        }
        target = live if isinstance(live, MutableMapping) else {}
        return lambda: _refilled(target, {key: finish() for key, finish in finishes.items()})

    def _leaf(self, live: Any, name: str, path: Path) -> Any:
        saved = self._saved[name]
        if not isinstance(saved, dcp.TensorStorageMetadata):
            if isinstance(live, torch.Tensor) and isinstance(self._owner, torch.nn.Module):
                raise self._mismatch(f'its "{name}" is no tensor')
            return None
        if isinstance(live, torch.Tensor):
            if torch.nn.parameter.is_lazy(live):
                raise self._mismatch(f'"{name}" has no shape yet: run the lazy module once')
            if live.size() != saved.size:
                shapes = f"{list(saved.size)}, not {list(live.size())}"
                raise self._mismatch(f'its "{name}" has shape {shapes}')
            return live
        parameter = self._parameter_of(path)
        if parameter is not None and parameter.size() == saved.size and path[-1] != "step":
            return torch.empty_like(parameter, dtype=saved.properties.dtype)  # sharded as it is
        if len(saved.chunks) > 1:
            raise self._mismatch(
                f'its "{name}" is sharded, and this state has no tensor there to say how. Give the '
                "optimizer itself, or use torch.distributed.checkpoint.state_dict.get_state_dict"
            )
        return torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")

    def _parameter_of(self, path: Path) -> torch.Tensor | None:
        if not (isinstance(self._owner, torch.optim.Optimizer) and len(path) > 3):
            return None
        if path[1] == "state" and isinstance(index := path[2], int):
            for group in self._owner.param_groups:
                if index < len(group["params"]):
                    parameter: torch.Tensor = group["params"][index]
                    return parameter
                index -= len(group["params"])
            raise self._mismatch(f'its "{path[0]}" has more parameters than this optimizer')
        return None

    def _mismatch(self, why: str) -> Mismatch:
        return Mismatch(f"{self._what} does not fit this state: {why}. Nothing was loaded.")


def _refilled(container: Any, content: Any) -> Any:
    """In place, since the caller may have other references to it."""
    if isinstance(container, list):
        container[:] = content
        return container
    for key in container.keys() - content.keys():
        del container[key]
    for key, value in content.items():
        container[key] = value
    return container
