"""What the driver says about a whole GPU: the memory in use on it, and who has a context."""

import contextlib
import functools
import importlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

log = logging.getLogger(__name__)


@dataclass
class Usage:
    """None is what the driver does not tell."""

    used: int | None = None
    free: int | None = None
    # Each process's pid and memory. Pids may repeat, as 0 for those of other PID namespaces.
    contexts: list[tuple[int, int | None]] | None = None


def measure(pools: Iterable[str]) -> dict[str, Usage]:
    """May block for as long as the driver is busy."""
    nvml = _library()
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
def _library() -> Any:
    try:
        nvml = importlib.import_module("pynvml")
        nvml.nvmlInit()
    except Exception as error:  # its errors have no base class until it is imported
        log.warning("no figures for whole GPUs, since NVML does not start: %s", error)
        return None
    return nvml
