"""Digests of large values: arrays, and sequences that may have millions of items."""

import itertools
import marshal
import pickle
import random
import sys
import types
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, Protocol

import numpy as np
import xxhash

from shmd_client import native
from shmd_client.inputs import code, files
from shmd_client.memory import cpu
from shmd_client.process.collector import without_collection

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
# A longer sequence is read a column at a time, with no call of a Python function for each item.
FEW = 64

_MAX_DEPTH = 6
_HEAP_TYPE = 1 << 9
LARGE = 1 << 20
_PIECE = 16 << 20


class Walk(Protocol):
    def plain(self, value: object) -> str: ...


def digest(*parts: Any) -> str:
    """Of atoms and lists of them. This version of marshal does not note which are one object."""
    return xxhash.xxh3_64_hexdigest(marshal.dumps(parts, 2))


def is_generator(value: object) -> bool:
    """Whether it gives random numbers."""
    kinds = [random.Random]
    if numpy := sys.modules.get("numpy.random"):
        kinds += [numpy.Generator, numpy.RandomState]
    if torch := sys.modules.get("torch"):
        kinds.append(torch.Generator)
    return issubclass(type(value), tuple(kinds))


class Memo:
    """Remembers large values, so that a second walk is quick, and what they may say about files."""

    def __init__(self) -> None:
        # Long lists of texts or paths.
        self.columns: list[Sequence[Any]] = []
        # The files that arrays are mapped from.
        self.mapped: dict[str, None] = {}
        self._known: dict[tuple[int, int], tuple[object, str]] = {}

    def long(self, items: Any, walk: Walk) -> str:
        """Of a list, a tuple or a dict."""
        if (key := (id(items), len(items))) not in self._known:
            parts = (list(items), list(items.values())) if isinstance(items, dict) else (items,)
            found = without_collection(lambda: [self._column(part, walk, 0) for part in parts])
            self._known[key] = items, digest(found)
        return self._known[key][1]

    def _column(self, items: Sequence[Any], walk: Walk, depth: int) -> str:
        kinds = set(map(type, items))
        if kinds <= ATOMS:
            if str in kinds:
                self.columns.append(items)
            # A few at a time, since they may be a whole dataset's encoded images.
            return digest([digest(items[at : at + FEW]) for at in range(0, len(items), FEW)])
        if len(kinds) > 1 and depth < _MAX_DEPTH:
            order = list(dict.fromkeys(map(type, items)))
            places = list(map({kind: n for n, kind in enumerate(order)}.get, map(type, items)))
            parts = ([item for item in items if type(item) is kind] for kind in order)
            return digest(places, [self._column(part, walk, depth + 1) for part in parts])
        kind = type(items[0])
        if len(kinds) == 1 and issubclass(kind, PurePath):
            self.columns.append(items)
            # Not `str`, which is slower, and leaves each path with a text to keep.
            return digest([path.__reduce__()[1] for path in items])
        if len(kinds) == 1 and issubclass(kind, (np.number, np.bool_, np.str_)):
            return walk.plain(np.array(items))
        if depth < _MAX_DEPTH and (columns := _columns_of(items, kind)):
            return digest(walk.plain(kind), [self._column(c, walk, depth + 1) for c in columns])
        return digest(list(map(walk.plain, items)))

    def array(self, value: Any, walk: Walk) -> str | None:
        """None if it is no array, or one that is better taken apart as pickle would."""
        if known := self._known.get(key := (id(value), -1)):
            return known[1]
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (np.ndarray, np.memmap, np.recarray):
            form, array = ascii((value.dtype.descr, value.shape)), value
        elif kind in (bytes, bytearray, memoryview, pickle.PickleBuffer):
            form, array = "bytes", np.asarray(memoryview(value))
        elif torch and issubclass(kind, (torch.UntypedStorage, torch.TypedStorage)):
            whole = value if issubclass(kind, torch.UntypedStorage) else value._untyped_storage
            return walk.plain(torch.empty(0, dtype=torch.uint8, device=whole.device).set_(whole))
        elif torch and issubclass(kind, torch.Tensor) and is_dense(value, torch):
            form, array = f"{value.dtype} {list(value.shape)} {value.requires_grad}", value
        else:
            return None
        found = digest(form, self._contents(array, walk))
        if array.nbytes >= LARGE:
            self._known[key] = value, found
        return found

    def _contents(self, array: Any, walk: Walk) -> object:
        if not isinstance(array, np.ndarray):
            if array.is_meta or not array.numel():
                return None
            if array.is_cpu and array.is_contiguous() and not (array.is_conj() or array.is_neg()):
                start, nbytes, storage = array.data_ptr(), array.nbytes, array.untyped_storage()
                if array.storage_offset() * array.itemsize + nbytes > storage.nbytes():
                    return None  # its storage has been freed or cut
                if nbytes < LARGE:
                    return xxhash.xxh3_128_hexdigest(native.core.view_bytes(start, nbytes))
            array = array.detach().resolve_conj().resolve_neg()
            if array.device.type != "cpu":
                pieces = array.reshape(-1).split(_PIECE // array.itemsize)
                return _hash(_as_numpy(piece.cpu()) for piece in pieces)
            array = _as_numpy(array)
        if array.dtype.hasobject:
            return walk.plain(array.ravel().tolist())
        if array.dtype.kind == "U" and array.ndim == 1:
            self.columns.append(array)
        if array.nbytes >= LARGE and cpu.is_in_a_file(start := array.ctypes.data):
            # It may be far larger than memory. The file's stamp stands for what is in it.
            for addresses, shared, offset, path in files.mappings():
                if shared and start in addresses:
                    self.mapped[path] = None
                    return path, offset + start - addresses.start, array.strides
        rows = np.atleast_1d(array)
        step = max(_PIECE * len(rows) // max(rows.nbytes, 1), 1)
        return _hash(rows[at : at + step] for at in range(0, len(rows), step))


def _columns_of(items: Sequence[Any], kind: type) -> list[Sequence[Any]] | None:
    """The parts of many small containers or objects of one type."""
    own = not code.is_library(kind.__module__) or kind is types.SimpleNamespace
    if own and _has_only_attributes(kind):
        return [list(map(vars, items))]
    if not issubclass(kind, tuple) and kind not in (list, dict):
        return None
    lengths = list(map(len, items))
    # Items that each refer to one long list would be read out again and again.
    if sum(lengths) > FEW * len(items):
        return None
    keys = list(itertools.chain.from_iterable(items))
    values = list(itertools.chain.from_iterable(map(dict.values, items))) if kind is dict else []
    # Rows of one length are split by place, which keeps each type to itself.
    step = lengths[0] if min(lengths) == max(lengths) else 1
    return [lengths, *(part[at::step] for part in (keys, values) for at in range(step))]


def _has_only_attributes(kind: type) -> bool:
    written_in_python = all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1])
    plain = kind is types.SimpleNamespace or written_in_python
    slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return plain and bool(kind.__dictoffset__) and not slots


def is_dense(tensor: Any, torch: Any) -> bool:
    wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    unusual = tensor.is_quantized or tensor.is_nested or torch.nn.parameter.is_lazy(tensor)
    return tensor.layout == torch.strided and not (wraps_others or unusual)


def _as_numpy(tensor: Any) -> Any:
    """Not by `numpy()`, which lacks some dtypes, and leaves the tensor unable to be resized."""
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()) or None,
        "typestr": {16: "<c16"}.get(tensor.itemsize, f"<i{tensor.itemsize}"),
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=tensor))


def _hash(pieces: Any) -> str:
    found = xxhash.xxh3_128()
    for piece in pieces:
        found.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
    return found.hexdigest()
