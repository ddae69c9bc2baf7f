"""Checks what callers pass, and says what is allowed."""

import functools
import math
import numbers
import operator
import re
import reprlib
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch

from shmd_client.memory.cuda import devices
from shmd_protos.errors import DeviceUnavailable, InvalidRequest
from shmd_protos.v1 import shmd_pb2 as pb

_MAX_BYTES = 2**63 - 1
_MAX_DIMENSIONS = 64
# Quantised types need a scale, and the narrow integers have no layout in memory.
_UNSUPPORTED = re.compile(r"q.*|u?int[1-7]")


def tensor_spec(shape: object, dtype: object, device: object) -> pb.Spec:
    sizes, element = parse_shape(shape), parse_dtype(dtype)
    # Strides must fit too, and a dimension of 0 does not shrink those.
    if math.prod(size or 1 for size in sizes) * element.itemsize > _MAX_BYTES:
        raise InvalidRequest(f"shape {reprlib.repr(sizes)} of {element} overflows 2**63 bytes")
    return pb.Spec(
        kind="tensor",
        shape=sizes,
        dtype=dtype_name(element),
        pool=pool_of(device),
        nbytes=math.prod(sizes) * element.itemsize,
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


def parse_dtype(dtype: Any) -> torch.dtype:
    found: object = dtype
    if isinstance(dtype, str):
        found = vars(torch).get(dtype.removeprefix("torch."))
    elif isinstance(dtype, (np.dtype, type)):
        try:
            described = np.dtype(dtype)
            found = vars(torch).get(described.name) if described.isnative else None
        except TypeError:
            found = None
    if isinstance(found, torch.dtype) and not _UNSUPPORTED.fullmatch(dtype_name(found)):
        return found
    raise InvalidRequest(
        "a dtype is a torch dtype with whole bytes and no quantisation, a NumPy dtype that torch "
        f'has, or a name such as "bfloat16", not {reprlib.repr(dtype)}'
    )


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def pool_of(device: Any) -> str:
    """Naming a GPU initialises CUDA."""
    if isinstance(device, int) and not isinstance(device, bool) and device >= 0:
        device = f"cuda:{device}"
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError, ValueError):
        raise InvalidRequest(
            f'a device is what torch takes, such as "cpu" or "cuda:0", not {reprlib.repr(device)}'
        ) from None
    if parsed.type == "cpu":
        return "cpu"
    if parsed.type != "cuda":
        raise DeviceUnavailable(f'shmd has no pool for {device}; it supports "cpu" and "cuda:N"')
    # From the text: torch keeps the index in a byte, and would take cuda:256 for cuda:0.
    index = str(device if isinstance(device, str) else parsed).partition(":")[2]
    return devices.by_ordinal(int(index) if index else None).pool


def parse_keep(keep: object) -> float:
    if keep is None:
        return 0.0
    if isinstance(keep, str) and keep == "forever":
        return math.inf
    return _seconds(keep, 'keep is None, "forever", or seconds')


def parse_timeout(timeout: object) -> float:
    return _seconds(timeout, "a timeout is math.inf, or seconds")


def _seconds(value: object, allowed: str) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and not value < 0:
        seconds = float(value) if value < _MAX_BYTES else math.inf
        if value == value:  # not NaN
            return seconds
    raise InvalidRequest(f"{allowed} from 0 up, not {reprlib.repr(value)}")
