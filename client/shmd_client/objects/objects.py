"""`share` and `load`."""

import copy
import functools
import gc
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from shmd_client.inputs.choosing import Choice
from shmd_client.link.link import Link
from shmd_client.memory import segments
from shmd_client.memory.mapping import Memory, PrivateMemory, SegmentMapping
from shmd_client.objects import building, garbage, private
from shmd_client.objects.moving import Move
from shmd_client.objects.progress import Progress
from shmd_client.pickling import handle, layout, placing
from shmd_client.pickling.by_value import is_importable
from shmd_client.pickling.pack import SLOT, Packer, is_array_kind, pack
from shmd_client.pickling.slots import Views
from shmd_client.pickling.spans import Span, regions_of
from shmd_client.process.collector import without_collection
from shmd_client.process.tracebacks import clear_frames, releasing_on_failure
from shmd_protos.v1 import shmd_pb2 as pb

KIND = "object"

# Of a span that stands for an object. Its slot is that object itself.
_NO_DEVICE = ""


class _WithinProcess(Packer):
    """For a pickle that never leaves this process, and so can keep what it should not copy."""

    def other(self, obj: Any) -> Any:
        # A hook goes on appending to the caller's list. Only one that holds weights is copied.
        hook = isinstance(obj, types.FunctionType) and not is_importable(obj)
        if issubclass(type(obj), handle.Handle) or (hook and not _holds_arrays(obj)):
            self.packed.spans.append(Span(_NO_DEVICE, 0, 0, 1, obj))
            return copy.copy, (SLOT,)
        return super().other(obj)


def _holds_arrays(function: types.FunctionType) -> bool:
    held = [*gc.get_referents(*function.__closure__ or ()), *(function.__defaults__ or ())]
    return any(is_array_kind(type(getattr(value, "__self__", value))) for value in held)


@releasing_on_failure
def share(link: Link, obj: object, readonly: bool) -> Any:
    """One segment for each device that the arrays are on. The pickle stays in this process."""
    return without_collection(functools.partial(_share, link, obj, readonly))


def _share(link: Link, obj: object, readonly: bool) -> Any:
    what = "The object"
    packed = pack(obj, what, _WithinProcess)
    slots: dict[Span, object] = {}
    protected = False
    for device in {span.device for span in packed.spans} - {_NO_DEVICE}:
        there = [span for span in packed.spans if span.device == device]
        memory: Memory = PrivateMemory(bytearray(), device)
        if regions := regions_of(there):
            memory = placing.to_new_segment(link, KIND, regions, readonly)
        views, protected = Views(memory), protected or memory.protected
        slots |= {span: views.slot(span.row) for span in there}
    in_order = [slots.get(span, span.owner) for span in packed.spans]
    return layout.unpack(packed.structure(), in_order, what, protected)


@releasing_on_failure
def load(
    choice: Choice,
    build: Callable[[], object] | None,
    readonly: bool,
    pin: bool,
    obtain: building.Obtain | None,
) -> Any:
    link, request = choice.link, choice.request
    what = f'"{request.name}"'
    built: list[tuple[object, int]] = []

    def read(mapping: SegmentMapping) -> tuple[object, int]:
        if pin:
            from shmd_client.memory.cuda import pinning

            if readonly:
                mapping = pinning.protected_view(mapping)
            else:
                pinning.pin(mapping)
        return layout.read(mapping, what)

    def fill(progress: Progress) -> SegmentMapping:
        handled = sys.exc_info()[1]
        try:
            mapping = _store(link, request.spec, lambda: choice.run(build), what, progress)
            # Before it is published, so that what cannot be unpickled does not take the name.
            own = segments.redeem(link, mapping.segment.id, "", readonly) if readonly else mapping
            built.append(read(own))
            return own
        except BaseException as error:
            if request.spec.pool != "cpu":
                # Half a model in the traceback would leave the next builder no room on the GPU.
                clear_frames(error, handled)
                garbage.free()
            raise

    mapping = building.once(choice, fill, readonly, obtain)
    obj, shared = built.pop() if built else read(mapping)
    choice.warn_if_stale()
    private.warn_if_mostly_private(what, mapping.segment.spec.nbytes, shared)
    if not shared:
        try:
            weakref.finalize(obj, lambda held: None, mapping)
        except TypeError:
            # With neither an array nor a weak reference to hold its segment, the process does.
            handle.hold(link, request.name, mapping.segment.variant or request.variant, mapping)
    return obj


def _store(
    link: Link, claimed: pb.Spec, build: Callable[[], object], what: str, progress: Progress
) -> SegmentMapping:
    if claimed.pool == "cpu":
        building.wait_to_build(link, claimed)
        leftovers = garbage.Leftovers(link)
        packed = pack(build(), what)
        large = sum(map(len, packed.spans)) >= garbage.WORTH_COLLECTING
        if large and all(span.device == "cpu" for span in packed.spans):
            move = Move(packed)
            del packed
            return move.to_segment(link, claimed, what, progress.copying(move.size), leftovers)
        arrangement = layout.arrange(packed)
        del packed
        mapping = building.allocate(link, claimed, arrangement.size, what)
    else:
        from shmd_client.objects import gpu_load

        arrangement = layout.arrange(pack(build(), what, gpu_load.ToGpu), on_cpu=False)
        mapping = gpu_load.allocate(link, claimed, arrangement, what)
    arrangement.write(mapping, progress.copying(arrangement.size))
    worth_collecting = mapping.size >= garbage.WORTH_COLLECTING or arrangement.sources - {"cpu"}
    del arrangement
    if worth_collecting:
        garbage.free_if_there_is_room(link)
    return mapping
