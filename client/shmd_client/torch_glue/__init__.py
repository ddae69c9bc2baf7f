"""All that shmd knows of torch's insides. This module does not import torch. Those under it do.

A module that must work without torch imports one of them inside the function that needs it.
"""

import sys

from shmd_protos.errors import InvalidRequest


class TorchMissing(InvalidRequest):
    pass


def is_imported() -> bool:
    """If torch is not, no object of this process can be or hold a tensor."""
    return sys.modules.get("torch") is not None


def require() -> None:
    """Imports torch, or says what to do without it."""
    if is_imported():
        return
    try:
        import torch  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise TorchMissing(
            "tensors and GPUs need torch, which this Python lacks. Install it, or use NumPy "
            "arrays, as acquire_array and attach_array give."
        ) from None
