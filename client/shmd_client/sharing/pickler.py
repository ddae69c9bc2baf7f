"""Takes an object apart: a pickle of its structure, and the spans of its arrays."""

import collections
import pickle
import types
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shmd_client import torch_private
from shmd_client.pickling import storages, unpicklable
from shmd_client.sharing import spans, unpickler
from shmd_client.sharing.spans import Span
from shmd_client.sync.handle import Handle
from shmd_protos.errors import ShmdError

PROTOCOL = 5

_OWN_PICKLING = ("__reduce__", "__reduce_ex__", "__setstate__")


@dataclass(frozen=True)
class Parts:
    # The pickle, in pieces. A large `bytes` in the object is one of them, not a copy.
    chunks: list[Any]
    # The pickle refers to these by index, except for the last `buffers`, which are out of band.
    spans: list[Span]
    buffers: int
    # Also by index. Only a pickle that stays in this process has any.
    handles: list[Handle]


def take_apart(obj: object, what: str, kind: "type[ArrayPickler] | None" = None) -> Parts:
    chunks: list[Any] = []
    buffers: list[pickle.PickleBuffer] = []
    file = types.SimpleNamespace(write=chunks.append)
    pickler = (kind or ArrayPickler)(file, PROTOCOL, buffer_callback=buffers.append)
    found = pickler.run(obj, what)
    found += [spans.of_array(np.frombuffer(buffer.raw(), np.uint8)) for buffer in buffers]
    return Parts(chunks, found, len(buffers), pickler.handles)


class ArrayPickler(pickle.Pickler):
    """torch reduces its other kinds of tensor to dense ones and storages, which come back here."""

    def run(self, obj: object, what: str) -> list[Span]:
        self.spans: list[Span] = []
        self.handles: list[Handle] = []
        self._trail: collections.deque[object] = collections.deque(maxlen=8)
        try:
            self.dump(obj)
        except (MemoryError, ShmdError):
            raise
        except Exception as error:
            raise unpicklable.explain(obj, what, self._trail, error) from error
        return self.spans

    def reducer_override(self, obj: Any) -> Any:
        # Unlike persistent_id, this is not called for numbers, strings or plain containers.
        self._trail.append(obj)
        kind = type(obj)
        if issubclass(kind, torch.Tensor):
            return self._reduce_tensor(obj)
        if issubclass(kind, np.ndarray):
            return self._reduce_ndarray(obj)
        if issubclass(kind, torch.TypedStorage):
            return torch_private.typed, (torch_private.untyped(obj), obj.dtype)
        if issubclass(kind, torch.UntypedStorage) and obj.device.type != "meta":
            return self.reduce_storage(obj)
        if issubclass(kind, Handle):
            return self.reduce_handle(obj)
        return NotImplemented

    def reduce_handle(self, handle: Handle) -> Any:
        # Its own pickle is a ticket, which is for one reader and holds it until that one reads.
        raise TypeError(f"store the name of {handle}, and open it with client.{handle.KIND}()")

    def reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        return unpickler.storage, (self.add(spans.of_storage(storage)),)

    def reduce_dense(self, tensor: torch.Tensor) -> Any:
        return unpickler.tensor, (self.add(spans.of_tensor(tensor)), *view_of(tensor))

    def reduce_array(self, array: npt.NDArray[Any]) -> Any:
        span = spans.of_array(array)
        view = (array.dtype, array.shape, array.strides, spans.address_of(array) - span.start)
        return unpickler.array, (self.add(span), *view, array.flags.writeable)

    def add(self, span: Span) -> int:
        self.spans.append(span)
        return len(self.spans) - 1

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if type(tensor) is torch.Tensor and not vars(tensor) and _is_dense(tensor):
            torch_private.warn_if_has_hooks(tensor)
            return self.reduce_dense(tensor)
        reduced = storages.reduce_like_torch(tensor)
        if reduced[0] is torch_private.rebuild_sparse:
            return unpickler.sparse, (*reduced[1], tensor.requires_grad)
        if reduced[0] is torch_private.rebuild_subclass:
            inner, kind, arguments, state = reduced[1]
            if inner in (torch_private.rebuild_dense, torch_private.rebuild_dense_with_dtype):
                # As a plain tensor it takes only its own part of the storage along.
                return reduced[0], (unpickler.same, kind, (inner(*arguments),), state)
            if inner is torch_private.rebuild_sparse:
                arguments = (*arguments, tensor.requires_grad)
                return reduced[0], (unpickler.sparse, kind, arguments, state)
        return reduced

    def _reduce_ndarray(self, array: npt.NDArray[Any]) -> Any:
        kind = type(array)
        if array.dtype.hasobject or not array.nbytes:
            return array.__reduce__()
        if kind is np.ndarray:
            return self.reduce_array(array)
        if isinstance(array, np.ma.MaskedArray) and kind is np.ma.MaskedArray:
            return unpickler.masked, (array.data, array.mask, array.fill_value)
        if all(getattr(kind, name) is getattr(np.ndarray, name) for name in _OWN_PICKLING):
            return unpickler.array_subclass, (np.asarray(array), kind)
        return NotImplemented


class LocalPickler(ArrayPickler):
    """For a pickle that never leaves this process."""

    def reduce_handle(self, handle: Handle) -> Any:
        self.handles.append(handle)
        return unpickler.handle, (len(self.handles) - 1,)


class GpuPickler(ArrayPickler):
    """For an object whose arrays all go to a GPU, but for those that torch needs on the CPU."""

    def reducer_override(self, obj: Any) -> Any:
        if _only_works_on_cpu(obj):
            return pickle.loads, (pickle.dumps(obj, PROTOCOL),)
        if isinstance(obj, torch.nn.utils.rnn.PackedSequence):
            return type(obj), (obj.data, _OnCpu(obj.batch_sizes), *obj[2:])
        reduced = super().reducer_override(obj)
        if isinstance(obj, torch.Tensor) and obj.is_nested:
            return storages.rewrite(reduced, _with_shapes_on_cpu)
        return reduced


def _with_shapes_on_cpu(rebuild: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    nested = rebuild is torch_private.rebuild_nested
    return rebuild, (args[0], *map(_OnCpu, args[1:])) if nested else args


@dataclass
class _OnCpu:
    tensor: torch.Tensor

    def __reduce__(self) -> Any:
        return torch.Tensor.cpu, (self.tensor,)


def _only_works_on_cpu(obj: object) -> bool:
    """Objects that hand their state to C++, which reads it without asking where it is."""
    if isinstance(obj, torch.nn.Module) and next(obj.parameters(), None) is None:
        # A quantised layer, which unpacks its weights for pickling and packs them again.
        return any(isinstance(value, torch.ScriptObject) for value in vars(obj).values())
    return isinstance(obj, (torch.Generator, torch.ScriptObject))


def view_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What `unpickler.view` needs besides a storage."""
    flags = (tensor.is_conj(), tensor.is_neg(), tensor.requires_grad)
    return (tensor.dtype, tuple(tensor.shape), tensor.stride(), *flags)


def _is_dense(tensor: torch.Tensor) -> bool:
    special = tensor.is_nested or tensor.is_quantized or tensor.device.type in ("meta", "xla")
    return tensor.layout == torch.strided and not special
