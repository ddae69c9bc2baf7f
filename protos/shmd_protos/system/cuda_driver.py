"""NVIDIA's driver, as far as the daemon and its clients must see it alike: which GPU is which."""

import ctypes
import os
import uuid
from dataclasses import dataclass, field
from typing import Any

from shmd_protos.errors import DeviceUnavailable, OutOfMemory, ShmdError, with_fields

NO_DEVICE, NOT_READY = "CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_SYSTEM_NOT_READY"
_HINTS = {
    NOT_READY: (
        " On a node with NVSwitches, CUDA waits for the fabric manager: see"
        " `systemctl status nvidia-fabricmanager`."
    ),
    "CUDA_ERROR_NOT_INITIALIZED": (
        " CUDA does not survive fork: if a parent used it, start processes with spawn."
    ),
    "CUDA_ERROR_STUB_LIBRARY": " The libcuda.so.1 on the library path is the toolkit's stub.",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": " libcuda.so.1 and the kernel module differ in version.",
}


@dataclass(frozen=True)
class Gpu:
    # As this process numbers it.
    ordinal: int
    # Its UUID as nvidia-smi writes it, which is the same in every process.
    pool: str
    handle: Any = field(compare=False)

    @property
    def device(self) -> str:
        return f"cuda:{self.ordinal}"


class Driver:
    """Making one initialises CUDA, which can take seconds, but creates no context.

    `side` says in errors who lacks what: "the daemon" or "this process".
    """

    def __init__(self, side: str) -> None:
        self.side = side
        # First, so that a node with no driver does not pay for importing the bindings.
        load_library(side)
        try:
            from cuda.bindings import driver  # type: ignore[import-untyped]
        except ImportError as error:
            raise DeviceUnavailable(f"{side} cannot import cuda-bindings ({error})") from None
        self.api: Any = driver
        self.call("cuInit", 0)
        self.gpus = [self._identify(ordinal) for ordinal in range(self.call("cuDeviceGetCount"))]

    def call(self, function: str, *arguments: object) -> Any:
        """Returns what the function writes to its output parameters: one value, or a list.

        An error that the driver returned has its name as `status`.
        """
        try:
            status, *results = getattr(self.api, function)(*arguments)
        except RuntimeError as error:
            raise DeviceUnavailable(f"{self.side} has a driver that is too old: {error}") from None
        if not int(status):
            return results[0] if len(results) == 1 else results
        message = f"{function} failed in {self.side} with {status.name}."
        if status.name == NO_DEVICE:
            message = f"{self.side} sees no GPU{visibility()}"
        raise error_for(status.name, message + _HINTS.get(status.name, ""))

    def has_feature(self, gpu: Gpu, name: str) -> bool:
        """By the name of a device attribute. Raises if the driver is too old to know it."""
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return bool(self.call("cuDeviceGetAttribute", attribute, gpu.handle))

    @property
    def descriptor_type(self) -> Any:
        return self.api.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

    def locate(self, location: Any, gpu: Gpu) -> None:
        """Fill in a CUmemLocation."""
        location.type = self.api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = gpu.ordinal

    def _identify(self, ordinal: int) -> Gpu:
        handle = self.call("cuDeviceGet", ordinal)
        # Before CUDA 13 the plain name gives a MIG instance the UUID of its whole GPU.
        suffix = "_v2" if hasattr(self.api, "cuDeviceGetUuid_v2") else ""
        identity = uuid.UUID(bytes=bytes(self.call(f"cuDeviceGetUuid{suffix}", handle).bytes))
        model = self.call("cuDeviceGetName", 256, handle).partition(b"\0")[0]
        return Gpu(ordinal, f"{'MIG' if b' MIG ' in model else 'GPU'}-{identity}", handle)


def load_library(side: str) -> None:
    """Raises if there is no driver. It opens no GPU."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DeviceUnavailable(f"{side} finds no NVIDIA driver ({error})") from None


def error_for(status: str, message: str) -> ShmdError:
    """`status` is the name of the driver's error."""
    kind = OutOfMemory if status == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceUnavailable
    return with_fields(kind(message), status=status)


def visibility() -> str:
    """For the end of a sentence about which GPUs this process sees."""
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if value is None else f" (CUDA_VISIBLE_DEVICES={value!r})"
