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


def export(driver: Driver, size: int, rdma: bool) -> int:
    """A descriptor that is the only reference to `size` new bytes of the first GPU."""
    handle = driver.call("cuMemCreate", size, _properties(driver, driver.gpus[0], rdma), 0)
    try:
        return int(driver.call("cuMemExportToShareableHandle", handle, driver.descriptor_type, 0))
    finally:
        # At once: a handle would end with this process, and the descriptor outlives it.
        driver.call("cuMemRelease", handle)


def _describe(driver: Driver, gpu: Gpu) -> dict[str, Any]:
    """The fields of its backend, or an error if it lacks a feature that shmd needs."""
    names = {"name": gpu.pool, "device": gpu.device}
    try:
        for feature, words in _FEATURES.items():
            if not driver.has_feature(gpu, feature):
                raise DeviceUnavailable(f"it does not support {words}")
        granularity, rdma = _granularity(driver, gpu, rdma=False), False
        # Network cards can register only memory that was made for it.
        with contextlib.suppress(DeviceUnavailable):
            if driver.has_feature(gpu, "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED"):
                granularity, rdma = max(granularity, _granularity(driver, gpu, rdma=True)), True
        total = driver.call("cuDeviceTotalMem", gpu.handle)
    except (DeviceUnavailable, OutOfMemory) as error:
        return names | {"error": str(error)}
    return names | {"granularity": granularity, "rdma": rdma, "total": total}


def _granularity(driver: Driver, gpu: Gpu, rdma: bool) -> int:
    least = driver.api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return int(driver.call("cuMemGetAllocationGranularity", _properties(driver, gpu, rdma), least))


def _properties(driver: Driver, gpu: Gpu, rdma: bool) -> Any:
    properties = driver.api.CUmemAllocationProp()
    properties.type = driver.api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = driver.descriptor_type
    properties.allocFlags.gpuDirectRDMACapable = int(rdma)
    driver.locate(properties.location, gpu)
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
                    descriptors.append(export(driver, request["size"], request["rdma"]))
            except (DeviceUnavailable, OutOfMemory) as error:
                reply.update(error=str(error), status=getattr(error, "status", ""))
            socket.send_fds(server, [json.dumps(reply).encode()], descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
