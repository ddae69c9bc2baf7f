"""Pickles what is in a segment as a reference to it. Stored pickles name the rebuilders here."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shmd_client import torch_private
from shmd_client.connection.link import Link
from shmd_client.memory import segments
from shmd_client.memory.cpu import CpuMapping
from shmd_client.memory.cuda.mapping import CudaMapping
from shmd_client.memory.mapping import Mapping, containing
from shmd_client.memory.storage import tensor_over

Reducer = Callable[[Any], Any]

Tickets = list[tuple[Link, str]]

_carrier: contextvars.ContextVar[tuple[Mapping, Tickets]] = contextvars.ContextVar("carrier")


@contextlib.contextmanager
def carried_by(carrier: Mapping) -> Iterator[Tickets]:
    """Tickets made by pickling in this block end with `carrier`, not ten minutes after us.

    Yields the list of them, for a sender to abandon if it cannot send.
    """
    tickets: Tickets = []
    token = _carrier.set((carrier, tickets))
    try:
        yield tickets
    finally:
        _carrier.reset(token)


def mapping_of(tensor: torch.Tensor) -> Mapping | None:
    """By address, since a trip through NumPy or DLPack loses the storage's class."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return None
    try:
        return containing(tensor.untyped_storage().data_ptr())
    except (RuntimeError, NotImplementedError):
        return None  # it has no storage


def reduce_mapping(mapping: Mapping) -> Any:
    # Pickle remembers objects, so however many tensors share a mapping, they share one ticket.
    carrier, tickets = _carrier.get((None, []))
    parent = carrier.segment.id if carrier and carrier.link is mapping.link else 0
    mapping.finish()
    ticket = segments.lend(mapping, parent)
    tickets.append((mapping.link, ticket))
    return _rebuild_mapping, (mapping.link, mapping.segment.id, ticket, mapping.readonly)


def _rebuild_mapping(link: Link, segment_id: int, ticket: str, readonly: bool) -> Mapping:
    return segments.redeem(link, segment_id, ticket, readonly)


def reduce_storage(storage: torch.UntypedStorage) -> Any:
    address = storage.data_ptr()
    mapping = containing(address)
    if mapping is None or not storage.nbytes():
        return torch.UntypedStorage, (0,)  # an empty slice
    through = mapping.reached_through(storage) if isinstance(mapping, CudaMapping) else None
    return _rebuild_storage, (mapping, address - mapping.address, storage.nbytes(), through)


def _rebuild_storage(
    mapping: Mapping, offset: int, nbytes: int, through: str | None
) -> torch.UntypedStorage:
    return mapping.storage(offset, nbytes, through)


def send_by_value(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Marks it as this process's own: one that it is sent to gets a copy."""
    vars(storage)["sent_by_value"] = True
    return storage


def is_sent_by_value(storage: torch.UntypedStorage) -> bool:
    return "sent_by_value" in vars(storage)


def reduce_view(tensor: torch.Tensor, parameter: bool = False) -> Any:
    """Unlike torch's rebuilders, this one gives the receiver no context on the tensor's GPU."""
    torch_private.warn_if_has_hooks(tensor)
    view = (tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
    flags = (tensor.is_conj(), tensor.is_neg(), tensor.requires_grad)
    return _rebuild_tensor, (tensor.untyped_storage(), view, *flags, parameter)


def _rebuild_tensor(
    storage: torch.UntypedStorage,
    view: tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int],
    conjugated: bool,
    negated: bool,
    requires_grad: bool,
    parameter: bool,
) -> torch.Tensor:
    tensor = tensor_over(storage, *view)
    if conjugated:
        tensor = tensor.conj()
    if negated:
        tensor = torch_private.neg_view(tensor)
    if parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def reduce_array(array: npt.NDArray[Any]) -> Any:
    address = array.__array_interface__["data"][0]
    mapping = containing(address) if array.nbytes and not array.dtype.hasobject else None
    if not isinstance(mapping, CpuMapping):
        return array.__reduce__()
    view = (array.shape, array.dtype, address - mapping.address, array.strides)
    return _rebuild_array, (mapping, *view, array.flags.writeable)


def _rebuild_array(
    mapping: CpuMapping,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    offset: int,
    strides: tuple[int, ...],
    writeable: bool,
) -> npt.NDArray[Any]:
    array: npt.NDArray[Any] = np.ndarray(shape, dtype, mapping.bytes(), offset, strides)
    array.flags.writeable = writeable
    return array
