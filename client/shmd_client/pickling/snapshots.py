"""Saves the bytes of arrays that an object's own pickling code goes on to change.

Plain pickle copies an array as it meets it, and shmd copies them all afterwards. In between, a
`__getstate__` or `__reduce__` may fill the same buffer again, or resize it. So just before such a
hook runs, the spans so far are copied, and a copy takes the place of any that changes.

Copying large arrays would double the memory, so of those only a checksum is taken. If one changes,
the object is walked again with a copy of it, which must have the first walk's checksum.
"""

import functools
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash

from shmd_client.pickling import spans
from shmd_client.pickling.spans import Packed, Span
from shmd_protos.errors import InvalidRequest

_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__")
# The pickling code of these changes no array.
_TRUSTED_PACKAGES = sys.stdlib_module_names | {"numpy", "torch", "shmd", "shmd_client"}


@functools.lru_cache(1024)
def has_hooks(reference: Callable[[], Any], registered: bool) -> bool:
    """Whether pickling one of a class, which may have a `registered` reducer, runs such code.

    The class comes as a weak reference, or this cache would keep a local one and all it captures.
    """
    kind = reference()
    package = {base: str(base.__module__).partition(".")[0] for base in kind.__mro__}
    foreign = [base for base, name in package.items() if name not in _TRUSTED_PACKAGES]
    own = any(name in vars(base) for base in foreign for name in _HOOKS)
    return own or (registered and kind in foreign)


class Snapshots:
    """For one walk. It copies up to `budget` bytes, and the spans that the last walk saw change.

    `expected` has the checksum of each of those, by its place in the walk.
    """

    def __init__(self, budget: float, expected: dict[int, int] | None = None) -> None:
        self._budget, self._expected = budget, expected or {}
        # By place, for each span that a hook has followed: a copy of its bytes, or their checksum.
        self._saved: list[bytearray | int] = []
        self._frozen = 0

    def take(self, packed: Packed) -> None:
        """Call it before each hook."""
        chunks = packed.chunks
        if new := packed.spans[len(self._saved) :]:
            spans.wait_for_writers(new)
        for span in new:
            cheap = span.device == "cpu" and len(span) <= self._budget
            self._budget -= len(span) if cheap else 0
            save: Any = bytearray if cheap or len(self._saved) in self._expected else _checksum
            self._saved.append(save(span.host_bytes()) if span else bytearray())
        # pickle passes a large buffer on as a piece of its output, without a copy.
        for index in range(self._frozen, len(chunks)):
            if type(chunks[index]) is not bytes:
                chunks[index] = bytes(pickle.PickleBuffer(chunks[index]).raw())
        self._frozen = len(chunks)

    def restore(self, found: Sequence[Span]) -> "Snapshots | None":
        """Points changed spans at their copies. Returns those for another walk, if needed."""
        spans.wait_for_writers(found[: len(self._saved)])
        changed, lost = {}, False
        for place, (span, saved) in enumerate(zip(found, self._saved, strict=False)):
            if span and (_has_moved(span) or _differs(span.host_bytes(), saved)):
                lost |= isinstance(saved, int)
                changed[place] = saved if isinstance(saved, int) else _checksum(saved)
                if isinstance(saved, bytearray):
                    span.move_to(_span_of(saved, span.device))
        if not self._expected:
            return Snapshots(0, changed) if lost else None
        again = {
            p: _checksum(copy) for p, copy in enumerate(self._saved) if type(copy) is bytearray
        }
        if lost or not self._expected.items() <= again.items():
            raise InvalidRequest(
                "an object's __reduce__ or __getstate__ overwrote an array that had been pickled "
                "already, and was too large to copy beforehand. Have it work on a copy."
            )
        return None


def _differs(now: memoryview, saved: bytearray | int) -> bool:
    return saved != (_checksum(now) if isinstance(saved, int) else now)


def _has_moved(span: Span) -> bool:
    """Whether its owner has been resized, which frees the old bytes."""
    now = (spans.of_array if isinstance(span.owner, np.ndarray) else spans.of_storage)(span.owner)
    return span.start < now.start or span.stop > now.stop


def _span_of(copy: bytearray, device: str) -> Span:
    if device == "cpu":
        return spans.of_buffer(copy)
    from shmd_client.torch_glue.tensors import storage_with

    return spans.of_storage(storage_with(copy, device))


def _checksum(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data)
