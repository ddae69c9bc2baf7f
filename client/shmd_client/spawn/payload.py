"""What passes between `spawn` and its ranks: code by value, shared memory by reference."""

import linecache
import os
import types
from typing import Any

import torch

from shmd_client.connection.link import Link
from shmd_client.memory import segments
from shmd_client.memory.mapping import Mapping
from shmd_client.pickling.code import CodeByValue
from shmd_client.pickling.reducers import REGISTERED, ByReference, carried_by
from shmd_protos.v1 import shmd_pb2 as pb

# One for each daemon that a payload refers to. Its tickets end when the sender lets go of these.
Carriers = dict[Link, Mapping]


class Payload(ByReference):
    def __init__(self, carriers: Carriers) -> None:
        self._carriers = carriers
        self.code = CodeByValue(everything=True)
        # The text of code that has no file, for the receiver's tracebacks.
        self.sources: dict[str, list[str]] = {}

    def ordinary_storage(self, storage: torch.UntypedStorage) -> Any:
        if storage.device.type == "cpu" and storage.is_shared():  # after share_memory_()
            return REGISTERED[torch.UntypedStorage](storage)
        return super().ordinary_storage(storage)

    def other(self, obj: Any) -> Any:
        if isinstance(obj, Mapping):
            if obj.link not in self._carriers:
                spec = pb.Spec(kind="spawn", pool="cpu", nbytes=0)
                self._carriers[obj.link] = segments.allocate(obj.link, spec)
            with carried_by(self._carriers[obj.link]):
                return super().other(obj)
        if isinstance(obj, types.CodeType) and not os.path.exists(obj.co_filename):
            self.sources[obj.co_filename] = linecache.getlines(obj.co_filename)
        return super().other(obj)
