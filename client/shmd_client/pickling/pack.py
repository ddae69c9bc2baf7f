"""The one pickler. `pack` gives an object's pickle, with a slot for each array, and their spans.

Whatever an array is wrapped in, it comes down to three things: a plain NumPy array, a plain dense
tensor, and a torch storage. Where their bytes then go is up to a writer: a segment in layout.py, a
private value in values.py, a queue's ring, or a loader's arena.
"""

from __future__ import annotations

import copyreg
import functools
import operator
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from shmd_client import torch_glue
from shmd_client.pickling import rebuild, spans, unpicklable
from shmd_client.pickling.by_value import Call, CodeByValue
from shmd_client.pickling.handle import Handle
from shmd_client.pickling.slots import Form
from shmd_client.pickling.snapshots import Snapshots, has_hooks
from shmd_client.pickling.spans import Packed, Span
from shmd_client.process.collector import without_collection
from shmd_protos.errors import ShmdError

if TYPE_CHECKING:
    import torch

# Takes an array's place in the pickle, where it is a request for the next out-of-band buffer.
SLOT = pickle.PickleBuffer(bytearray())

_OWN_PICKLING = ("__reduce__", "__reduce_ex__", "__setstate__")
# How many of the last objects an error looks at, to say where it happened.
_TRAIL = 8


class Packer(pickle.Pickler):
    """Makes a span of every array. A subclass overrides a step to treat some in another way.

    Each step returns what `__reduce__` would, or NotImplemented to leave the object to pickle.
    """

    # Those of a plain tensor or Parameter. multiprocessing drops them, and programs count on that.
    keeps_attributes = True
    # Whether a view with gaps is first copied without them. A column spans nearly its whole matrix.
    drops_gaps = False
    # Whether readers use the bytes where a writer has put them. If so, the buffers that others give
    # to pickle, as Arrow does, are spans too.
    used_in_place = True
    # How much is worth copying in case the object's own pickling code changes it.
    snapshot_bytes: float = 8 << 20
    family = staticmethod(spans.by_device)

    def __init__(self) -> None:
        self.packed = Packed(self.family)
        # Neither callback may refer to this object, or a cycle would keep all that it holds.
        file = types.SimpleNamespace(write=self.packed.chunks.append)
        is_in_band = functools.partial(_is_in_band, self.packed, self.used_in_place)
        super().__init__(file, 5, buffer_callback=is_in_band)
        self.code = CodeByValue()
        # Those of torch's modules that this walk has met.
        self.module_classes: set[type] = set()
        self._snapshots: Snapshots | None = None

    def pack(self, obj: object, what: str = "") -> Packed:
        """With `what`, an error says which part of that is at fault. Call `reset` before reuse."""
        packed = self.packed
        try:
            self.dump(obj)
        except Exception as error:
            if not what or isinstance(error, MemoryError | ShmdError):
                raise
            raise unpicklable.explain(obj, what, packed.owners[-_TRAIL:], error) from error
        if self._snapshots and (again := self._snapshots.restore(packed.spans)):
            self.start_over()
            self._snapshots = again
            return self.pack(obj, what)
        if len(packed.chunks) > 1:
            packed.chunks[:] = (pickle.PickleBuffer(chunk).raw() for chunk in packed.chunks)
        if packed.spans:
            packed.owners.append(obj)
        return packed

    def reset(self) -> None:
        self.clear_memo()
        packed = self.packed
        packed.chunks.clear()
        if packed.owners or packed.spans:
            # New lists, since a writer may still be holding the old ones.
            packed.spans, packed.owners, self._snapshots = [], [], None
            self.code.forget()
            self.module_classes.clear()

    def start_over(self) -> None:
        """Undo a walk that will not be used."""
        self.reset()

    def reducer_override(self, obj: Any) -> Any:
        """pickle calls this for all but numbers, strings and plain containers."""
        packed, kind = self.packed, type(obj)
        if obj is rebuild.tensor or obj is rebuild.array:
            return NotImplemented  # at once, since a small message is little else
        packed.owners.append(obj)
        at_risk = packed.spans or packed.chunks
        if at_risk and has_hooks(weakref.ref(kind), self.registered(kind) is not None):
            self._snapshots = self._snapshots or Snapshots(self.snapshot_bytes)
            self._snapshots.take(packed)
        return self.reduce(obj)

    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if not is_array_kind(kind):
            return self.other(obj)
        # A user's reducer stands. Those that torch and others have for their own types give way.
        builtin = kind.__module__.startswith(("torch", "numpy"))
        if theirs := (copyreg.dispatch_table.get if builtin else self.registered)(kind):
            return theirs(obj)
        if isinstance(obj, np.ndarray):
            if obj.dtype.hasobject or not obj.nbytes:
                return obj.__reduce__()
            return self.array(obj) if kind is np.ndarray else self.array_subclass(obj)
        import shmd_client.pickling.tensors as tensors

        return tensors.take_apart(obj, self)

    def registered(self, kind: type) -> Callable[[Any], Any] | None:
        return copyreg.dispatch_table.get(kind)

    def array(self, array: npt.NDArray[Any]) -> Any:
        span = spans.of_array(array)
        if self.drops_gaps and len(span) > array.nbytes:
            span = spans.of_array(array := array.copy("K"))
        # By its letter where that says it all, which is much quicker to unpickle.
        dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
        first = 0 if array.flags.forc else spans.address_of(array) - span.start
        span.form = len(span), dtype, array.shape, array.strides, first, array.flags.writeable
        self.packed.spans.append(span)
        return rebuild.array, (SLOT, span.form)

    def array_subclass(self, array: npt.NDArray[Any]) -> Any:
        kind = type(array)
        if kind is np.ma.MaskedArray:
            masked: Any = array
            return rebuild.masked, (masked.data, masked.mask, masked.fill_value)
        return NotImplemented if has_own_pickling(kind) else as_view(array)

    def tensor(self, tensor: torch.Tensor) -> Any:
        storage, form = tensor.untyped_storage(), form_of(tensor)
        start, first = tensor.data_ptr(), storage.data_ptr()
        if form[0] and not (first and start + form[0] <= first + storage.nbytes()):
            raise ValueError("its storage has been freed, or is smaller than its shape")
        device = "cpu" if tensor.is_cpu else str(tensor.device)
        span = Span(device, start, start + form[0], tensor.itemsize, storage, spans.VIEW, form)
        if self.drops_gaps and form[0] > tensor.nbytes:
            spans.wait_for_writers([span])
            # A clone is dense, with its dimensions in the same order in memory.
            return self.tensor(tensor.detach().clone().requires_grad_(tensor.requires_grad))
        self.packed.spans.append(span)
        return rebuild.tensor, (SLOT, form)

    def storage(self, storage: torch.UntypedStorage) -> Any:
        self.packed.spans.append(spans.of_storage(storage))
        return rebuild.storage, (SLOT,)

    def other(self, obj: Any) -> Any:
        if issubclass(type(obj), Handle):
            # Its own pickle is a ticket, which is for one reader and holds it until that one reads.
            raise TypeError(f"store the name of {obj}, and open it with client.{obj.KIND}()")
        if _has_palette_with_alpha(obj):
            # Pillow's own pickle makes every colour opaque, so the palette is put in again.
            put = functools.partial(type(obj).putpalette, rawmode="RGBA")
            opaque, palette = [Call(*obj.__reduce__())], bytes(obj.getpalette("RGBA"))
            return operator.getitem, (opaque, 0), palette, None, None, put
        return self.code.reduce(obj)


def pack(obj: object, what: str, kind: type[Packer] = Packer) -> Packed:
    """For an object that may be large."""
    packed: Packed = without_collection(functools.partial(kind().pack, obj, what))
    return packed


def is_array_kind(kind: type) -> bool:
    return issubclass(kind, array_kinds(torch_glue.is_imported()))


@functools.cache
def array_kinds(with_torch: bool) -> tuple[type, ...]:
    """A Client calls this at once: a signal handler may be first to pack, and must not import."""
    if not with_torch:
        return (np.ndarray,)
    import shmd_client.memory.cuda.copying  # noqa: F401
    from shmd_client.pickling.tensors import KINDS

    return np.ndarray, *KINDS


def has_own_pickling(kind: type[npt.NDArray[Any]]) -> bool:
    return any(getattr(kind, name) is not getattr(np.ndarray, name) for name in _OWN_PICKLING)


def as_view(array: npt.NDArray[Any]) -> tuple[Any, ...]:
    """Reduces an array of a subclass to a plain one."""
    return np.ndarray.view, (np.asarray(array), type(array))


def form_of(tensor: torch.Tensor) -> Form:
    flags = tensor.is_conj(), tensor.is_neg(), tensor.requires_grad
    return _form(tensor.dtype, tensor.shape, tensor.stride(), flags)


@functools.lru_cache(4096)
def _form(dtype: torch.dtype, shape: torch.Size, strides: Any, flags: tuple[bool, ...]) -> Form:
    """Tensors of one form get the same tuple, which pickle then writes and reads only once."""
    last = sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
    nbytes = 0 if 0 in shape else (last + 1) * dtype.itemsize
    # The dtype goes by name, since unpickling the dtype itself would import torch each time.
    form = nbytes, str(dtype).removeprefix("torch."), tuple(shape), strides
    return (*form, *flags) if any(flags) else form


def _is_in_band(packed: Packed, used_in_place: bool, buffer: pickle.PickleBuffer) -> bool:
    if buffer is SLOT:
        return False
    if used_in_place:
        packed.spans.append(span := spans.of_buffer(buffer.raw()))
        span.kind = spans.BUFFER
    return not used_in_place


def _has_palette_with_alpha(obj: Any) -> bool:
    if not issubclass(type(obj), getattr(sys.modules.get("PIL.Image"), "Image", ())):
        return False
    return bool(obj.mode in ("P", "PA") and obj.palette and obj.palette.mode == "RGBA")
