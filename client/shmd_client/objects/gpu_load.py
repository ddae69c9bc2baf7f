"""What `load` does differently for a GPU."""

import contextlib
import functools
import pickle
from typing import Any

import torch

from shmd_client.link.link import Link
from shmd_client.memory.cuda import devices
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.memory.reservations import reserve
from shmd_client.objects import building, garbage
from shmd_client.pickling import values
from shmd_client.pickling.by_value import Call
from shmd_client.pickling.pack import Packer
from shmd_client.pickling.placing import Arrangement
from shmd_client.pickling.tensors import rewrite
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import OutOfMemory
from shmd_protos.v1 import shmd_pb2 as pb


class ToGpu(Packer):
    """All of an object's arrays go to a GPU, but for those that torch needs on the CPU."""

    def reduce(self, obj: Any) -> Any:
        if _only_works_on_cpu(obj):
            return pickle.loads, (values.RecordEncoder().encode(obj, ""),)
        if isinstance(obj, torch.nn.utils.rnn.PackedSequence):
            return type(obj), (obj.data, _on_cpu(obj.batch_sizes), *obj[2:])
        reduced = super().reduce(obj)
        nested = isinstance(obj, torch.Tensor) and obj.is_nested
        return rewrite(reduced, _with_shapes_on_cpu) if nested else reduced


def _on_cpu(tensor: torch.Tensor) -> Call:
    return Call(torch.Tensor.cpu, (tensor,))


def _with_shapes_on_cpu(rebuild: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    strided = rebuild is torch_private.rebuild_nested
    return rebuild, (args[0], *map(_on_cpu, args[1:])) if strided else args


def _only_works_on_cpu(obj: object) -> bool:
    """Objects that hand their state to C++, which reads it without asking where it is."""
    if isinstance(obj, torch.nn.Module) and next(obj.parameters(), None) is None:
        # A quantised layer, which unpacks its weights for pickling and packs them again.
        return any(isinstance(value, torch.ScriptObject) for value in vars(obj).values())
    return isinstance(obj, (torch.Generator, torch.ScriptObject))


def allocate(link: Link, like: pb.Spec, original: Arrangement, what: str) -> SegmentMapping:
    """A GPU that has no room for the shared copy beside the original gets rid of that first."""
    allocate = functools.partial(building.allocate, link, like, original.size, what)
    garbage.free()  # which may be on that GPU, wherever the result is
    if (gpu := devices.local_name(like.pool)) not in original.sources:
        return allocate()
    # Asking the daemon regardless could evict segments for the sake of a moment.
    if torch.cuda.mem_get_info(gpu)[0] >= original.size:
        with contextlib.suppress(OutOfMemory):
            return allocate()
    purpose = f"{what}, which must pass through host memory as {gpu} has no room for it twice,"
    before = torch.cuda.memory_allocated(gpu)
    with reserve(link, original.size, original.size, purpose):
        original.move_to_host()
    garbage.free()
    try:
        return allocate()
    except OutOfMemory as error:
        if before - torch.cuda.memory_allocated(gpu) > original.size // 2:
            raise
        raise OutOfMemory(
            f"{error} What `build` returned is still on {gpu} too, because something else refers "
            "to it. Make the object inside `build`, and keep no other reference."
        ) from None
