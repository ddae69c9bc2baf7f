"""The entry point that `import torch` runs, in every program. It must import nothing heavy."""

from typing import Any

from shmd_client.torch_glue import patches


def register() -> None:
    """Makes "shmd" a backend that `torch.distributed.init_process_group` takes.

    `import torch` calls this by itself, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0.
    """
    import torch.distributed as dist

    if dist.is_available():
        backends = patches.in_place("torch.distributed.Backend")
        backends.register_backend("shmd", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(request: Any, options: Any) -> Any:
    from shmd_client.torch_glue import private as torch_private

    torch_private.require(torch_private.BACKEND)
    from shmd_client.distributed.group import create

    return create(request, options)
