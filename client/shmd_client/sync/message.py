"""Turns an object into a queue's message, and back.

A message is a pickle and the bytes of the ordinary tensors in it. One too large for a ring moves to
a segment of its own, and a ticket for that travels instead.
"""

import collections
import contextlib
import copyreg
import ctypes
import pickle
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

import torch

from shmd_client import torch_private
from shmd_client.connection.link import Link
from shmd_client.memory import arguments, segments
from shmd_client.memory.cpu import CpuMapping
from shmd_client.memory.mapping import Mapping, containing
from shmd_client.memory.storage import tensor_over
from shmd_client.pickling import storages, unpicklable
from shmd_client.pickling.reducers import carried_by, mapping_of
from shmd_protos.errors import ShmdError
from shmd_protos.v1 import shmd_pb2 as pb

# Around here, a second copy starts to cost more than a new segment.
MAX_MESSAGE = 4 << 20

_ALIGNMENT = 64
_SMALL_PICKLE = 4096
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_REDUCERS: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]

# Takes a storage's place in the pickle, as an out-of-band buffer.
_PLACEHOLDER = pickle.PickleBuffer(bytearray())


class Encoder(pickle.Pickler):
    """Reused, because making a pickler takes longer than pickling a small object."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        file = types.SimpleNamespace(write=self._chunks.append)
        super().__init__(file, 5, buffer_callback=lambda buffer: buffer is not _PLACEHOLDER)
        self._carrier: Mapping | None = None
        self._carrying: contextlib.ExitStack | None = None
        self._storages: list[torch.UntypedStorage] = []
        # A large pickle leaves a large memo, which every later one would have to clear.
        self.reusable = True
        self._trail: collections.deque[object] = collections.deque(maxlen=8)
        # Of the message being sent. Its sender empties this once they are the queue's.
        self.tickets: list[tuple[Link, str]] = []

    def encode(self, item: object, carrier: Mapping) -> list[Any]:
        """The message's parts. If it is then not sent, call `abandon`."""
        self._carrier = carrier
        try:
            self.dump(item)
            parts: list[Any] = [b"".join(self._chunks)]
            self.reusable = len(parts[0]) < _SMALL_PICKLE
            if self._storages or not self.reusable:
                parts += self._storages
                if size_of(parts) > MAX_MESSAGE:
                    spilled = _spill(carrier.link, parts)
                    self._chunks.clear()
                    self.clear_memo()
                    self.dump(spilled)
                    return [b"".join(self._chunks)]
            return parts
        except (ShmdError, MemoryError):
            raise
        except Exception as error:
            what = f'an item for queue "{carrier.segment.name}"'
            raise unpicklable.explain(item, what, self._trail, error) from error
        finally:
            self._carrier = None
            self._chunks.clear()
            self.clear_memo()
            if self._carrying:
                self._storages = []
                self._trail.clear()
                self._carrying.close()
                self._carrying = None

    def abandon(self) -> None:
        for link, ticket in self.tickets:
            link.abandon(ticket)

    def reducer_override(self, obj: Any) -> Any:
        """Not called for numbers, strings and the built-in containers."""
        assert self._carrier
        if not self._carrying:
            self._carrying = contextlib.ExitStack()
            self.tickets = self._carrying.enter_context(carried_by(self._carrier))
        self._trail.append(obj)
        kind = type(obj)
        if kind in _TENSORS and mapping_of(obj) is None:
            return self._reduce_ordinary(obj, self._carrier.link)
        # torch's own reducers would tie the item to this process's life, and to /dev/shm.
        if isinstance(obj, torch.UntypedStorage | torch.TypedStorage):
            untyped = obj if isinstance(obj, torch.UntypedStorage) else torch_private.untyped(obj)
            if not containing(untyped.data_ptr()):
                return NotImplemented
        elif isinstance(obj, torch.Tensor) and (kind not in _REDUCERS or mapping_of(obj) is None):
            return storages.reduce_subclass(obj, copyreg.dispatch_table)
        return _REDUCERS[kind](obj) if kind in _REDUCERS else NotImplemented

    def _reduce_ordinary(self, tensor: torch.Tensor, link: Link) -> Any:
        plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not (plain and (tensor.is_cpu or tensor.is_cuda) and tensor.numel()):
            return storages.reduce_to_storages(tensor)
        flags = (tensor.requires_grad, type(tensor) is torch.nn.Parameter)
        source = tensor.detach()
        if tensor.is_cuda:
            spec = arguments.tensor_spec(tensor.shape, tensor.dtype, tensor.device)
            return _restore, (segments.allocate(link, spec).tensor().copy_(source), *flags)
        if not source.is_contiguous() or source.is_conj() or source.is_neg():
            source = source.clone()  # dense, with its dimensions in the same order in memory
        storage, start = source.untyped_storage(), source.storage_offset() * source.itemsize
        if storage.nbytes() != source.nbytes:
            storage = storage[start : start + source.nbytes]
        self._storages.append(storage)
        layout = (arguments.dtype_name(source.dtype), tuple(source.shape), source.stride())
        return _rebuild, (_PLACEHOLDER, *layout, *flags)


def size_of(parts: list[Any]) -> int:
    """In a ring, as queue.c lays it out."""
    return 8 + 8 * len(parts) + len(parts[0]) + sum(part.nbytes() for part in parts[1:])


def _rebuild(
    storage: torch.UntypedStorage,
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    parameter: bool,
) -> torch.Tensor:
    tensor = tensor_over(storage, getattr(torch, dtype), shape, strides)
    return _restore(tensor, requires_grad, parameter)


def _restore(tensor: torch.Tensor, requires_grad: bool, parameter: bool) -> torch.Tensor:
    if parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


class _Spilled:
    def __init__(self, mapping: Mapping, spans: list[tuple[int, int]]) -> None:
        self._arguments = (mapping, spans)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unspill, self._arguments


def _spill(link: Link, parts: list[Any]) -> _Spilled:
    spans, end = [], 0
    for size in (len(parts[0]), *(part.nbytes() for part in parts[1:])):
        spans.append((end, size))
        end += size + -size % _ALIGNMENT
    mapping = segments.allocate(link, pb.Spec(kind="message", pool="cpu", nbytes=end), recycle=True)
    sources = (parts[0], *(part.data_ptr() for part in parts[1:]))
    for source, (offset, size) in zip(sources, spans, strict=True):
        ctypes.memmove(mapping.address + offset, source, size)
    return _Spilled(mapping, spans)


def _unspill(mapping: Mapping, spans: list[tuple[int, int]]) -> Any:
    pickled = cast(CpuMapping, mapping).bytes()[: spans[0][1]].data
    return pickle.loads(pickled, buffers=[mapping.storage(*span) for span in spans[1:]])
