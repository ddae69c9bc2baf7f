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
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.algorithms.join

from shmd_client.process.interrupts import if_free
from shmd_client.torch_glue import patches
from shmd_client.torch_glue import private as torch_private
from shmd_client.torch_glue.compiling import untraced
from shmd_protos.errors import ShmdError, Timeout
from shmd_protos.units import format_duration

# From 2.7, torch itself keeps the Work that a group's method returns to C++.
TORCH_KEEPS_RESULTS = torch.__version__ >= (2, 7)  # type: ignore[operator]

# For each proxy that Python holds. Not a WeakKeyDictionary, whose callback could swallow a Ctrl-C.
_originals: "dict[weakref.ref[dist.Work], Work]" = {}


def seconds(timeout: datetime.timedelta | None, default: float) -> float:
    """torch says "none given" with zero or less."""
    given = timeout.total_seconds() if timeout else 0.0
    return given if given > 0 else default


class Work(dist.Work):
    """An operation of the "shmd" backend, which may still be running."""

    # The sender's rank, in a receive.
    source = -1

    def __init__(
        self, operation: str, tensors: list[torch.Tensor], timeout: float = math.inf
    ) -> None:
        super().__init__()
        self.operation, self._tensors, self._timeout = operation, tensors, timeout
        self._done = False
        self._error: BaseException | None = None
        self._triggers: list[torch.futures.Future[Any]] = []
        self._finishing = threading.Lock()
        # Held until it finishes.
        self._gate = threading.Lock()
        self._gate.acquire()

    @untraced
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Returns True once the operation has succeeded, or raises its error, or Timeout."""
        if not self._done:
            self._advance(seconds(timeout, self._timeout))
        if self._error:
            raise detached(self._error)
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
    def get_future(self) -> "torch.futures.Future[Any]":
        """A future of the result. After a failure it raises a RuntimeError that quotes it."""
        trigger: torch.futures.Future[Any] = torch.futures.Future()
        # Not the trigger itself: after `set_exception`, C++ takes the exception for its result, and
        # DDP crashes. Only a callback that raises gives a future a real error. This callback is
        # native, since a future would swallow a Ctrl-C that came in one written in Python.
        future = trigger.then(torch_private.value_of_future)
        if not self._done:  # so that no thread ever holds the lock of FINISHED, which all share
            with self._finishing:
                if not self._done:
                    self._triggers.append(trigger)
                    return future
        self._set(trigger)
        return future

    def finish(self, error: BaseException | None = None) -> "Work":
        """Only the first call counts."""
        error = error and detached(error)
        with self._finishing:
            if self._done:
                return self
            self._error, self._done = error, True
            self._gate.release()
        for trigger in self._triggers:
            self._set(trigger)
        self._triggers.clear()
        return self

    def sleep(self, timeout: float) -> bool:
        """Whether another thread has finished this in time."""
        if_free(self._gate, lambda: None, min(max(timeout, 0), threading.TIMEOUT_MAX))
        return self._done

    def _advance(self, timeout: float) -> None:
        """Return once this has finished, or raise."""
        if not self.sleep(timeout):
            raise Timeout(
                f"{self.operation} is still running after the timeout of {format_duration(timeout)}"
            )

    def _set(self, trigger: "torch.futures.Future[Any]") -> None:
        if not self._error:
            trigger.set_result(self._tensors)
        elif isinstance(error := detached(self._error), Exception):
            trigger.set_exception(error)
        else:
            trigger.set_exception(RuntimeError(repr(error)))


# What a blocking call returns. Its caller only waits on it, and NCCL returns nothing at all.
FINISHED = Work("a blocking call", []).finish()


def detached(error: BaseException) -> BaseException:
    """A copy to keep or raise again. The original's traceback would keep its caller's tensors.

    An unexpected error stays as it is, since its traceback is what explains it.
    """
    return copy.copy(error) if isinstance(error, ShmdError | KeyboardInterrupt) else error


def returning_proxy(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        work = function(*args, **keywords)
        if work is FINISHED or not isinstance(work, Work):
            return work
        proxy = torch_private.work_from_future(work.get_future())
        _originals[weakref.ref(proxy, _originals.pop)] = work
        return proxy

    return untraced(call)


class _Forward:
    """Replaces a method of `dist.Work`, so that Python's calls on a proxy reach the original.

    A group's method cannot tell who called it, so under torch 2.6 Python gets proxies too. C++
    does not look here, and any other Work keeps torch's method.
    """

    def __init__(self, name: str, _: object) -> None:
        self._name, self._theirs = name, vars(dist.Work)[name]

    def __get__(self, work: Any, kind: object = None) -> Any:
        if type(work) is dist.Work and (original := _originals.get(weakref.ref(work))):
            return getattr(original, self._name)
        return self._theirs.__get__(work, kind)


if not TORCH_KEEPS_RESULTS:
    for _name in vars(Work).keys() & vars(dist.Work).keys():
        if not _name.startswith("__"):
            patches.wrap(f"torch.distributed.Work.{_name}", functools.partial(_Forward, _name))

# No release keeps a Work that Python passes in, and DDP hands this one to its reducer and drops it.
patches.wrap(
    "torch.distributed.algorithms.join.Join.notify_join_context",
    lambda theirs: staticmethod(returning_proxy(theirs)),
)
