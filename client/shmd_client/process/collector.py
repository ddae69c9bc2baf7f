"""Pauses the garbage collector.

It raises the collector's threshold. With `gc.disable`, the end of a pause could not tell whether
the program had turned the collector off meanwhile, and would turn it back on.
"""

import gc
from collections.abc import Callable
from typing import TypeVar

from shmd_client import process

T = TypeVar("T")

# So many more objects must be made than freed before a collection begins.
_PAUSED = 1 << 24
# The threshold before the latest pause, for a child that is forked during it.
_usual = gc.get_threshold()[0]


def without_collection(work: Callable[[], T]) -> T:
    """For work that makes many objects and no garbage, which would be scanned again and again."""
    global _usual
    if not 0 < (usual := gc.get_threshold()[0]) < _PAUSED:
        return work()  # another call has paused it and will end that, or the program has
    try:
        _usual = usual
        gc.set_threshold(_PAUSED)
        return work()
    finally:
        try:
            if (chosen := gc.get_threshold()[0]) != _PAUSED:
                usual = chosen
        finally:
            gc.set_threshold(usual)


def _resume() -> None:
    if gc.get_threshold()[0] == _PAUSED:
        gc.set_threshold(_usual)


process.register(process.AfterFork.RESUME_COLLECTION, _resume)
