"""Pickles what a loader sends as the context that starts its workers would, except for arrays.

A context has no attribute that gives its pickler. multiprocessing's and loky's are known here.
"""

import functools
import importlib
import io
from collections.abc import Callable
from multiprocessing.context import BaseContext, get_spawning_popen
from typing import Any

from shmd_client.pickling import walker
from shmd_client.pickling.reducers import ByReference, may_have_buffers

Dumps = Callable[[object, ByReference], bytes]


def of(context: BaseContext) -> Dumps:
    """The result can be pickled, for the workers."""
    for kind in type(context).__mro__:
        package = kind.__module__.rpartition(".")[0]
        # joblib has its own copy of loky.
        if package in ("loky.backend", "joblib.externals.loky.backend"):
            return functools.partial(_dumps_as_loky, package)
    # The walker does all that multiprocessing's pickler does.
    return walker.dumps


def unknown_one_is_running() -> bool:
    """Whether a process is being started by code that may have a pickler of its own."""
    popen = get_spawning_popen()
    return popen is not None and not type(popen).__module__.startswith("multiprocessing.")


def _dumps_as_loky(package: str, obj: object, policy: ByReference) -> bytes:
    """Its workers do not run the main module, and programs choose its pickler and add reducers."""
    reduction = importlib.import_module(f"{package}.reduction")
    pickler = reduction.get_loky_pickler()(file := io.BytesIO())
    theirs = getattr(pickler, "reducer_override", lambda _: NotImplemented)

    def reducer_override(part: Any) -> Any:
        policy.meet(part)
        kind: Any = type(part)
        if kind in pickler.dispatch_table:
            return NotImplemented
        if walker.is_array_kind(kind):
            reduced = policy.reduce(part)
        else:
            reduced = (
                policy.buffers_by_reference(part) if may_have_buffers(kind) else NotImplemented
            )
        return theirs(part) if reduced is NotImplemented else reduced

    pickler.reducer_override = reducer_override
    try:
        pickler.dump(obj)
    finally:
        # A cycle, which would keep the batch's memory until the next collection.
        del pickler.reducer_override
    return file.getvalue()
