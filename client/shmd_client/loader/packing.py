"""What a loader's two kinds of message share: a batch or task, and the dataset."""

import io
import pickle
import sys
from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import Any

import torch

from shmd_client.memory.mapping import PrivateMemory, SegmentMapping
from shmd_client.pickling import placing, shipment
from shmd_client.pickling.by_value import CodeByValue
from shmd_client.pickling.pack import Packer
from shmd_client.pickling.references import REGISTERED, Sender
from shmd_client.pickling.shipment import Shipment, Ticket
from shmd_client.pickling.slots import Copies, Views
from shmd_client.pickling.spans import Region

# loky's `get_loky_pickler`, or None for multiprocessing's way of pickling.
Loky = Callable[[], Any] | None
# For each segment, the regions in it with their offsets. None stands for the message itself.
Placement = dict[SegmentMapping | None, list[tuple[int, Region]]]
# The pickle, a ticket for each segment, and for each span its segment's number and its row.
Description = tuple[bytes, list[Ticket | None], list[tuple[int, placing.Row]]]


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
        self._lokys = loky()(io.BytesIO()).dispatch_table if loky else {}
        if loky:  # whose workers do not run the main module
            self.code = CodeByValue(everything=True)

    def registered(self, kind: type) -> Callable[[Any], Any] | None:
        return self._lokys.get(kind) or super().registered(kind)

    def tensor(self, tensor: torch.Tensor) -> Any:
        from shmd_client.pickling.tensors import involves_a_segment

        # torch has CUDA's own sharing.
        if tensor.is_cuda and not involves_a_segment(tensor, self.is_shared):
            return REGISTERED[torch.Tensor](tensor)
        return super().tensor(tensor)

    def storage(self, storage: torch.UntypedStorage) -> Any:
        ordinary = storage.device.type == "cpu" and not self.mapping_at(storage.data_ptr())
        return Packer.storage(self, storage) if ordinary else super().storage(storage)

    def describe(self, placement: Placement) -> Description:
        """For what this has packed, once its regions have been put in those places."""
        tickets = [self.shipment.lend(mapping) if mapping else None for mapping in placement]
        places = {
            span: (number, row)
            for number, placed in enumerate(placement.values())
            for span, row in placing.rows_of(placed).items()
        }
        table = [places.get(span) or (0, placing.empty_row(span)) for span in self.packed.spans]
        return self.packed.structure(), tickets, table


def assemble(description: Description, message: bytearray) -> Any:
    structure, tickets, table = description
    if not table:
        return pickle.loads(structure)
    # What is in the message is copied, so that it is aligned and does not keep the rest.
    sources = [Views(shipment.receive(t)) if t else Copies(PrivateMemory(message)) for t in tickets]
    return pickle.loads(structure, buffers=[sources[number].slot(row) for number, row in table])
