"""The daemon's GPUs, and the processes that have a CUDA context on each."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from shmd.cli.checks import Finding, judged, warning
from shmd_protos.names import user_name
from shmd_protos.units import format_size
from shmd_protos.v1 import shmd_pb2 as pb
from shmd_system.cuda_driver import NOT_READY


def gpus(status: pb.StatusReply, same_pids: bool) -> Iterator[Finding]:
    pools = [pool for pool in status.pools if pool.name != "cpu"]
    for problem in status.gpu_problems:
        if status.cuda_status == NOT_READY:
            yield warning("gpu", problem, "Start the fabric manager. The daemon keeps trying.")
            continue
        yield judged(
            "gpu",
            problem,
            "Check that `nvidia-smi` works for the daemon's user and that cuda-bindings is "
            "installed beside the daemon, then restart the daemon.",
            good=not pools and not Path("/proc/driver/nvidia").exists(),
        )
    if not pools and not status.gpu_problems:
        yield Finding("gpu", "the daemon has no GPU pool")
    devices: dict[int, list[str]] = defaultdict(list)
    for pool in pools:
        if not pool.HasField("device_used"):
            yield warning(
                "gpu",
                f"{pool.device} is {pool.name}; the driver does not tell its contexts",
                "Install nvidia-ml-py beside the daemon, check `nvidia-smi`, and reload.",
            )
            continue
        used = format_size(pool.device_used)
        yield Finding("gpu", f"{pool.device} has {used} in use ({pool.name})")
        for context in sorted(pool.contexts, key=lambda context: -context.memory):
            devices[context.pid].append(pool.device)
            memory = format_size(context.memory) if context.HasField("memory") else "size unknown"
            who = _process(context.pid, same_pids)
            yield Finding("context", f"{pool.device}: {who}, {memory}")
    for pid, touched in devices.items():
        if pid and len(touched) > 1:
            yield warning(
                "context",
                f"{_process(pid, same_pids)} has contexts on {', '.join(touched)}",
                "Each costs hundreds of MiB. If it needs only one GPU, call torch.cuda.set_device "
                "first, and attach other GPUs' tensors with device= its own.",
            )


def _process(pid: int, same_pids: bool) -> str:
    if same_pids:
        with contextlib.suppress(OSError):
            folder = Path(f"/proc/{pid}")
            command = (folder / "comm").read_text(errors="replace").strip()
            return f"pid {pid} ({command}, {user_name(folder.stat().st_uid)})"
    return f"pid {pid}"
