"""Keeps a traceback from holding memory that the failed call was using."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def releasing_on_failure(function: Callable[P, T]) -> Callable[P, T]:
    """A traceback, which a notebook keeps for good, would hold the unfinished segment."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        handled = sys.exc_info()[1]
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            # The user's frames stay as they are, for the debugger.
            clear_frames(error, handled, of="shmd_client.")
            raise

    return wrapper


def clear_frames(error: BaseException | None, handled: BaseException | None, of: str = "") -> None:
    """Drops what the error and its causes hold, back to one that the caller was already handling.

    `of` is the start of the names of the modules whose frames are cleared.
    """
    while error and error is not handled:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").startswith(of):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
        if isinstance(error, AttributeError) and not of:
            error.obj = None
        error = error.__context__
