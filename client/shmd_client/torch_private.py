"""Every private or undocumented name of torch that shmd relies on.

Each is looked up at its first use, so a torch that lacks one loses only the feature that needs it.
"""

import datetime
import functools
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from shmd_protos.errors import ShmdError

_SHARING, _GPUS = "sharing objects", "GPU tensors"
_LOADER, _BACKEND = "shmd.DataLoader", 'the "shmd" backend'
_PARAMETRIZE = "torch.nn.utils.parametrize"
_COLLATE = "torch.utils.data._utils.collate"
_ITERATOR = "torch.utils.data.dataloader._MultiProcessingDataLoaderIter"
_GROUP, _GLOO_OPTIONS = (
    "torch.distributed.ProcessGroup",
    "torch.distributed.ProcessGroupGloo._Options",
)

# Each name, and what needs it.
NAMES = {
    "torch._neg_view": "passing a lazily negated tensor",
    "torch._tensor._rebuild_from_type_v2": _SHARING,
    "torch._utils._rebuild_tensor_v2": _SHARING,
    "torch._utils._rebuild_tensor_v3": _SHARING,
    "torch._utils._rebuild_sparse_tensor": _SHARING,
    "torch._utils._rebuild_nested_tensor": _SHARING,
    f"{_PARAMETRIZE}._inject_new_class": "sharing a parametrised module",
    f"{_PARAMETRIZE}._inject_property": "sharing a parametrised module",
    "torch._C._jit_debug_module_iterators": "measuring a TorchScript module",
    "torch.utils.hooks.warn_if_has_hooks": "passing a tensor",
    "torch._C._construct_storage_from_data_pointer": _GPUS,
    "torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata": _GPUS,
    "torch.cuda._lazy_call": "shmd.spawn",
    "torch.utils.data.DataLoader._get_iterator": _LOADER,
    "torch.utils.data.DataLoader.check_worker_number_rationality": _LOADER,
    _ITERATOR: _LOADER,
    f"{_ITERATOR}._shutdown_workers": _LOADER,
    "torch._utils.ExceptionWrapper": _LOADER,
    f"{_COLLATE}.default_collate_fn_map": _LOADER,
    f"{_COLLATE}.collate_tensor_fn": _LOADER,
    "torch.UntypedStorage._new_shared": _LOADER,
    "torch._C.Future.value": _BACKEND,
    "torch._C._autograd._profiler_enabled": _BACKEND,
    "torch._C._current_graph_task_id": _BACKEND,
    "torch.autograd.Variable._execution_engine.queue_callback": _BACKEND,
    "torch.distributed.AllToAllOptions": _BACKEND,
    "torch.distributed.Backend.backend_list": _BACKEND,
    "torch.distributed.BroadcastOptions": _BACKEND,
    "torch.distributed.ProcessGroupGloo.create_device": _BACKEND,
    f"{_GROUP}.BackendType": _BACKEND,
    f"{_GROUP}._get_backend": _BACKEND,
    "torch.distributed.distributed_c10d._world.pg_map": _BACKEND,
    f"{_GROUP}._register_backend": _BACKEND,
    f"{_GROUP}._set_default_backend": _BACKEND,
    f"{_GROUP}._set_group_name": _BACKEND,
    _GLOO_OPTIONS: _BACKEND,
    f"{_GLOO_OPTIONS}._devices": _BACKEND,
    f"{_GLOO_OPTIONS}._timeout": _BACKEND,
    "torch.distributed.Work._source_rank": _BACKEND,
    "torch._C._distributed_c10d._create_work_from_future": _BACKEND,
}
# Of a TypedStorage: an attribute and an argument, which its class does not show.
TYPED_STORAGE_NAMES = ("_untyped_storage", "_internal")
# Attributes of a Module or a ScriptModule, which their classes do not show.
MODULE_NAMES = ("_non_persistent_buffers_set", "_modules", "_c")
# Methods of ProcessGroup that the backend overrides where torch has no public name for them.
FORMER_NAMES = ("_allgather_base", "_reduce_scatter_base")
# Used only with torch 2.6.
OLDEST_NAMES = ("_shutdown_backend",)

_ALIASES = {
    "neg_view": "torch._neg_view",
    # The functions that Tensor.__reduce_ex__ names, by which its arguments can be told apart.
    "rebuild_subclass": "torch._tensor._rebuild_from_type_v2",
    "rebuild_dense": "torch._utils._rebuild_tensor_v2",
    "rebuild_dense_with_dtype": "torch._utils._rebuild_tensor_v3",
    "rebuild_nested": "torch._utils._rebuild_nested_tensor",
    "when_cuda_starts": "torch.cuda._lazy_call",
    "rebuild_sparse": "torch._utils._rebuild_sparse_tensor",
    "inject_new_class": f"{_PARAMETRIZE}._inject_new_class",
    "inject_property": f"{_PARAMETRIZE}._inject_property",
    "warn_if_has_hooks": "torch.utils.hooks.warn_if_has_hooks",
    "WorkerIterator": _ITERATOR,
    "ExceptionWrapper": "torch._utils.ExceptionWrapper",
    "default_collate_fn_map": f"{_COLLATE}.default_collate_fn_map",
    "collate_tensor_fn": f"{_COLLATE}.collate_tensor_fn",
    "value_of_future": "torch._C.Future.value",
    "is_profiling": "torch._C._autograd._profiler_enabled",
}

if TYPE_CHECKING:
    from torch._utils import ExceptionWrapper as ExceptionWrapper
    from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

    neg_view = torch._neg_view
    WorkerIterator = _MultiProcessingDataLoaderIter


def __getattr__(alias: str) -> Any:
    if alias not in _ALIASES:
        raise AttributeError(f"module {__name__!r} has no attribute {alias!r}")
    if NAMES[_ALIASES[alias]] == _LOADER:
        # An override would go unused in silence, and a worker's error is its death.
        _require(_LOADER)
    globals()[alias] = value = find(_ALIASES[alias])
    return value


def require_backend() -> None:
    """Before a group forms: a rank that failed within a collective would leave the rest waiting."""
    _require(_BACKEND)


def _require(feature: str) -> None:
    for name in NAMES:
        if NAMES[name] == feature:
            find(name)


@functools.cache
def find(name: str) -> Any:
    feature = NAMES[name]
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        raise _lacking(name, feature) from None


def _lacking(name: str, feature: str) -> ShmdError:
    return ShmdError(
        f"torch {torch.__version__} has no {name}, which shmd needs for {feature}. Upgrade shmd, "
        "or use a release of torch that has it."
    )


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """The public ways to and from a TypedStorage warn that it is deprecated."""
    try:
        return storage._untyped_storage
    except AttributeError:
        raise _lacking("torch.TypedStorage._untyped_storage", "passing a storage") from None


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    """Stored objects name this function."""
    try:
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
    except TypeError as error:
        raise _lacking("torch.TypedStorage(_internal=)", "passing a storage") from error


def script_attributes(module: Any) -> list[Any]:
    """Those of a TorchScript module and of all its children, without the children themselves."""
    found = find("torch._C._jit_debug_module_iterators")(module._c)["named_attributes_r"]
    return [value for _, value in found if not isinstance(value, torch.ScriptModule)]


def storage_at(address: int, device: torch.device, nbytes: int) -> Any:
    """It owns nothing and checks nothing."""
    return find("torch._C._construct_storage_from_data_pointer")(address, device, nbytes)


def cuda_tensor_over(view: dict[str, Any], storage: Any) -> torch.Tensor:
    """Only CUDA builds have it. It makes no CUDA call and checks no bounds."""
    construct = find("torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata")
    tensor: torch.Tensor = construct(view, storage)
    return tensor


def replace_new_shared(allocate: Callable[[int], torch.UntypedStorage]) -> None:
    """`_new_shared` is how collate functions, torch's and others', ask for /dev/shm."""
    theirs = find("torch.UntypedStorage._new_shared")

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        return allocate(size) if torch.device(device).type == "cpu" else theirs(size, device=device)

    torch.UntypedStorage._new_shared = staticmethod(new_shared)  # type: ignore[method-assign]


def in_backward() -> bool:
    return bool(find("torch._C._current_graph_task_id")() != -1)


def after_backward(callback: Callable[[], Any]) -> None:
    """What it raises comes out of `backward()`."""
    find("torch.autograd.Variable._execution_engine.queue_callback")(callback)


def register_backend(group: Any, device: torch.device, kind: Any, backend: Any) -> None:
    """The last one registered is the group's default."""
    find(f"{_GROUP}._register_backend")(group, device, kind, backend)
    find(f"{_GROUP}._set_default_backend")(group, kind)


def is_being_made(group: Any) -> bool:
    """Whether init_process_group or new_group has yet to return it."""
    return group not in find("torch.distributed.distributed_c10d._world.pg_map")


def name_group(group: Any, name: str) -> None:
    find(f"{_GROUP}._set_group_name")(group, name)


def set_timeout(options: Any, timeout: datetime.timedelta) -> None:
    """Every backend's options inherit it from where gloo's do."""
    options._timeout = timeout


def gloo_options(device: Any, timeout: datetime.timedelta) -> Any:
    options = find(_GLOO_OPTIONS)()
    options._devices = [device]
    set_timeout(options, timeout)
    return options


def source_rank(work: Any) -> int:
    return int(find("torch.distributed.Work._source_rank")(work))


def work_from_future(future: Any) -> Any:
    return find("torch._C._distributed_c10d._create_work_from_future")(future)


def shut_down_when_destroyed(kind: type[Any]) -> None:
    """In torch 2.6, destroy_process_group tells only NCCL, through a function of its module."""
    c10d: Any = torch.distributed.distributed_c10d
    if hasattr(c10d.ProcessGroup, "shutdown"):
        return
    theirs = c10d._shutdown_backend

    def shut_down(group: Any) -> None:
        if isinstance(group, kind):
            group.shutdown()
        theirs(group)

    c10d._shutdown_backend = shut_down
