"""What `load` can tell about an object in the state without disturbing it."""

import collections
import functools
import itertools
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from shmd_client.checkpoints import arrays
from shmd_client.checkpoints.filling import GENERATORS

# A module that has its own version of a method, or any hook, may do anything as it loads.
_METHODS = (
    *("state_dict", "_save_to_state_dict", "get_extra_state"),
    *("load_state_dict", "_load_from_state_dict", "set_extra_state"),
)
_HOOKS = (
    *("_state_dict_pre_hooks", "_state_dict_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
# `held` looks no further than this, since a loader holds a whole dataset.
_MAX_DEPTH, _MAX_ITEMS, _MAX_OBJECTS = 5, 1000, 20_000
# A bare `state_dict()` does not tell its buffers from its parameters.
_USUAL_BUFFERS = frozenset({"running_mean", "running_var", "num_batches_tracked"})


class Owner:
    """An object with `load_state_dict`."""

    def __init__(self, live: Any, name: str) -> None:
        self.live, self.name = live, name
        # A module's parameters and buffers by key, in the order in which it loads them.
        self.tensors: dict[str, torch.Tensor] = {}
        # The prefixes of the keys of its submodules that load in their own way.
        self._custom = set() if isinstance(live, Module) else {""}
        if isinstance(live, Module):
            self._survey(live, "")
        # The live tensors to read into just before it loads, by their names in dcp.
        self.targets: dict[str, Any] = {}
        # Gives its saved state, once that has been read.
        self.build: Callable[[], Any] = dict
        self.template: Any = self.tensors

    def only_copies(self, key: object) -> bool:
        """Whether torch's own code loads this key of a module."""
        if not (isinstance(key, str) and self._custom):
            return isinstance(key, str)
        prefixes = itertools.accumulate(key.split(".")[:-1], "{}{}.".format, initial="")
        return self._custom.isdisjoint(prefixes)

    def has_loaded(self, state: Any) -> bool:
        """Whether `state` is the very tensors of a module that only copies as it loads."""
        same = not self._custom and isinstance(state, dict) and state.keys() == self.tensors.keys()
        return same and all(state[key] is tensor for key, tensor in self.tensors.items())

    @functools.cached_property
    def held(self) -> list[Any]:
        """The modules, tensors, arrays and generators near at hand among its attributes."""
        found: list[Any] = []
        seen, pending = set[int](), collections.deque([(self.live, 0)])
        while pending and len(seen) < _MAX_OBJECTS:
            value, depth = pending.popleft()
            if id(value) in seen or isinstance(value, (type, types.ModuleType)):
                continue
            seen.add(id(value))
            if isinstance(value, Module):
                found += [value, *value.parameters(), *value.buffers()]
            if isinstance(value, (*arrays.ARRAYS, *GENERATORS)) or arrays.is_sharded(value):
                found.append(value)
            elif depth < _MAX_DEPTH:
                inner: Any = (
                    value if isinstance(value, (dict, *arrays.SEQUENCES)) else _attributes(value)
                )
                inner = inner.values() if isinstance(inner, dict) else inner
                pending += ((item, depth + 1) for item in itertools.islice(inner, _MAX_ITEMS))
        return found

    @functools.cached_property
    def buffers(self) -> frozenset[str]:
        """The names of the buffers of the modules that it holds."""
        modules = [value for value in self.held if isinstance(value, Module)]
        return frozenset(_unwrapped(name) for m in modules for name, _ in m.named_buffers())

    @functools.cached_property
    def groups(self) -> list[list[torch.Tensor]] | None:
        """An optimizer's parameters, if its state is laid out in the usual way."""
        live = self.live
        usual = isinstance(live, Optimizer) and type(live).state_dict is Optimizer.state_dict
        return [group["params"] for group in live.param_groups] if usual else None

    def parameter_of(self, path: tuple[Any, ...]) -> torch.Tensor | None:
        """For a path in an optimizer's state: the parameter that the value is about."""
        if len(path) < 3 or path[0] != "state" or type(index := path[1]) is not int:
            return None
        for group in self.groups or ():
            if index < len(group):
                return None if path[-1] == "step" else group[index]
            index -= len(group)
        return None

    def _survey(self, module: Any, prefix: str) -> None:
        kind, own = type(module), vars(module)
        overrides = (n in own or getattr(kind, n) is not getattr(Module, n) for n in _METHODS)
        if any(overrides) or any(own.get(name) for name in _HOOKS):
            self._custom.add(prefix)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                self.tensors[prefix + name] = tensor
        for name, child in module._modules.items():
            if child is not None:
                self._survey(child, f"{prefix}{name}.")


def is_buffer(owner: Owner | None, path: tuple[Any, ...]) -> bool:
    """Whether a tensor in a state is a module's buffer, as far as can be told."""
    key = _unwrapped(str(path[-1])) if path else ""
    if owner and key in owner.buffers:
        return not isinstance(owner.tensors.get(path[-1]), torch.nn.Parameter)
    return key.rpartition(".")[2] in _USUAL_BUFFERS


def _unwrapped(name: str) -> str:
    """Wrappers such as DDP add a part to a tensor's name, and a `state_dict` may leave that out."""
    return re.sub(r"\b(module|_orig_mod|_\w+_wrapped_module)\.", "", name)


def _attributes(value: object) -> dict[str, Any]:
    """Without asking its `__getattr__`."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}
