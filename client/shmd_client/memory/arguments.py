"""Checks what callers pass, and says what is allowed."""

import contextlib
import math
import numbers
import operator
import re
import reprlib
from collections.abc import Mapping, Set
from typing import Any

from shmd_client.memory.cpu import numpy_dtype
from shmd_client.memory.mapping import tensor_glue
from shmd_protos.errors import InvalidRequest, Mismatch
from shmd_protos.v1 import shmd_pb2 as pb

_MAX_BYTES = 2**63 - 1
_MAX_DIMENSIONS = 64
_ONLY_TORCH_HAS = re.compile(r"bfloat16|complex32|float[48]_\w+|bits\w+")


def spec_of(shape: object, dtype: str, itemsize: int) -> pb.Spec:
    """A tensor's or an array's, which are one kind."""
    sizes = parse_shape(shape)
    # Strides must fit too, and a dimension of 0 does not shrink those.
    if math.prod(size or 1 for size in sizes) * itemsize > _MAX_BYTES:
        raise InvalidRequest(f"shape {reprlib.repr(sizes)} of {dtype} overflows 2**63 bytes")
    nbytes = math.prod(sizes) * itemsize
    return pb.Spec(kind="tensor", shape=sizes, dtype=dtype, pool="cpu", nbytes=nbytes)


def array_spec(shape: object, dtype: Any) -> pb.Spec:
    given = dtype
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        given = str(dtype).removeprefix("torch.")
    if (element := numpy_dtype(given)) is not None:
        # By name where that says it all, since torch gives its dtypes the same names.
        for text in (element.name, element.str):
            if (named := numpy_dtype(text)) is not None and named == element:
                return spec_of(shape, text, element.itemsize)
    elif isinstance(given, str) and _ONLY_TORCH_HAS.fullmatch(given):
        raise Mismatch(f"NumPy has no {given}. Use acquire, which gives a torch tensor.")
    raise InvalidRequest(
        'a dtype is a NumPy dtype of fixed size, with no objects or fields, such as "float32", '
        f"not {reprlib.repr(dtype)}. `load` and `share` take structured arrays."
    )


def parse_shape(shape: Any) -> tuple[int, ...]:
    try:
        sequence = hasattr(shape, "__len__") and getattr(shape, "ndim", 1) > 0
        given = shape if sequence else (shape,)
        if not isinstance(shape, (str, bytes, Set, Mapping)) and len(given) <= _MAX_DIMENSIONS:
            sizes = tuple(map(operator.index, given))
            if min(sizes, default=0) >= 0 and not any(isinstance(size, bool) for size in given):
                return sizes
    except (TypeError, OverflowError):
        pass
    raise InvalidRequest(
        f"a shape is an int or a sequence of up to {_MAX_DIMENSIONS} ints, none negative, not "
        f"{reprlib.repr(shape)}"
    )


def pool_of(device: object) -> str:
    """Naming a GPU initialises CUDA."""
    if isinstance(device, str) and device == "cpu":
        return "cpu"
    from shmd_client.memory.cuda import devices

    return devices.pool_of(device)


def tensor_spec(shape: object, dtype: object, device: object) -> pb.Spec:
    tensors = tensor_glue()
    if (element := tensors.find_dtype(dtype)) is None:
        raise InvalidRequest(
            "a dtype is a torch dtype with whole bytes and no quantisation, a NumPy dtype that "
            f'torch has, or a name such as "bfloat16", not {reprlib.repr(dtype)}'
        )
    spec = spec_of(shape, tensors.dtype_name(element), element.itemsize)
    spec.pool = pool_of(device)
    return spec


def parse_count(value: Any, what: str, least: int, most: int) -> int:
    if type(value) is int and least <= value <= most:  # the rest would be much of a poll's time
        return value
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and least <= (count := operator.index(value)) <= most:
            return count
    raise InvalidRequest(f"{what} is an int from {least} to {most:,}, not {reprlib.repr(value)}")


def parse_keep(keep: object) -> float:
    if keep is None:
        return 0.0
    if isinstance(keep, str) and keep == "forever":
        return math.inf
    return _seconds(keep, 'keep is None, "forever", or seconds')


def parse_timeout(timeout: object) -> float:
    if type(timeout) is int and not timeout:  # a poll
        return 0.0
    return _seconds(timeout, "a timeout is math.inf, or seconds")


def _seconds(value: object, allowed: str) -> float:
    if isinstance(value, (int, float, numbers.Real)) and type(value) is not bool and not value < 0:
        seconds = float(value) if value < _MAX_BYTES else math.inf
        if value == value:  # not NaN
            return seconds
    raise InvalidRequest(f"{allowed} from 0 up, not {reprlib.repr(value)}")
