"""Every private name of torch that shmd relies on."""

import datetime
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils import collate
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

neg_view = torch._neg_view

# The functions that Tensor.__reduce_ex__ names, by which its arguments can be told apart.
rebuild_subclass = torch._tensor._rebuild_from_type_v2
rebuild_dense = (torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3)
rebuild_sparse = torch._utils._rebuild_sparse_tensor


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """The public ways to and from a TypedStorage warn that it is deprecated."""
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def storage_at(address: int, device: torch.device, nbytes: int) -> Any:
    """It owns nothing and checks nothing."""
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)


def cuda_tensor_over(view: dict[str, Any], storage: Any) -> torch.Tensor:
    """Only CUDA builds have it. It makes no CUDA call and checks no bounds."""
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(view, storage)


# The DataLoader also overrides `_get_iterator` and this class's `_shutdown_workers`.
WorkerIterator = _MultiProcessingDataLoaderIter
ExceptionWrapper = torch._utils.ExceptionWrapper
default_collate_fn_map = collate.default_collate_fn_map
collate_tensor_fn = collate.collate_tensor_fn


def replace_new_shared(allocate: Callable[[int], torch.UntypedStorage]) -> None:
    """`_new_shared` is how collate functions, torch's and others', ask for /dev/shm."""
    theirs: Any = torch.UntypedStorage._new_shared

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        return allocate(size) if torch.device(device).type == "cpu" else theirs(size, device=device)

    torch.UntypedStorage._new_shared = staticmethod(new_shared)  # type: ignore[method-assign]


is_profiling = torch._C._autograd._profiler_enabled


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], Any]) -> None:
    """What it raises comes out of `backward()`."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def register_backend(group: Any, device: torch.device, kind: Any, backend: Any) -> None:
    """The last one registered is the group's default."""
    group._register_backend(device, kind, backend)
    group._set_default_backend(kind)


def name_group(group: Any, name: str) -> None:
    group._set_group_name(name)


def set_timeout(options: Any, timeout: datetime.timedelta) -> None:
    options._timeout = timeout


def gloo_options(device: Any, timeout: datetime.timedelta) -> Any:
    options = torch.distributed.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [device], timeout
    return options


def source_rank(work: Any) -> int:
    return int(work._source_rank())
