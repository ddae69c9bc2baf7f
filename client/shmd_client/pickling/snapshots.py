"""Saves the bytes of arrays that an object's own pickling code goes on to change.

Plain pickle copies an array as it meets it, and shmd copies them all afterwards. In between, a
`__getstate__` or `__reduce__` may fill the same buffer again, or resize it. So just before such a
hook runs, the spans so far are copied, and a copy takes the place of any that changes.

Copying large arrays would double the memory. One that is not copied is suspect only if it moves, or
if a later span overlaps it. The object is then walked again, with copies of just those.
"""

import functools
import pickle
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmd_client.pickling import spans
from shmd_client.pickling.spans import Packed, Span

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
    """For one walk. It copies up to `budget` bytes, and the spans that `must_copy` picks."""

    def __init__(self, budget: float, must_copy: Callable[[Span], bool] | None = None) -> None:
        self._budget, self._must_copy = budget, must_copy
        self._copies: dict[Span, bytearray] = {}
        # For each span that a hook has followed, how many spans there were when the hook ran.
        self._followed_at: dict[Span, int] = {}
        self._frozen = 0

    def take(self, packed: Packed) -> None:
        """Call it before each hook."""
        found, chunks = packed.spans, packed.chunks
        if new := found[len(self._followed_at) :]:
            spans.wait_for_writers(span for span in new if self._must_copy or span.device == "cpu")
        for span in new:
            self._followed_at[span] = len(found)
            cheap = span.device == "cpu" and len(span) <= self._budget
            if span and (cheap or (self._must_copy and self._must_copy(span))):
                self._budget -= len(span) if cheap else 0
                self._copies[span] = bytearray(span.host_bytes())
        # pickle passes a large buffer on as a piece of its output, without a copy.
        for index in range(self._frozen, len(chunks)):
            if type(chunks[index]) is not bytes:
                chunks[index] = bytes(pickle.PickleBuffer(chunks[index]).raw())
        self._frozen = len(chunks)

    def restore(self, found: Sequence[Span]) -> "Snapshots | None":
        """Points changed spans at their copies. Returns those for another walk, if needed."""
        spans.wait_for_writers(self._copies)
        for span, copy in self._copies.items():
            if _has_moved(span) or copy != span.host_bytes():
                span.move_to(_span_of(copy, span.device))
        unsaved = {span for span in self._followed_at if span and span not in self._copies}
        if any(map(_has_moved, unsaved)):
            return Snapshots(0, lambda span: True)
        if self._must_copy or not unsaved:
            return None
        suspects = {
            _extent_of(span): span
            for region in spans.regions_of(found)
            if len({self._followed_at.get(span) for span in region.spans}) > 1
            for span in unsaved.intersection(region.spans)
        }
        final = {extent: _checksum(span) for extent, span in suspects.items()}

        def will_change(span: Span) -> bool:
            return _extent_of(span) in final and _checksum(span) != final[_extent_of(span)]

        return Snapshots(self._budget + sum(map(len, self._copies)), will_change) if final else None


def _has_moved(span: Span) -> bool:
    """Whether its owner has been resized, which frees the old bytes."""
    now = (spans.of_array if isinstance(span.owner, np.ndarray) else spans.of_storage)(span.owner)
    return span.start < now.start or span.stop > now.stop


def _span_of(copy: bytearray, device: str) -> Span:
    if device == "cpu":
        return spans.of_buffer(copy)
    from shmd_client.torch_glue.tensors import storage_with

    return spans.of_storage(storage_with(copy, device))


def _checksum(span: Span) -> int:
    spans.wait_for_writers([span])
    return zlib.crc32(span.host_bytes())


def _extent_of(span: Span) -> tuple[str, int, int]:
    return span.device, span.start, span.stop
