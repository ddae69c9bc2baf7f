"""The policy for sending: what is in a segment goes as a reference to it.

Stored pickles name the functions that rebuild one.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import operator
import pickle
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import numpy.typing as npt

from shmd_client.adapters import tensors
from shmd_client.link.link import Link
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping, containing
from shmd_client.pickling.walker import Call, Policy, bounds_of
from shmd_protos.errors import NotFound

if TYPE_CHECKING:
    import torch

P = ParamSpec("P")
T = TypeVar("T")


class Ticket(NamedTuple):
    """The arguments of `_rebuild_mapping`."""

    link: Link
    segment_id: int
    id: str
    readonly: bool


# How multiprocessing pickles its pipes and sockets, and torch its own shared memory.
REGISTERED: dict[type, Callable[[Any], Any]] = vars(ForkingPickler)["_extra_reducers"]

# By the kind of segment. A loader reuses a batch's segment only if no other process can have it.
tickets_made: Counter[str] = Counter()

_received: weakref.WeakValueDictionary[tuple[int, str], SegmentMapping] = (
    weakref.WeakValueDictionary()
)
_held_early: weakref.WeakValueDictionary[str, SegmentMapping] = weakref.WeakValueDictionary()
_carrier = contextvars.ContextVar[tuple[SegmentMapping | None, list[Ticket]]]("carrier")


class ByReference(Policy):
    """All that is not in a segment goes by value, unless a subclass has a better way."""

    def mapping_at(self, address: int) -> SegmentMapping | None:
        return containing(address)

    def is_shared(self, start: int, stop: int) -> bool:
        return self.mapping_at(start) is not None

    def has_shared_bytes(self, array: npt.NDArray[Any]) -> bool:
        masked = type(array) is not np.ndarray and np.ma.getmask(array) is not np.ma.nomask
        parts = (array, np.ma.getmask(array)) if masked else (array,)
        return any(self.is_shared(*bounds_of(np.asarray(part))) for part in parts)

    def ordinary_array(self, array: npt.NDArray[Any]) -> Any:
        return array.__reduce__()  # with protocol 5, a read-only array would arrive read-only

    def ordinary_storage(self, storage: torch.UntypedStorage) -> Any:
        return tensors.storage_by_value(storage)

    def registered(self, kind: type) -> Callable[[Any], Any] | None:
        return REGISTERED.get(kind) or super().registered(kind)

    def array(self, array: npt.NDArray[Any]) -> Any:
        address = array.__array_interface__["data"][0]
        if not (mapping := self.mapping_at(address)):
            return self.ordinary_array(array)
        view = (array.shape, array.dtype, address - mapping.address, array.strides)
        return _rebuild_array, (mapping, *view, array.flags.writeable)

    def tensor(self, tensor: torch.Tensor) -> Any:
        # Pickle remembers the storage, so tensors that share one still do.
        view = (tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        flags = (tensor.is_conj(), tensor.is_neg(), tensor.requires_grad)
        return _rebuild_tensor, (tensor.untyped_storage(), view, *flags, False)

    def storage(self, storage: torch.UntypedStorage) -> Any:
        address = storage.data_ptr()
        if storage.nbytes() and (mapping := self.mapping_at(address)):
            place = (mapping, address - mapping.address, storage.nbytes())
            return _rebuild_storage, (*place, mapping.reached_through(storage))
        if is_sent_by_value(storage) or not storage.nbytes():
            return tensors.storage_by_value(storage)
        return self.ordinary_storage(storage)

    def take_array_apart(self, array: npt.NDArray[Any]) -> Any:
        reduced = super().take_array_apart(array)
        if reduced is not NotImplemented or not self.has_shared_bytes(array):
            return reduced
        # Its own pickling would copy it, and is there to keep its attributes. These calls set those
        # with no function of shmd's, which a receiver of an earlier release would lack.
        view = Call(np.ndarray.view, np.asarray(array), type(array))
        steps = [Call(object.__setattr__, view, *item) for item in _attributes_of(array)]
        return operator.itemgetter(0), ([view, steps],)

    def other(self, obj: Any) -> Any:
        kind: Any = type(obj)
        reduced = self.buffers_by_reference(obj) if may_have_buffers(kind) else NotImplemented
        if reduced is NotImplemented:
            reduced = self.code.reduce(obj)
        theirs = reduced is NotImplemented and REGISTERED.get(kind)
        return theirs(obj) if theirs else reduced

    def buffers_by_reference(self, obj: Any) -> Any:
        """For a mapping, and for an object that keeps bytes of a segment in no array."""
        kind: Any = type(obj)
        if issubclass(kind, SegmentMapping):
            return reduce_mapping(obj)
        if _is_pandas_column(kind):
            # If Arrow holds it, its __getstate__ copies the chunks into one.
            chunks = getattr(getattr(obj, "_pa_array", None), "chunks", ())
            buffers = (buffer for chunk in chunks for buffer in chunk.buffers() if buffer)
            if any(self.mapping_at(buffer.address) for buffer in buffers):
                return object.__new__, (kind,), {**vars(obj), "_pa_array": chunks}
        elif not self.registered(kind):
            # Protocol 5 is how Arrow and its like show their memory.
            with contextlib.suppress(Exception):  # pickle will meet the error again, and report it
                make, arguments, *rest = obj.__reduce_ex__(5)
                arrays = list(map(self._array_if_shared, arguments))
                if any(new is not old for new, old in zip(arrays, arguments, strict=True)):
                    return make, tuple(arrays), *rest
        return NotImplemented

    def _array_if_shared(self, value: object) -> object:
        array = np.frombuffer(value.raw(), np.uint8) if type(value) is pickle.PickleBuffer else None
        return array if array is not None and self.mapping_at(array.ctypes.data) else value


@functools.lru_cache(1024)
def may_have_buffers(kind: Any) -> bool:
    standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    by_protocol = kind.__reduce_ex__ is not object.__reduce_ex__ and not standard
    return by_protocol or issubclass(kind, SegmentMapping) or _is_pandas_column(kind)


def _is_pandas_column(kind: type) -> bool:
    return str(kind.__module__).startswith("pandas.") and hasattr(kind, "__arrow_array__")


def _attributes_of(obj: object) -> Iterator[tuple[str, object]]:
    yield from getattr(obj, "__dict__", {}).items()
    for name, slot in inspect.getmembers(type(obj), inspect.ismemberdescriptor):
        with contextlib.suppress(AttributeError):
            yield name, slot.__get__(obj)


@contextlib.contextmanager
def carried_by(carrier: SegmentMapping) -> Iterator[list[Ticket]]:
    """Tickets made by pickling in this block end with `carrier`, not ten minutes after us.

    Yields the list of them, for a sender to abandon if it cannot send.
    """
    tickets: list[Ticket] = []
    token = _carrier.set((carrier, tickets))
    try:
        yield tickets
    finally:
        _carrier.reset(token)


def abandon(tickets: list[Ticket]) -> None:
    for ticket in tickets:
        ticket.link.abandon(ticket.id)


def abandoning_on_failure(send: Callable[P, T]) -> Callable[P, T]:
    """If `send` raises, the tickets that it made end, which would otherwise last as long as we do.

    Not at a Ctrl-C, which may have come just after the message left.
    """

    @functools.wraps(send)
    def wrapper(*args: P.args, **keywords: P.kwargs) -> T:
        carrier, tickets = _carrier.get((None, []))
        before, token = len(tickets), _carrier.set((carrier, tickets))
        try:
            return send(*args, **keywords)
        except Exception:
            abandon(tickets[before:])
            del tickets[before:]
            raise
        finally:
            _carrier.reset(token)

    return wrapper


def hold(ticket: Ticket) -> SegmentMapping:
    """Map a ticket's segment, and leave the ticket to the caller to end.

    Unpickling the ticket then makes no call, for as long as the caller keeps the result.
    """
    mapping = _held_early[ticket.id] = _mapping_for(*ticket, end=False)
    return mapping


def mapping_of(tensor: torch.Tensor) -> SegmentMapping | None:
    if tensor.is_nested or tensor.is_meta:
        return None
    try:
        return containing(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return None  # it has no storage


def send_by_value(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Marks it as this process's own: one that it is sent to gets a copy."""
    vars(storage)["sent_by_value"] = True
    return storage


def is_sent_by_value(storage: torch.UntypedStorage) -> bool:
    return "sent_by_value" in vars(storage)


def reduce_mapping(mapping: SegmentMapping) -> Any:
    # Pickle remembers objects, so however many tensors share a mapping, they share one ticket.
    carrier, tickets = _carrier.get((None, []))
    if carrier and carrier.forgotten:
        raise NotFound(
            "the queue or loader that was to carry this belonged to a daemon that has been "
            "replaced. Open the queue again with client.queue(), or make a new loader."
        )
    parent = carrier.segment.id if carrier and carrier.daemon_id == mapping.daemon_id else 0
    mapping.finish()
    tickets_made[mapping.segment.spec.kind] += 1
    ticket = Ticket(
        mapping.link, mapping.segment.id, segments.lend(mapping, parent), mapping.readonly
    )
    tickets.append(ticket)
    return _rebuild_mapping, tuple(ticket)


def _rebuild_mapping(link: Link, segment_id: int, ticket: str, readonly: bool) -> SegmentMapping:
    held = _held_early.pop(ticket, None)
    return held or _mapping_for(link, segment_id, ticket, readonly, end=True)


def _mapping_for(
    link: Link, segment_id: int, ticket: str, readonly: bool, end: bool
) -> SegmentMapping:
    """All that comes from one of a sender's mappings shares one here, and no other load does."""
    link = segments.link_for(ticket, link)
    origin = segment_id, ticket.rpartition(".")[0]
    mapping = segments.redeem(
        link,
        segment_id,
        ticket if end else "",
        readonly,
        _received.get(origin) if readonly else None,
        daemon_id=segments.daemon_of(ticket),
    )
    if not mapping.reusable and not mapping.segment.generation:
        _received[origin] = mapping
    return mapping


def _rebuild_storage(mapping: SegmentMapping, *place: Any) -> torch.UntypedStorage:
    return mapping.storage(*place)


def _rebuild_tensor(
    storage: torch.UntypedStorage,
    view: tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int],
    conjugated: bool,
    negated: bool,
    *flags: bool,
) -> torch.Tensor:
    return tensors.restore(tensors.view(storage, view[3], *view[:3], conjugated, negated), *flags)


def _rebuild_array(
    mapping: SegmentMapping,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    offset: int,
    strides: tuple[int, ...],
    writeable: bool,
) -> npt.NDArray[Any]:
    array: npt.NDArray[Any] = np.ndarray(shape, dtype, mapping.whole(), offset, strides)
    array.flags.writeable = writeable
    return array
