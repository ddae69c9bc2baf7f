"""Gives each process its own copy of the small tensors that a module may write as it runs.

Where memory is protected, one write to BatchNorm's statistics or to a rotary cache would end the
process's use of CUDA. Parameters and large buffers, which are weights, stay shared.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from shmd_client.pickling import reducers

_SMALL = 1 << 20
# For a buffer that is not in the state dict, and so is no weight. A rotary cache of 32,768
# positions by 128 float32s fits.
_SMALL_IF_NOT_SAVED = 16 << 20


def make_private(objects: Iterable[Any]) -> None:
    """`objects` is all that one unpickling made. Tensors that share a storage still do."""
    views: dict[torch.UntypedStorage, list[torch.Tensor]] = collections.defaultdict(list)
    small: set[torch.UntypedStorage] = set()
    for obj in objects:
        if isinstance(obj, torch.Tensor) and _is_protected(obj):
            views[obj.untyped_storage()].append(obj)
        elif isinstance(obj, torch.nn.Module):
            small.update(_small_storages(obj))
    devices = set()
    for storage in small:
        if not any(isinstance(view, torch.nn.Parameter) for view in views[storage]):
            own = reducers.send_by_value(storage.clone())
            devices.add(own.device)
            for view in views[storage]:
                with torch.no_grad():
                    view.set_(own, view.storage_offset(), view.shape, view.stride())
    # The caller may use them on any stream.
    for device in devices - {torch.device("cpu")}:
        torch.cuda.current_stream(device).synchronize()


def _small_storages(module: torch.nn.Module) -> Iterator[torch.UntypedStorage]:
    """Of its buffers, and of tensors that it keeps as attributes or in a list, tuple or dict."""
    attributes = vars(module)
    unsaved = attributes.get("_non_persistent_buffers_set", ())
    for value in attributes.values():
        items = value if isinstance(value, (list, tuple)) else [value]
        for name, item in value.items() if isinstance(value, dict) else enumerate(items):
            if isinstance(item, torch.Tensor) and _is_protected(item):
                limit = _SMALL_IF_NOT_SAVED if name in unsaved else _SMALL
                if item.untyped_storage().nbytes() <= limit:
                    yield item.untyped_storage()


def _is_protected(tensor: torch.Tensor) -> bool:
    mapping = None if tensor.is_quantized else reducers.mapping_of(tensor)
    return mapping is not None and mapping.protected
