"""The core's only way to torch. The core deals in bytes, and NumPy arrays are views of those.

Each name here stands for a module that needs torch, and imports it at its first use.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from shmd_client.torch_glue import TorchMissing


class _OnFirstUse:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as inspect and doctest ask of every global
            raise AttributeError(name)
        try:
            module = importlib.import_module(self._module)
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise TorchMissing(
                "tensors and GPUs need torch, which this Python lacks. Install it, or use NumPy "
                "arrays, as acquire_array and attach_array give."
            ) from None
        vars(self)[name] = value = getattr(module, name)
        return value


def torch_is_imported() -> bool:
    """If it is not, no object of this process can be or hold a tensor."""
    return sys.modules.get("torch") is not None


__all__ = [
    "TorchMissing",
    "cuda_mapping",
    "devices",
    "pinning",
    "spread",
    "tensors",
    "torch_is_imported",
]

if TYPE_CHECKING:
    from shmd_client import with_torch as tensors
    from shmd_client.memory.cuda import devices, pinning
    from shmd_client.memory.cuda import mapping as cuda_mapping
    from shmd_client.spread import copies as spread
else:
    tensors = _OnFirstUse("shmd_client.with_torch")
    spread = _OnFirstUse("shmd_client.spread.copies")
    devices = _OnFirstUse("shmd_client.memory.cuda.devices")
    pinning = _OnFirstUse("shmd_client.memory.cuda.pinning")
    cuda_mapping = _OnFirstUse("shmd_client.memory.cuda.mapping")
