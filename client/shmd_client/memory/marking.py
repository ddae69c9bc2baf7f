"""Makes torch's storages report that one over a segment is shared already.

They tell by their address. A subclass would be lost on a trip through NumPy, and torch.save takes
one for an unknown object.
"""

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shmd_client.memory.mapping import PrivateMemoryWarning, SegmentMapping, containing
from shmd_client.torch_glue import patches

if TYPE_CHECKING:
    from torch import UntypedStorage


@functools.cache
def patch_storages() -> None:
    """Call it once torch has been imported."""
    import torch

    from shmd_client.torch_glue.private import typed

    _over_segments("is_shared", lambda storage, _: True)
    _over_segments("share_memory_", _share_memory)
    # torch's would use the storage's allocator, and it has none.
    _over_segments("new", lambda storage, _: torch.UntypedStorage(device=storage.device))
    # With newer dtypes, such as uint16, plain pickle meets this storage and could not load torch's.
    _over_segments("__reduce__", lambda storage, _: typed(storage, torch.uint8).__reduce__())


def _share_memory(storage: "UntypedStorage", mapping: SegmentMapping) -> "UntypedStorage":
    if mapping.readonly and not mapping.protected:
        warnings.warn(
            "share_memory() cannot make writes to a read-only shmd tensor shared: each process "
            "keeps its own. Pass readonly=False to the call that gave it.",
            PrivateMemoryWarning,
            stacklevel=1,
        )
    return storage  # torch would copy the bytes to /dev/shm and point the storage at the copy


def _over_segments(name: str, ours: Callable[["UntypedStorage", SegmentMapping], Any]) -> None:
    def method(theirs: Any, storage: "UntypedStorage", *args: Any, **keywords: Any) -> Any:
        try:
            mapping = None if storage.device.type == "meta" else containing(storage.data_ptr())
        except RuntimeError:  # a tensor subclass's storage, which has no memory
            mapping = None
        return ours(storage, mapping) if mapping else theirs(storage, *args, **keywords)

    patches.around(f"torch.UntypedStorage.{name}", method)
