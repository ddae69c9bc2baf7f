"""Which of a process group's backends carries the ranks' reports, and which the bytes."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from shmd_client.distributed import rendezvous
from shmd_client.distributed.group import Group
from shmd_client.link.link import new_id
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest, Timeout

_CPU = torch.device("cpu")

_added_gloo: "weakref.WeakKeyDictionary[dist.ProcessGroup, Any]" = weakref.WeakKeyDictionary()


def for_reports(group: dist.ProcessGroup) -> Any:
    """Sends and receives CPU tensors, and raises if the peer has died, which NCCL does not."""
    # A shmd group on one node carries them itself, and may have no network.
    return group if isinstance(group, Group) and not group.spans_nodes else _gloo(group)


def for_bytes(
    group: dist.ProcessGroup, memory: torch.device, pools: Sequence[str]
) -> tuple[Any, torch.device]:
    """The backend for a segment on the device `memory`, and the device whose tensors it takes.

    `pools` has that of each rank that takes part. NCCL refuses two ranks on one GPU.
    """
    if memory != _CPU:
        torch.cuda.init()  # which gives a "shmd" group its NCCL
    nccl = _backend(group, "cuda", "nccl")
    if nccl and len(pools) < group.size() and _first_call_needs_all_ranks(nccl):
        nccl = None
    if nccl and memory != _CPU and len(set(pools)) == len(pools):
        if isinstance(group, Group):
            group.fallbacks.bind(memory)
        return nccl, nccl.bound_device_id or memory
    if nccl and memory == _CPU and not _backend(group, "cpu", "gloo"):
        return nccl, nccl.bound_device_id or torch.device("cuda", torch.cuda.current_device())
    return _gloo(group), _CPU


def _backend(group: dist.ProcessGroup, device: str, name: str) -> Any:
    try:
        backend = torch_private.get_backend(group, torch.device(device))
    except RuntimeError:
        return None
    # From torch 2.15, NCCL's backends are called "nccl2" and "nccl-lazy".
    return backend if backend.name().startswith(name) else None


def _first_call_needs_all_ranks(nccl: Any) -> bool:
    """True of "nccl2" with `lazy_init`, until it has connected and so can be split."""
    return nccl.name() == "nccl2" and not nccl.supports_splitting


def _gloo(group: dist.ProcessGroup) -> Any:
    """A group that has no gloo gets one. `new_group` would need the ranks outside it too."""
    if found := _backend(group, "cpu", "gloo") or _added_gloo.get(group):
        return found
    if isinstance(group, Group):
        raise InvalidRequest("this group's ranks have no network on which to send a copy")
    _, store = torch_private.finished_groups[group]
    store, index, size = PrefixStore("spread", store), group.rank(), group.size()
    nccl = _backend(group, "cuda", "nccl")
    timeout = nccl.options._timeout if nccl else dist.default_pg_timeout
    try:
        prefix = rendezvous.gather(store, index, size, new_id())[0]
    except RuntimeError as error:  # a FileStore's timeout is no DistStoreError
        ranks = dist.get_process_group_ranks(group)
        whom = ", ".join(f"rank {ranks[each]}" for each in rendezvous.absent(store, size)[:8])
        raise Timeout(f"{whom} has died, or did not make this call in time") from error
    gloo: Any = dist.ProcessGroupGloo
    _added_gloo[group] = gloo(PrefixStore(prefix, store), index, size, timeout)
    return _added_gloo[group]
