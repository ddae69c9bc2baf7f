"""The only C: atomics, futex waits and reductions. `native.core` is the compiled module."""

from shmd_client.native import sources

if sources.files() and not sources.is_built(sources.digest()):
    raise ImportError(
        f"shmd's native module is missing or older than its source in {sources.FOLDER}. "
        "Run `make native` in the checkout."
    )

from shmd_client.native import _core

core = _core
