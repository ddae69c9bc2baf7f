"""The names that pickles stored by earlier releases have, and what each of them is now.

Their modules are gone. `shmd_client/__init__.py` makes each from this table when a pickle asks for
it. A name that is still where it was needs no entry.
"""

import pickle
from typing import Any

import numpy as np

from shmd_client.cache.cache import Cache, CacheStats
from shmd_client.link.listing import PoolInfo, SegmentInfo
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.objects.channel import Channel
from shmd_client.objects.records import Records
from shmd_client.pickling import rebuild


def _restore(tensor: Any, requires_grad: bool, parameter: bool) -> Any:
    import torch

    if parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _sent_tensor(storage: Any, view: Any, conjugated: bool, negated: bool, *flags: bool) -> Any:
    form = 0, *view[:3], conjugated, negated, False
    return _restore(rebuild.view(storage, view[3], form), *flags)


def _queued_tensor(storage: Any, dtype: str, shape: Any, strides: Any, *flags: bool) -> Any:
    return _restore(rebuild.view(storage, 0, (0, dtype, shape, strides)), *flags)


def _large_item(mapping: SegmentMapping, spans: list[tuple[int, int]]) -> Any:
    storages = [mapping.storage(*span) for span in spans[1:]]
    return pickle.loads(mapping.bytes(*spans[0]).data, buffers=storages)


MODULES: dict[str, dict[str, Any]] = {
    "connection": {},
    "connection.link": {"_unpickle": lambda *route: route},
    "connection.listing": {"PoolInfo": PoolInfo, "SegmentInfo": SegmentInfo},
    "pickling.code": {
        "fill_class": rebuild.fill_class,
        "in_module": rebuild.in_module,
        "load_code": rebuild.load_code,
    },
    "pickling.reducers": {
        "_rebuild_array": rebuild.mapped_array,
        "_rebuild_mapping": rebuild.mapping,
        "_rebuild_storage": rebuild.mapped_storage,
        "_rebuild_tensor": _sent_tensor,
    },
    "sharing": {},
    "sharing.cache": {"Cache": Cache, "CacheStats": CacheStats},
    "sharing.cache_values": {
        "array_at": lambda slot, offset, *form: rebuild.array(slot, (*form, 0, True)),
        "tensor_at": lambda slot, offset, *form: rebuild.tensor(slot, form),
    },
    "sharing.channel": {"Channel": Channel},
    "sharing.record_items": {
        "private_object": rebuild.laid_out,
        "private_storage": rebuild.storage,
        "private_tensor": lambda data, *form: rebuild.view(rebuild.storage(data), 0, (0, *form)),
    },
    "sharing.records": {"Records": Records},
    "sharing.unpickler": {
        "array_subclass": np.ndarray.view,
        "masked": rebuild.masked,
        "same": rebuild.same,
        "sparse": rebuild.sparse,
    },
    "sync.handle": {"_rebuild": lambda kind, call, timeout: rebuild.handle(kind, call[1], timeout)},
    "sync.message": {"_rebuild": _queued_tensor, "_restore": _restore, "_unspill": _large_item},
    "tensors": {},
    "tensors.parts": {"parametrized": rebuild.parametrized},
    "torch_private": {"typed": rebuild.typed_storage},
}
