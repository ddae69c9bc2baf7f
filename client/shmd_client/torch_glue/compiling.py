"""Keeps torch.compile out of the backend's Python, as it stays out of gloo's C++.

Within a compiled function, torch tries to compile every Python function that starts, whoever calls
it. `torch.compiler.disable` prevents that, but it imports torch._dynamo, which takes a second, and
adds half a microsecond to each call. This leaves the same marks on a function without the import.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from shmd_client.torch_glue import private

F = TypeVar("F", bound=Callable[..., Any])


def untraced(function: F) -> F:
    """The compiler will skip this function and all that it calls."""
    frames = private.frame_evaluation
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:  # torch 2.6 has no mark that covers what a function calls
        function = _with_compiler_off(function)
        frames.skip_code(function.__code__)
    # Without this, the compiler would inline the function into a caller that it is tracing.
    vars(function)["_torchdynamo_disable"] = True
    return function


def _with_compiler_off(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        compiler = private.set_compiler(None)
        try:
            return function(*args, **keywords)
        finally:
            private.set_compiler(compiler)

    return call
