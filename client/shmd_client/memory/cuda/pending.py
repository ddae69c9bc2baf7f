"""Waits for this process's GPU work, and lets go of memory only after it.

Unmapping does not wait for kernels, so a release must. But it must not wait for long: a posted NCCL
receive occupies the GPU until its send comes, and that send may depend on what this process does
next. So a release that is not ready soon is left to a thread.

Asking about pending work would ruin a CUDA graph that any thread is capturing, and the driver
cannot tell whether one is. So torch's captures are watched, and a release that falls within one is
put off until its end.
"""

import _thread
import contextlib
import functools
import logging
import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from shmd_client import process
from shmd_client.memory.cuda import devices
from shmd_client.memory.cuda.fence import Fence
from shmd_client.process import greenlets
from shmd_client.process.clock import Deadline
from shmd_client.process.interrupts import if_free, in_main_thread
from shmd_client.torch_glue import patches
from shmd_protos.errors import DeviceUnavailable, InvalidRequest, ShmdError, Timeout

log = logging.getLogger("shmd")

T = TypeVar("T")

_CAPTURE_SECONDS = 60.0
# Long enough for ordinary work, so that whoever lets go of a tensor finds it gone on the next line.
_RELEASE_SECONDS = 1.0
# An exit cuts work short. In a process group, that work may be waiting for a peer that has gone.
_EXIT_SECONDS, _EXIT_SECONDS_IN_GROUP = 600.0, 30.0
_POLL_SECONDS = 0.01

# A release runs in a finalizer, which must not switch to another greenlet.
_sleep = greenlets.original("time", "sleep")


@dataclass(eq=False)
class _Release:
    undo: Callable[[], None]
    needs_idle_gpus: bool
    fence: Fence | None = None


# Held for each driver call that would ruin a capture, so that none begins meanwhile.
_gate = _thread.RLock()
# The thread that is capturing each graph.
_captures: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_releases: list[_Release] = []
# Held by the thread that polls for overdue releases, which also sets `_this_thread.polls`.
_polling = greenlets.thread_lock()
_this_thread = threading.local()


def finish(timeout: float = math.inf) -> None:
    """Returns when every stream of this process has done what it has been given."""
    if not devices.is_usable():
        return
    fence = between_captures(Fence)
    if not _wait(functools.partial(between_captures, fence.is_reached), timeout, greenlets.sleep):
        raise Timeout(
            f"the GPU has not finished this process's work in {timeout:g} s. A posted NCCL receive "
            "occupies it until its send comes."
        )
    if _releases:
        _drain()
    if fence.failures:
        raise DeviceUnavailable(fence.failures[0])


def between_captures(action: Callable[[], T]) -> T:
    """For driver calls that would ruin a capture. Waits for other threads' captures to end.

    Not a context manager: Ctrl-C could come in its Python, on either side of the block, and leave
    the gate held.
    """
    deadline = Deadline(_CAPTURE_SECONDS)
    try:
        while True:
            with _gate:
                if not _captures:
                    return action()
                if threading.get_ident() in _captures.values():
                    raise InvalidRequest(
                        "this call waits for the GPU, which would ruin the CUDA graph that this "
                        "thread is capturing. Make it before or after the capture."
                    )
            # The capture may be waiting for this thread, as it does for a backward pass.
            if deadline.expired:
                raise Timeout(
                    f"waited {_CAPTURE_SECONDS:g} s for another thread to finish capturing a CUDA "
                    "graph, which this call would ruin."
                )
            greenlets.sleep(0.001)
    finally:
        _drain_new()


def release(undo: Callable[[], None], *, needs_idle_gpus: bool = False) -> None:
    """Call `undo` once no pending work can touch the memory: now, unless that is unsafe.

    `needs_idle_gpus` is for a driver call that waits for all work, and lets no thread launch more.
    """
    _releases.append(_Release(undo, needs_idle_gpus))
    _drain_new()


@functools.cache
def watch() -> None:
    """Call this before making anything that needs `release`."""
    for graph in graph_classes():
        patches.around(f"{graph}.capture_begin", _capture_begin)
        patches.around(f"{graph}.capture_end", _capture_end)
    process.register(process.AtExit.FINISH_GPU_WORK, _finish_at_exit)


def graph_classes() -> list[str]:
    """Newer releases have a second way to capture, which does not go through the first."""
    second = ["torch.accelerator.Graph"] if hasattr(torch.accelerator, "Graph") else []
    return ["torch.cuda.CUDAGraph", *second]


def _capture_begin(theirs: Callable[..., T], graph: Any, *args: Any, **keywords: Any) -> T:
    with _gate:
        _captures[graph] = threading.get_ident()
    try:
        return theirs(graph, *args, **keywords)
    except BaseException:
        _captured(graph)
        raise


def _capture_end(theirs: Callable[..., T], graph: Any, *args: Any, **keywords: Any) -> T:
    try:
        return theirs(graph, *args, **keywords)
    finally:
        _captured(graph)


def _captured(graph: Any) -> None:
    with _gate:
        _captures.pop(graph, None)
    _drain_new()


def _drain() -> None:
    if_free(_gate, _release_ready)
    _drain_new()


def _drain_new() -> None:
    # A finalizer may have interrupted anything, so it waits for no lock. The holder drains too.
    while not _captures and any(each.fence is None for each in _releases):
        if not if_free(_gate, _release_ready):
            return


def _release_ready() -> None:
    if _captures:
        return
    # Only these: a release that arrives meanwhile may have work that began after the fence.
    batch = _releases[:]
    try:
        if new := [each for each in batch if each.fence is None]:
            # Work that has outlasted one wait is not waited for again.
            is_stuck = any(each.fence and not each.fence.is_reached() for each in batch)
            fence = Fence()
            for each in new:
                each.fence = fence
            _wait(fence.is_reached, 0 if is_stuck else _RELEASE_SECONDS, _sleep)
        # They stay queued until now, so that a Ctrl-C during the wait only puts them off.
        for each in batch:
            if _is_ready(each) and each in _releases:
                _releases.remove(each)
                _attempt(each.undo)
                if each.fence and each.fence.failures:
                    log.warning("while letting go of GPU memory: %s", each.fence.failures[0])
    finally:
        if _releases and not _polling.locked():
            # Not threading.Thread, whose locks a finalizer may have interrupted.
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                greenlets.start_thread(_poll, ())


def _is_ready(release: _Release) -> bool:
    if not (release.fence and release.fence.is_reached()):
        return False
    if not release.needs_idle_gpus:
        return True
    if getattr(_this_thread, "polls", False):
        # The program could post a receive between this thread's look and its call.
        in_main_thread(_drain)
        return False
    release.fence = Fence()
    return release.fence.is_reached()


def _poll() -> None:
    def until_done() -> None:
        while _releases:
            _sleep(_POLL_SECONDS)
            _drain()

    _this_thread.polls = True
    # A release that came as the lock was being given up has started no other thread.
    while _releases and if_free(_polling, until_done):
        pass


def _wait(is_over: Callable[[], bool], timeout: float, sleep: Callable[[float], None]) -> bool:
    deadline = Deadline(timeout)
    while not is_over():
        if deadline.expired:
            return False
        sleep(min(deadline.spent / 20, 0.001))  # so it returns at most a twentieth late
    return True


def _attempt(step: Callable[[], None]) -> None:
    try:
        step()
    except ShmdError as error:
        log.warning("while letting go of GPU memory: %s", str(error))


def _finish_at_exit() -> None:
    if devices.is_usable() and not _captures:
        in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        _attempt(functools.partial(finish, _EXIT_SECONDS_IN_GROUP if in_group else _EXIT_SECONDS))


def _forget_all() -> None:
    global _gate, _polling
    _gate, _polling = _thread.RLock(), greenlets.thread_lock()
    _captures.clear()
    _releases.clear()


process.register(process.AfterFork.FORGET_GPU_WORK, _forget_all)
