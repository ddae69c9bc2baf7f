"""What an operation returns, and a proxy for it that torch's C++ can keep.

A Work written in Python loses its methods when Python lets go of it, and C++ that waits on what is
left waits for ever. So wherever C++ may become the only holder, it gets a proxy: a Work of torch's
own, made from the future. That is not done everywhere, because a proxy takes time to make, has no
timeout, ignores Ctrl-C and turns every error into a RuntimeError.
"""

import copy
import datetime
import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join

from shmd_client.distributed.compiling import untraced
from shmd_client.process.interrupts import if_free
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest, ShmdError, Timeout
from shmd_protos.units import format_duration

Future: TypeAlias = "torch.futures.Future[Any]"

# From 2.7, torch itself keeps the Work that a group's method returns to C++.
_TORCH_KEEPS_RESULTS = torch.__version__ >= (2, 7)  # type: ignore[operator]

# For each proxy that Python holds. Not a WeakKeyDictionary, whose callback could swallow a Ctrl-C.
_originals: "dict[weakref.ref[dist.Work], Work]" = {}


def seconds(timeout: datetime.timedelta | None, default: float) -> float:
    """torch says "none given" with zero or less."""
    given = timeout.total_seconds() if timeout else 0.0
    return given if given > 0 else default


class Work(dist.Work):
    """An operation that has already succeeded, and the base of those that take time."""

    _done = True
    _error: BaseException | None = None
    source = -1

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True

    @untraced
    def is_completed(self) -> bool:
        return self._done

    @untraced
    def is_success(self) -> bool:
        return self._error is None

    @untraced
    def exception(self) -> BaseException | None:
        return self._error

    @untraced
    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    @untraced
    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank

    @untraced
    def get_future(self) -> Future:
        future: Future = torch.futures.Future()
        future.set_result(self._tensors)
        return future


# What a blocking call returns. Its caller only waits on it, and NCCL returns nothing at all.
FINISHED = Work([])


class PendingWork(Work):
    """`timeout` is for a wait that is given none."""

    def __init__(
        self, operation: str, tensors: list[torch.Tensor], timeout: float = math.inf
    ) -> None:
        super().__init__(tensors)
        self.operation, self._timeout = operation, timeout
        self._done = False
        self._triggers: list[Future] = []
        self._finishing = threading.Lock()
        # Held until it finishes.
        self._gate = threading.Lock()
        self._gate.acquire()

    @untraced
    def get_future(self) -> Future:
        trigger: Future = torch.futures.Future()
        # Not the trigger itself: after `set_exception`, C++ takes the exception for its result, and
        # DDP crashes. Only a callback that raises gives a future a real error. This callback is
        # native, since a future would swallow a Ctrl-C that came in one written in Python.
        future = trigger.then(torch_private.value_of_future)
        with self._finishing:
            if not self._done:
                self._triggers.append(trigger)
                return future
        self._set(trigger)
        return future

    def finish(self, error: BaseException | None = None) -> None:
        error = error and detached(error)
        with self._finishing:
            if self._done:
                return
            self._error, self._done = error, True
            self._gate.release()
        for trigger in self._triggers:
            self._set(trigger)
        self._triggers.clear()

    @untraced
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if not self._done:
            self._advance(seconds(timeout, self._timeout))
        if self._error:
            raise detached(self._error)
        return True

    def _set(self, trigger: Future) -> None:
        if not self._error:
            trigger.set_result(self._tensors)
        elif isinstance(error := detached(self._error), Exception):
            trigger.set_exception(error)
        else:
            trigger.set_exception(RuntimeError(repr(error)))

    def _advance(self, timeout: float) -> None:
        """Return once this has finished, or raise."""
        if not self.sleep(timeout):
            raise Timeout(
                f"{self.operation} is still running after the timeout of {format_duration(timeout)}"
            )

    def sleep(self, timeout: float) -> bool:
        """Whether another thread has finished this in time."""
        if_free(self._gate, lambda: None, min(max(timeout, 0), threading.TIMEOUT_MAX))
        return self._done


def detached(error: BaseException) -> BaseException:
    """A copy to keep or raise again. The original's traceback would keep its caller's tensors.

    An unexpected error stays as it is, since its traceback is what explains it.
    """
    return copy.copy(error) if isinstance(error, ShmdError | KeyboardInterrupt) else error


def callable_from_cpp(method: Callable[..., Any]) -> Any:
    return method if _TORCH_KEEPS_RESULTS else _returning_proxy(method)


def _returning_proxy(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        work = function(*args, **keywords)
        if work is FINISHED or not isinstance(work, Work):
            return work
        try:
            future = work.get_future()
        except InvalidRequest as error:  # a send between nodes, which C++ cannot wait for
            (refusal := PendingWork("send", [])).finish(error)
            future = refusal.get_future()
        proxy = torch_private.work_from_future(future)
        _originals[weakref.ref(proxy, _originals.pop)] = work
        return proxy

    return call


class _Forward:
    """Replaces a method of `dist.Work`, so that Python's calls on a proxy reach the original.

    A group's method cannot tell who called it, so under torch 2.6 Python gets proxies too. C++
    does not look here, and any other Work keeps torch's method.
    """

    def __init__(self, name: str) -> None:
        self._name, self._theirs = name, vars(dist.Work)[name]

    def __get__(self, work: Any, kind: object = None) -> Any:
        if type(work) is dist.Work and (original := _originals.get(weakref.ref(work))):
            return getattr(original, self._name)
        return self._theirs.__get__(work, kind)


if not _TORCH_KEEPS_RESULTS:
    for _name in vars(Work).keys() & vars(dist.Work).keys():
        if not _name.startswith("__"):
            setattr(dist.Work, _name, _Forward(_name))

# No release keeps a Work that Python passes in, and DDP hands this one to its reducer and drops it.
_notify = untraced(_returning_proxy(Join.notify_join_context))
Join.notify_join_context = staticmethod(_notify)  # type: ignore[method-assign]
