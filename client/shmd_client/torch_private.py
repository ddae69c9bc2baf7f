"""Every private name of torch that shmd relies on."""

import torch

neg_view = torch._neg_view

# The functions that Tensor.__reduce_ex__ names, by which its arguments can be told apart.
rebuild_subclass = torch._tensor._rebuild_from_type_v2
rebuild_dense = (torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3)
rebuild_sparse = torch._utils._rebuild_sparse_tensor


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """The public ways to and from a TypedStorage warn that it is deprecated."""
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
