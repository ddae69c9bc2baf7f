"""The walker's knowledge of torch: every kind of tensor comes down to dense ones and storages."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import parametrize

from shmd_client.pickling import spans, unpickler
from shmd_client.pickling.pickler import IntoSegment
from shmd_client.pickling.reducers import is_sent_by_value
from shmd_client.pickling.walker import Call, Policy
from shmd_client.torch_glue import private as torch_private
from shmd_client.torch_glue.tensors import host_bytes
from shmd_protos.errors import InvalidRequest

_MODELS = (torch.nn.Module, torch.export.ExportedProgram)
KINDS = (torch.Tensor, torch.UntypedStorage, torch.TypedStorage, *_MODELS)

Change = Callable[[Any, tuple[Any, ...]], tuple[Any, tuple[Any, ...]]]


def take_apart(obj: Any, policy: Policy) -> Any:
    """One step of pickling, for an object of one of the `KINDS`."""
    if isinstance(obj, torch.Tensor):
        return _take_tensor_apart(obj, policy)
    if isinstance(obj, _MODELS):
        return _take_module_apart(obj, policy)
    if isinstance(obj, torch.TypedStorage):
        return torch_private.typed, (torch_private.untyped(obj), obj.dtype)
    return NotImplemented if obj.device.type == "meta" else policy.storage(obj)


def _take_tensor_apart(tensor: torch.Tensor, policy: Policy) -> Any:
    kind, bare = type(tensor), not (policy.keeps_attributes and vars(tensor))
    if kind is torch.Tensor and bare and _is_dense(tensor):
        torch_private.warn_if_has_hooks(tensor)
        return policy.tensor(tensor)
    if kind is torch.nn.Parameter and not policy.keeps_attributes:
        return kind, (tensor.data, tensor.requires_grad)
    return rewrite(tensor.__reduce_ex__(5), functools.partial(_improve, tensor))


def _improve(tensor: torch.Tensor, rebuild: Any, args: tuple[Any, ...]) -> Any:
    if rebuild is torch_private.rebuild_sparse:
        parts = tuple(p.detach() if isinstance(p, torch.Tensor) else p for p in args[1])
        return unpickler.sparse, (args[0], parts, tensor.requires_grad)
    dense = rebuild in (torch_private.rebuild_dense, torch_private.rebuild_dense_with_dtype)
    if dense and _is_dense(tensor):
        # What is left without its class and attributes, which torch's reduction puts back.
        plain = tensor.as_subclass(torch.Tensor).detach().requires_grad_(tensor.requires_grad)
        return unpickler.same, (plain,)
    return rebuild, args


def rewrite(reduced: Any, change: Change) -> Any:
    """Changes the call that makes a tensor, which a subclass or attributes wrap in another."""
    rebuild, args, *rest = reduced
    if rebuild is not torch_private.rebuild_subclass:
        return *change(rebuild, args), *rest
    inner, kind, inner_args, state = args
    inner, inner_args = change(inner, inner_args)
    return rebuild, (inner, kind, inner_args, state), *rest


def _is_dense(tensor: torch.Tensor) -> bool:
    has_memory = tensor.is_cpu or tensor.device.type not in ("meta", "xla")
    return (
        has_memory
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def _pickles_only_through_a_file(model: object) -> bool:
    exported = isinstance(model, torch.fx.GraphModule) and "range_constraints" in vars(model)
    return exported or isinstance(model, (torch.jit.ScriptModule, torch.export.ExportedProgram))


def _take_module_apart(module: Any, policy: Policy) -> Any:
    if _pickles_only_through_a_file(module):
        raise InvalidRequest(
            "a TorchScript module or an exported program cannot be shared, because torch can store "
            "one only in a file. Share the module's state_dict() instead. Then, in each process, "
            "load the module from its file, and for each name and tensor of its "
            "state_dict(keep_vars=True) set tensor.data = shared[name]."
        )
    if isinstance(module, torch.nn.RNNBase) and isinstance(policy, IntoSegment):
        # cuDNN wants the weights as it laid them out, side by side in one storage.
        for weight in module.parameters():
            if weight.is_cuda:
                policy.add(spans.of_storage(weight.untyped_storage()))
    # Not is_parametrized(), whose failing getattr is slow for every other module.
    if isinstance(vars(module).get("_modules", {}).get("parametrizations"), torch.nn.ModuleDict):
        # Its class was made at run time, and refuses to be pickled.
        kind: Any = parametrize.type_before_parametrizations(module)
        state = getattr(kind, "__getstate__", vars)(module)
        return parametrized, (kind, list(module.parametrizations)), state
    return NotImplemented


def parametrized(kind: type[torch.nn.Module], names: list[str]) -> torch.nn.Module:
    """An empty module whose class computes those tensors. Stored objects name this function."""
    module = kind.__new__(kind)
    torch_private.inject_new_class(module)
    for name in names:
        torch_private.inject_property(module, name)
    return module


def storage_by_value(storage: torch.UntypedStorage) -> Any:
    # A copy, since NumPy's memory is neither aligned as torch's is nor resizable.
    copy = functools.partial(torch.tensor, device=storage.device)
    return torch.Tensor.untyped_storage, (Call(copy, host_bytes(storage, 0, storage.nbytes())),)


def involves_a_segment(obj: Any, is_shared: Callable[[int, int], bool]) -> bool:
    """Whether another library's pickler must leave this one of the `KINDS` to the walker.

    `is_shared` is told the range of addresses that a storage has.
    """
    try:
        if isinstance(obj, _MODELS):
            if _pickles_only_through_a_file(obj):
                return False
            obj = next(torch.nn.Module.parameters(obj)).data  # type: ignore[arg-type]
        if isinstance(obj, torch.TypedStorage):
            obj = torch_private.untyped(obj)
        elif isinstance(obj, torch.Tensor):
            if not obj.is_leaf:
                return False  # torch has the error for a tensor in the middle of a graph
            if obj.is_nested or obj.layout != torch.strided:
                return True  # its parts will tell
            obj = obj.untyped_storage()
        return is_sent_by_value(obj) or is_shared(obj.data_ptr(), obj.data_ptr() + obj.nbytes())
    except Exception:  # it has no memory of its own, as a lazy module or a wrapper of tensors
        return False


def hidden_in(obj: object) -> list[Any]:
    """What an object holds that no pickler would show."""
    if isinstance(obj, torch.Tensor):
        return [obj.is_leaf and obj.grad, obj.is_mkldnn and obj.to_dense()]
    found = torch_private.script_attributes(obj) if isinstance(obj, torch.jit.ScriptModule) else []
    scripted = isinstance(obj, (torch.jit.ScriptModule, torch.jit.ScriptFunction))
    if scripted and (graph := getattr(obj, "inlined_graph", None)):
        # Tracing and freezing turn weights into constants.
        outputs = [node.output() for node in graph.findAllNodes("prim::Constant")]
        found += [out.toIValue() for out in outputs if out.type().kind() != "FunctionType"]
    return found
