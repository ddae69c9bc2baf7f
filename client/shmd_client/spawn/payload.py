"""What passes between `spawn` and its ranks: code by value, shared memory by reference."""

import linecache
import marshal
import os
import types
from collections import ChainMap
from collections.abc import Sequence
from typing import IO, Any

import cloudpickle
import torch

from shmd_client.connection.link import Link
from shmd_client.memory import segments
from shmd_client.memory.mapping import Mapping
from shmd_client.pickling import storages
from shmd_client.pickling.reducers import carried_by
from shmd_protos.v1 import shmd_pb2 as pb

# One for each daemon that a payload refers to. Its tickets end when the sender lets go of these.
Carriers = dict[Link, Mapping]


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """`known` are classes that the receiver has already, and will supply as slots."""

    def __init__(self, file: IO[bytes], carriers: Carriers, known: Sequence[type] = ()) -> None:
        self.dispatch_table = ChainMap(
            cloudpickle.Pickler.dispatch_table.maps[0], storages.reducers_with(storages.by_value)
        )
        super().__init__(file)
        self._carriers = carriers
        self._known = {id(kind): index for index, kind in enumerate(known)}
        # The classes that went by value. Sent back by value, cloudpickle would overwrite their
        # methods with copies that no longer see the notebook's globals.
        self.classes: list[type] = []
        # The text of code that has no file, for the receiver's tracebacks.
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            with carried_by(self._carrier(value.link)):
                return storages.registered(type(value))(value)
        if id(value) in self._known:
            return storages.slot, (self._known[id(value)],)
        if isinstance(value, torch.Tensor):
            return storages.reduce_subclass(value, self.dispatch_table)
        if isinstance(value, types.CodeType):
            # cloudpickle drops the file's name, and tracebacks would show no lines.
            self._note_source(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.classes.append(value)
        return reduced

    def _carrier(self, link: Link) -> Mapping:
        if link not in self._carriers:
            spec = pb.Spec(kind="spawn", pool="cpu", nbytes=0)
            self._carriers[link] = segments.allocate(link, spec)
        return self._carriers[link]

    def _note_source(self, filename: str) -> None:
        if filename not in self.sources and not os.path.exists(filename):
            self.sources[filename] = linecache.getlines(filename)
