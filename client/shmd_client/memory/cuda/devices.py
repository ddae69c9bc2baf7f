"""This process's GPUs, and its contexts on them."""

import contextlib
import functools
import os
import reprlib
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shmd_client.process import children
from shmd_client.process.interrupts import ignoring_os_errors
from shmd_protos.errors import DeviceUnavailable, InvalidRequest, ShmdError
from shmd_protos.names import is_gpu_pool
from shmd_protos.system.cuda_driver import Driver, Gpu, visibility

_ASK_SECONDS = 30.0
_ASK = (
    "from shmd_protos.system.cuda_driver import Driver; "
    "print(*(gpu.pool for gpu in Driver('').gpus))"
)

_started: tuple[int, Driver] | None = None
# By pid, so that a forked child never waits for a thread of its parent.
_starting: "dict[int, threading.RLock]" = {}


def driver() -> Driver:
    """Initialises CUDA, after which this process's forked children cannot use it."""
    global _started
    if _started is None:
        if torch.version.cuda is None:
            raise DeviceUnavailable(
                f"this process has torch {torch.__version__}, a build without CUDA, and so cannot "
                "use a GPU. Install a CUDA build."
            )
        # Older bindings let a second thread call through a table that the first is still filling.
        with _starting.setdefault(os.getpid(), threading.RLock()):
            started = Driver("this process")
        try:
            torch.cuda.init()
        except RuntimeError as error:
            raise DeviceUnavailable(f"torch cannot start CUDA in this process: {error}") from error
        _started = os.getpid(), started
    if _started[0] != os.getpid():
        raise DeviceUnavailable(
            f"this process was forked from pid {_started[0]} after that used CUDA, which does not "
            "survive fork. Start processes with spawn or forkserver."
        )
    return _started[1]


def is_usable() -> bool:
    """Whether shmd has started the driver, and in this very process."""
    return _started is not None and _started[0] == os.getpid()


def by_ordinal(ordinal: int | None) -> Gpu:
    """None is torch's current device."""
    gpus = driver().gpus
    ordinal = torch.cuda.current_device() if ordinal is None else ordinal
    if not 0 <= ordinal < len(gpus):
        seen = ", ".join(gpu.device for gpu in gpus)
        raise DeviceUnavailable(f"this process has no cuda:{ordinal}, only {seen}{visibility()}")
    return gpus[ordinal]


def by_pool(pool: str) -> Gpu | None:
    return next((gpu for gpu in driver().gpus if gpu.pool == pool), None)


@functools.cache
def peers_of(ordinal: int) -> list[Gpu]:
    """The other GPUs that can reach this one's memory."""
    gpus, call = driver().gpus, driver().call
    home = gpus[ordinal]
    return [g for g in gpus if g != home and call("cuDeviceCanAccessPeer", g.handle, home.handle)]


def has_feature(gpu: Gpu, name: str) -> bool:
    """By the name of a device attribute. False if the driver is too old to know it."""
    try:
        return driver().has_feature(gpu, name)
    except ShmdError:
        return False


def with_contexts(gpus: Sequence[Gpu]) -> list[Gpu]:
    return [gpu for gpu in gpus if driver().call("cuDevicePrimaryCtxGetState", gpu.handle)[1]]


@contextlib.contextmanager
def context_on_one_of(gpus: Sequence[Gpu]) -> Iterator[None]:
    """Makes a context current: one that exists if possible, else a new one on the first GPU."""
    call = driver().call
    existing = with_contexts(gpus)
    gpu = (existing or gpus)[0]
    # The primary context is the one that torch uses. A new one stays, as torch's would.
    context = call("cuDevicePrimaryCtxRetain", gpu.handle)
    try:
        call("cuCtxPushCurrent", context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")
    finally:
        if existing:
            call("cuDevicePrimaryCtxRelease", gpu.handle)


def local_name(pool: str) -> str:
    """A GPU as this process would write it for torch; its UUID if this process cannot use it."""
    if not is_gpu_pool(pool) or torch.version.cuda is None:
        return pool
    if _started:
        pools = [gpu.pool for gpu in _started[1].gpus]
    elif torch.cuda.is_initialized():
        pools = [gpu.pool for gpu in driver().gpus]
    else:
        pools = _ask_a_child(*map(os.environ.get, ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")))
    return f"cuda:{pools.index(pool)}" if pool in pools else pool


@functools.cache
def _ask_a_child(*settings: str | None) -> list[str]:
    """Only the driver knows the numbering, and starting it here would spoil later forks."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with ignoring_os_errors(subprocess.TimeoutExpired):
        _, output = children.run([sys.executable, "-c", _ASK], environment, _ASK_SECONDS)
        return list(filter(is_gpu_pool, output.split()))
    return []


def pool_of(device: Any) -> str:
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
    return by_ordinal(int(index) if index else None).pool
