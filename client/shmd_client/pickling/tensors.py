"""What `pack` knows of torch: every kind of tensor comes down to dense ones and storages."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shmd_client.pickling import modules, rebuild
from shmd_client.pickling.buffers import is_sent_by_value
from shmd_client.torch_glue import private as torch_private

KINDS = (torch.Tensor, torch.UntypedStorage, torch.TypedStorage, torch.ScriptObject, *modules.KINDS)

Change = Callable[[Any, tuple[Any, ...]], tuple[Any, tuple[Any, ...]]]


def take_apart(obj: Any, packer: Any) -> Any:
    """One step of a `Packer`, for one of the `KINDS`."""
    kind, keeps_attributes = type(obj), packer.keeps_attributes
    if kind is torch.Tensor and not (keeps_attributes and vars(obj)) and _is_dense(obj):
        torch_private.warn_if_has_hooks(obj)
        return packer.tensor(obj)
    if kind is torch.nn.Parameter and not keeps_attributes:
        return kind, (obj.data, obj.requires_grad)
    if isinstance(obj, torch.Tensor):
        return rewrite(obj.__reduce_ex__(5), functools.partial(_improve, obj))
    if isinstance(obj, modules.KINDS):
        return modules.take_apart(obj, packer)
    if isinstance(obj, torch.ScriptObject):
        return modules.take_packed_weights_apart(obj, packer.used_in_place)
    if isinstance(obj, torch.TypedStorage):
        return rebuild.typed_storage, (torch_private.untyped(obj), obj.dtype)
    return NotImplemented if obj.device.type == "meta" else packer.storage(obj)


def _improve(tensor: torch.Tensor, make: Any, args: tuple[Any, ...]) -> Any:
    if make is torch_private.rebuild_sparse:
        parts = tuple(p.detach() if isinstance(p, torch.Tensor) else p for p in args[1])
        return rebuild.sparse, (args[0], parts, tensor.requires_grad)
    dense = make in (torch_private.rebuild_dense, torch_private.rebuild_dense_with_dtype)
    if dense and _is_dense(tensor):
        # What is left without its class and attributes, which torch's reduction puts back.
        return rebuild.same, (without_class(tensor),)
    return make, args


def without_class(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor).detach().requires_grad_(tensor.requires_grad)


def first_byte(obj: object) -> int:
    """The address of a CPU tensor's elements. 0 for any other of the `KINDS`, or if it has none."""
    with contextlib.suppress(RuntimeError, ValueError):  # sparse, lazy, or a wrapper of others
        if isinstance(obj, torch.Tensor) and obj.is_cpu and obj.numel():
            return obj.untyped_storage().data_ptr() and obj.data_ptr()
    return 0


def rewrite(reduced: Any, change: Change) -> Any:
    """Changes the call that makes a tensor, which a subclass or attributes wrap in another."""
    make, args, *rest = reduced
    if make is not torch_private.rebuild_subclass:
        return *change(make, args), *rest
    inner, kind, inner_args, state = args
    inner, inner_args = change(inner, inner_args)
    return make, (inner, kind, inner_args, state), *rest


def _is_dense(tensor: torch.Tensor) -> bool:
    has_memory = tensor.is_cpu or tensor.device.type not in ("meta", "xla")
    return (
        has_memory
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def involves_a_segment(obj: Any, is_shared: Callable[[int], bool], in_model: bool = False) -> bool:
    """Whether another library's pickler must leave this one of the `KINDS` to shmd.

    `is_shared` is told a storage's address. `in_model` says that a shared model has been met, all
    of whose layers are left to shmd, even those with no shared weights. So are quantised layers,
    which copy their weights out of a segment, and which would not arrive in working order.
    """
    try:
        if isinstance(obj, modules.KINDS):
            if modules.pickles_only_through_a_file(obj):
                return False
            ours = in_model or modules.is_quantised_convolution(obj)
            return ours or any(involves_a_segment(t, is_shared) for t in _tensors_of(obj))
        if isinstance(obj, torch.ScriptObject):
            return True
        if isinstance(obj, torch.TypedStorage):
            obj = torch_private.untyped(obj)
        elif isinstance(obj, torch.Tensor):
            if not obj.is_leaf:
                return False  # torch has the error for a tensor in the middle of a graph
            if obj.is_nested or obj.layout != torch.strided:
                return True  # its parts will tell
            obj = obj.untyped_storage()
        return is_sent_by_value(obj) or is_shared(obj.data_ptr())
    except Exception:  # it has no memory of its own, as a lazy module or a wrapper of tensors
        return False


def _tensors_of(model: Any) -> Iterator[torch.Tensor]:
    """Its parameters and buffers, and the tensors that those wrap, as torchao's do."""
    module = torch.nn.Module
    for tensor in itertools.chain(module.parameters(model), module.buffers(model)):
        parts = (tensor, *vars(tensor).values())
        yield from (p for p in parts if isinstance(p, torch.Tensor) and p.layout == torch.strided)


def hidden_in(obj: object) -> list[Any]:
    """What an object holds that no pickler would show."""
    if isinstance(obj, torch.Tensor):
        return [obj.is_leaf and obj.grad, obj.is_mkldnn and obj.to_dense()]
    if isinstance(obj, torch.futures.Future):
        with contextlib.suppress(Exception):  # it holds an error
            return [obj.done() and obj.value()]
    found = torch_private.script_attributes(obj) if isinstance(obj, torch.jit.ScriptModule) else []
    scripted = isinstance(obj, (torch.jit.ScriptModule, torch.jit.ScriptFunction))
    if scripted and (graph := getattr(obj, "inlined_graph", None)):
        # Tracing and freezing turn weights into constants.
        outputs = [node.output() for node in graph.findAllNodes("prim::Constant")]
        found += [out.toIValue() for out in outputs if out.type().kind() != "FunctionType"]
    return found
