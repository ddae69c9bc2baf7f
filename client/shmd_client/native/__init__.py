"""The only C: atomics, futex waits and reductions.

`native.core` is the compiled module. It loads at first use, so that a checkout where it is missing
or out of date still has everything that does not need it.
"""

import importlib
from typing import TYPE_CHECKING

from shmd_client.native import sources

if TYPE_CHECKING:
    from shmd_client.native import _core

    core = _core
else:

    def __getattr__(name: str) -> object:
        if name != "core":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if sources.files() and not sources.is_built(sources.digest()):
            raise ImportError(
                f"shmd's native module is missing or older than its source in {sources.FOLDER}. "
                "Run `make native` in the checkout."
            )
        globals()[name] = module = importlib.import_module(f"{__name__}._core")
        return module
