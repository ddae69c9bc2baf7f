"""Gives torch's C++ a Work that it can keep.

A Work written in Python loses its methods when Python lets go of it, and C++ that waits on what is
left waits for ever. So wherever C++ may become the only holder, it gets a proxy: a Work of torch's
own, made from the future. That is not done everywhere, because a proxy takes time to make, has no
timeout, ignores Ctrl-C and turns every error into a RuntimeError.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join

from shmd_client import torch_private
from shmd_client.distributed.work import FINISHED, PendingWork, Work
from shmd_protos.errors import InvalidRequest

# From 2.7, torch itself keeps the Work that a group's method returns to C++.
_TORCH_KEEPS_RESULTS = torch.__version__ >= (2, 7)  # type: ignore[operator]

# For each proxy that Python holds. Not a WeakKeyDictionary, whose callback could swallow a Ctrl-C.
_originals: dict["weakref.ref[dist.Work]", Work] = {}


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
Join.notify_join_context = staticmethod(_returning_proxy(Join.notify_join_context))  # type: ignore[method-assign]
