"""The daemon's calls to the NVIDIA driver, which run in child processes of the server.

A process that has started the driver keeps its GPUs open until it ends, and an open GPU cannot be
reset or change its MIG mode. A start that has failed may also fail for the life of its process.

The child's standard input is a socket, on which each packet is a JSON object. None of this needs a
CUDA context.
"""

import contextlib
import json
import os
import socket
from typing import Any

from shmd_protos.errors import DeviceUnavailable, OutOfMemory
from shmd_protos.system.cuda_driver import Driver, Gpu

PACKET_BYTES = 1 << 16

_FEATURES = {
    "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": "virtual memory management",
    "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED": "exporting memory as a descriptor",
}


class Allocator:
    """Makes virtual-memory allocations on one GPU, and exports them as descriptors."""

    def __init__(self, driver: Driver, gpu: Gpu) -> None:
        self._driver, self._gpu = driver, gpu

    def describe(self) -> dict[str, Any]:
        """Raises if the GPU lacks a feature that shmd needs."""
        for feature, words in _FEATURES.items():
            if not self._driver.has_feature(self._gpu, feature):
                raise DeviceUnavailable(f"it does not support {words}")
        granularity, rdma = self._granularity(rdma=False), False
        # Network cards can register only memory that was made for it.
        with contextlib.suppress(DeviceUnavailable):
            if self._driver.has_feature(self._gpu, "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED"):
                granularity, rdma = max(granularity, self._granularity(rdma=True)), True
        total = self._driver.call("cuDeviceTotalMem", self._gpu.handle)
        return {"granularity": granularity, "rdma": rdma, "total": total}

    def export(self, size: int, rdma: bool) -> int:
        """A descriptor that is the only reference to `size` new bytes."""
        driver = self._driver
        handle = driver.call("cuMemCreate", size, self._properties(rdma), 0)
        try:
            kind = driver.descriptor_type
            return int(driver.call("cuMemExportToShareableHandle", handle, kind, 0))
        finally:
            # At once: a handle would end with this process, and the descriptor outlives it.
            driver.call("cuMemRelease", handle)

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


def main() -> None:
    """Answers requests until the server closes the socket or dies."""
    driver = None
    with socket.socket(fileno=0) as server, contextlib.suppress(ConnectionError):
        while packet := server.recv(PACKET_BYTES):
            request, reply, descriptors = json.loads(packet), dict[str, Any](), []
            try:
                driver = driver or Driver("the daemon")
                if request["call"] == "describe":
                    reply["gpus"] = [_describe(driver, gpu) for gpu in driver.gpus]
                else:
                    allocator = Allocator(driver, driver.gpus[0])
                    descriptors.append(allocator.export(request["size"], request["rdma"]))
            except (DeviceUnavailable, OutOfMemory) as error:
                reply.update(error=str(error), status=getattr(error, "status", ""))
            socket.send_fds(server, [json.dumps(reply).encode()], descriptors)
            for descriptor in descriptors:
                os.close(descriptor)


def _describe(driver: Driver, gpu: Gpu) -> dict[str, Any]:
    names = {"name": gpu.pool, "device": gpu.device}
    try:
        return names | Allocator(driver, gpu).describe()
    except (DeviceUnavailable, OutOfMemory) as error:
        return names | {"error": str(error)}
