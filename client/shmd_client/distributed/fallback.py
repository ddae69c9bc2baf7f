"""The backends that take what shmd does not: NCCL for CUDA tensors, and gloo for the rest."""

import datetime
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from shmd_client import torch_private
from shmd_client.distributed.rendezvous import Member


def attach_fallbacks(
    groups: Sequence[dist.ProcessGroup], request: Any, options: Any, members: Sequence[Member]
) -> None:
    """Register the same backends in each of `groups`, for torch's dispatcher to find."""
    store = PrefixStore(members[0].nonce, request.store)
    rank, size = request.group_rank, request.group_size
    backends = {}
    if gloo := _gloo(PrefixStore("gloo", store), rank, request.timeout, members):
        backends["cpu"] = backends["cuda"] = (torch_private.BackendType.GLOO, gloo)
    # Not device_count(), which NVML answers even where CUDA cannot start.
    if dist.is_nccl_available() and torch.cuda.is_available():
        # It makes no communicator and no context until its first call.
        options = options or dist.ProcessGroupNCCL.Options()
        options._timeout = request.timeout
        options.global_ranks_in_group = request.global_ranks_in_group
        options.group_name = request.group_id
        nccl = dist.ProcessGroupNCCL(PrefixStore("nccl", store), rank, size, options)
        backends["cuda"] = (torch_private.BackendType.NCCL, nccl)
    for group in groups:
        for device, (kind, backend) in backends.items():
            torch_private.register_backend(group, torch.device(device), kind, backend)
            torch_private.set_default_backend(group, kind)  # so NCCL, where there is one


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
