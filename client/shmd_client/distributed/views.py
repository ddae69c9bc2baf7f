"""Tensors as the native code takes them: bytes in row-major order, whatever the strides."""

import array
import itertools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, strided

from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest

_PLAIN_DISPATCH = Tensor.__torch_dispatch__

# A View's fields. A collective on one node uses these, since a named tuple is slow to make.
Fields = tuple[int, int, int, bytes | None, object]


class Foreign(Exception):
    """These arguments are for torch's dispatcher, which knows NCCL, gloo and tensor subclasses."""


class View(NamedTuple):
    """native/view.h describes the fields."""

    address: int
    start: int
    nbytes: int
    layout: bytes | None = None
    owner: object = None

    def part(self, at: int, most: int) -> "View":
        nbytes = max(0, min(most, self.nbytes - at))
        return View(self.address, self.start + at, nbytes, self.layout, self.owner)

    def split(self, sizes: Iterable[int]) -> list["View"]:
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self.part(start, end - start) for start, end in ends]


EMPTY = View(0, 0, 0)


def blank(nbytes: int) -> Tensor:
    if not nbytes:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    # glibc is poor at reusing freed blocks for torch's aligned requests, and the heap would grow.
    return torch.from_numpy(np.empty(nbytes, np.uint8))


def numbers(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def awaited(argument: Any) -> Any:
    """With the plain tensor in place of each result of a functional collective.

    Whether a rank has such a wrapper depends on what it has done with the result, so ranks that
    chose their path by it would miss each other. With no wrapper, it returns `argument` itself.
    """
    if isinstance(argument, (list, tuple)):
        items = [awaited(item) for item in argument]
        return argument if all(map(operator.is_, items, argument)) else items
    if isinstance(argument, Tensor):
        plain = type(argument).__torch_dispatch__ is _PLAIN_DISPATCH
        if not plain and isinstance(argument, torch_private.PendingTensor):
            return argument.trigger_wait()
    return argument


def view_of(tensor: Tensor, written: bool = False) -> View:
    return View(*fields_of(tensor, written))


def fields_of(tensor: Tensor, written: bool = False, dtype: torch.dtype | None = None) -> Fields:
    """Raises Foreign for a tensor that is not plain CPU memory. `dtype` is what it must have."""
    plain = type(tensor) is Tensor or type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH
    if not (plain and tensor.is_cpu and tensor.layout is strided) or tensor.is_quantized:
        raise Foreign
    if dtype is not None and tensor.dtype is not dtype:
        raise InvalidRequest(f"one call cannot mix {dtype} and {tensor.dtype}")
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidRequest(
            "a lazily conjugated or negated tensor does not hold its values: call resolve_conj() "
            "or resolve_neg() first"
        )
    address, nbytes = tensor.data_ptr(), tensor.nbytes
    # A freed storage is at 0, which leaves only the tensor's offset. No offset reaches 16 TiB.
    if address < 1 << 44 and nbytes and not tensor.untyped_storage().data_ptr():
        raise InvalidRequest(f"the storage of this {tuple(tensor.shape)} tensor has been freed")
    return address, 0, nbytes, None if tensor.is_contiguous() else _layout(tensor, written), tensor


def _layout(tensor: Tensor, written: bool) -> bytes:
    words = [tensor.itemsize]
    for size, elements in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        stride = elements * tensor.itemsize
        if size == 1:
            continue
        if written and not stride:
            raise InvalidRequest(
                f"cannot write a result into a tensor with strides {tensor.stride()}, whose "
                "elements share memory: clone() it first"
            )
        if len(words) == 1 and stride == words[0]:
            words[0] *= size
        elif len(words) > 1 and stride == words[-2] * words[-1]:
            words[-2] *= size
        else:
            words += [size, stride]
    return array.array("q", words).tobytes()
