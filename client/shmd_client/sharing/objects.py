"""`share` and `load`."""

import contextlib
import functools
import gc
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch

from shmd_client import libc, torch_private
from shmd_client.connection.link import Link
from shmd_client.memory import arguments, backing, segments
from shmd_client.memory.cuda import devices, pinning
from shmd_client.memory.mapping import Mapping
from shmd_client.sharing import building, layout, spans
from shmd_client.sharing.pickler import GpuPickler, LocalPickler, take_apart
from shmd_client.sharing.progress import Progress
from shmd_client.sharing.unpickler import Place, PrivateMemory
from shmd_protos.errors import OutOfMemory
from shmd_protos.v1 import shmd_pb2 as pb

KIND = "object"

_WORTH_COLLECTING = 16 << 20

# Loaded objects that can hold their segment neither by an array nor by a weak reference.
_held: dict[tuple[Link, str], dict[str, Mapping]] = {}


@building.releasing_on_failure
def share(link: Link, obj: object, readonly: bool) -> Any:
    """One segment for each device that the arrays are on. The pickle stays in this process."""
    what = "The object"
    parts = take_apart(obj, what, LocalPickler)
    found: dict[spans.Span, Place] = {}
    for device, members in spans.by_device(parts.spans).items():
        arrangement = layout.Arrangement(members, 0, device == spans.CPU)
        spec = pb.Spec(kind=KIND, pool=arguments.pool_of(device), nbytes=arrangement.size)
        mapping = segments.allocate(link, spec)
        arrangement.write(mapping)
        if readonly:
            mapping = segments.redeem(link, mapping.segment.id, "", readonly=True)
        found |= {span: (mapping, *row) for span, row in arrangement.rows.items()}
    places = [found.get(s) or (PrivateMemory.on(s.device), *layout.NOWHERE) for s in parts.spans]
    return layout.rebuild(b"".join(parts.chunks), places, parts.buffers, what, parts.handles)


@building.releasing_on_failure
def load(
    link: Link, request: pb.AcquireRequest, build: Callable[[], object], readonly: bool, pin: bool
) -> Any:
    what = f'"{request.name}"'
    built: list[tuple[object, bool]] = []

    def read(mapping: Mapping) -> tuple[object, bool]:
        if pin and readonly:
            mapping = pinning.protected_view(mapping)
        elif pin:
            pinning.pin(mapping)
        return _read(mapping, what)

    def fill(progress: Progress) -> Mapping:
        try:
            mapping = _store(link, request.spec, build, what, progress)
            # Before it is published, so that what cannot be unpickled does not take the name.
            own = segments.redeem(link, mapping.segment.id, "", readonly) if readonly else mapping
            built.append(read(own))
            return own
        except BaseException as error:
            if request.spec.pool != "cpu":
                _free_what_failed(error)
            raise

    mapping = building.once(link, request, build, fill, readonly)
    obj, holds = built.pop() if built else read(mapping)
    if not holds:
        try:
            weakref.finalize(obj, _drop, mapping)
        except TypeError:
            _held.setdefault((link, request.name), {})[request.variant] = mapping
    return obj


def let_go(link: Link, name: str) -> None:
    _held.pop((link, name), None)


class _Watched:
    def __init__(self, mapping: Mapping) -> None:
        self._mapping, self.protected = mapping, mapping.protected
        self.storages: list[Any] = []

    def storage(self, offset: int, nbytes: int) -> torch.UntypedStorage:
        storage = self._mapping.storage(offset, nbytes)
        self.storages.append(torch_private.StorageWeakRef(storage))
        return storage


def _read(mapping: Mapping, what: str) -> tuple[object, bool]:
    """Also whether an array of it holds the segment. It may have none, or have copied them all."""
    memory = _Watched(mapping)
    obj = layout.read(memory, what)
    return obj, not all(storage.expired() for storage in reversed(memory.storages))


def _store(
    link: Link, claimed: pb.Spec, build: Callable[[], object], what: str, progress: Progress
) -> Mapping:
    gpu = None if claimed.pool == "cpu" else devices.by_pool(claimed.pool)
    parts = take_apart(build(), what, GpuPickler if gpu else None)
    sources = {span.device for span in parts.spans}
    arrangement = layout.arrange(parts, on_cpu=not gpu)
    del parts
    allocate = functools.partial(building.allocate, link, claimed, arrangement.size, what)
    if gpu and torch.device(gpu.device) in sources:
        mapping = _allocate_in_place_of(arrangement, gpu.device, allocate, link, what)
    else:
        mapping = allocate()
    arrangement.write(mapping, progress.copying(arrangement.size))
    del arrangement
    if mapping.segment.size >= _WORTH_COLLECTING or sources - {spans.CPU}:
        _free_the_original()
    return mapping


def _allocate_in_place_of(
    original: layout.Arrangement, gpu: str, allocate: Callable[[], Mapping], link: Link, what: str
) -> Mapping:
    """A GPU that has no room for the shared copy beside the original gets rid of that first."""
    _free_the_original()  # of what `build` needed only for a while
    # Asking the daemon regardless could evict segments for the sake of a moment.
    if torch.cuda.mem_get_info(gpu)[0] >= original.size:
        with contextlib.suppress(OutOfMemory):
            return allocate()
    purpose = f"{what}, which must pass through host memory as {gpu} has no room for it twice,"
    backing.check_headroom(link, original.size, original.size, purpose)
    before = torch.cuda.memory_allocated(gpu)
    original.move_to_host()
    _free_the_original()
    try:
        return allocate()
    except OutOfMemory as error:
        if before - torch.cuda.memory_allocated(gpu) > original.size // 2:
            raise
        raise OutOfMemory(
            f"{error} What `build` returned is still on {gpu} too, because something else refers "
            "to it. Make the object inside `build`, and keep no other reference."
        ) from None


def _free_the_original() -> None:
    """Or the builder would keep a second copy: in cycles, in malloc's heap, in torch's cache."""
    gc.collect()
    libc.trim_heap()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _free_what_failed(error: BaseException | None) -> None:
    """Half a model in a traceback's frames would leave the next builder no room on the GPU."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    with contextlib.suppress(RuntimeError):  # a GPU that has faulted can free nothing
        _free_the_original()


def _drop(mapping: Mapping) -> None:
    """The finalizer's reference was all that was wanted."""
