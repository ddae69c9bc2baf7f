"""The Client: an address, a namespace and a timeout."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import math
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy.typing as npt

from shmd_client import torch_glue
from shmd_client.cache.cache import Cache
from shmd_client.inputs.choosing import Choice
from shmd_client.inputs.record import Inputs
from shmd_client.link import listing
from shmd_client.link.discovery import find_daemon, find_namespace
from shmd_client.link.link import link_to, within_timeout
from shmd_client.memory import arguments, segments
from shmd_client.memory.cpu import CpuMapping
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.objects import building, objects, records, room
from shmd_client.objects.channel import MAX_HISTORY, Channel
from shmd_client.objects.records import Records
from shmd_client.pickling import handle, shipment
from shmd_client.pickling.pack import array_kinds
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

_DEFAULT_TIMEOUT = 600.0


class Client:
    """The way to a node's daemon. It is cheap to make, and safe to use in threads, fork and pickle.

    `address` is the daemon's socket folder: by default SHMD_ADDRESS, else the system's daemon, else
    one of this user's that is started on demand. `namespace` goes before each name that has no
    leading slash: by default SHMD_NAMESPACE, else the Slurm or torchrun job. `timeout` is the
    seconds that a wait lasts if its call gives none.

    It connects at its first call, which raises DaemonUnavailable if no daemon answers. Any call
    raises InvalidRequest for a bad argument. Tensors do not depend on a client: they outlive it.
    """

    def __init__(
        self,
        address: str | os.PathLike[str] | None = None,
        *,
        namespace: str | None = None,
        timeout: float = _DEFAULT_TIMEOUT,
    ) -> None:
        self._link = link_to(*find_daemon(address))
        self._namespace = find_namespace(namespace)
        self._timeout = arguments.parse_timeout(timeout)
        self._chose_timeout = timeout is not _DEFAULT_TIMEOUT
        array_kinds(torch_glue.is_imported())

    @property
    def address(self) -> str:
        """Where the daemon's sockets are."""
        return str(self._link.address)

    @property
    def namespace(self) -> str:
        """What goes before each name that has no leading slash."""
        return self._namespace

    @property
    def timeout(self) -> float:
        """How many seconds a wait lasts if its call gives no timeout."""
        return self._timeout

    def acquire(
        self,
        name: str,
        shape: int | Sequence[int],
        dtype: Any = "float32",
        device: str | int | torch.device = "cpu",
        *,
        init: Callable[[torch.Tensor], object] | None = None,
        readonly: bool = False,
        keep: float | str | None = None,
        pin: bool = False,
        timeout: float | None = None,
    ) -> torch.Tensor:
        """Get the tensor called `name`, creating it as zeros if it does not exist.

        `dtype` is torch's, NumPy's or a name, and `device` is the CPU or a GPU. `init(tensor)` runs
        in the one process that creates it, before any other sees it. The others wait for as long
        as that process lives, or for `timeout` seconds. With `readonly`, writes go to private pages
        on the CPU and fault on a GPU. `pin` page-locks it, for fast copies to a GPU.

        It lives while any process holds it or a view of it, and then for `keep` seconds, or
        "forever". Raises Mismatch if the name has another shape, dtype or device, OutOfMemory if
        there is no room, and Timeout.
        """
        spec = arguments.tensor_spec(shape, dtype, device)
        if pin:
            from shmd_client.memory.cuda import pinning

            pinning.check(readonly, spec.pool)
        request = self._request(name, spec, timeout, keep)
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
        request = self._request(name, spec, timeout, keep)
        return _array_of(self._obtain(request, readonly, init, _array_of))

    @releasing_on_failure
    def attach_array(
        self, name: str, *, readonly: bool = False, timeout: float | None = None
    ) -> npt.NDArray[Any]:
        """As `attach`, for a NumPy array."""
        request = self._request(name, pb.Spec(kind="tensor"), timeout, create=False)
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
        """Get a tensor that another process creates, whatever its shape and dtype.

        It waits for the name, and raises Timeout, or NotFound if `timeout` is 0. For a GPU tensor,
        `device` is the GPU through which this process reaches it. The rest is as in `acquire`.
        """
        through = None if device is None else arguments.pool_of(device)
        if pin:
            from shmd_client.memory.cuda import pinning

            pinning.check(readonly, through or "cpu")
        request = self._request(name, pb.Spec(kind="tensor"), timeout, create=False)
        mapping = segments.obtain(self._link, request, readonly=bool(readonly))
        pool = mapping.segment.spec.pool
        if through and is_gpu_pool(through) != is_gpu_pool(pool):
            raise Mismatch(
                f'"{request.name}" is on {_local_name(pool)}, and attaching never copies it '
                f"to {device}. Leave `device` out, and copy with .to()."
            )
        if pin:
            pinning.pin(mapping)
        return mapping.tensor(through)

    @within_timeout
    def share(self, obj: T, *, readonly: bool = False) -> T:
        """A copy of `obj` whose tensors and arrays are in shared memory, each on its own device.

        They go to other processes by reference, and are freed when no process has any of them.
        With `readonly`, no process sees another's writes. Raises InvalidRequest, with the path to
        the part, if `obj` cannot be pickled, and OutOfMemory if it does not fit.

        Here and in `load`, lambdas and local classes go by value. What a closure holds is copied,
        except that `share` keeps your own function if it holds no array or module. A function goes
        on using its module's variables, but those of `__main__` are copied. A process has only one
        copy of a local class, and of any tensor that is its attribute.
        """
        return cast(T, objects.share(self._link, obj, bool(readonly)))

    def load(
        self,
        name: str,
        build: Callable[[], T] | None = None,
        *,
        version: str | int = "",
        device: str | int | torch.device = "cpu",
        readonly: bool = True,
        keep: float | str | None = None,
        timeout: float | None = None,
        pin: bool = False,
        group: torch.distributed.ProcessGroup | None = None,
        check: bool = True,
    ) -> T:
        """Run `build()` in one process of the node. All callers get the one copy that it makes.

        Each `version` is a separate copy. Every tensor goes to `device`, wherever it was built.
        Unless `readonly` is False, no process sees another's writes. `keep`, `timeout` and `pin`
        are as in `acquire`. If `build` raises, so does this call, and a waiting caller builds.

        A copy is taken only if it came from the same code, values and files as this `build` has.
        Otherwise the call builds another, and gives a StaleWarning that names the input, or with
        `readonly=False` raises Mismatch. With `check=False` any copy of that version will do.
        With no `build`, it waits for the name as `attach` does, and gets its newest copy.

        If older copies that are still held take the room that it needs, it waits for them for
        `timeout`, or for the timeout that the client was given. With neither, it does not wait.

        With a `group`, all its ranks call this. One of them builds, unless a node has the object
        already, and each node that lacks it gets a copy over the network.

        Raises as `share` does, or Timeout. Warns with PrivateMemoryWarning if most of the object
        cannot be shared.

        A process holds the copy while it has any of its shared arrays. If there are none, it holds
        the copy until it drops the object. A plain `dict` or `list` with none is held until the
        process exits or calls `remove`, since shmd cannot tell when one is dropped.
        """
        with _among(group, name) as obtain:
            spec = pb.Spec(kind=objects.KIND, pool=arguments.pool_of(device))
            if pin:
                from shmd_client.memory.cuda import pinning

                pinning.check(False, spec.pool)
            request = self._request(name, spec, timeout, keep)
            choice = self._choice(request, version, build, check, group, writer=not readonly)
            with self._rollout(request, timeout):
                return cast(T, objects.load(choice, build, bool(readonly), pin, obtain))

    def weights(
        self,
        source: str | os.PathLike[str],
        *,
        dtype: Any = None,
        device: str | int | torch.device = "cpu",
        keep: float | str | None = None,
        pin: bool = False,
        timeout: float | None = None,
    ) -> dict[str, torch.Tensor]:
        """The tensors of safetensors files. All callers get one copy, which one of them reads.

        `source` is a file, an index of shards, or a folder with either, as a Hub snapshot is.
        `dtype` applies to floating-point tensors. The files, dtype and device identify the copy,
        and files that have changed get a new one. No process sees another's writes. `keep`, `pin`
        and `timeout` are as in `acquire`.

        If `shmd preload --public` has loaded the same files and this process can read them, it
        gets that copy, whose publisher decides how long it is kept. If they have changed since, it
        warns with StaleWarning.

        Raises NotFound, PermissionDenied or InvalidRequest, with its path, for a file that is
        missing, unreadable or damaged. Raises OutOfMemory if there is no room, and Timeout.
        """
        torch_glue.require()
        from shmd_client.objects.weights import copies
        from shmd_client.objects.weights.source import Source

        spec = pb.Spec(pool=arguments.pool_of(device))
        if pin:
            from shmd_client.memory.cuda import pinning

            pinning.check(False, spec.pool)
        files = Source(source)
        request = self._request(copies.name_of(files), spec, timeout, keep)
        with self._rollout(request, timeout):
            return copies.weights(self._link, request, files, dtype, bool(pin))

    def records(
        self,
        name: str,
        build: Callable[[], Iterable[Any]] | None = None,
        *,
        version: str | int = "",
        keep: float | str | None = None,
        timeout: float | None = None,
        group: torch.distributed.ProcessGroup | None = None,
        check: bool = True,
    ) -> Records:
        """As `load`, for many Python objects: a sequence that decodes one of them at each read.

        `build()` returns an iterable or a map-style dataset. Items are stored as they arrive.

        Two items never share memory, and a view with gaps, such as a column, comes back as a
        compact tensor. A stream that outgrows the pool or the cgroup raises OutOfMemory. `share`,
        `load` and `publish` copy the records that they find in their object.
        """
        with _among(group, name) as obtain:
            spec = pb.Spec(kind=records.KIND, pool="cpu")
            request = self._request(name, spec, timeout, keep)
            choice = self._choice(request, version, build, check, group)
            with self._rollout(request, timeout):
                return records.records(choice, build, obtain)

    def cache(
        self,
        name: str,
        capacity: int | str,
        *,
        version: str | int = "",
        keep: float | str | None = None,
    ) -> Cache:
        """Values that are built at first use, by any process. It takes memory only as it fills.

        `capacity` is bytes, or text such as "40GiB", and all who open the name and `version` must
        give the same or get Mismatch. It lasts until all have closed it, and `keep` seconds more.
        """
        return self._cache(name, capacity, version, keep, None)

    def channel(self, name: str, *, history: int = 1, keep: float | str | None = None) -> Channel:
        """Open numbered versions of an object. Each `publish` here leaves the newest `history`.

        Whoever opens a channel first creates it. It lasts until every process has closed it or
        ended, and `keep` seconds more.
        """
        history = arguments.parse_count(history, "history", 1, MAX_HISTORY)
        channel = self._open(Channel, name, Channel.spec(0), keep)
        channel.history = history
        return channel

    def barrier(self, name: str, parties: int, *, keep: float | str | None = None) -> Barrier:
        """Open a reusable barrier for `parties` callers, or replace one that is broken."""
        return self._open(Barrier, name, Barrier.spec_for(parties), keep)

    def lock(self, name: str, *, keep: float | str | None = None) -> Lock:
        """Open a lock that tells when its owner has died. It lasts as a `channel` does."""
        return self._open(Lock, name, Lock.spec(Lock.NBYTES), keep)

    def event(self, name: str, *, keep: float | str | None = None) -> Event:
        """Open a flag that processes set, clear and wait for. It lasts as a `channel` does."""
        return self._open(Event, name, Event.spec(Event.NBYTES), keep)

    def counter(self, name: str, *, keep: float | str | None = None) -> Counter:
        """Open a signed 64-bit integer, which is 0 at first. It lasts as a `channel` does."""
        return self._open(Counter, name, Counter.spec(Counter.NBYTES), keep)

    def queue(self, name: str, maxsize: int = 0, *, keep: float | str | None = None) -> Queue:
        """Open a queue of up to `maxsize` objects, or with 0, of as many as the pool holds."""
        return self._open(Queue, name, Queue.spec_for(maxsize), keep)

    @within_timeout
    def remove(
        self, name: str, *, version: str | int | None = None, missing_ok: bool = False
    ) -> None:
        """Free the name at once, and its memory when its holders let go.

        With a `version`, only that version's copies go, on every device. Removing a channel's
        newest version rolls its readers back to the one before.

        Raises NotFound if there is no such name or version, unless `missing_ok`.
        """
        name = full_name(name, self._namespace)
        text = None if version is None else building.variant_of(version, "cpu")
        self._link.remove(name, missing_ok=bool(missing_ok), version=text)
        handle.let_go(self._link, name, text)

    @within_timeout
    def list(self, prefix: str = "") -> builtins.list[listing.SegmentInfo]:
        """This user's segments. A prefix with no leading slash is within this namespace.

        They are read 500 at a time, so the result may miss or repeat what changes meanwhile.
        """
        full = "" if prefix == "" else full_name(prefix, self._namespace)
        return [_localised(info) for info in listing.segments(self._link, full)]

    @within_timeout
    def pools(self) -> builtins.list[listing.PoolInfo]:
        """The daemon's pools: one for the CPU and one for each GPU."""
        return [_localised(info) for info in listing.pools(self._link.status())]

    def close(self) -> None:
        """Close this process's idle connections. Tensors stay, and a later call connects again."""
        self._link.close_idle()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        link = self._link
        return {**vars(self), "_link": shipment.route_of(link), "_daemon_id": link.daemon_id}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """One that has been used follows its daemon, which may have another path here."""
        vars(self).update(state, _link=shipment.link_by(state["_link"]))
        if daemon_id := vars(self).pop("_daemon_id", None):
            with contextlib.suppress(DaemonUnavailable):  # its first call will say so
                self._link = self._link.to_daemon(daemon_id)

    def __repr__(self) -> str:
        return f"shmd.Client({self.address!r}, namespace={self._namespace!r})"

    def _obtain(
        self, request: pb.AcquireRequest, readonly: bool, init: Any, wrap: Callable[..., Any]
    ) -> SegmentMapping:
        if init is not None and not callable(init):
            raise InvalidRequest(f"init is a function of the tensor, not {reprlib.repr(init)}")
        fill = None if init is None else lambda mapping: init(wrap(mapping))
        return segments.obtain(self._link, request, readonly=bool(readonly), init=fill)

    def _choice(
        self,
        request: pb.AcquireRequest,
        version: object,
        build: object,
        check: bool,
        group: object,
        writer: bool = False,
    ) -> Choice:
        request.variant = building.variant_of(version, request.spec.pool)
        request.create = build is not None
        request.any_variant = build is None and version == "" and group is None
        return Choice(self._link, request, building.inputs_of(build, check), writer)

    def _rollout(
        self, request: pb.AcquireRequest, timeout: float | None
    ) -> contextlib.AbstractContextManager[None]:
        """An older copy may never be dropped, so only a timeout that the user chose waits for one.

        The client's does not wait for this process, which in `model = load(...)` cannot let go.
        """
        given = timeout is not None
        return room.replacing(
            request.name, request.wait if given or self._chose_timeout else 0, given
        )

    def _cache(
        self, name: str, capacity: object, version: object, keep: Any, inputs: Inputs | None
    ) -> Cache:
        request = self._request(name, Cache.spec_for(capacity), None, keep)
        request.variant = building.variant_of(version, "cpu")
        return Cache.choose(Choice(self._link, request, inputs), self._timeout)

    def _open(self, kind: type[handle.H], name: str, spec: pb.Spec, keep: Any) -> handle.H:
        return kind.open(self._link, self._request(name, spec, None, keep), self._timeout)

    def _request(
        self, name: str, spec: pb.Spec, timeout: float | None, keep: Any = None, create: bool = True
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


@contextlib.contextmanager
def _among(group: Any, name: str) -> Iterator[building.Obtain | None]:
    """With a process group, whatever raises in the block raises in all its ranks."""
    if group is None:
        yield None
        return
    from shmd_client.spread.copies import Spread
    from shmd_client.spread.reports import Reports

    with Reports(group) as reports:
        yield lambda *request: Spread(reports, *request).obtain(name)


def _localised(info: Info) -> Info:
    pool = info.name if isinstance(info, listing.PoolInfo) else info.device
    with contextlib.suppress(TorchMissing):
        if is_gpu_pool(pool):
            return dataclasses.replace(info, device=_local_name(pool))
    return info


def _local_name(pool: str) -> str:
    """A pool's device, as this process numbers its GPUs."""
    from shmd_client.memory.cuda import devices

    return devices.local_name(pool)
