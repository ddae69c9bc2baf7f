"""Gives each process its own copy of the small tensors that a module may write as it runs.

Where memory is protected, one write to BatchNorm's statistics or to a rotary cache would end the
process's use of CUDA. Parameters and large buffers, which are weights, stay shared.
"""

import collections
import gc
import itertools
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch

from shmd_client.memory.mapping import containing

Storage = torch.UntypedStorage

# For each tensor, and for all of them together unless 1/32 of the object is more.
_LIMITS = 1 << 20, 2 << 20
# A buffer that is not in the state dict is no weight. A rotary cache of 32,768 positions by 128
# float32s fits.
_LIMITS_IF_NOT_SAVED = 16 << 20, 32 << 20

_NOT_STATE = (torch.nn.Module, type, types.ModuleType, types.FunctionType)


def make_buffers_private(objects: Collection[Any]) -> None:
    """`objects` is all that one unpickling made. Tensors that share a storage still do."""
    views: dict[Storage, list[torch.Tensor]] = collections.defaultdict(list)
    for obj in objects:
        if isinstance(obj, torch.Tensor) and _is_protected(obj):
            views[obj.untyped_storage()].append(obj)
    allowance = sum(storage.nbytes() for storage in views) // 32
    modules = [obj for obj in objects if isinstance(obj, torch.nn.Module)]

    def storages_of(tensors: Iterator[Any]) -> set[Storage]:
        found = {t.untyped_storage() for t in tensors if t is not None and _is_protected(t)}
        return {s for s in found if not any(isinstance(t, torch.nn.Parameter) for t in views[s])}

    # A quantised layer unpickles without the set.
    names = ((m, n) for m in modules for n in vars(m).get("_non_persistent_buffers_set", ()))
    unsaved = storages_of(getattr(module, name, None) for module, name in names)
    others = storages_of(_held_by(modules, set(map(id, objects)))) - unsaved
    chosen = [
        *_smallest(unsaved, *_LIMITS_IF_NOT_SAVED, allowance),
        *_smallest(others, *_LIMITS, allowance),
    ]
    for storage in chosen:
        own = _copy_of(storage)
        vars(own)["sent_by_value"] = True
        with torch.no_grad():
            for view in views[storage]:
                view.set_(own, view.storage_offset(), view.shape, view.stride())
    # The caller may use them on any stream.
    for device in {storage.device for storage in chosen} - {torch.device("cpu")}:
        torch.cuda.current_stream(device).synchronize()


def is_sent_by_value(storage: Storage) -> bool:
    """Whether it is one of these copies. A process that it is sent to must get its own too."""
    return "sent_by_value" in vars(storage)


def _held_by(modules: list[torch.nn.Module], made: set[int]) -> Iterator[torch.Tensor]:
    """Their buffers, and tensors in their other attributes, however deep."""
    pending: list[Any] = [vars(module) for module in modules]
    seen = set()
    while pending:
        obj = pending.pop()
        if isinstance(obj, torch.Tensor):
            yield obj
        elif id(obj) not in seen and not isinstance(obj, _NOT_STATE):
            seen.add(id(obj))
            if id(obj) in made or isinstance(obj, dict):
                pending += gc.get_referents(obj)


def _smallest(found: set[Storage], each: int, together: int, allowance: int) -> Iterator[Storage]:
    """Of one size, all or none: hundreds of alike buffers are a quantised model's weights."""
    room = max(together, allowance)
    for size, group in itertools.groupby(sorted(found, key=Storage.nbytes), Storage.nbytes):
        alike = list(group)
        room -= size * len(alike)
        if size > each or room < 0:
            return
        yield from alike


def _copy_of(storage: Storage) -> Storage:
    """Protected memory on the CPU is pinned, so its copy is too."""
    size, device = storage.nbytes(), storage.device
    copy = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=device.type == "cpu")
    copy.untyped_storage().copy_(storage)
    return copy.untyped_storage()


def _is_protected(tensor: torch.Tensor) -> bool:
    if tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return False
    try:
        mapping = containing(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return False  # it has no storage
    return mapping is not None and mapping.protected
