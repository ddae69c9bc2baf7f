"""GPU memory: virtual-memory allocations, exported as descriptors. None of it needs a context."""

import contextlib
import functools
import importlib
import json
import logging
import mmap
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from shmd.daemon.backends.cpu import sealed_memfd
from shmd_protos.errors import DeviceUnavailable, OutOfMemory
from shmd_system.cuda_driver import Driver, Gpu

log = logging.getLogger(__name__)

_FEATURES = {
    "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": "virtual memory management",
    "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED": "exporting memory as a descriptor",
}
_REDISCOVER = (
    "import sys; sys.path[:] = filter(None, sys.path); import shmd.daemon.backends.cuda as c; "
    "import json; found, problems = c.discover(); print(json.dumps(None if found else problems))"
)
_REDISCOVER_SECONDS = 120.0


class Problems(NamedTuple):
    # Why each GPU has no pool. The key is empty for what concerns them all.
    by_pool: dict[str, str]
    # The name of the driver's error, if CUDA did not start.
    status: str = ""


class CudaBackend:
    """Whatever calls the driver may be slow, so only `create` belongs on the event loop."""

    default_share = 0.9

    def __init__(self, driver: Driver, gpu: Gpu) -> None:
        self.name, self.device = gpu.pool, gpu.device
        self._driver, self._gpu = driver, gpu
        for feature, words in _FEATURES.items():
            if not self._has(feature):
                raise DeviceUnavailable(f"it does not support {words}")
        self.granularity = self._granularity(rdma=False)
        # Network cards can register only memory that was made for it.
        self._rdma = False
        with contextlib.suppress(DeviceUnavailable):
            if self._has("GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED"):
                self.granularity = max(self.granularity, self._granularity(rdma=True))
                self._rdma = True
        self.total: int = driver.call("cuDeviceTotalMem", gpu.handle)

    def create(self, size: int) -> tuple[int, ...]:
        """Only the page whose mappings are the leases. `export` gives the second descriptor."""
        return (sealed_memfd("shmd", mmap.PAGESIZE),)

    def export(self, size: int) -> int:
        """A descriptor that is the only reference to `size` new bytes."""
        try:
            return self._export(size, self._rdma)
        except DeviceUnavailable as error:
            if not self._rdma:
                raise
            descriptor = self._export(size, rdma=False)
            self._rdma = False
            log.warning("%s gives only memory that RDMA cannot use: %s", self.name, error)
            return descriptor

    def _export(self, size: int, rdma: bool) -> int:
        driver = self._driver
        handle = driver.call("cuMemCreate", size, self._properties(rdma), 0)
        try:
            exported = driver.call(
                "cuMemExportToShareableHandle", handle, driver.descriptor_type, 0
            )
        finally:
            # At once: a handle would end with this server, and the descriptor outlives it.
            driver.call("cuMemRelease", handle)
        os.set_inheritable(int(exported), False)
        return int(exported)

    def _has(self, feature: str) -> bool:
        attribute = getattr(self._driver.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{feature}")
        return bool(self._driver.call("cuDeviceGetAttribute", attribute, self._gpu.handle))

    def _granularity(self, rdma: bool) -> int:
        least = self._driver.api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        size = self._driver.call("cuMemGetAllocationGranularity", self._properties(rdma), least)
        return int(size)

    def _properties(self, rdma: bool) -> Any:
        properties = self._driver.api.CUmemAllocationProp()
        properties.type = self._driver.api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = self._driver.descriptor_type
        properties.allocFlags.gpuDirectRDMACapable = int(rdma)
        self._driver.locate(properties.location, self._gpu)
        return properties


def cannot_use(pool: str, device: str, error: Exception) -> str:
    return f"the daemon cannot use {pool} ({device}): {error}"


def discover() -> tuple[list[CudaBackend], Problems]:
    """A backend for each GPU that has the features, and why each of the others has none."""
    try:
        driver = Driver("the daemon")
    except (DeviceUnavailable, OutOfMemory) as error:
        return [], Problems({"": str(error)}, getattr(error, "status", ""))
    backends, problems = [], Problems({})
    for gpu in driver.gpus:
        try:
            backends.append(CudaBackend(driver, gpu))
        except (DeviceUnavailable, OutOfMemory) as error:
            problems.by_pool[gpu.pool] = cannot_use(gpu.pool, gpu.device, error)
    return backends, problems


def rediscover() -> Problems | None:
    """Why a new process finds no GPU to use, or None if it finds one."""
    command = [sys.executable, "-c", _REDISCOVER]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_REDISCOVER_SECONDS, check=True)
        problems = json.loads(done.stdout.rstrip().rpartition(b"\n")[2])
    except (OSError, subprocess.SubprocessError, ValueError) as error:
        raise DeviceUnavailable(str(error)) from error
    return Problems(*problems) if problems else None


@dataclass
class Usage:
    """The memory in use on a whole GPU, and who has a context. None where NVML does not tell."""

    used: int | None = None
    free: int | None = None
    # Each process's pid and memory. Pids may repeat, as 0 for those of other PID namespaces.
    contexts: list[tuple[int, int | None]] | None = None


def measure(pools: Iterable[str]) -> dict[str, Usage]:
    """May block for as long as the driver is busy."""
    nvml = _nvml()
    return {pool: _measure(nvml, pool) for pool in pools} if nvml else {}


def _measure(nvml: Any, pool: str) -> Usage:
    usage = Usage()
    with contextlib.suppress(nvml.NVMLError):
        handle = nvml.nvmlDeviceGetHandleByUUID(pool)
        with contextlib.suppress(nvml.NVMLError):
            # The first version counts what the driver reserves as used; nvidia-smi does not.
            memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
            usage.used, usage.free = memory.used, memory.free
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        usage.contexts = [(process.pid, process.usedGpuMemory) for process in processes]
    return usage


@functools.cache
def _nvml() -> Any:
    try:
        nvml = importlib.import_module("pynvml")
        nvml.nvmlInit()
    except Exception as error:  # its errors have no base class until it is imported
        log.warning("no figures for whole GPUs, since NVML does not start: %s", error)
        return None
    return nvml
