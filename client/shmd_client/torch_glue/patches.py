"""Every change that shmd makes to another library, and the one way to make it.

docs/patches.md has a row for each entry of the table, which says when the patch is made.
This module imports none of the libraries.
"""

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from shmd_protos.errors import ShmdError


def _each(owners: str, attributes: str) -> list[str]:
    return [f"{owner}.{attribute}" for owner in owners.split() for attribute in attributes.split()]


_LOKY = "loky.backend.reduction joblib.externals.loky.backend.reduction"
_PICKLERS = (
    "multiprocessing.reduction.ForkingPickler multiprocess.reduction.ForkingPickler "
    "billiard.reduction.ForkingPickler joblib.pool.CustomizablePickler "
    "loky.backend.reduction.CustomizablePickler "
    "joblib.externals.loky.backend.reduction.CustomizablePickler"
)

# A name that ends in ".*" stands for any attribute of that class.
TABLE = [
    # Register the "shmd" backend.
    ["torch.distributed.Backend"],
    # Patch the libraries that are imported later.
    ["sys.meta_path"],
    # Tell torch that a storage over a segment is shared already.
    _each("torch.UntypedStorage", "is_shared share_memory_ new __reduce__"),
    # Send what is in a segment by reference, and take that back if the send fails.
    _each(_PICKLERS, "reducer_override dump shmd_guest")
    + _each(_LOKY, "dump")
    + _each("multiprocessing multiprocess billiard", "connection.Connection.send"),
    # Keep a frozen base shared, and refuse to train the same memory in several ranks.
    [
        "torch.nn.Module.to",
        "torch.distributed._broadcast_coalesced",
        "torch.nn.parallel.DistributedDataParallel.__init__",
    ],
    # Make no driver call while a CUDA graph is being captured.
    _each("torch.cuda.CUDAGraph torch.accelerator.Graph", "capture_begin capture_end"),
    # These may free or change what a save with overlap is still copying.
    _each("torch.UntypedStorage", "resize_ _share_fd_cpu_ _share_filename_cpu_")
    + _each("torch.Tensor", "resize_ resize_as_ data numpy __dlpack__")
    + _each("torch.cuda.CUDAGraph torch.accelerator.Graph", "capture_begin replay"),
    # cudaMallocAsync's allocator asserts on memory that is not its own.
    ["torch.Tensor.record_stream"],
    # In a rank of shmd.spawn, these would use GPU 0 before the rank has chosen its own.
    ["torch.cuda.Stream.__new__", "torch.Tensor.pin_memory"],
    # A worker of shmd.DataLoader collates straight into a segment.
    [
        "torch.UntypedStorage._new_shared",
        "torch.utils.data._utils.collate.default_collate_fn_map",
        "torch.utils.data._utils.fetch._MapDatasetFetcher.fetch",
    ],
    # Give NCCL the GPU tensors of batch_isend_irecv, and keep the Work of a Join alive.
    [
        "torch.distributed.distributed_c10d._check_p2p_op_list",
        "torch.distributed.algorithms.join.Join.notify_join_context",
    ],
    # torch 2.6 neither shuts down a group written in Python nor keeps its Work.
    ["torch.distributed.distributed_c10d._shutdown_backend", "torch.distributed.Work.*"],
    # Before torch 2.8, let a group without rank 0 save.
    ["torch.distributed.checkpoint.utils._DistWrapper.__init__"],
    # Have a checkpoint on disk before Lightning looks for it, and find "last" in a bucket.
    _each(
        "lightning.pytorch pytorch_lightning",
        "Trainer.save_checkpoint callbacks.ModelCheckpoint.file_exists "
        "callbacks.ModelCheckpoint._find_last_checkpoints",
    ),
    # Send a trainer's files to memory, and read them from there.
    _each("torch", "save load") + _each("safetensors", "torch.save_file torch.load_file safe_open"),
    # Have a trainer's folder on disk before anything looks for it, and see what a build looks for.
    ["os.stat", "os.lstat", "os.access", "pathlib.Path.stat"],
]
NAMES = frozenset(name for names in TABLE for name in names)


def wrap(name: str, replace: Callable[[Any], Any], *, owner: object = None) -> None:
    """Set the attribute `name` to `replace(theirs)`. Its module must have been imported.

    A plain function takes on the name and docstring of the one that it replaces. Outside torch,
    `theirs` is None if there is no such attribute yet. Pass `owner` for a class that `name` does
    not lead to, because the library makes it at run time.
    """
    path, _, attribute = name.rpartition(".")
    if f"{path}.*" not in NAMES:
        _check(name)
    owner = owner or _find(path)
    theirs = _find(name) if name.startswith("torch.") else getattr(owner, attribute, None)
    ours = replace(theirs)
    if inspect.isfunction(ours) and theirs is not None and ours is not theirs:
        functools.update_wrapper(ours, theirs)
    setattr(owner, attribute, ours)


def around(name: str, ours: Callable[..., Any]) -> None:
    """As `wrap`, for a function or method. Each call becomes `ours(theirs, *its arguments)`."""
    wrap(name, lambda theirs: lambda *args, **keywords: ours(theirs, *args, **keywords))


def before_stat(ours: Callable[[Any], None], names: tuple[str, ...] = ("stat",)) -> None:
    """Call `ours(path)` whenever Python asks about a file, for which it has no audit event."""
    stat = functools.partial(_stat, ours)  # which can be pickled, and is no method in a class
    for name in names:
        theirs = getattr(os, name)
        wrap(f"os.{name}", lambda old: functools.update_wrapper(functools.partial(stat, old), old))
        for option in ("fd", "dir_fd", "follow_symlinks", "effective_ids"):
            functions = getattr(os, f"supports_{option}")
            functions.update([getattr(os, name)] * (theirs in functions))
    if sys.version_info < (3, 11):  # its pathlib has kept the original
        around("pathlib.Path.stat", stat)


def _stat(ours: Callable[[Any], None], theirs: Any, path: Any, *args: Any, **options: Any) -> Any:
    ours(path)
    return theirs(path, *args, **options)


@contextlib.contextmanager
def also_where_imported(*names: str) -> Iterator[None]:
    """Carry the patches of these into each module that has imported one, under whatever name."""
    before = list(map(_find, names))
    yield
    ours = {id(theirs): _find(name) for name, theirs in zip(names, before, strict=True)}
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            attributes = object.__getattribute__(module, "__dict__")  # a lazy one stays unloaded
            attributes |= {k: ours[id(v)] for k, v in list(attributes.items()) if id(v) in ours}


def in_place(name: str) -> Any:
    """A list, dict or registry of the table, for the caller to add to."""
    _check(name)
    return _find(name)


def _check(name: str) -> None:
    if name not in NAMES:
        raise LookupError(f"{name} is not in the table of {__name__}. List it there first.")


def _find(name: str) -> Any:
    if module := sys.modules.get(name):
        return module
    path, _, attribute = name.rpartition(".")
    if not (path and hasattr(owner := _find(path), attribute)):
        raise ShmdError(
            f"shmd must patch {name}, which is not there. Upgrade shmd, or use a release of that "
            "library that has it."
        )
    return getattr(owner, attribute)
