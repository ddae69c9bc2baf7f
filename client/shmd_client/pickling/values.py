"""Values of which each reader gets a private copy: a record, or what a cache holds."""

from __future__ import annotations

import functools
import itertools
import pickle
import weakref
from typing import Any

import numpy as np

from shmd_client.memory import cpu
from shmd_client.memory.mapping import PrivateMemory
from shmd_client.pickling import layout, rebuild, spans
from shmd_client.pickling.by_value import Call
from shmd_client.pickling.pack import SLOT, Packer, is_array_kind
from shmd_client.pickling.slots import Form, InOrder
from shmd_client.pickling.spans import Packed

# As in cache.c.
_BYTES, _PICKLE, _PICKLE_AND_ARRAYS, _PLAIN = range(4)
_SMALL_RECORD = 2048
_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})

# The kind; the parts, which are bytes and then each array's address and size; and what keeps the
# memory at those addresses. That may be the value's own, so store it at once.
Encoded = tuple[int, list[Any], Packed | None]

# Whether each class's arrays pickle as references if their memory is a file's.
_refers = weakref.WeakKeyDictionary[type, bool]()


class _ValuePacker(Packer):
    drops_gaps, used_in_place = True, False

    def __init__(self) -> None:
        super().__init__()
        # The ids of the arrays that are nothing but a span.
        self.bare: set[int] = set()

    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if kind.__module__ == "multiprocessing.shared_memory":
            raise TypeError("its pickle is only the name of its memory: store what is in it")
        is_subclass = kind.__module__ not in ("numpy", "torch") and is_array_kind(kind)
        if is_subclass and _pickles_as_reference(obj):
            return rebuild.same, (_without_class(obj),)
        reduced = super().reduce(obj)
        if type(reduced) is tuple and (reduced[0] is rebuild.tensor or reduced[0] is rebuild.array):
            self.bare.add(id(obj))
        return reduced


class RecordEncoder:
    """Makes pickles for plain `pickle.loads`. A new packer would cost more than a small item."""

    def __init__(self) -> None:
        self._packer = _ValuePacker()

    def encode(self, item: object, what: str) -> bytes:
        encoded = _self_contained(packed := self._packer.pack(item, what))
        # A memo never shrinks, so after a large item it would be slow to clear.
        if packed.owners or len(encoded) > _SMALL_RECORD:
            self._packer = _ValuePacker()
        else:
            self._packer.reset()
        return encoded


def encode(value: object, what: str) -> Encoded:
    """For a cache. Dense arrays follow the pickle, so that a hit copies each only once."""
    if type(value) is bytes:
        return _BYTES, [value], None
    packed = (packer := _ValuePacker()).pack(value, what)
    dense = packed.spans and all(span.form and span.device == "cpu" for span in packed.spans)
    if not dense or _has_aliases(packed):
        return _PICKLE, [_self_contained(packed)], None
    spans.wait_for_writers(packed.spans)
    arrays = [(span.start, len(span)) for span in packed.spans if span]
    if plain := _plain_pickle(value, packer):
        return _PLAIN, [plain, *arrays], packed
    return _PICKLE_AND_ARRAYS, [packed.structure(), *arrays], packed


def decode(encoded: Encoded) -> Any:
    """What a hit would give."""
    kind, (data, *_), packed = encoded
    if not packed:
        return data if kind == _BYTES else pickle.loads(data)
    if kind == _PLAIN:
        return pickle.loads(data, buffers=[_copy([s.start], s.form) for s in packed.spans])
    return pickle.loads(data, buffers=[(InOrder, [span.start]) for span in packed.spans])


def loads_with_arrays(data: bytes, address: int) -> Any:
    return pickle.loads(data, buffers=itertools.repeat((InOrder, [address])))


def loads_plain(data: bytes, address: int) -> Any:
    cursor = [address]
    return pickle.loads(data, buffers=[_copy(cursor, form) for form in forms_in(tail_of(data))])


def tail_of(data: bytes) -> bytes:
    """The part of a plain value's pickle that describes its arrays."""
    return data[-int.from_bytes(data[-4:], "little") :]


@functools.lru_cache(1024)
def forms_in(tail: bytes) -> list[Form]:
    forms: list[Form] = pickle.loads(tail)
    return forms


def is_of_array(form: Form) -> bool:
    return len(form) == 6


def _copy(cursor: list[int], form: Form) -> Any:
    return InOrder.array(cursor, form) if is_of_array(form) else InOrder.tensor(cursor, form)


def _plain_pickle(value: object, packer: _ValuePacker) -> bytes:
    """For the usual sample: arrays, numbers and text in tuples, lists and dicts. Otherwise empty.

    Its arrays are its out-of-band buffers themselves, so that loading it calls nothing. After it
    come a pickle of their forms, and in four bytes the size of that and of those four.
    """
    try:
        blank = _with_slots(value, packer.bare, set())
    except (ValueError, RecursionError):
        return b""
    structure = pickle.dumps(blank, 5, buffer_callback=lambda _: False)
    forms = pickle.dumps([span.form for span in packer.packed.spans], 5)
    return structure + forms + (len(forms) + 4).to_bytes(4, "little")


def _with_slots(part: Any, bare: set[int], seen: set[int]) -> Any:
    """Raises ValueError unless it is plain, and has no container or array twice."""
    kind = type(part)
    if kind in _ATOMS or (kind.__module__ == "numpy" and issubclass(kind, np.number)):
        return part
    if id(part) in seen:
        raise ValueError
    seen.add(id(part))
    if kind is tuple or kind is list:
        if _ATOMS.issuperset(map(type, part)):
            return part
        return kind(_with_slots(item, bare, seen) for item in part)
    if kind is dict and _ATOMS.issuperset(map(type, part)):
        return {key: _with_slots(item, bare, seen) for key, item in part.items()}
    if id(part) not in bare:
        raise ValueError
    return SLOT


def _pickles_as_reference(array: Any) -> bool:
    """Whether an array of a subclass would come back over the same file or shared memory."""
    kind = type(array)
    if not _is_mapped(array):
        return False
    if kind not in _refers:
        try:
            probe = Packer()
            probe.drops_gaps, probe.used_in_place = True, False
            _refers[kind] = _is_mapped(pickle.loads(_self_contained(probe.pack(array))))
        except Exception:  # as for a descriptor, which only multiprocessing can pickle
            return True
    return _refers[kind]


def _without_class(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    from shmd_client.pickling.tensors import without_class

    return without_class(array)


def _is_mapped(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return bool(array.nbytes) and cpu.is_in_a_file(spans.address_of(array))
    from shmd_client.pickling.tensors import first_byte

    return bool(address := first_byte(array)) and cpu.is_in_a_file(address)


def _self_contained(packed: Packed) -> bytes:
    if not packed.spans:
        return packed.structure()
    if _has_aliases(packed):
        arrangement = layout.arrange(packed)
        data = bytearray(arrangement.size)
        arrangement.write(PrivateMemory(np.frombuffer(data, np.uint8)))
        return pickle.dumps(Call(rebuild.laid_out, (data,)), 5)
    spans.wait_for_writers(packed.spans)
    blocks = (pickle.PickleBuffer(span.host_bytes()) for span in packed.spans)
    return pickle.dumps(Call(rebuild.with_blocks, (packed.structure(), *blocks)), 5)


def _has_aliases(packed: Packed) -> bool:
    """Without making the regions, since this is asked for each sample."""
    places = sorted((span.device, span.start, span.stop) for span in packed.spans if span)
    return any(a[0] == b[0] and b[1] < a[2] for a, b in itertools.pairwise(places))
