"""Makes DistributedDataParallel safe over weights that are in segments.

No patch adds a collective or changes one, so the other ranks need not be using shmd.
"""

import functools
from typing import TYPE_CHECKING, Any

from shmd_client.memory.mapping import SegmentMapping, containing
from shmd_client.torch_glue import patches
from shmd_protos.errors import InvalidRequest

if TYPE_CHECKING:
    import torch


@functools.cache
def patch() -> None:
    """Call it once torch has been imported."""
    import torch

    from shmd_client.torch_glue.compiling import untraced

    def sparing(theirs: Any) -> Any:
        def broadcast(process_group: Any, tensors: Any, buffer_size: int, src: int = 0) -> None:
            _broadcast(theirs, process_group, tensors, buffer_size, src)

        return untraced(broadcast)

    patches.around("torch.nn.Module.to", _move)
    if torch.distributed.is_available():
        patches.wrap("torch.distributed._broadcast_coalesced", sparing)
        patches.around("torch.nn.parallel.DistributedDataParallel.__init__", _construct)


def _move(theirs: Any, module: Any, /, *args: Any, **keywords: Any) -> Any:
    """accelerate moves each CPU rank's model to "cpu:0", for which torch would copy it."""
    import torch

    device = keywords.get("device", args[0] if args else None)
    numbered = isinstance(device, (str, torch.device)) and str(device).startswith("cpu:")
    if numbered and any(map(_mapping_of, module.parameters())):
        if "device" in keywords:
            keywords["device"] = "cpu"
        else:
            args = "cpu", *args[1:]
    return theirs(module, *args, **keywords)


def _broadcast(theirs: Any, group: Any, tensors: list["torch.Tensor"], size: int, src: int) -> None:
    """Writes to a shared tensor only if it differs, since any write makes its pages private."""
    import torch

    from shmd_client.torch_glue import private

    mappings = list(map(_mapping_of, tensors))
    if not any(mappings):
        return theirs(group, tensors, size, src)  # type: ignore[no-any-return]
    unwritable = False
    # The same buckets as torch would make, one by one, so that the copies stay small.
    for bucket in private.buckets_by_size(tensors, [size])[0]:
        received = [tensors[i].detach().clone() if mappings[i] else tensors[i] for i in bucket]
        theirs(group, received, size, src)
        for index, copy in zip(bucket, received, strict=True):
            if (mapping := mappings[index]) and not _bits(copy).equal(_bits(tensors[index])):
                unwritable |= mapping.protected
                if not mapping.protected:
                    with torch.no_grad():
                        tensors[index].copy_(copy)
    if unwritable:
        raise InvalidRequest(
            f"rank {src} has other weights than this rank, whose own are read-only on a GPU or "
            "pinned, so DistributedDataParallel cannot replace them. Load the same in every rank."
        )


def _construct(theirs: Any, ddp: Any, module: Any, *args: Any, **keywords: Any) -> None:
    """Refuses ranks that would all train the very same memory.

    Each says in the store what it has before torch's constructor, and looks afterwards. So all find
    out if the constructor makes them meet, and the later of any two does even if it does not.
    """
    import torch.distributed as dist

    from shmd_client.torch_glue import private

    places = _written_in_training(module) if dist.is_initialized() else {}
    store: Any = private.finished_groups[dist.group.WORLD][1] if places else None
    for key, names in places.items():
        store.append(key, "".join(f"{dist.get_rank()}:{offset} " for offset in names))
    theirs(ddp, module, *args, **keywords)
    for key, names in places.items():
        others = set(dist.get_process_group_ranks(ddp.process_group)) - {dist.get_rank()}
        for rank, offset in (map(int, entry.split(b":")) for entry in store.get(key).split()):
            if rank in others and offset in names:
                raise InvalidRequest(
                    f"ranks {dist.get_rank()} and {rank} of DistributedDataParallel have "
                    f'"{names[offset]}" in the same writable memory, so each step would count once '
                    "for each rank. Share the model with readonly=True, or copy.deepcopy it."
                )


def _written_in_training(module: "torch.nn.Module") -> dict[str, dict[int, str]]:
    """The names of those in writable segments, by a key for the segment and then by offset."""
    trained = [(name, p) for name, p in module.named_parameters() if p.requires_grad]
    for prefix, part in module.named_modules():
        if part.training and getattr(part, "track_running_stats", False):
            trained += part.named_buffers(prefix, recurse=False)
    places: dict[str, dict[int, str]] = {}
    for name, tensor in trained:
        if (mapping := _mapping_of(tensor)) and not mapping.readonly:
            key = f"shmd/trained/{mapping.daemon_id}/{mapping.segment.id}"
            places.setdefault(key, {})[tensor.data_ptr() - mapping.address] = name
    return places


def _mapping_of(tensor: "torch.Tensor") -> SegmentMapping | None:
    try:
        return containing(tensor.data_ptr()) if tensor.numel() else None
    except (RuntimeError, ValueError):  # it has no memory of its own, or none yet
        return None


def _bits(tensor: "torch.Tensor") -> "torch.Tensor":
    """For a comparison in which NaN equals itself, and -0.0 does not equal 0.0."""
    import torch

    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
