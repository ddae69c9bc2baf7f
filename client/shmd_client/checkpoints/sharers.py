"""Finds what else has the memory of a state's tensors, and so may write to it during a copy."""

import collections
import contextlib
import gc
import itertools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage
from torch.nn import Embedding, EmbeddingBag, Module

from shmd_client.checkpoints import arrays
from shmd_client.checkpoints.flattening import Flat
from shmd_client.checkpoints.owners import Owner
from shmd_client.torch_glue import private as torch_private


class Sharers(NamedTuple):
    """What a survey has found out about one storage."""

    # How many tensors had it. If it gets more, it is surveyed again.
    tensors: int
    # Whether a module may change it in a forward pass.
    is_buffer: bool
    # Whether it is a module's parameter, and nothing has it but modules and the state.
    is_only_parameter: bool
    # Empty tensors with the version counters of its other tensors. One from `.data` has its own.
    counters: list[torch.Tensor]


known: "weakref.WeakKeyDictionary[UntypedStorage, Sharers]" = weakref.WeakKeyDictionary()


def survey(storages: Iterable[UntypedStorage], flat: Flat) -> None:
    """Makes sure that these are `known`. The heap is searched only if the objects do not tell."""
    counts = {one: torch_private.storage_use_count(one._cdata) - 1 for one in storages}
    counts = {one: n for one, n in counts.items() if one not in known or n > known[one].tensors}
    if not counts:
        return
    modules = [inner for one in flat.objects if isinstance(one, Module) for inner in one.modules()]
    optimizers = [one for one in flat.objects if isinstance(one, torch.optim.Optimizer)]
    kept = [t for one in optimizers for own in one.state.values() for t in arrays.items_in(own)]
    buffers, parameters = _tensors_of(modules)
    owned = _by_storage([*buffers, *parameters, *kept])
    saved = _by_storage(flat.tensors)
    on_heap: list[Any] = []
    if not all(owned[one] and len(owned[one] | saved[one]) >= n for one, n in counts.items()):
        on_heap = _modules_and_tensors(flat.objects)
        buffers, parameters = _tensors_of([one for one in on_heap if isinstance(one, Module)])
    as_buffer, as_parameter, found = map(_by_storage, (buffers, parameters, on_heap))
    for one, count in counts.items():
        only = bool(as_parameter[one]) and len(as_parameter[one] | saved[one]) >= count
        counters = [_counter_of(tensor) for tensor in found[one] if not tensor.is_inference()]
        known[one] = Sharers(count, bool(as_buffer[one]), only, counters)


def may_change_unnoticed(storage: UntypedStorage) -> bool:
    """torch cannot resize memory that it shares with NumPy, a file or another process."""
    found = known[storage]
    return found.is_buffer or not (storage.resizable() or found.is_only_parameter)


def storage_of(value: Any) -> UntypedStorage | None:
    """Of a dense tensor, of a DTensor's shard, or the storage itself."""
    if isinstance(value, UntypedStorage):
        return value
    with contextlib.suppress(RuntimeError):  # those within `vmap` have none
        if arrays.is_dense(tensor := arrays.local_part(value)):
            return tensor.untyped_storage()  # type: ignore[no-any-return]
    return None


def _modules_and_tensors(objects: list[object]) -> list[Any]:
    kinds: list[type] = [Module]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    found, wanted = gc.get_objects(), {*kinds, *arrays.PLAIN_TENSORS}
    if gc.get_freeze_count():  # which leaves those out
        found += [part for one in objects for part in Owner(one, "").held]
    return list(itertools.compress(found, map(wanted.__contains__, map(type, found))))


def _tensors_of(modules: list[Any]) -> tuple[list[Any], list[Any]]:
    """Those that a forward pass may change, and the other parameters."""
    buffers, parameters = list[Any](), list[Any]()
    for module in modules:
        own = vars(module)
        renorms = isinstance(module, (Embedding, EmbeddingBag)) and own.get("max_norm") is not None
        buffers += *filter(torch.is_tensor, own.values()), *own.get("_buffers", {}).values()
        (buffers if renorms else parameters).extend(own.get("_parameters", {}).values())
    return buffers, parameters


def _by_storage(values: list[Any]) -> dict[UntypedStorage, set[torch.Tensor]]:
    found = collections.defaultdict(set)
    for value in values:
        if (storage := storage_of(value)) is not None:
            found[storage].add(arrays.local_part(value))
    return found


def _counter_of(tensor: torch.Tensor) -> torch.Tensor:
    """It keeps no memory alive. A weak reference would make `swap_tensors` raise."""
    with torch.inference_mode(False):
        counter = tensor.detach()
        counter.data = counter.new_empty(0)
    return counter
