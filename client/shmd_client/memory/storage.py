"""A storage that torch knows to be shared already."""

from typing import Any

import torch

from shmd_client.memory.cuda import torch_side


class SharedStorage(torch.UntypedStorage):
    """Assigned as the `__class__` of a storage over a segment. Its copies are ordinary."""

    def is_shared(self) -> bool:
        return True

    def share_memory_(self, *args: Any, **kwargs: Any) -> "SharedStorage":
        # torch would copy the bytes to /dev/shm and point this storage at the copy.
        return self

    def new(self) -> torch.UntypedStorage:
        # torch's would use the storage's allocator, and it has none.
        return torch.UntypedStorage(device=self.device)

    def clone(self) -> torch.UntypedStorage:
        copy = torch.UntypedStorage(self.nbytes(), device=self.device)
        copy.copy_(self)
        return copy

    def __reduce__(self) -> Any:
        return self.clone().__reduce__()


def tensor_over(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...] = (),
    offset: int = 0,
) -> torch.Tensor:
    """Without strides, a contiguous one. `offset` counts elements."""
    if storage.device.type == "cuda":
        strides = strides or torch.empty(shape, device="meta").stride()
        return torch_side.tensor_over(storage, dtype, shape, strides, offset)
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
