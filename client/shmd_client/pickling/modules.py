"""Takes torch's modules apart, where their own pickling would fail or would give another model."""

import copyreg
import functools
import operator
import pickle
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from shmd_client.pickling import constructors, huggingface, rebuild
from shmd_client.pickling.by_value import Call
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest

KINDS = (torch.nn.Module, torch.export.ExportedProgram)


def take_apart(module: Any, packer: Any) -> Any:
    if pickles_only_through_a_file(module):
        raise InvalidRequest(
            "a TorchScript module or an exported program cannot be shared, because torch can store "
            "one only in a file. Share the module's state_dict() instead. Then, in each process, "
            "load the module from its file, and for each name and tensor of its "
            "state_dict(keep_vars=True) set tensor.data = shared[name]."
        )
    kind, attributes = type(module), vars(module)
    reduced: Any = NotImplemented
    # Not is_parametrized(), whose failing getattr is slow for every other module.
    if isinstance(attributes.get("_modules", {}).get("parametrizations"), torch.nn.ModuleDict):
        # Its class was made at run time, and refuses to be pickled.
        kind = parametrize.type_before_parametrizations(module)
        state = getattr(kind, "__getstate__", vars)(module)
        reduced = rebuild.parametrized, (kind, list(module.parametrizations)), state
    elif is_quantised_convolution(module):
        # A quantised convolution's own state leaves out all that makes it a module.
        new = vars(copyreg)["__newobj__"]
        reduced = new, (kind,), attributes, None, None, torch.nn.Module.__setstate__
    elif isinstance(module, torch.fx.GraphModule):
        reduced = _with_all_attributes(module)
    if not (first := _needed_first(module, kind, packer)):
        return reduced
    make, arguments, *rest = module.__reduce_ex__(5) if reduced is NotImplemented else reduced
    return operator.getitem, ([*first, Call(functools.partial(make), arguments)], -1), *rest


def pickles_only_through_a_file(model: object) -> bool:
    exported = isinstance(model, torch.fx.GraphModule) and "range_constraints" in vars(model)
    return exported or isinstance(model, (torch.jit.ScriptModule, torch.export.ExportedProgram))


def is_quantised_convolution(module: Any) -> bool:
    packed = isinstance(vars(module).get("_packed_params"), torch.ScriptObject)
    return packed and module.__setstate__.__module__.startswith("torch.ao.nn.quantized")


def _needed_first(module: Any, kind: type, packer: Any) -> list[Any]:
    """What is unpickled before the module, only for its effect."""
    first: list[Any] = []
    if any(map(vars(module).get, torch_private.HOOK_TABLES)):
        first.append(Call(rebuild.skip_hook_ids, (RemovableHandle.next_id,)))
    if huggingface.is_model(module):
        first.append(Call(rebuild.transformers_class, huggingface.describe(module, kind)))
    if kind not in packer.module_classes:
        packer.module_classes.add(kind)
        imports, variables = constructors.describe(kind)
        if imports or variables:
            first.append(Call(rebuild.constructor_effects, (imports, variables)))
    recurrent = packer.used_in_place and isinstance(module, torch.nn.RNNBase)
    if recurrent and any(weight.is_cuda for weight in module.parameters()):
        # cuDNN wants the weights as it laid them out, side by side in one storage. A span of that
        # storage, which nothing else is made from, joins theirs.
        first += [weight.untyped_storage() for weight in module.parameters()]
    return first


def _with_all_attributes(traced: torch.fx.GraphModule) -> tuple[Any, ...]:
    """torch traces the code again as it unpickles, and keeps only the parts that the code names."""
    names = vars(torch.nn.Module()).keys()
    state = {name: value for name, value in vars(traced).items() if name in names}
    return *traced.__reduce_ex__(5)[:2], state, None, None, torch.nn.Module.__setstate__


def take_packed_weights_apart(weights: Any, used_in_place: bool) -> Any:
    """Each engine rounds in its own way, and torch would pack them for the reader's."""
    engine = rebuild.engines.get(id(weights), torch.backends.quantized.engine)
    reduced = rebuild.packed_weights, (engine, weights.__getstate__())
    # They are private to each process anyway, and torch's multiprocessing fails on them.
    return reduced if used_in_place else (pickle.loads, (pickle.dumps(Call(*reduced), 5),))
