"""The backends that take what shmd does not: NCCL for CUDA tensors, and gloo for the rest.

Making NCCL's backend starts the NVIDIA driver. That would fix CUDA_VISIBLE_DEVICES, and leave
forked children unable to use a GPU, in a rank that may never use one. So a group gets NCCL only
when its process starts CUDA, which comes before the first CUDA tensor.
"""

import datetime
import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from shmd_client.distributed.peers import Member
from shmd_client.torch_glue import private as torch_private

# The groups that wait for CUDA to start, in order, and the process that made each.
_without_nccl: "weakref.WeakKeyDictionary[Fallbacks, int]" = weakref.WeakKeyDictionary()


class Fallbacks:
    """C++ reaches these backends through `owner`, and Python through `group`.

    The second has no overrides, which would lead a call back to shmd.
    """

    def __init__(
        self, owner: dist.ProcessGroup, request: Any, options: Any, members: Sequence[Member]
    ) -> None:
        rank, size = request.group_rank, request.group_size
        self.group = dist.ProcessGroup(request.store, rank, size)
        self._owner, self._options = weakref.ref(owner), options
        self._store = PrefixStore(members[0].nonce, request.store)
        self._name, self._timeout = request.group_id, request.timeout
        self._global_ranks = request.global_ranks_in_group
        # The device_id that the group is made with. Older releases of torch do not pass it.
        self._gpu = getattr(getattr(request, "process_group", None), "bound_device_id", None)
        # NCCL's backend, while it has only guessed which GPU this rank will use.
        self._unbound: Any = None
        if gloo := _gloo(PrefixStore("gloo", self._store), rank, request.timeout, members):
            self._register(torch_private.BackendType.GLOO, gloo, "cpu", "cuda")
        if dist.is_nccl_available():
            _without_nccl[self] = os.getpid()

    def add_nccl_when_cuda_starts(self) -> None:
        if self._gpu is not None or torch.cuda.is_initialized():
            self.add_nccl()
        elif self in _without_nccl:
            _watch_for_cuda()

    def add_nccl(self) -> None:
        """Starts the driver. In a group with a device_id, NCCL connects all ranks at once."""
        # Not device_count(), which NVML answers even where CUDA cannot start.
        if _without_nccl.pop(self, None) != os.getpid() or not torch.cuda.is_available():
            return
        options: Any = self._options or dist.ProcessGroupNCCL.Options()
        options._timeout = self._timeout
        options.global_ranks_in_group, options.group_name = self._global_ranks, self._name
        arguments = PrefixStore("nccl", self._store), self.group.rank(), self.group.size(), options
        if hasattr(options, "lazy_init"):
            # From torch 2.16 the plain backend connects all ranks in its constructor, or else at
            # its first call. This one lets two ranks exchange messages without the others.
            options.lazy_init = self._gpu is None
            nccl = dist.ProcessGroupNCCLLazy(*arguments, self._gpu)  # type: ignore[attr-defined]
            self._unbound = nccl if self._gpu is None else None
        else:
            nccl = dist.ProcessGroupNCCL(*arguments)
            _batch_gpu_messages()
        self._register(torch_private.BackendType.NCCL, nccl, "cuda")
        self.set_name(self._name)

    def bind(self, given: object) -> None:
        """NCCL takes the first GPU that a call names. `given` is a device or a call's arguments."""
        if self._unbound is not None and (gpu := _first_gpu(given)) is not None:
            self._unbound.bound_device_id, self._unbound = gpu, None

    def set_name(self, name: str) -> None:
        self._name = name
        torch_private.name_group(self.group, name)

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._timeout = timeout
        self._tell("set_timeout", timeout)

    def close(self, method: str) -> None:
        """By "shutdown" or "abort"."""
        _without_nccl.pop(self, None)
        self._tell(method)

    def _tell(self, method: str, *args: Any) -> None:
        """Older releases of torch lack these methods."""
        if hasattr(self.group, method):
            getattr(self.group, method)(*args)

    def _register(self, kind: Any, backend: Any, *devices: str) -> None:
        for group in filter(None, (self._owner(), self.group)):
            for device in devices:
                torch_private.register_backend(group, torch.device(device), kind, backend)
            torch_private.set_default_backend(group, kind)


def _first_gpu(given: object) -> torch.device | None:
    if isinstance(given, list | tuple):
        return next(filter(None, map(_first_gpu, given)), None)
    device = getattr(given, "device", given)  # of a tensor, or of a barrier's options
    is_gpu = isinstance(device, torch.device) and device.type == "cuda" and device.index is not None
    return device if is_gpu else None  # type: ignore[return-value]


@functools.cache
def _watch_for_cuda() -> None:
    def add_nccl() -> None:
        for fallbacks in list(_without_nccl):
            fallbacks.add_nccl()

    torch_private.when_cuda_starts(add_nccl)


@functools.cache
def _batch_gpu_messages() -> None:
    """Before torch 2.16, `batch_isend_irecv` batches only for a group that is no subclass.

    One at a time, NCCL cannot swap tensors between two ranks that both send first.
    """

    def redirect(operations: list[dist.P2POp]) -> None:
        if all(isinstance(each, dist.P2POp) and each.tensor.is_cuda for each in operations):
            for each in operations:
                if isinstance(fallbacks := getattr(each.group, "fallbacks", None), Fallbacks):
                    each.group = fallbacks.group

    torch_private.before_each_batch(redirect)


def _gloo(store: Store, rank: int, timeout: datetime.timedelta, members: Sequence[Member]) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    size = len(members)
    if len({member.node for member in members}) > 1:
        return gloo(store, rank, size, timeout)
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if all(member.network and member.network == members[0].network for member in members):
        # Not gloo's default, which warns where the host's name does not resolve.
        place = {"interface": interface} if interface else {"hostname": "127.0.0.1"}
        device = gloo.create_device(**place)
    else:
        # Containers that may have no route to each other. shmd's own operations need none, so
        # connect only on first use, or do without where that is impossible.
        place = {"interface": interface} if interface else {"hostname": members[rank].host}
        try:
            device = gloo.create_device(**place, lazy_init=True)
        except (RuntimeError, TypeError):
            return None
    options = torch_private.GlooOptions()
    options._devices, options._timeout = [device], timeout
    return gloo(store, rank, size, options)
