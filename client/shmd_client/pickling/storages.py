"""Pickling for another process without moving ordinary tensors to /dev/shm, as torch would."""

import copyreg
import functools
import io
import pickle
from collections.abc import Callable, Container, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shmd_client import torch_private
from shmd_client.memory.cuda.mapping import CudaMapping
from shmd_client.memory.mapping import containing
from shmd_client.pickling.reducers import Reducer, mapping_of, reduce_view


def registered(kind: type) -> Reducer:
    """How multiprocessing pickles that type."""
    reducer: Reducer = ForkingPickler._extra_reducers[kind]  # type: ignore[attr-defined]
    return reducer


def registrations() -> int:
    """Grows when a type is given a reducer, after which `reducers_with` is out of date."""
    extra: dict[type, Reducer] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    return len(copyreg.dispatch_table) + len(extra)


def reducers_with(ordinary: Reducer) -> dict[type, Reducer]:
    """multiprocessing's reducers, with `ordinary` for any storage that is not shared already.

    Tensors are left to their own `__reduce_ex__`, which knows every layout and subclass, and ends
    at their storages. Pickle remembers those, so tensors that share one still do.
    """
    theirs = registered(torch.UntypedStorage)

    def reduce_storage(storage: torch.UntypedStorage) -> Any:
        # torch calls every GPU storage shared.
        shared = storage.device.type == "cpu" and storage.is_shared()
        return (theirs if shared or containing(storage.data_ptr()) else ordinary)(storage)

    extra: dict[type, Reducer] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    table = {**copyreg.dispatch_table, **extra, torch.UntypedStorage: reduce_storage}
    del table[torch.nn.Parameter]
    return {**table, torch.Tensor: reduce_to_storages}


def reduce_subclass(value: Any, reducers: Container[type]) -> Any:
    """For `reducer_override`, since a table of reducers matches only exact types."""
    if isinstance(value, torch.Tensor) and type(value) not in reducers:
        return reduce_to_storages(value)
    return NotImplemented


def reduce_to_storages(tensor: torch.Tensor) -> Any:
    def improve(rebuild: Any, args: tuple[Any, ...]) -> Any:
        if rebuild is torch_private.rebuild_sparse:
            return _reduce_sparse(args, tensor.requires_grad)
        dense = rebuild in (torch_private.rebuild_dense, torch_private.rebuild_dense_with_dtype)
        if dense and isinstance(mapping_of(tensor), CudaMapping):
            return reduce_view(tensor)
        return rebuild, args

    return rewrite(reduce_like_torch(tensor), improve)


def rewrite(reduced: Any, change: Callable[[Any, tuple[Any, ...]], Any]) -> Any:
    """Changes the call that makes a tensor, which a subclass or attributes wrap in another."""
    rebuild, args, *rest = reduced
    if rebuild is not torch_private.rebuild_subclass:
        return *change(rebuild, args), *rest
    inner, kind, inner_args, state = args
    inner, inner_args = change(inner, inner_args)
    return rebuild, (inner, kind, inner_args, state), *rest


def _reduce_sparse(args: tuple[Any, ...], requires_grad: bool) -> Any:
    """torch's rebuilder adds each result to a global list, which would hold its memory for good."""
    layout, parts = args
    parts = tuple(part.detach() if isinstance(part, torch.Tensor) else part for part in parts)
    options: dict[str, Any] = {"check_invariants": False, "requires_grad": requires_grad}
    if layout == torch.sparse_coo:
        options["is_coalesced"] = parts[3]
        return functools.partial(torch.sparse_coo_tensor, **options), parts[:3]
    return functools.partial(torch.sparse_compressed_tensor, layout=layout, **options), parts


def reduce_like_torch(tensor: torch.Tensor) -> Any:
    """torch's own reduction, in a form that loads whatever the dtype."""
    return rewrite(tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL), _with_typed_storage)


def _with_typed_storage(rebuild: Any, args: tuple[Any, ...]) -> Any:
    """For newer dtypes, such as uint16, torch pickles an untyped storage and needs a typed one."""
    if args and isinstance(args[0], torch.UntypedStorage) and rebuild.__module__[:6] == "torch.":
        args = torch_private.typed(args[0], torch.uint8), *args[1:]
    return rebuild, args


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def by_value(storage: torch.UntypedStorage) -> Any:
    return _rebuild, (bytes_of(storage).cpu().numpy(), storage.device)


def _rebuild(content: npt.NDArray[np.uint8], device: torch.device) -> torch.UntypedStorage:
    # A copy, since NumPy's memory is neither aligned as torch's is nor resizable.
    return torch.tensor(content, device=device).untyped_storage()


def slot(index: int) -> Any:
    """Reduce an object to `(slot, (index,))`, and `load` puts `slots[index]` in its place.

    Pickle's persistent ids do the same, at the price of a Python call for every int and string.
    """
    raise pickle.UnpicklingError("this pickle has slots, and was loaded without them")


class SlotUnpickler(pickle.Unpickler):
    slots: Sequence[Any] = ()

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name == "slot":
            return self.slots.__getitem__
        return super().find_class(module, name)


def load(data: bytes, slots: Sequence[Any], buffers: Sequence[Any] = ()) -> Any:
    unpickler = SlotUnpickler(io.BytesIO(data), buffers=buffers)
    unpickler.slots = slots
    return unpickler.load()
