"""GPU memory, and figures for whole GPUs. The server itself keeps no GPU open."""

import contextlib
import errno
import functools
import json
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from shmd.daemon.backends import cuda_worker
from shmd_protos.errors import DeviceUnavailable
from shmd_protos.framing import receive_packet
from shmd_protos.system import cuda_driver

log = logging.getLogger(__name__)

# The empty entry of the path is the current folder, which is no place to import from.
_WORKER = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    f"import {cuda_worker.__name__} as worker; worker.main()"
)
_DISCOVER_SECONDS = 120.0


class _Worker:
    """A process that runs `cuda_worker`. It is for one thread at a time."""

    def __init__(self, environment: dict[str, str], timeout: float | None = None) -> None:
        try:
            self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs:
                # In a session of its own, so that a Ctrl-C for the daemon does not reach it.
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _WORKER],
                    stdin=theirs.fileno(),
                    env=os.environ | environment,
                    start_new_session=True,
                )
        except OSError as error:
            message = f"the daemon cannot start a process to call the NVIDIA driver: {error}"
            raise DeviceUnavailable(message) from error
        self._socket.settimeout(timeout)

    def ask(self, **request: object) -> tuple[dict[str, Any], list[int]]:
        """The reply, and the descriptor that came with it, if any. Raises the driver's error."""
        try:
            self._socket.send(json.dumps(request).encode())
            packet, descriptors = receive_packet(self._socket, cuda_worker.PACKET_BYTES)
            if not packet:
                raise ConnectionError(f"it ended with status {self._process.wait()}")
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise DeviceUnavailable("the daemon is at its limit on open files") from error
            message = f"the daemon's process that calls the NVIDIA driver gave no answer: {error}"
            raise DeviceUnavailable(message) from error
        reply = json.loads(packet)
        if "error" in reply:
            raise cuda_driver.error_for(reply["status"], reply["error"])
        return reply, descriptors

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()


@dataclass(eq=False)
class CudaBackend:
    """One GPU. Its methods wait for the driver, so they belong on its `thread`."""

    name: str
    device: str
    total: int
    granularity: int
    rdma: bool
    # Its own, so that a GPU that hangs holds up no other.
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "gpu"))
    _worker: _Worker | None = None

    def export(self, size: int) -> int:
        """A descriptor that is the only reference to `size` new bytes. It opens the GPU."""
        with contextlib.suppress(DeviceUnavailable):
            return self._export(size, self.rdma)
        # A new process tries again, in case the last one died or its driver did not start.
        self.close()
        try:
            return self._export(size, self.rdma)
        except DeviceUnavailable as error:
            if not self.rdma:
                raise
            descriptor = self._export(size, rdma=False)
            self.rdma = False
            log.warning("%s gives only memory that RDMA cannot use: %s", self.name, error)
            return descriptor

    def close(self) -> None:
        """Lets go of the GPU until the next `export`. What was exported stays."""
        if self._worker:
            self._worker.close()
        self._worker = None

    def _export(self, size: int, rdma: bool) -> int:
        self._worker = self._worker or _Worker({"CUDA_VISIBLE_DEVICES": self.name})
        return self._worker.ask(call="export", size=size, rdma=rdma)[1][0]


def cannot_use(name: str, device: str, error: object) -> str:
    return f"the daemon cannot use {name} ({device}): {error}"


def discover() -> tuple[list[CudaBackend], dict[str, str]]:
    """A backend for each GPU that has the features, and by pool, why each other one has none.

    Raises the driver's error if CUDA does not start.
    """
    cuda_driver.load_library("the daemon")  # a node with no driver is spared the process
    with contextlib.closing(_Worker({}, _DISCOVER_SECONDS)) as worker:
        gpus = worker.ask(call="describe")[0]["gpus"]
    problems = {gpu["name"]: cannot_use(**gpu) for gpu in gpus if "error" in gpu}
    return [CudaBackend(**gpu) for gpu in gpus if "error" not in gpu], problems


@dataclass
class Usage:
    """The memory in use on a whole GPU, and who has a context. None where NVML does not tell."""

    used: int | None = None
    free: int | None = None
    # Each process's pid and memory. Pids may repeat, as 0 for those of other PID namespaces.
    contexts: list[tuple[int, int | None]] | None = None


def measure(pools: Iterable[str]) -> dict[str, Usage]:
    """May block for as long as the driver is busy."""
    try:
        import pynvml as nvml  # type: ignore[import-untyped]

        nvml.nvmlInit()
    except Exception as error:  # its errors have no base class until it is imported
        _warn_once(f"no figures for whole GPUs, since NVML does not start: {error}")
        return {}
    try:
        return {pool: _measure(nvml, pool) for pool in pools}
    finally:
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlShutdown()  # which closes the GPUs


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
def _warn_once(message: str) -> None:
    log.warning("%s", message)
