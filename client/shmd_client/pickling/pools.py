"""Teaches multiprocessing's pickler about segments. Importing this module installs it."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
import torch.multiprocessing  # installs torch's own reducers, which ours wrap

from shmd_client.memory.cpu import CpuMapping
from shmd_client.memory.cuda.mapping import CudaMapping
from shmd_client.memory.mapping import containing
from shmd_client.memory.storage import SharedStorage
from shmd_client.pickling import reducers, storages

_torchs_tensor, _torchs_storage = map(storages.registered, (torch.Tensor, torch.UntypedStorage))


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if containing(storage.data_ptr()):
        return reducers.reduce_storage(storage)
    return (storages.by_value if reducers.is_sent_by_value(storage) else _torchs_storage)(storage)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if not tensor.is_leaf:
        return _torchs_tensor(tensor)  # which has the error for one in the middle of a graph
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        # torch would ask its GPU allocator about each part, and that knows nothing of ours.
        ours = tensor.is_cuda or (tensor.is_quantized and reducers.mapping_of(tensor))
        return (storages.reduce_to_storages if ours else _torchs_tensor)(tensor)
    if reducers.mapping_of(tensor) or reducers.is_sent_by_value(tensor.untyped_storage()):
        return reducers.reduce_view(tensor, isinstance(tensor, torch.nn.Parameter))
    return _torchs_tensor(tensor)


def _reduce_subclass(pickler: ForkingPickler, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and reducers.mapping_of(value):
        return storages.reduce_subclass(value, pickler.dispatch_table)
    return NotImplemented


ForkingPickler.register(torch.Tensor, _reduce_tensor)
ForkingPickler.register(torch.nn.Parameter, _reduce_tensor)
ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
ForkingPickler.register(np.ndarray, reducers.reduce_array)
ForkingPickler.register(SharedStorage, reducers.reduce_storage)
ForkingPickler.register(CpuMapping, reducers.reduce_mapping)
ForkingPickler.register(CudaMapping, reducers.reduce_mapping)
ForkingPickler.reducer_override = _reduce_subclass  # type: ignore[method-assign, assignment]
