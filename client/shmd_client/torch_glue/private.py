"""Every private or undocumented name of torch that shmd relies on.

Each is looked up at its first use, so a torch that lacks one loses only the feature that needs it.
"""

import contextlib
import functools
import operator
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from shmd_client.torch_glue import patches
from shmd_protos.errors import ShmdError

_LOADER, BACKEND = "shmd.DataLoader", 'the "shmd" backend'

# What each feature needs. A name's key is the attribute of this module that gives its value.
_FEATURES = {
    "passing a tensor": {"warn_if_has_hooks": "torch.utils.hooks.warn_if_has_hooks"},
    "passing a lazily negated tensor": {"neg_view": "torch._neg_view"},
    # The functions that Tensor.__reduce_ex__ names, by which its arguments can be told apart.
    "sharing objects": {
        "rebuild_subclass": "torch._tensor._rebuild_from_type_v2",
        "rebuild_dense": "torch._utils._rebuild_tensor_v2",
        "rebuild_dense_with_dtype": "torch._utils._rebuild_tensor_v3",
        "rebuild_sparse": "torch._utils._rebuild_sparse_tensor",
        "rebuild_nested": "torch._utils._rebuild_nested_tensor",
    },
    "sharing a parametrised module": {
        "inject_new_class": "torch.nn.utils.parametrize._inject_new_class",
        "inject_property": "torch.nn.utils.parametrize._inject_property",
    },
    "freeing what `load` has copied": {
        # Two things that Python cannot see: who else has a storage, and whose its bytes are.
        "storage_use_count": "torch._C._storage_Use_Count",
        "storage_handle": "torch.UntypedStorage._cdata",
        "lazy_clone": "torch._lazy_clone",
    },
    "DistributedDataParallel over shared weights": {
        "buckets_by_size": "torch.distributed._compute_bucket_assignment_by_size",
    },
    "measuring a TorchScript module": {"module_iterators": "torch._C._jit_debug_module_iterators"},
    "GPU tensors": {
        # The storage owns nothing and checks nothing.
        "storage_at": "torch._C._construct_storage_from_data_pointer",
        # Only CUDA builds have it. It makes no CUDA call and checks no bounds.
        "cuda_tensor_over": "torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata",
    },
    "checkpoints": {
        "default_store": "torch.distributed.distributed_c10d._get_default_store",
        # A checkpoint's metadata has one for each item, and dcp's reader expects no other class.
        "StorageInfo": "torch.distributed.checkpoint.filesystem._StorageInfo",
        # A module that overrides neither of these only copies as it loads.
        "save_module": "torch.nn.Module._save_to_state_dict",
        "load_module": "torch.nn.Module._load_from_state_dict",
    },
    "converting weights": {"copy_each": "torch._foreach_copy_"},
    "shmd.spawn": {"when_cuda_starts": "torch.cuda._lazy_call"},
    "giving the backend a tensor subclass": {
        "PendingTensor": "torch.distributed._functional_collectives.AsyncCollectiveTensor",
    },
    _LOADER: {
        "ExceptionWrapper": "torch._utils.ExceptionWrapper",
        "default_collate_fn_map": "torch.utils.data._utils.collate.default_collate_fn_map",
        "collate": "torch.utils.data._utils.collate.collate",
        "fetch": "torch.utils.data._utils.fetch._MapDatasetFetcher.fetch",
        "collate_tensor_fn": "torch.utils.data._utils.collate.collate_tensor_fn",
        "new_shared": "torch.UntypedStorage._new_shared",
    },
    BACKEND: {
        "value_of_future": "torch._C.Future.value",
        "is_profiling": "torch._C._autograd._profiler_enabled",
        # What torch.compiler.disable calls. It is in torch's C, so torch._dynamo is not imported.
        "set_compiler": "torch._C._dynamo.eval_frame.set_eval_frame",
        # It has the marks that make the compiler skip a function.
        "frame_evaluation": "torch._C._dynamo.eval_frame",
        # It gives -1 outside `backward()`.
        "backward_id": "torch._C._current_graph_task_id",
        # What the callback raises comes out of `backward()`.
        "after_backward": "torch.autograd.Variable._execution_engine.queue_callback",
        "BroadcastOptions": "torch.distributed.BroadcastOptions",
        "backend_names": "torch.distributed.Backend.backend_list",
        # A group is among these once init_process_group or new_group has made it.
        "finished_groups": "torch.distributed.distributed_c10d._world.pg_map",
        "BackendType": "torch.distributed.ProcessGroup.BackendType",
        "get_backend": "torch.distributed.ProcessGroup._get_backend",
        "start_coalescing": "torch.distributed.ProcessGroup._start_coalescing",
        "check_batch": "torch.distributed.distributed_c10d._check_p2p_op_list",
        "register_backend": "torch.distributed.ProcessGroup._register_backend",
        "set_default_backend": "torch.distributed.ProcessGroup._set_default_backend",
        "name_group": "torch.distributed.ProcessGroup._set_group_name",
        "create_gloo_device": "torch.distributed.ProcessGroupGloo.create_device",
        "GlooOptions": "torch.distributed.ProcessGroupGloo._Options",
        "options_devices": "torch.distributed.ProcessGroupGloo._Options._devices",
        # Every backend's options inherit it from where gloo's do.
        "options_timeout": "torch.distributed.ProcessGroupGloo._Options._timeout",
        "source_rank": "torch.distributed.Work._source_rank",
        "work_from_future": "torch._C._distributed_c10d._create_work_from_future",
    },
}
_ALIASES = {alias: name for names in _FEATURES.values() for alias, name in names.items()}
NAMES = {name: feature for feature, names in _FEATURES.items() for name in names.values()}
# Of a TypedStorage: an attribute and an argument, which its class does not show.
TYPED_STORAGE_NAMES = ("_untyped_storage", "_internal")
# Under these, torch.compile, FSDP and activation checkpointing keep the module that they wrap.
WRAPPER_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# Attributes of modules, optimizers, loaders and DTensors, which their classes do not show.
MODULE_NAMES = (
    *WRAPPER_NAMES,
    "_dataset_fetcher",
    *("_non_persistent_buffers_set", "_modules", "_parameters", "_buffers", "_c"),
    "_packed_params",
    *("_state_dict_pre_hooks", "_state_dict_hooks", "_optimizer_load_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_local_tensor", "_version"),
)
# The attributes in which a module keeps its hooks, each under its handle's number.
HOOK_TABLES = (
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    *("_state_dict_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
# Methods of ProcessGroup that the backend overrides where torch has no public name for them.
FORMER_NAMES = ("_allgather_base", "_reduce_scatter_base")
# Marks for the compiler, which torch 2.6 lacks or which it only looks for.
COMPILER_NAMES = ("_FrameAction", "_FrameExecStrategy", "_torchdynamo_disable")

if TYPE_CHECKING:
    from torch._utils import ExceptionWrapper as ExceptionWrapper

    neg_view = torch._neg_view
    cuda_tensor_over: Callable[[dict[str, Any], Any], torch.Tensor]


def __getattr__(alias: str) -> Any:
    if alias not in _ALIASES:
        raise AttributeError(f"module {__name__!r} has no attribute {alias!r}")
    if NAMES[_ALIASES[alias]] == _LOADER:
        # All at once, in the main process: in a worker, the error would be its death.
        require(_LOADER)
    globals()[alias] = value = find(_ALIASES[alias])
    return value


def require(feature: str) -> None:
    """Raises now, for a feature that must not fail halfway, as a rank within a collective would."""
    for name in _FEATURES[feature].values():
        find(name)


@functools.cache
def find(name: str) -> Any:
    # Not by importing, if that can be helped: before Python 3.12, an import in a signal handler
    # breaks the import that it has interrupted, and resolve_name tries even a function as a module.
    with contextlib.suppress(AttributeError):
        return operator.attrgetter(name.removeprefix("torch."))(torch)
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        raise _lacking(name, NAMES[name]) from None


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
    found = find(_ALIASES["module_iterators"])(module._c)["named_attributes_r"]
    return [value for _, value in found if not isinstance(value, torch.ScriptModule)]


def replace_fetcher(iterator: Any, wrap: Callable[[Any], Any]) -> None:
    """Of a loader with no workers. The fetcher reads a batch's samples and collates them."""
    iterator._dataset_fetcher = wrap(iterator._dataset_fetcher)


def replace_new_shared(allocate: Callable[[int], torch.UntypedStorage]) -> None:
    """`_new_shared` is how collate functions, torch's and others', ask for /dev/shm."""

    def new_shared(theirs: Any, size: int, *, device: Any = "cpu") -> Any:
        return allocate(size) if torch.device(device).type == "cpu" else theirs(size, device=device)

    name = _ALIASES["new_shared"]
    patches.wrap(name, lambda theirs: staticmethod(functools.partial(new_shared, theirs)))


def before_each_batch(prepare: Callable[[list[Any]], None]) -> None:
    """`batch_isend_irecv` begins with this check, under whatever name it was imported."""

    def check(theirs: Any, p2p_op_list: list[Any]) -> None:
        if isinstance(p2p_op_list, list):
            prepare(p2p_op_list)
        theirs(p2p_op_list)

    patches.around(_ALIASES["check_batch"], check)


def shut_down_when_destroyed(kind: type[Any]) -> None:
    """In torch 2.6, destroy_process_group tells only NCCL, through a function of its module."""

    def shut_down(theirs: Any, group: Any) -> None:
        if isinstance(group, kind):
            group.shutdown()
        theirs(group)

    if not hasattr(torch.distributed.ProcessGroup, "shutdown"):
        patches.around("torch.distributed.distributed_c10d._shutdown_backend", shut_down)


@functools.cache
def let_any_group_save() -> None:
    """Early releases of dcp take the coordinator's rank in its group for a rank in the world."""
    if torch.__version__ >= (2, 8):  # type: ignore[operator]
        return
    from torch.distributed.checkpoint.utils import _DistWrapper

    def set_up(theirs: Any, self: Any, *arguments: Any, **keywords: Any) -> None:
        theirs(self, *arguments, **keywords)
        # From here on, dcp uses the number only as the source or destination of a collective.
        if self.use_dist and self.group is not None and self.rank >= 0:
            in_group = self.coordinator_rank
            self.coordinator_rank = torch.distributed.get_global_rank(self.group, in_group)

    if "global_coordinator_rank" not in _DistWrapper.__init__.__code__.co_names:
        patches.around("torch.distributed.checkpoint.utils._DistWrapper.__init__", set_up)
