"""Gives the dataset to workers that are not forked, with one copy of its tensors among them."""

from dataclasses import dataclass, field
from multiprocessing.context import get_spawning_popen
from typing import Any

from shmd_client.loader.packing import LoaderPacker, Loky, assemble
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.pickling import placing, shipment, spans
from shmd_client.pickling.by_value import Call


@dataclass
class Wrapped:
    """A forked worker inherits the value. Only for any other is it pickled, and so copied.

    torch would move every tensor to /dev/shm. Here workers map one copy of them copy-on-write, as
    after fork.
    """

    value: Any
    # It goes along, and its own ticket is tied to it like the rest.
    carrier: SegmentMapping
    loky: Loky = None
    # What has been copied for the loader's other workers, by the id of the original storage. The
    # span keeps that storage, so no other takes its id.
    copies: dict[int, spans.Span] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        packer, popen = LoaderPacker(self.carrier, self.loky), get_spawning_popen()
        if popen and not self.loky and not type(popen).__module__.startswith("multiprocessing."):
            # This context may have a pickler of its own.
            ticket = packer.shipment.lend(self.carrier)
            return Wrapped, (self.value, Call(shipment.receive, (ticket,)))
        packer.keeps_dev_shm = True
        found = packer.pack(Call(Wrapped, (self.value, self.carrier, self.loky))).spans
        new = [span for span in found if id(span.owner) not in self.copies]
        if regions := spans.regions_of(new, packer.family):
            mapping = placing.to_new_segment(self.carrier.link, "dataset", regions, readonly=True)
            for span in filter(None, new):
                span.mapping, self.copies[id(span.owner)] = mapping, span
        found[:] = (self.copies.get(id(span.owner), span) for span in found)
        return assemble, (packer.describe(), bytearray())
