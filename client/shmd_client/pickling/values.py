"""Values of which each reader gets a private copy: a record, or what a cache holds."""

from __future__ import annotations

import itertools
import pickle
from typing import Any

import numpy as np

from shmd_client.memory.mapping import PrivateMemory
from shmd_client.pickling import layout, rebuild, spans
from shmd_client.pickling.by_value import Call
from shmd_client.pickling.pack import Packer
from shmd_client.pickling.slots import InOrder
from shmd_client.pickling.spans import Packed

# As in cache.c.
_BYTES, _PICKLE, _PICKLE_AND_ARRAYS = range(3)

# The kind; the parts, which are bytes and then each array's address and size; and what keeps the
# memory at those addresses. That may be the value's own, so store it at once.
Encoded = tuple[int, list[bytes | tuple[int, int]], object]


class _ValuePacker(Packer):
    drops_gaps, used_in_place = True, False


def encode_record(item: object, what: str) -> bytes:
    """For plain `pickle.loads`."""
    return _self_contained(_ValuePacker().pack(item, what))


def encode(value: object, what: str) -> Encoded:
    """For a cache. Plain arrays follow the pickle, so that a hit copies each only once."""
    if type(value) is bytes:
        return _BYTES, [value], None
    packed = _ValuePacker().pack(value, what)
    plain = packed.spans and all(span.form and span.device == "cpu" for span in packed.spans)
    if not plain or _has_aliases(packed):
        return _PICKLE, [_self_contained(packed)], None
    spans.wait_for_writers(packed.spans)
    arrays = [(span.start, len(span)) for span in packed.spans if span]
    return _PICKLE_AND_ARRAYS, [packed.structure(), *arrays], packed


def loads_with_arrays(data: bytes | memoryview, address: int) -> Any:
    return pickle.loads(data, buffers=itertools.repeat((InOrder, [address])))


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
    return len(packed.spans) > 1 and any(len(region.spans) > 1 for region in packed.regions())
