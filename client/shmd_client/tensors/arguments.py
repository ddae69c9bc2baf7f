"""Checks the dtypes and devices that callers pass for a tensor."""

import contextlib
import functools
import re
import reprlib
from typing import Any

import numpy as np
import torch

from shmd_client.memory import arguments
from shmd_client.memory.cuda import devices
from shmd_protos.errors import DeviceUnavailable, InvalidRequest
from shmd_protos.v1 import shmd_pb2 as pb

# Quantised types need a scale, and the narrow integers have no layout in memory.
_UNSUPPORTED = re.compile(r"q.*|u?int[1-7]")


def tensor_spec(shape: object, dtype: object, device: object) -> pb.Spec:
    if (element := find_dtype(dtype)) is None:
        raise InvalidRequest(
            "a dtype is a torch dtype with whole bytes and no quantisation, a NumPy dtype that "
            f'torch has, or a name such as "bfloat16", not {reprlib.repr(dtype)}'
        )
    spec = arguments.spec_of(shape, dtype_name(element), element.itemsize)
    spec.pool = pool_of(device)
    return spec


def find_dtype(dtype: Any) -> torch.dtype | None:
    found: object = dtype
    if isinstance(dtype, str):
        found = vars(torch).get(dtype.removeprefix("torch."))
    elif isinstance(dtype, (np.dtype, type)):
        with contextlib.suppress(TypeError, ValueError):
            described = np.dtype(dtype)
            found = vars(torch).get(described.name) if described.isnative else None
    if isinstance(found, torch.dtype) and not _UNSUPPORTED.fullmatch(dtype_name(found)):
        return found
    return None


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
