"""Every function of shmd's that a pickle may name. Pickles are stored, so this module is frozen.

Add to it freely, but never move it, rename a function or change what one takes. Apart from these, a
pickle names only the public classes, as `shmd.Client`.
"""

from __future__ import annotations

import contextlib
import importlib
import marshal
import pickle
import sys
import types
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from shmd_client.memory.mapping import PrivateMemory, SegmentMapping
from shmd_client.pickling import huggingface, layout, shipment, spans
from shmd_client.pickling.slots import Form, InOrder
from shmd_client.pickling.unpicklable import variables_of
from shmd_protos.errors import Mismatch

if TYPE_CHECKING:
    import torch

# Arrays. A `slot` is a source and a place, as slots.py has them, or private bytes.


def tensor(slot: Any, form: Form) -> torch.Tensor:
    if type(slot) is tuple:
        return slot[0].tensor(slot[1], form)  # type: ignore[no-any-return]
    if type(slot) is bytearray:
        return InOrder.tensor([spans.address_of_bytes(slot)], form)
    return view(slot, 0, form)  # a queue has read them into a storage


def array(slot: Any, form: Form) -> npt.NDArray[Any]:
    if type(slot) is tuple:
        return slot[0].array(slot[1], form)  # type: ignore[no-any-return]
    _, dtype, shape, strides, first, _ = form
    found: npt.NDArray[Any] = np.ndarray(shape, dtype, slot, first, strides)
    return found if found.flags.forc else found.copy("K")


def storage(slot: Any, device: str = "cpu") -> torch.UntypedStorage:
    if type(slot) is tuple:
        return slot[0].storage(slot[1])  # type: ignore[no-any-return]
    from shmd_client.torch_glue.tensors import storage_with

    return storage_with(slot, device)


def view(over: torch.UntypedStorage, offset: int, form: Form) -> torch.Tensor:
    import shmd_client.torch_glue.tensors as tensors

    return tensors.view(over, offset, *form[1:])


def typed_storage(over: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    from shmd_client.torch_glue.private import typed

    return typed(over, dtype)


def sparse(layout: torch.layout, parts: tuple[Any, ...], requires_grad: bool) -> torch.Tensor:
    import shmd_client.torch_glue.tensors as tensors

    return tensors.sparse(layout, parts, requires_grad)


def masked(data: npt.NDArray[Any], mask: npt.NDArray[Any], fill_value: Any) -> Any:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, shrink=False)


def parametrized(kind: type[torch.nn.Module], names: list[str]) -> torch.nn.Module:
    """An empty module whose class computes those tensors."""
    from shmd_client.torch_glue import private

    module = kind.__new__(kind)
    private.inject_new_class(module)
    for name in names:
        private.inject_property(module, name)
    return module


# By the id of their weights, which do not tell what has packed them.
engines: dict[int, str] = {}


def packed_weights(engine: str, state: Any) -> Any:
    """Those of a quantised layer, or any other object of TorchScript's."""
    import torch

    weights: Any = torch.ScriptObject.__new__(torch.ScriptObject)
    quantized, usual = torch.backends.quantized, torch.backends.quantized.engine
    try:
        quantized.engine = engine if engine in quantized.supported_engines else usual
        weights.__setstate__(state)
        engines[id(weights)] = quantized.engine
        weakref.finalize(weights, engines.pop, id(weights))
    finally:
        quantized.engine = usual
    return weights


def skip_hook_ids(used: int) -> None:
    """A module keeps its hooks by number, so a new one with an old number would replace that."""
    from torch.utils.hooks import RemovableHandle

    RemovableHandle.next_id = max(RemovableHandle.next_id, used)


def transformers_class(
    kind: type, config: Any, quantizer: Any, attention: Any, outputs: Any
) -> None:
    huggingface.prepare(kind, config, quantizer, attention, outputs)


def constructor_effects(imports: list[str], variables: list[bytes]) -> None:
    """What `constructors.describe` found. The model may never need one that cannot be had here."""
    for module in imports:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    for data in variables:
        with contextlib.suppress(ImportError, AttributeError):
            owner, name, theirs = pickle.loads(data)
            ours = variables_of(owner).get(name)
            if type(ours) is type(theirs) and isinstance(ours, dict):
                # Those that it has may be this process's own, as a rank in a table of settings is.
                ours.update({key: theirs[key] for key in theirs if key not in ours})
            elif type(ours) is type(theirs) is set:
                ours |= theirs
            elif type(ours) is type(theirs) is list:
                ours += theirs[len(ours) :]
            elif not isinstance(owner, type):
                variables_of(owner)[name] = theirs


def same(value: object) -> object:
    return value


def set_attributes(obj: object, attributes: list[tuple[str, object]]) -> None:
    for name, value in attributes:
        object.__setattr__(obj, name, value)


# Whole objects.


def with_blocks(structure: bytes, *blocks: bytearray) -> Any:
    """`structure` is a pickle with a slot for each block."""
    return pickle.loads(structure, buffers=blocks)


def laid_out(memory: bytearray | SegmentMapping) -> Any:
    """The object that `layout.arrange` put there."""
    if isinstance(memory, bytearray):
        return layout.read(PrivateMemory(np.frombuffer(memory, np.uint8)), "A record")[0]
    return layout.read(memory)[0]


# References to segments.


def mapping(
    route: tuple[str, bool], segment_id: int, ticket: str, readonly: bool
) -> SegmentMapping:
    return shipment.receive(shipment.Ticket(route, segment_id, ticket, readonly))


def as_sent(over: SegmentMapping, start: int, stop: int) -> SegmentMapping:
    return shipment.as_sent(over, start, stop)


def handle(kind: Any, ticket: tuple[Any, ...], timeout: float) -> Any:
    return kind._received(mapping(*ticket), timeout)


def mapped_storage(over: SegmentMapping, *place: Any) -> torch.UntypedStorage:
    """`place` is an offset, a length, and the GPU through which the sender reached it."""
    return over.storage(*place)


def mapped_array(
    over: SegmentMapping, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool
) -> npt.NDArray[Any]:
    found: npt.NDArray[Any] = np.ndarray(shape, dtype, over.whole(), offset, strides)
    found.flags.writeable = writeable
    return found


# Code that goes by value.

# Classes that this process has whole. One that comes back by value is the same class, and
# cloudpickle would overwrite its methods with copies that no longer see their module's globals.
complete_classes = weakref.WeakSet[type]()


def fill_class(kind: type, how: tuple[Any, Any]) -> None:
    if kind not in complete_classes:
        fill, state = how
        fill(kind, state)
        complete_classes.add(kind)


def in_module(module: str, make: Any, code: types.CodeType, *rest: Any) -> Any:
    """A function that uses the variables of the user's module, and not copies of them."""
    return make(code, vars(importlib.import_module(module)), *rest)


def remote_code(module: str, name: str, sources: dict[str, bytes], auto_class: str | None) -> Any:
    return huggingface.import_remote(module, name, sources, auto_class)


def load_code(python: str, data: bytes) -> Any:
    if python != sys.implementation.cache_tag:
        raise Mismatch(
            f"this object holds a local function that was compiled for {python}, which would crash "
            f"{sys.implementation.cache_tag}. Use one Python, or another version= for each."
        )
    return marshal.loads(data)
