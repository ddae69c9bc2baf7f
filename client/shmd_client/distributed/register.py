"""The entry point that `import torch` runs, in every program. It must import nothing heavy."""

from typing import Any


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("shmd", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(request: Any, options: Any) -> Any:
    from shmd_client.torch_glue import private as torch_private

    torch_private.require_backend()
    from shmd_client.distributed.group import create

    return create(request, options)
