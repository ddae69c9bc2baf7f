"""Maps a GPU segment."""

import contextlib
import functools
import mmap
import warnings
import weakref
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import torch

from shmd_client import native
from shmd_client.link.link import Link
from shmd_client.link.sockets import Descriptor
from shmd_client.memory.cuda import devices, pending
from shmd_client.memory.mapping import SegmentMapping, containing
from shmd_client.memory.reservations import Reservation
from shmd_client.torch_glue import patches, tensors
from shmd_protos.errors import DeviceUnavailable, NotFound, ShmdError
from shmd_protos.system.cuda_driver import Gpu, visibility
from shmd_protos.v1 import shmd_pb2 as pb

# Addresses that stay unmapped after each segment, so that a kernel that overruns it faults rather
# than writes to whatever is mapped next. The driver reserves in multiples of this.
_GUARD = 2 << 20


class CudaMapping(SegmentMapping):
    """Made with only its lease. `open` makes the driver calls, which may be slow."""

    address = 0

    def __init__(
        self, link: Link, segment: pb.Segment, readonly: bool, descriptors: list[int]
    ) -> None:
        super().__init__(link, segment, readonly)
        self._title = f'"{segment.name}"' if segment.name else f"an unnamed {segment.spec.kind}"
        if len(descriptors) < 2:
            raise NotFound(f"{self._title} has no GPU memory yet")
        self._lease = self._map_file(descriptors[0], mmap.PAGESIZE, mmap.MAP_PRIVATE)
        self._exported = Descriptor(descriptors[-1])
        # The GPU that has the memory, then the others that can reach it.
        self.gpus: list[Gpu] = []
        # Peers that the driver would not give access, and why.
        self._refusals: dict[Gpu, str] = {}
        self.protected, self.reusable = readonly, True

    def open(self) -> None:
        try:
            home = devices.by_pool(self.segment.spec.pool)
            if home is None:
                raise DeviceUnavailable(
                    f"{self._title} is on {self.segment.spec.pool}, which this process cannot "
                    f"see{visibility()}. To reach it, even through another GPU, make it visible."
                )
            pending.watch()
            _allow_record_stream()
            self.device = home.device
            size, gpus = self.segment.size, [home, *devices.peers_of(home.ordinal)]
            self.address, self._refusals = _map(self._exported.number, size, gpus, self.readonly)
            self.gpus = [gpu for gpu in gpus if gpu not in self._refusals]
            # Not at exit, when the driver may have gone, and the kernel is about to do the same.
            weakref.finalize(self, _release, self.address, size, self._lease).atexit = False
        finally:
            # Also after a failure, whose traceback may keep this object for long.
            del self._lease
            self._exported.close()
        if self.readonly and devices.has_feature(home, "MPS_ENABLED"):
            warnings.warn(
                f"{home.device} is shared through MPS, where a write to shmd's read-only memory "
                "faults every client of that GPU, and not only the process that wrote.",
                RuntimeWarning,
                stacklevel=1,
            )
        for gpu, reason in self._refusals.items():
            warnings.warn(
                f"the driver refuses {gpu.device} access to shmd's memory on {home.device}: "
                f"{reason} A kernel on {gpu.device} that touches it will fault, and so may a copy "
                "between the two. Copy a clone.",
                RuntimeWarning,
                stacklevel=1,
            )

    def prepare(self, descriptor: int, room: Reservation) -> None:
        call = devices.driver().call

        def zero() -> None:
            with devices.context_on_one_of(self.gpus):
                call("cuMemsetD8", self.address, 0, self.segment.size)
                call("cuStreamSynchronize", 0)

        pending.between_captures(zero)

    def finish(self) -> None:
        pending.finish()

    def storage(self, offset: int, nbytes: int, through: str | None = None) -> torch.UntypedStorage:
        self.check_range(offset, nbytes)
        gpu = self._gpu(through)
        return tensors.storage_at(self.address + offset, nbytes, gpu.ordinal, owner=self)

    def bytes(self, offset: int, nbytes: int) -> npt.NDArray[np.uint8]:
        return tensors.host_bytes(self.storage(offset, nbytes), 0, nbytes)

    def whole(self) -> npt.NDArray[np.uint8]:
        return self.bytes(0, self.size)

    def reached_through(self, storage: torch.UntypedStorage) -> str:
        ordinal = storage.device.index
        return next((gpu for gpu in self.gpus if gpu.ordinal == ordinal), self.gpus[0]).pool

    def _gpu(self, through: str | None) -> Gpu:
        home = self.gpus[0]
        gpu = devices.by_pool(through or home.pool) or home
        if gpu not in self.gpus:
            why = f" ({self._refusals[gpu]})" if gpu in self._refusals else ""
            raise DeviceUnavailable(
                f"{self._title} is on {home.device}, and {gpu.device} has no peer access to that"
                f"{why}. Reach it through {' or '.join(gpu.device for gpu in self.gpus)}."
            )
        return gpu


@functools.cache
def _allow_record_stream() -> None:
    """torch's default allocator ignores memory that is not its own, and the other one asserts.

    There is nothing to record: shmd waits for every stream before it unmaps.
    """

    def record_stream(theirs: Callable[..., None], tensor: torch.Tensor, s: torch.Stream) -> None:
        if tensor.layout != torch.strided or not containing(tensor.untyped_storage().data_ptr()):
            theirs(tensor, s)

    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        patches.around("torch.Tensor.record_stream", record_stream)


def _map(descriptor: int, size: int, gpus: list[Gpu], readonly: bool) -> tuple[int, dict[Gpu, str]]:
    """The address, and the peers that were refused access. The first GPU has the memory."""
    driver = devices.driver()
    call, refusals = driver.call, {}
    handle = call("cuMemImportFromShareableHandle", descriptor, driver.descriptor_type)
    try:
        with contextlib.ExitStack() as undo:
            address = int(call("cuMemAddressReserve", size + _GUARD, 0, 0, 0))
            undo.callback(call, "cuMemAddressFree", address, size + _GUARD)
            call("cuMemMap", address, size, 0, handle, 0)
            undo.callback(call, "cuMemUnmap", address, size)
            # Every peer, not only one that is asked for: torch copies between GPUs with kernels
            # on either, and its own peer access does not cover memory that it did not allocate.
            try:
                _grant(address, size, gpus, readonly)
            except ShmdError:
                # The driver does not say which GPU it refused, and the rest are still of use.
                _grant(address, size, gpus[:1], readonly)
                for peer in gpus[1:]:
                    try:
                        _grant(address, size, [peer], readonly)
                    except ShmdError as error:
                        refusals[peer] = str(error)
            undo.pop_all()
    finally:
        call("cuMemRelease", handle)  # the mapping keeps the memory
    return address, refusals


def _grant(address: int, size: int, gpus: list[Gpu], readonly: bool) -> None:
    driver = devices.driver()
    right = "CU_MEM_ACCESS_FLAGS_PROT_READ" if readonly else "CU_MEM_ACCESS_FLAGS_PROT_READWRITE"
    grants = [driver.api.CUmemAccessDesc() for _ in gpus]
    for grant, gpu in zip(grants, gpus, strict=True):
        driver.locate(grant.location, gpu)
        grant.flags = getattr(driver.api.CUmemAccess_flags, right)
    driver.call("cuMemSetAccess", address, size, grants, len(grants))


def _release(address: int, size: int, lease: native.core.Region) -> None:
    # A forked child has nothing but the lease, which ends with its last reference.
    if devices.is_usable():
        pending.release(functools.partial(_unmap, address, size, lease))


def _unmap(address: int, size: int, lease: native.core.Region) -> None:
    call = devices.driver().call
    try:
        call("cuMemUnmap", address, size)
    except ShmdError:
        lease.detach()  # the memory is still ours, and the lease stays to say so
        raise
    call("cuMemAddressFree", address, size + _GUARD)
