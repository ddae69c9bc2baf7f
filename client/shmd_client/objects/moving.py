"""Copies a new object into its segment, and frees the original as it goes.

Nothing is taken from an array that anything else can reach. So a caller that still holds the
object, or a view of a part, keeps it whole, and a failure or a Ctrl-C leaves nothing to undo.
"""

import collections
import contextlib
import copyreg
import functools
import gc
import itertools
import mmap
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmd_client.link.link import Link
from shmd_client.memory import backing, copying
from shmd_client.memory.cpu import anonymous_bytes
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.memory.reservations import Reservation
from shmd_client.memory.sizes import HUGE_PAGE, round_up
from shmd_client.objects import building, garbage, room
from shmd_client.pickling import layout
from shmd_client.pickling.snapshots import has_hooks
from shmd_client.pickling.spans import Packed, Region
from shmd_client.process import libc
from shmd_protos.errors import ShmdError
from shmd_protos.v1 import shmd_pb2 as pb

# The segment gets its pages in this many steps, and the peak is one step above one copy.
_STEPS = 16
# Enough to keep every copying thread busy.
_LARGEST_STEP = 256 << 20
# They outlive the object, and lead to all the rest of the process.
_CODE = (type, types.ModuleType, types.FunctionType, types.FrameType)
# Their weak references only keep tables tidy.
_BOOKKEEPERS = sys.stdlib_module_names | {"torch"}


class Move:
    """For a `Packed` whose arrays are all on the CPU. The caller must then drop that."""

    def __init__(self, packed: Packed) -> None:
        borrows = not all(_is_allocated_by(_root_of(span.owner)) for span in packed.spans)
        # Borrowed bytes go first, since they may lie in an array that is about to be freed.
        regions = sorted(packed.regions(), key=_is_all_allocated)
        arrangement = layout.arrange(packed, regions=regions)
        self.size = arrangement.size
        self._pending = collections.deque(sorted(arrangement.regions, key=lambda r: r.offset))
        self._lenders = _that_must_outlive_copy(packed.owners, borrows)
        # By id: what keeps each span's bytes, and the offset of the last region that needs it.
        self._roots: dict[int, Any] = {}
        self._last_use: dict[int, int] = {}
        for region in self._pending:
            for span in region.spans:
                root = _root_of(span.owner)
                self._roots[id(root)], self._last_use[id(root)] = root, region.offset
                span.owner = id(root)
        packed.owners.clear()

    def to_segment(
        self,
        link: Link,
        like: pb.Spec,
        what: str,
        report: copying.Report,
        leftovers: garbage.Leftovers,
    ) -> SegmentMapping:
        alone = _held_only_by(self._roots)
        if self._bytes_of(self._roots.keys() - alone) > self.size // _STEPS:
            garbage.free_if_there_is_room(link)  # the original may be in a cycle
        else:
            leftovers.free(self._bytes_of({k for k in alone if _is_allocated_by(self._roots[k])}))
        alone = _held_only_by(self._roots)
        ours = set(filter(self._can_discard, alone))
        freeable = (r for r in self._pending if all(span.owner in alone for span in r.spans))

        def move(mapping: SegmentMapping, descriptor: int) -> None:
            def back(start: int, stop: int) -> None:
                reservation.set_aside(stop - start, self.size)
                backing.in_stages(reservation, descriptor, mapping.address, stop, start)(stop)

            with contextlib.closing(Reservation(link)) as reservation:
                for start, stop in self._steps(mapping.size):
                    room.wait_for(link, like, functools.partial(back, start, stop))
                    self._copy(mapping.address, start, stop, ours, report)

        if _frees_more_than(freeable, self.size // _STEPS):
            mapping = building.allocate(link, like, self.size, what, prepare=move)
        else:  # It needs room for all of the segment, and should find that out before it evicts.
            mapping = building.allocate(link, like, self.size, what)
            self._copy(mapping.address, 0, self.size, set(), report)
        self._lenders.clear()
        leftovers.free()
        return mapping

    def _bytes_of(self, keys: set[int]) -> int:
        return sum(len(r) for r in self._pending if any(span.owner in keys for span in r.spans))

    def _steps(self, size: int) -> Iterator[tuple[int, int]]:
        step = min(round_up(size // _STEPS, HUGE_PAGE), _LARGEST_STEP)
        return ((start, min(start + step, size)) for start in range(0, size, step))

    def _copy(
        self, base: int, start: int, stop: int, ours: set[int], report: copying.Report
    ) -> None:
        """Fills the segment between two offsets. Only the pages of `ours` may be discarded."""
        moves, copied, finished = [], [], []
        while self._pending and self._pending[0].offset < stop:
            region = self._pending[0]
            shift, lowest = region.offset - region.start, region.spans[0].start
            first, last = max(lowest, start - shift), min(region.stop, stop - shift)
            moves.append((base + first + shift, first, max(last - first, 0)))
            if all(span.owner in ours for span in region.spans):
                copied.append((max(lowest, first - mmap.PAGESIZE), last))
            if last < region.stop:
                break
            finished.append(self._pending.popleft())
        copying.copy(moves, report)
        for first, last in copied:
            first = round_up(first, mmap.PAGESIZE)
            if (length := last - last % mmap.PAGESIZE - first) > 0:
                libc.madvise(first, length, mmap.MADV_DONTNEED)
        for region in finished:
            for span in region.spans:
                if self._last_use[span.owner] == region.offset:
                    self._roots.pop(span.owner, None)
        if finished:
            libc.trim_heap()

    def _can_discard(self, key: int) -> bool:
        if isinstance(root := self._roots[key], np.ndarray):
            return root.flags.owndata
        from shmd_client.torch_glue.tensors import owns_its_bytes

        return owns_its_bytes(root)


def _frees_more_than(regions: Iterator[Region], nbytes: int) -> bool:
    """Weights that are mapped from a file take no room, and so give none back."""
    totals = itertools.accumulate(anonymous_bytes(region.start, region.stop) for region in regions)
    try:
        return any(total > nbytes for total in totals)
    except ShmdError:  # the kernel does not say
        return True


def _root_of(owner: Any) -> Any:
    """The storage, or the array of which this is a view."""
    while isinstance(owner, np.ndarray) and isinstance(owner.base, np.ndarray):
        owner = owner.base
    return owner


def _is_allocated_by(root: Any) -> bool:
    """If not, it may keep its bytes alive all the same, as a storage from `torch.load` does."""
    return bool(root.flags.owndata if isinstance(root, np.ndarray) else root.resizable())


def _is_all_allocated(region: Region) -> bool:
    return all(_is_allocated_by(_root_of(span.owner)) for span in region.spans)


def _that_must_outlive_copy(owners: list[Any], borrows: bool) -> list[Any]:
    """Those whose end could spoil an array's bytes, or free those that an array only `borrows`."""
    packed_weights = getattr(sys.modules.get("torch"), "ScriptObject", None)
    hooked = [obj for obj in owners if _pickles_itself(type(obj))]
    found = list(filter(_acts_at_its_end, itertools.chain(owners, _hidden_in(hooked, owners))))
    if borrows:
        found += (obj for obj in hooked if not issubclass(type(obj), np.ndarray))
        found += (obj for obj in owners if type(obj) is packed_weights)
    return found


def _pickles_itself(kind: type) -> bool:
    return has_hooks(weakref.ref(kind), kind in copyreg.dispatch_table)


def _hidden_in(hooked: list[Any], owners: list[Any]) -> Iterator[Any]:
    """What these hold that their own pickling has left out."""
    seen, pending = set(map(id, owners)), gc.get_referents(*hooked)
    while pending:
        obj = pending.pop()
        if gc.is_tracked(obj) and id(obj) not in seen and not issubclass(type(obj), _CODE):
            seen.add(id(obj))
            pending += gc.get_referents(obj)
            yield obj


def _acts_at_its_end(obj: object) -> bool:
    kind = type(obj)
    if hasattr(kind, "__del__") and not kind.__module__.startswith("torch"):
        return True
    callbacks = (ref.__callback__ for ref in weakref.getweakrefs(obj) if type(ref) is weakref.ref)
    return any(
        isinstance(callback, weakref.finalize)
        or str(getattr(callback, "__module__", "")).partition(".")[0] not in _BOOKKEEPERS
        for callback in filter(None, callbacks)
    )


def _held_only_by(roots: dict[int, Any]) -> set[int]:
    """The keys of the values to which nothing else refers."""
    counted = {0: object(), **roots}
    counts = {key: sys.getrefcount(counted[key]) for key in counted}
    # One more than the first, which is only in `counted`.
    alone = (key for key in roots if counts[key] == counts[0] + 1)
    return {key for key in alone if not _has_other_users(roots[key])}


def _has_other_users(root: Any) -> bool:
    """Those that its reference count does not show: weak references, and tensors over a storage."""
    if weakref.getweakrefcount(root):
        return True
    if isinstance(root, np.ndarray):
        return False
    from shmd_client.torch_glue import private

    return bool(private.storage_use_count(root._cdata) > 1)
