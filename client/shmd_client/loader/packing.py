"""What a loader's two kinds of message share: a batch or task, and the dataset."""

import functools
import io
import pickle
import sys
import types
from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import Any

import torch

from shmd_client.memory.mapping import PrivateMemory, SegmentMapping
from shmd_client.pickling import shipment
from shmd_client.pickling.by_value import CodeByValue
from shmd_client.pickling.pack import Packer
from shmd_client.pickling.references import REGISTERED, Sender
from shmd_client.pickling.shipment import Shipment, Ticket
from shmd_client.pickling.slots import Copies, Views
from shmd_client.pickling.spans import Row
from shmd_client.pickling.tensors import involves_a_segment

# loky's `get_loky_pickler`, or None for multiprocessing's way of pickling.
Loky = Callable[[], Any] | None
# The pickle, and for each span a ticket for its segment, or None for the message, and its row.
Description = tuple[bytes, list[tuple[Ticket | None, Row]]]


def loky_of(context: BaseContext) -> Loky:
    """A context has no attribute that gives its pickler. Of those with their own, loky is known."""
    for kind in type(context).__mro__:
        package = kind.__module__.rpartition(".")[0]
        if package in ("loky.backend", "joblib.externals.loky.backend"):
            return sys.modules[f"{package}.reduction"].get_loky_pickler  # type: ignore[no-any-return]
    return None


class LoaderPacker(Sender):
    """Pickles as the context that starts the workers would, but makes spans of ordinary tensors."""

    # Two storages over one NumPy array must arrive as separate copies, as with torch's loader.
    family = staticmethod(lambda span: id(span.owner))

    def __init__(self, carrier: SegmentMapping, loky: Loky) -> None:
        super().__init__(Shipment(carrier))
        self._lokys: dict[type, Any] = {}
        if loky:
            pickler = loky()
            # A pickler that the program chose, such as dill, has a table of what else it takes.
            chosen = getattr(pickler, "dispatch", {}).keys() - {type, types.FunctionType}
            self._lokys = dict.fromkeys(chosen, functools.partial(_whole, pickler))
            self._lokys |= pickler(io.BytesIO()).dispatch_table
            self.code = CodeByValue(everything=True)  # its workers do not run the main module

    def registered(self, kind: type) -> Callable[[Any], Any] | None:
        return self._lokys.get(kind) or super().registered(kind)

    def tensor(self, tensor: torch.Tensor) -> Any:
        # torch has CUDA's own sharing.
        if tensor.is_cuda and not involves_a_segment(tensor, self.is_shared):
            return REGISTERED[torch.Tensor](tensor)
        return super().tensor(tensor)

    def ordinary_storage(self, storage: torch.UntypedStorage) -> Any:
        on_cpu = storage.device.type == "cpu"
        return Packer.storage(self, storage) if on_cpu else super().ordinary_storage(storage)

    def describe(self) -> Description:
        """For what this has packed, once its regions have been put in their places."""
        found = self.packed.spans
        tickets = {m: self.shipment.lend(m) for m in {span.mapping for span in found} if m}
        return self.packed.structure(), [(tickets.get(span.mapping), span.row) for span in found]


def _whole(pickler: Any, obj: object) -> tuple[Any, ...]:
    pickler(file := io.BytesIO()).dump(obj)
    return pickle.loads, (file.getvalue(),)


def assemble(description: Description, message: bytearray) -> Any:
    structure, table = description
    # What is in the message is copied, so that it is aligned and does not keep the rest.
    sources = {
        ticket: Views(shipment.receive(ticket)) if ticket else Copies(PrivateMemory(message))
        for ticket in dict(table)
    }
    return pickle.loads(structure, buffers=[sources[ticket].slot(row) for ticket, row in table])
