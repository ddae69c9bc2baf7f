"""`share` and `load`."""

from __future__ import annotations

import functools
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from shmd_client.adapters import devices, pinning, spread, tensors
from shmd_client.link.link import Link
from shmd_client.memory import arguments, segments
from shmd_client.memory.mapping import PrivateMemory, SegmentMapping
from shmd_client.objects import building, private
from shmd_client.objects.progress import Progress
from shmd_client.pickling import layout, spans
from shmd_client.pickling.pickler import IntoSegment, WithinProcess, take_apart
from shmd_client.pickling.unpickler import Arrays, Place
from shmd_client.process.tracebacks import clear_frames, releasing_on_failure
from shmd_protos.v1 import shmd_pb2 as pb

KIND = "object"

_WORTH_COLLECTING = 16 << 20

# Loaded objects that can hold their segment neither by an array nor by a weak reference.
_held: dict[tuple[Link, str], dict[str, SegmentMapping]] = {}


@releasing_on_failure
def share(link: Link, obj: object, readonly: bool) -> Any:
    """One segment for each device that the arrays are on. The pickle stays in this process."""
    what = "The object"
    parts = take_apart(obj, what, WithinProcess)
    found: dict[spans.Span, Place] = {}
    for device, members in spans.by_device(parts.spans).items():
        arrangement = layout.Arrangement(members, 0, device == "cpu", parts.owners)
        spec = pb.Spec(kind=KIND, pool=arguments.pool_of(device), nbytes=arrangement.size)
        mapping = segments.allocate(link, spec)
        arrangement.write(mapping)
        if readonly:
            mapping = segments.redeem(link, mapping.segment.id, "", readonly=True)
        found |= {span: (mapping, *row) for span, row in arrangement.rows.items()}
    # An empty tensor has no bytes, and needs only its device.
    places = [found.get(s) or (PrivateMemory([], s.device), *layout.NOWHERE) for s in parts.spans]
    arrays = Arrays(places, parts.handles)
    return layout.rebuild(arrays, b"".join(parts.chunks), parts.buffers, what)


@releasing_on_failure
def load(
    link: Link,
    request: pb.AcquireRequest,
    build: Callable[[], object],
    readonly: bool,
    pin: bool,
    across: spread.Spread | None = None,
) -> Any:
    what = f'"{request.name}"'
    built: list[tuple[object, Arrays]] = []

    def read(mapping: SegmentMapping) -> tuple[object, Arrays]:
        if pin and readonly:
            mapping = pinning.protected_view(mapping)
        elif pin:
            pinning.pin(mapping)
        return layout.read(mapping, what)

    def fill(progress: Progress) -> SegmentMapping:
        handled = sys.exc_info()[1]
        try:
            mapping = _store(link, request.spec, build, what, progress)
            # Before it is published, so that what cannot be unpickled does not take the name.
            own = segments.redeem(link, mapping.segment.id, "", readonly) if readonly else mapping
            built.append(read(own))
            return own
        except BaseException as error:
            if request.spec.pool != "cpu":
                # Half a model in the traceback would leave the next builder no room on the GPU.
                clear_frames(error, handled)
                building.free_garbage()
            raise

    mapping = building.once(link, request, build, fill, readonly, across)
    obj, arrays = built.pop() if built else read(mapping)
    shared = arrays.in_use()
    if warning := private.if_mostly_private(what, mapping.segment.spec.nbytes, shared):
        warnings.warn(warning, stacklevel=4)
    if not shared:
        try:
            weakref.finalize(obj, _drop, mapping)
        except TypeError:
            _held.setdefault((link, request.name), {})[request.variant] = mapping
    return obj


def let_go(link: Link, name: str) -> None:
    _held.pop((link, name), None)


def _store(
    link: Link, claimed: pb.Spec, build: Callable[[], object], what: str, progress: Progress
) -> SegmentMapping:
    gpu = None if claimed.pool == "cpu" else devices.by_pool(claimed.pool)
    parts = take_apart(build(), what, tensors.ToGpu if gpu else IntoSegment)
    sources = {span.device for span in parts.spans}
    arrangement = layout.arrange(parts, on_cpu=not gpu)
    del parts
    allocate = functools.partial(building.allocate, link, claimed, arrangement.size, what)
    if gpu:
        building.free_garbage()  # which may be on that GPU, wherever the result is
    if gpu and gpu.device in sources:
        mapping = tensors.allocate_in_place_of(arrangement, gpu.device, allocate, link, what)
    else:
        mapping = allocate()
    arrangement.write(mapping, progress.copying(arrangement.size))
    del arrangement
    if mapping.size >= _WORTH_COLLECTING or sources - {"cpu"}:
        building.free_garbage_if_there_is_room(link)
    return mapping


def _drop(mapping: SegmentMapping) -> None:
    """The finalizer's reference was all that was wanted."""
