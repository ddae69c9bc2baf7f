"""Pauses the garbage collector."""

import gc
from collections.abc import Callable
from typing import Any


def without_collection(work: Callable[[], Any]) -> Any:
    """For work that makes many objects and no garbage, which would be scanned again and again."""
    if not gc.isenabled():
        # Another thread may be about to turn it back on, and this one must not undo that.
        return work()
    try:
        gc.disable()
        return work()
    finally:
        gc.enable()
