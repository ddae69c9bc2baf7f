"""Waits for this process's GPU work, and lets go of memory only after it.

Unmapping does not wait for kernels, so a release must synchronise. That would ruin a CUDA graph
that any thread is capturing, and the driver cannot tell whether one is. So torch's captures are
watched, and a release that falls within one is put off until its end.
"""

import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from shmd_client import process
from shmd_client.memory.cuda import devices
from shmd_client.transport.locking import if_free
from shmd_protos.errors import DeviceUnavailable, InvalidRequest, ShmdError, Timeout

log = logging.getLogger("shmd")

_CAPTURE_SECONDS = 60.0

# Held while synchronising, so that no capture begins meanwhile.
_gate = threading.RLock()
# The thread that is capturing each graph.
_captures: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_releases: list[Callable[[], None]] = []


def finish() -> None:
    """Returns when every stream of this process has done what it has been given."""
    if devices.is_usable():
        between_captures(_synchronize)


def between_captures(action: Callable[[], object]) -> None:
    """For driver calls that would ruin a capture. Waits for other threads' captures to end.

    Not a context manager: Ctrl-C could come in its Python, on either side of the block, and leave
    the gate held.
    """
    deadline = time.monotonic() + _CAPTURE_SECONDS
    try:
        while True:
            with _gate:
                if not _captures:
                    action()
                    return
                if threading.get_ident() in _captures.values():
                    raise InvalidRequest(
                        "this call waits for the GPU, which would ruin the CUDA graph that this "
                        "thread is capturing. Make it before or after the capture."
                    )
            # The capture may be waiting for this thread, as it does for a backward pass.
            if time.monotonic() > deadline:
                raise Timeout(
                    f"waited {_CAPTURE_SECONDS:g} s for another thread to finish capturing a CUDA "
                    "graph, which this call would ruin."
                )
            time.sleep(0.001)
    finally:
        _drain()


def release(undo: Callable[[], None]) -> None:
    """Call `undo` once no pending work can touch the memory: now, unless that is unsafe."""
    _releases.append(undo)
    _drain()


@functools.cache
def watch() -> None:
    """Call this before making anything that needs `release`."""
    _watch_captures(torch.cuda.CUDAGraph)
    # Newer releases have this second way to capture, which does not go through the first.
    if graph := getattr(torch.accelerator, "Graph", None):
        _watch_captures(graph)
    process.register(process.AtExit.FINISH_GPU_WORK, _finish_at_exit)


def _watch_captures(graph: Any) -> None:
    begin, end = graph.capture_begin, graph.capture_end

    @functools.wraps(begin)
    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _gate:
            _captures[self] = threading.get_ident()
        try:
            return begin(self, *args, **kwargs)
        except BaseException:
            _captured(self)
            raise

    @functools.wraps(end)
    def capture_end(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(self, *args, **kwargs)
        finally:
            _captured(self)

    graph.capture_begin, graph.capture_end = capture_begin, capture_end


def _captured(graph: Any) -> None:
    with _gate:
        _captures.pop(graph, None)
    _drain()


def _drain() -> None:
    # A finalizer may have interrupted anything, so it waits for no lock: whoever has it comes here.
    while _releases and not _captures:
        if not if_free(_gate, _release_queued):
            return


def _release_queued() -> None:
    if _captures:
        return
    # Only these: a release that arrives meanwhile may have work that began after the wait.
    batch = _releases[:]
    # After a kernel has faulted this fails, but then nothing runs on that GPU any more.
    _attempt(_synchronize)
    # They stay queued until now, so that a Ctrl-C during the wait only puts them off.
    for undo in batch:
        if undo in _releases:
            _releases.remove(undo)
            _attempt(undo)


def _synchronize() -> None:
    """A GPU that fails is reported only once the others have been waited for."""
    driver, failures = devices.driver(), []
    for gpu in devices.with_contexts(driver.gpus):
        try:
            with devices.context_on_one_of([gpu]):
                driver.call("cuCtxSynchronize")
        except ShmdError as error:
            failures.append(str(error))  # not the error, whose frames would keep leases
    if failures:
        raise DeviceUnavailable(failures[0])


def _attempt(step: Callable[[], None]) -> None:
    try:
        step()
    except ShmdError as error:
        log.warning("while letting go of GPU memory: %s", str(error))


def _finish_at_exit() -> None:
    if devices.is_usable() and not _captures:
        _attempt(finish)


def _forget_all() -> None:
    global _gate
    _gate = threading.RLock()
    _captures.clear()
    _releases.clear()


process.register(process.AfterFork.FORGET_GPU_WORK, _forget_all)
