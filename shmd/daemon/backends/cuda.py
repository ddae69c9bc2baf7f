"""GPU memory: virtual-memory allocations, exported as descriptors. None of it needs a context."""

import mmap
import os
import subprocess
import sys

from shmd.daemon.backends.cpu import sealed_memfd
from shmd_protos.cuda import Driver, Gpu
from shmd_protos.errors import DeviceUnavailable, OutOfMemory

_FEATURES = {
    "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": "virtual memory management",
    "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED": "exporting memory as a descriptor",
}
_REDISCOVER = (
    "import sys; sys.path[:] = filter(None, sys.path); import shmd.daemon.backends.cuda as c; "
    "found, problems = c.discover(); print(*problems, sep='\\n'); sys.exit(not found)"
)
_REDISCOVER_SECONDS = 120.0


class CudaBackend:
    """Whatever calls the driver may be slow, so only `create` belongs on the event loop."""

    default_share = 0.9

    def __init__(self, driver: Driver, gpu: Gpu) -> None:
        self.name, self.device = gpu.pool, gpu.device
        self._driver = driver
        api = driver.api
        for feature, words in _FEATURES.items():
            attribute = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{feature}")
            if not driver.call("cuDeviceGetAttribute", attribute, gpu.handle):
                raise DeviceUnavailable(f"it does not support {words}")
        self._properties = api.CUmemAllocationProp()
        self._properties.type = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.requestedHandleTypes = driver.descriptor_type
        driver.locate(self._properties.location, gpu)
        minimum = api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.granularity: int = driver.call(
            "cuMemGetAllocationGranularity", self._properties, minimum
        )
        self.total: int = driver.call("cuDeviceTotalMem", gpu.handle)

    def create(self, size: int) -> tuple[int, ...]:
        """Only the page whose mappings are the leases. `export` gives the second descriptor."""
        return (sealed_memfd("shmd", mmap.PAGESIZE),)

    def export(self, size: int) -> int:
        """A descriptor that is the only reference to `size` new bytes."""
        driver = self._driver
        handle = driver.call("cuMemCreate", size, self._properties, 0)
        try:
            exported = driver.call(
                "cuMemExportToShareableHandle", handle, driver.descriptor_type, 0
            )
        finally:
            # At once: a handle would end with this server, and the descriptor outlives it.
            driver.call("cuMemRelease", handle)
        os.set_inheritable(int(exported), False)
        return int(exported)


def cannot_use(pool: str, device: str, error: Exception) -> str:
    return f"the daemon cannot use {pool} ({device}): {error}"


def discover() -> tuple[list[CudaBackend], list[str]]:
    """A backend for each GPU that has the features, and why each of the others has none."""
    try:
        driver = Driver("the daemon")
    except (DeviceUnavailable, OutOfMemory) as error:
        return [], [str(error)]
    backends, problems = [], []
    for gpu in driver.gpus:
        try:
            backends.append(CudaBackend(driver, gpu))
        except (DeviceUnavailable, OutOfMemory) as error:
            problems.append(cannot_use(gpu.pool, gpu.device, error))
    return backends, problems


def rediscover() -> list[str]:
    """Why a new process finds no GPU to use, or nothing if it finds one."""
    command = [sys.executable, "-c", _REDISCOVER]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_REDISCOVER_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = getattr(error, "strerror", "the driver does not answer")
        raise DeviceUnavailable(reason) from error
    problems = done.stdout.decode(errors="replace").splitlines()
    if done.returncode and not problems:
        raise DeviceUnavailable(f"exit status {done.returncode}")
    return problems if done.returncode else []
