"""The policy for storing: a pickle of an object's structure, and the spans of its arrays."""

from __future__ import annotations

import functools
import gc
import operator
import pickle
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from shmd_client.pickling import scratch, spans, unpickler
from shmd_client.pickling.code import is_importable
from shmd_client.pickling.handle import Handle
from shmd_client.pickling.spans import Span
from shmd_client.pickling.walker import Policy, Walker, is_array_kind
from shmd_client.process.collector import without_collection
from shmd_protos.errors import InvalidRequest

if TYPE_CHECKING:
    import torch


class IntoSegment(Policy):
    def __init__(self, must_copy: Callable[[Span], bool] | None = None) -> None:
        self.spans: list[Span] = []
        # For each span, `hooks_met` when it was added.
        self.hooks: list[int] = []
        self.handles: list[Any] = []
        self._must_copy = must_copy

    def array(self, array: npt.NDArray[Any]) -> Any:
        span = spans.of_array(array)
        view = (array.dtype, array.shape, array.strides, spans.address_of(array) - span.start)
        return unpickler.array, (self.add(span), *view, array.flags.writeable)

    def tensor(self, tensor: torch.Tensor) -> Any:
        return unpickler.tensor, (self.add(spans.of_tensor(tensor)), *view_of(tensor))

    def storage(self, storage: torch.UntypedStorage) -> Any:
        return unpickler.storage, (self.add(spans.of_storage(storage)),)

    def take_array_apart(self, array: npt.NDArray[Any]) -> Any:
        reduced = super().take_array_apart(array)
        if reduced is NotImplemented and type(array) is np.ma.MaskedArray:
            return unpickler.masked, (array.data, array.mask, array.fill_value)
        return reduced

    def handle(self, handle: Handle) -> Any:
        # Its own pickle is a ticket, which is for one reader and holds it until that one reads.
        raise TypeError(f"store the name of {handle}, and open it with client.{handle.KIND}()")

    def other(self, obj: Any) -> Any:
        if issubclass(type(obj), Handle):
            return self.handle(obj)
        if _has_palette_with_alpha(obj):
            # Pillow's own pickle makes every colour opaque, so the palette is put in again.
            put = functools.partial(type(obj).putpalette, rawmode="RGBA")
            opaque = [_Reduced(obj.__reduce__())]
            return operator.getitem, (opaque, 0), bytes(obj.getpalette("RGBA")), None, None, put
        return super().other(obj)

    def add(self, span: Span) -> int:
        self.spans.append(self.rescued(span))
        self.hooks.append(self.hooks_met)
        return len(self.spans) - 1

    def rescued(self, span: Span) -> Span:
        """A span of a copy, if this one's bytes are not going to last."""
        must_copy = self._must_copy and self.hooks_met and len(span) and self._must_copy(span)
        return scratch.copy_of(span) if must_copy else span

    def has_lost_bytes(self) -> bool:
        return bool(self.hooks_met) and scratch.any_moved(self.spans)


def _has_palette_with_alpha(obj: Any) -> bool:
    if not issubclass(type(obj), getattr(sys.modules.get("PIL.Image"), "Image", ())):
        return False
    return bool(obj.mode in ("P", "PA") and obj.palette and obj.palette.mode == "RGBA")


@dataclass(frozen=True)
class _Reduced:
    reduced: Any

    def __reduce__(self) -> Any:
        return self.reduced


class WithinProcess(IntoSegment):
    """For a pickle that never leaves this process."""

    def handle(self, handle: Any) -> Any:
        self.handles.append(handle)
        return unpickler.handle, (len(self.handles) - 1,)

    def other(self, obj: Any) -> Any:
        # A hook goes on appending to the caller's list. Only one that holds weights is copied.
        if isinstance(obj, types.FunctionType) and not (is_importable(obj) or _holds_arrays(obj)):
            return self.handle(obj)
        return super().other(obj)


def _holds_arrays(function: types.FunctionType) -> bool:
    held = [*gc.get_referents(*function.__closure__ or ()), *(function.__defaults__ or ())]
    kinds: list[Any] = [type(getattr(value, "__self__", value)) for value in held]
    return any(map(is_array_kind, kinds))


@dataclass(frozen=True)
class Parts:
    # The pickle, in pieces. A large `bytes` in the object is one of them, not a copy.
    chunks: list[Any]
    # The pickle refers to these by index, except for the last `buffers`, which are out of band.
    spans: list[Span]
    buffers: int
    # Also by index. Only a pickle that stays in this process has any.
    handles: list[Any]
    # The object and all that its pickling made. The spans' bytes are valid only while these live.
    owners: list[Any]


def take_apart(obj: object, what: str, kind: type[IntoSegment] = IntoSegment) -> Parts:
    parts, hooks = _walk(obj, what, policy := kind())
    if not policy.has_lost_bytes() and (final := scratch.contested(parts.spans, hooks)):
        del parts
        policy = kind(functools.partial(scratch.will_change, final=final))
        parts, _ = _walk(obj, what, policy)
    if policy.has_lost_bytes():
        del parts
        parts, _ = _walk(obj, what, policy := kind(lambda span: True))
    if policy.has_lost_bytes():
        raise InvalidRequest(f"{what} resizes one of its own tensors while it is being pickled")
    return parts


def _walk(obj: object, what: str, policy: IntoSegment) -> tuple[Parts, list[int]]:
    """Also returns the policy's `hooks_met` at each span."""
    chunks: list[Any] = []
    buffers: list[Span] = []
    hooks: list[int] = []

    def out_of_band(buffer: pickle.PickleBuffer) -> None:
        buffers.append(policy.rescued(spans.of_array(np.frombuffer(buffer.raw(), np.uint8))))
        hooks.append(policy.hooks_met)

    walker = Walker(types.SimpleNamespace(write=chunks.append), policy, buffer_callback=out_of_band)
    without_collection(functools.partial(walker.walk, obj, what))
    parts = Parts(chunks, policy.spans + buffers, len(buffers), policy.handles, [obj, policy.met])
    return parts, policy.hooks + hooks


def view_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What `tensors.view` needs besides a storage and an offset."""
    flags = (tensor.is_conj(), tensor.is_neg(), tensor.requires_grad)
    return (tensor.dtype, tuple(tensor.shape), tensor.stride(), *flags)
