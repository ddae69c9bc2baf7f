"""Keeps torch.compile out of the backend's Python, as it stays out of gloo's C++.

Within a compiled function, torch tries to compile every Python function that starts, whoever calls
it. `torch.compiler.disable` prevents that, but it imports torch._dynamo, which takes a second, and
adds half a microsecond to each call. This turns the same switch from C.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from shmd_client import native
from shmd_client.torch_glue import private as torch_private

# The kind of method that pybind11 makes. The compiler binds no other that is written in C.
as_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyInstanceMethod_New", ctypes.pythonapi)
)


def untraced(method: Callable[..., Any]) -> Any:
    """For each way into the backend. All that `method` calls is covered too."""
    return as_method(native.core.Untraced(method, torch_private.set_compiler))
