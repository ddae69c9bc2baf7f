"""Measures how much of an object this process has for itself."""

import contextlib
import gc
import sys
import types
import warnings
import weakref
from typing import Any

import numpy as np

from shmd_client import torch_glue
from shmd_client.link.link import Link
from shmd_client.memory.mapping import PrivateMemoryWarning, containing
from shmd_client.pickling.handle import Handle
from shmd_client.pickling.pack import Packer
from shmd_client.pickling.snapshots import has_hooks
from shmd_client.pickling.unpicklable import attributes_of
from shmd_client.process.collector import without_collection
from shmd_protos.errors import InvalidRequest
from shmd_protos.units import format_size

# Every process has the structure around the arrays. Up to this size, that is no news.
_STRUCTURE = 1 << 20
# They hold no weights of the object's. Pickling a handle would make a ticket.
_SKIPPED = (type, types.ModuleType, types.CodeType, Handle, Link)
# Their native objects hold little, or show it: locks, files, generators, process groups.
_HARMLESS_PACKAGES = sys.stdlib_module_names - {"mmap", "sqlite3"} | {"numpy", "torch"}
# Among a type's flags: it tells the collector what it holds, and it was made at run time.
_HAS_REFERENTS, _ON_HEAP = 1 << 14, 1 << 9
_SCALARS = (str, bytes, bytearray, int, float, types.NoneType)


def warn_if_mostly_private(what: str, stored: int, shared: int) -> None:
    if (own := stored - shared) > max(shared, _STRUCTURE):
        warnings.warn(
            f"most of {what} is private to each process that loads it: {format_size(own)} of "
            f"{format_size(stored)}. Only arrays are shared, and only those that their owner does "
            "not copy as it is unpickled. Store the arrays, or use records for Python objects.",
            PrivateMemoryWarning,
            stacklevel=5,
        )


def private_bytes(obj: object) -> int:
    """How much of `obj` is not shared after all.

    That is its arrays and gradients outside shmd's memory, the pages of read-only arrays that this
    process has written to, and its other contents if they pickle to more than 1 MiB. It takes
    objects that cannot be pickled, and looks inside closures and TorchScript. What a library
    keeps in native code, as FAISS and polars do, counts at the size of its pickle. Raises
    InvalidRequest for such a part that has no pickle, and so cannot be measured.
    """
    surveyor = _Surveyor()
    packed = without_collection(lambda: surveyor.pack(obj, "The object"))
    structure = sum(map(len, packed.chunks))
    total = 0
    for region in packed.regions():
        mapping = containing(start := region.spans[0].start)
        total += mapping.written(start, region.stop) if mapping else region.stop - start
    return total + (structure if structure > _STRUCTURE else surveyor.native)


class _Surveyor(Packer):
    """Visits what a pickler would, and steps over or into whatever would stop one."""

    # The bytes that native code holds, as far as pickling them has shown.
    native = 0

    def reducer_override(self, obj: Any) -> Any:
        self.packed.owners.append(obj)  # with no snapshots, since the bytes do not matter here
        return self.reduce(obj)

    def reduce(self, obj: Any) -> Any:
        if obj is _visit:
            return NotImplemented
        if isinstance(obj, _SKIPPED):
            return _visit, ()
        if _wraps_native_memory(obj):
            with contextlib.suppress(Exception):
                state = obj.__reduce_ex__(5)[1:3]
                parts = (*state, *gc.get_referents(*state))
                self.native += sum(len(part) for part in parts if type(part) is bytes)
                return _visit, (), state
        try:
            reduced = super().reduce(obj)
            if reduced is NotImplemented and isinstance(obj, types.FunctionType):
                return _visit, ()  # every process imports it
            if reduced is NotImplemented:
                reduced = _contents(obj)
        except Exception:
            if _is_opaque(obj):
                raise InvalidRequest(
                    f"private_bytes cannot measure a {type(obj).__name__}, whose contents are "
                    "in native code and cannot be pickled. shmd shares none of that. Measure the "
                    "other parts without it."
                ) from None
            reduced = ""
        if isinstance(reduced, str):
            reduced = None, (), _referents(obj)
        _, arguments, state, items, entries = (*reduced, None, None, None)[:5]
        attributes = None if isinstance(obj, np.ndarray) else getattr(obj, "__dict__", None)
        hidden = None
        if torch_glue.is_imported():
            from shmd_client.pickling.tensors import hidden_in

            hidden = hidden_in(obj)
        # As state, which is visited once the object is in the memo, so that cycles end.
        return _visit, (), (arguments, state, hidden, attributes), items, entries


def _wraps_native_memory(obj: object) -> bool:
    """Whether only its own pickling code can show what it holds."""
    hooked = has_hooks(weakref.ref(type(obj)), False)
    return hooked and any(_is_opaque(value) for _, value in attributes_of(obj))


def _is_opaque(obj: object) -> bool:
    """Whether it has fields that are not Python's, and no pickle."""
    kind = type(obj)
    if isinstance(obj, _SKIPPED + _SCALARS) or _is_pure(kind):
        return False
    native = (base for base in kind.__mro__ if base.__basicsize__ > Handle.__basicsize__)
    # The objects of pybind11's own classes only describe functions.
    if kind.__module__ == "pybind11_builtins" or any(map(_is_harmless, (kind, *native))):
        return False
    try:
        obj.__reduce_ex__(5)
    except Exception:
        return True
    return False


def _is_harmless(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    # An extension that names no module for a class gets this one too.
    if package == "builtins":
        return kind.__flags__ & (_HAS_REFERENTS | _ON_HEAP) == _HAS_REFERENTS
    return package in _HARMLESS_PACKAGES


def _is_pure(kind: type) -> bool:
    """Whether its instances have room for nothing but attributes."""
    slots = sum(len(vars(base).get("__slots__", ())) for base in kind.__mro__)
    attributes = kind.__dictoffset__ or slots or kind is object
    return bool(attributes) and kind.__basicsize__ <= Handle.__basicsize__ + 8 * slots


def _referents(obj: object) -> list[Any]:
    if isinstance(obj, (np.flatiter, np.nditer)):  # which tell the collector nothing
        return [obj.base] if isinstance(obj, np.flatiter) else list(obj.operands)
    found = gc.get_referents(obj)
    if isinstance(obj, types.FrameType):
        # In Python 3.10 a generator's frame refers to all the variables of its module.
        return [one for one in found if one is not obj.f_globals and one is not obj.f_builtins]
    return found


def _contents(obj: Any) -> Any:
    kind = type(obj)
    if isinstance(obj, np.ndarray):
        return None, (np.asarray(obj),)  # its own pickling would copy it
    by_state = all(getattr(kind, n) is getattr(object, n) for n in ("__reduce__", "__reduce_ex__"))
    # __getstate__ may drop a cache, or make a temporary copy of what is in fact shared.
    plain = by_state and not isinstance(obj, (dict, list, tuple, types.ModuleType))
    slotted = any(vars(base).get("__slots__") for base in kind.__mro__)
    if plain and not slotted and _is_pure(kind) and getattr(obj, "__dict__", None):
        return None, ()
    return obj.__reduce_ex__(5)


def _visit() -> None:
    """Stands for every constructor in a pickle that nobody will load."""
