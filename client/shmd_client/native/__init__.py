"""The only C: atomics, futex waits and reductions. `native.core` is the compiled module."""

import functools
import operator
import os
from typing import NoReturn

from shmd_client.native import sources

if sources.files() and not sources.is_built(sources.digest()):
    raise ImportError(
        f"shmd's native module is missing or older than its source in {sources.FOLDER}. "
        "Run `make native` in the checkout."
    )

from shmd_client.native import _core

core = _core


class Descriptor:
    """A duplicate of a descriptor. Collecting it closes it, and no Ctrl-C can make it leak."""

    def __init__(self, original: int) -> None:
        self._open: list[int] = []
        self.close = functools.partial(core.close_all, self._open)
        self._open.extend(map(os.dup, [original]))

    @property
    def number(self) -> int:
        """-1 once it is closed."""
        return next(iter(self._open), -1)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a descriptor cannot be copied or pickled")

    # All in C. A method would swallow a Ctrl-C that struck in it, and leave the descriptor open.
    __del__ = property(operator.attrgetter("close"))
