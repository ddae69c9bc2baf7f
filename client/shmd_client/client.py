"""The Client: an address, a namespace and a timeout."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import math
import os
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy.typing as npt

from shmd_client.adapters import devices, pinning
from shmd_client.cache import cache as caches
from shmd_client.cache.cache import Cache
from shmd_client.link import listing
from shmd_client.link.discovery import find_daemon, find_namespace
from shmd_client.link.link import link_to, new_id, within_timeout
from shmd_client.memory import arguments, segments
from shmd_client.memory.cpu import CpuMapping
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.objects import building, objects, records
from shmd_client.objects.channel import Channel
from shmd_client.objects.records import Records
from shmd_client.pickling import handle
from shmd_client.process.tracebacks import releasing_on_failure
from shmd_client.sync.barrier import Barrier
from shmd_client.sync.counter import Counter
from shmd_client.sync.event import Event
from shmd_client.sync.lock import Lock
from shmd_client.sync.queue import Queue
from shmd_client.torch_glue import TorchMissing
from shmd_protos.errors import DaemonUnavailable, InvalidRequest, Mismatch
from shmd_protos.names import full_name, is_gpu_pool
from shmd_protos.v1 import shmd_pb2 as pb

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

Info = TypeVar("Info", listing.SegmentInfo, listing.PoolInfo)


class _TorchName(str):
    """Stands in a signature for the object of torch's that it names."""

    __repr__ = str.__str__


_FLOAT32 = _TorchName("torch.float32")


class Client:
    """Cheap to make, and safe to share between threads, to fork and to pickle.

    It connects at its first call. Tensors do not depend on it: they outlive it.
    """

    def __init__(
        self,
        address: str | os.PathLike[str] | None = None,
        *,
        namespace: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._link = link_to(*find_daemon(address))
        self._namespace = find_namespace(namespace)
        self._timeout = arguments.parse_timeout(timeout)

    @property
    def address(self) -> str:
        return str(self._link.address)

    @property
    def namespace(self) -> str:
        return self._namespace

    @property
    def timeout(self) -> float:
        return self._timeout

    def acquire(
        self,
        name: str,
        shape: int | Sequence[int],
        dtype: Any = _FLOAT32,
        device: str | int | torch.device = "cpu",
        *,
        init: Callable[[torch.Tensor], object] | None = None,
        readonly: bool = False,
        keep: float | str | None = None,
        pin: bool = False,
        timeout: float | None = None,
    ) -> torch.Tensor:
        """Get the tensor called `name`, creating it as zeros if it does not exist.

        `init(tensor)` runs in the one process that creates it, before any other sees it. The
        tensor lives while any process holds it or a view of it, and `keep` seconds longer.
        """
        spec = arguments.tensor_spec(shape, dtype, device)
        if pin:
            pinning.check(readonly, spec.pool)
        request = self._request(name, spec, timeout, create=True, keep=keep)
        mapping = self._obtain(request, readonly, init, SegmentMapping.tensor)
        if pin:
            pinning.pin(mapping)
        return mapping.tensor()

    def acquire_array(
        self,
        name: str,
        shape: int | Sequence[int],
        dtype: Any = "float32",
        *,
        init: Callable[[npt.NDArray[Any]], object] | None = None,
        readonly: bool = False,
        keep: float | str | None = None,
        timeout: float | None = None,
    ) -> npt.NDArray[Any]:
        """As `acquire`, for a NumPy array. It needs no torch, and shares names with tensors."""
        spec = arguments.array_spec(shape, dtype)
        request = self._request(name, spec, timeout, create=True, keep=keep)
        return _array_of(self._obtain(request, readonly, init, _array_of))

    @releasing_on_failure
    def attach_array(
        self, name: str, *, readonly: bool = False, timeout: float | None = None
    ) -> npt.NDArray[Any]:
        """As `attach`, for a NumPy array."""
        request = self._request(name, pb.Spec(kind="tensor"), timeout)
        with contextlib.suppress(TorchMissing):
            mapping = segments.obtain(self._link, request, readonly=bool(readonly))
            if mapping.device == "cpu":
                return _array_of(mapping)
        raise Mismatch(f'"{request.name}" is on a GPU, where NumPy cannot reach it. Use attach.')

    @releasing_on_failure
    def attach(
        self,
        name: str,
        *,
        device: str | int | torch.device | None = None,
        readonly: bool = False,
        pin: bool = False,
        timeout: float | None = None,
    ) -> torch.Tensor:
        """Get a tensor that another process creates, waiting for it unless `timeout` is 0.

        For a GPU tensor, `device` is the GPU through which this process reaches it.
        """
        through = None if device is None else arguments.pool_of(device)
        if pin:
            pinning.check(readonly, through or "cpu")
        request = self._request(name, pb.Spec(kind="tensor"), timeout)
        mapping = segments.obtain(self._link, request, readonly=bool(readonly))
        pool = mapping.segment.spec.pool
        if through and is_gpu_pool(through) != is_gpu_pool(pool):
            raise Mismatch(
                f'"{request.name}" is on {devices.local_name(pool)}, and attaching never copies it '
                f"to {device}. Leave `device` out, and copy with .to()."
            )
        if pin:
            pinning.pin(mapping)
        return mapping.tensor(through)

    @within_timeout
    def share(self, obj: T, *, readonly: bool = False) -> T:
        """A copy of `obj` whose tensors and arrays are in shared memory."""
        return cast(T, objects.share(self._link, obj, bool(readonly)))

    def load(
        self,
        name: str,
        build: Callable[[], T],
        *,
        version: str | int = "",
        device: str | int | torch.device = "cpu",
        readonly: bool = True,
        keep: float | str | None = None,
        timeout: float | None = None,
        pin: bool = False,
        group: torch.distributed.ProcessGroup | None = None,
    ) -> T:
        """Run `build()` in one process of the node. All callers get the one copy that it makes.

        `pin` page-locks this process's view of a copy on the CPU, for fast copies to a GPU.

        With a `group`, all its ranks call this. One of them builds, unless a node has the object
        already, and each node that lacks it gets a copy over the network.
        """
        with building.among(group, name) as across:
            spec = pb.Spec(kind=objects.KIND, pool=arguments.pool_of(device))
            if pin:
                pinning.check(False, spec.pool)
            request = self._request(name, spec, timeout, create=True, keep=keep)
            request.variant = building.variant_of(version, spec.pool)
            readonly, pin = bool(readonly), bool(pin)
            return cast(T, objects.load(self._link, request, build, readonly, pin, across))

    def records(
        self,
        name: str,
        build: Callable[[], Iterable[Any]],
        *,
        version: str | int = "",
        keep: float | str | None = None,
        timeout: float | None = None,
        group: torch.distributed.ProcessGroup | None = None,
    ) -> Records:
        """As `load`, for an iterable of Python objects: a sequence that decodes one at a time."""
        with building.among(group, name) as across:
            spec = pb.Spec(kind=records.KIND, pool="cpu")
            request = self._request(name, spec, timeout, create=True, keep=keep)
            request.variant = building.variant_of(version, spec.pool)
            return records.records(self._link, request, build, across)

    def cache(
        self,
        name: str,
        capacity: int | str,
        *,
        version: str | int = "",
        keep: float | str | None = None,
    ) -> Cache:
        """Values that are built at first use, by any process. It takes memory only as it fills."""
        variant = building.variant_of(version, "cpu")
        spec = Cache.spec_for(capacity, variant)
        request = self._request(name, spec, None, create=True, keep=keep)
        request.variant = variant
        return Cache.open(self._link, request, self._timeout)

    def channel(self, name: str, *, history: int = 1, keep: float | str | None = None) -> Channel:
        """Versions of an object. Each `publish` through this handle leaves the newest `history`."""
        request = self._request(name, Channel.spec(0), None, create=True, keep=keep)
        return Channel.keeping(history, self._link, request, self._timeout)

    def barrier(self, name: str, parties: int, *, keep: float | str | None = None) -> Barrier:
        """A reusable barrier for `parties` callers. A broken one is replaced."""
        return self._open(Barrier, name, Barrier.spec_for(parties), keep)

    def lock(self, name: str, *, keep: float | str | None = None) -> Lock:
        return self._open(Lock, name, Lock.spec(Lock.NBYTES), keep)

    def event(self, name: str, *, keep: float | str | None = None) -> Event:
        return self._open(Event, name, Event.spec(Event.NBYTES), keep)

    def counter(self, name: str, *, keep: float | str | None = None) -> Counter:
        """A signed 64-bit integer, 0 at first."""
        return self._open(Counter, name, Counter.spec(Counter.NBYTES), keep)

    def queue(self, name: str, maxsize: int = 0, *, keep: float | str | None = None) -> Queue:
        """A queue of up to `maxsize` objects; with 0, of as many as the pool has room for."""
        return self._open(Queue, name, Queue.spec_for(maxsize), keep)

    @within_timeout
    def remove(self, name: str, *, missing_ok: bool = False) -> None:
        """Free the name at once, and its memory when its holders let go."""
        name = full_name(name, self._namespace)
        request = pb.RemoveRequest(request_id=new_id(), name=name, missing_ok=bool(missing_ok))
        self._link.call("Remove", request, pb.RemoveReply)
        handle.let_go(self._link, name)
        caches.let_go(self._link, name)
        objects.let_go(self._link, name)

    @within_timeout
    def list(self, prefix: str = "") -> builtins.list[listing.SegmentInfo]:
        """This user's segments. A prefix with no leading slash is within this namespace."""
        full = "" if prefix == "" else full_name(prefix, self._namespace)
        return [_localised(info) for info in listing.segments(self._link, full)]

    @within_timeout
    def pools(self) -> builtins.list[listing.PoolInfo]:
        return [_localised(info) for info in listing.pools(listing.status(self._link))]

    def close(self) -> None:
        """Close this process's idle connections. Tensors stay, and so does the client's use."""
        self._link.close_idle()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_daemon_id": self._link.daemon_id}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """One that has been used follows its daemon, which may have another path here."""
        vars(self).update(state)
        if daemon_id := vars(self).pop("_daemon_id", None):
            with contextlib.suppress(DaemonUnavailable):  # its first call will say so
                self._link = self._link.to_daemon(daemon_id)

    def __repr__(self) -> str:
        return f"shmd.Client({self.address!r}, namespace={self._namespace!r})"

    def _obtain(
        self,
        request: pb.AcquireRequest,
        readonly: bool,
        init: Any,
        wrap: Callable[[SegmentMapping], Any],
    ) -> SegmentMapping:
        if init is not None and not callable(init):
            raise InvalidRequest(f"init is a function of the tensor, not {reprlib.repr(init)}")
        fill = None if init is None else lambda mapping: init(wrap(mapping))
        return segments.obtain(self._link, request, readonly=bool(readonly), init=fill)

    def _open(
        self, kind: type[handle.H], name: str, spec: pb.Spec, keep: float | str | None
    ) -> handle.H:
        request = self._request(name, spec, None, create=True, keep=keep)
        return kind.open(self._link, request, self._timeout)

    def _request(
        self,
        name: str,
        spec: pb.Spec,
        timeout: float | None,
        *,
        create: bool = False,
        keep: float | str | None = None,
    ) -> pb.AcquireRequest:
        given = None if timeout is None else arguments.parse_timeout(timeout)
        return pb.AcquireRequest(
            name=full_name(name, self._namespace),
            spec=spec,
            create=create,
            keep=arguments.parse_keep(keep),
            wait=self._timeout if given is None else given,
            # A live init may take hours, and giving up on it helps nobody.
            wait_filling=math.inf if given is None else given,
        )


def _array_of(mapping: SegmentMapping) -> npt.NDArray[Any]:
    return cast(CpuMapping, mapping).array()


def _localised(info: Info) -> Info:
    """With its GPU as this process numbers it."""
    pool = info.name if isinstance(info, listing.PoolInfo) else info.device
    with contextlib.suppress(TorchMissing):
        if is_gpu_pool(pool):
            return dataclasses.replace(info, device=devices.local_name(pool))
    return info
