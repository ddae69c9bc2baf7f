"""Has `torch.save` lay out its zip archive, with gaps in place of the storages' bytes.

A plain `torch.save` would copy and checksum every byte while training waits. Here the trainer
copies each storage straight into its gap, and the writer fills in the checksums.
"""

import contextlib
import copy
import copyreg
import functools
import io
import itertools
import pickle
import re
import types
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import serialization

from shmd_client.checkpoints import arrays
from shmd_client.torch_glue import private as torch_private
from shmd_client.torch_glue.tensors import tensor_over
from shmd_protos.errors import ShmdError

# A record's CRC-32 is in two places: after this signature, which follows its bytes, and in its
# entry in the directory at the archive's end. The groups are that CRC and the storage's key.
_TRAILER = b"PK\7\x08"
_STORAGE_ENTRY = re.compile(rb"PK\x01\x02.{12}(.{4}).{26}archive/data/(\d+)", re.DOTALL)
# zipfile puts the first in the record's header instead.
_CRC_IN_HEADER, _CRC_IN_ENTRY = 14, 16
# torch aligns the tensors within an archive to this, so each archive must start at a multiple.
ALIGNMENT = 64
_SMALL = 64 << 10


class Archive(NamedTuple):
    size: int
    # All but the gaps, as offsets and what goes there.
    frames: list[tuple[int, bytes]]
    # Each gap's offset and length, and the offsets of its two checksums.
    gaps: list[tuple[int, int, int, int]]


def of_object(obj: object, comment: bytes = b"") -> tuple[Archive, list[Any], object]:
    """Also returns the storage for each gap, and what must be kept until those are copied."""
    file, pickler = _save(obj, _Frames, 2, id)
    start, tail = file.frames[-1]
    tail[-2:] = len(comment).to_bytes(2, "little") + comment
    # With no gaps the pickle is in the tail too, and it may have another archive in it.
    entries = _STORAGE_ENTRY.finditer(tail) if start else ()
    stored = [(pickler.storages[entry[2].decode()], start + entry.start(1)) for entry in entries]
    stored = [(storage, checksum) for storage, checksum in stored if storage.nbytes()]
    gaps, pairs = [], itertools.pairwise(file.frames)
    for (storage, checksum), ((offset, frame), (end, after)) in zip(stored, pairs, strict=True):
        offset += len(frame)
        if end - offset != storage.nbytes() or not after.startswith(_TRAILER):
            raise ShmdError(f"torch {torch.__version__} lays out files in a new way. Upgrade shmd.")
        gaps.append((offset, end - offset, end + len(_TRAILER), checksum))
    frames = [(offset, bytes(frame)) for offset, frame in file.frames]
    return Archive(start + len(tail), frames, gaps), [storage for storage, _ in stored], pickler


@functools.lru_cache(maxsize=4096)
def of_dense(dtype: torch.dtype, shape: torch.Size) -> Archive:
    """That of any contiguous tensor on the CPU. An empty one has no gap."""
    storage = torch.UntypedStorage(nbytes := shape.numel() * dtype.itemsize, device="cpu")
    if not 0 < nbytes < _SMALL:
        return of_object(tensor_over(storage, dtype, shape))[0]  # which never touches the storage
    # torch's own takes 1.5 KiB more than the values. This has only what `torch.load` reads.
    theirs = zipfile.ZipFile(io.BytesIO(to_bytes(tensor_over(storage, dtype, shape))[0]))
    values = zipfile.ZipInfo("archive/data/0")
    values.extra = b"FB\x10\0" + bytes(16)  # padding, as torch's, up to ALIGNMENT
    with zipfile.ZipFile(file := io.BytesIO(), "w") as ours:
        ours.writestr(values, bytes(nbytes))
        for name in ("archive/data.pkl", "archive/byteorder", "archive/version"):
            ours.writestr(zipfile.ZipInfo(name), theirs.read(name))
    whole, end = file.getvalue(), ALIGNMENT + nbytes
    gap = ALIGNMENT, nbytes, _CRC_IN_HEADER, ours.start_dir + _CRC_IN_ENTRY
    return Archive(len(whole), [(0, whole[:ALIGNMENT]), (end, whole[end:])], [gap])


def to_bytes(
    obj: object, protocol: int = 2, check: Callable[[object], object] = id
) -> tuple[bytes, list[object], list[torch.UntypedStorage]]:
    """A whole archive, and the objects and storages in it. `check` may refuse an object."""
    file, pickler = _save(obj, io.BytesIO, protocol, check)
    met = [found for _, found in pickler.memo.copy().values()]
    return file.getvalue(), met, list(pickler.storages.values())


def _save(obj: object, new_file: Any, protocol: int, check: Any) -> tuple[Any, Any]:
    """torch reads storages only at the end, and a `__getstate__` may have filled one again by then.

    If one has, another attempt copies the tensors that the objects of its class give.
    """
    reusing: set[type] = set()
    while True:
        # `torch.save` only passes it to `_Pickler.dump`.
        job = types.SimpleNamespace(obj=obj, protocol=protocol, check=check, reusing=reusing)
        file, job.skips = new_file(), new_file is _Frames
        with contextlib.ExitStack() as job.undo:
            job.undo.callback(serialization.set_crc32_options, serialization.get_crc32_options())
            serialization.set_crc32_options(True)  # or only the gaps would get checksums
            torch.save(job, file, _MODULE, protocol)
        pickler = vars(job).pop("pickler")
        changed = {kind for kind, t, before in pickler.lent if arrays.checksum(t) != before}
        if not changed:
            return file, pickler
        reusing |= changed


class _Frames(io.RawIOBase):
    """The file for `torch.save`, which seeks only to skip a storage."""

    def __init__(self) -> None:
        self.frames = [(0, bytearray())]

    def write(self, data: Any) -> int:
        self.frames[-1][1].extend(data)
        return len(data)

    def seek(self, length: int, whence: int = io.SEEK_CUR) -> int:
        start, frame = self.frames[-1]
        self.frames.append((start + len(frame) + length, bytearray()))
        return self.frames[-1][0]


class _Pickler(pickle.Pickler):
    """Notes the storages. Its memo holds the temporaries of pickling, which may own their bytes."""

    def __init_subclass__(cls: Any) -> None:
        """`torch.save` puts its `persistent_id` in a subclass. Ours is to come first."""
        cls.torchs_id, cls.persistent_id = cls.persistent_id, _Pickler.persistent_id

    def persistent_id(self: Any, obj: Any) -> object:
        if not isinstance(obj, (torch.TypedStorage, torch.UntypedStorage)):
            return None
        _, _, key, _, _ = reference = self.torchs_id(obj)
        storage = torch_private.untyped(obj) if isinstance(obj, torch.TypedStorage) else obj
        self.storages[key] = storage
        return reference

    def reducer_override(self: Any, obj: Any) -> Any:
        self.job.check(obj)
        kind = type(obj)
        if not _has_own_hook(kind) or isinstance(obj, type) or kind in copyreg.dispatch_table:
            return NotImplemented
        if isinstance(reduced := obj.__reduce_ex__(self.job.protocol), str):
            return reduced
        leaves = list(arrays.leaves_of(reduced[1:3]))
        tensors = [leaf for leaf in leaves if arrays.is_dense(leaf) and leaf.data_ptr()]
        if kind not in self.job.reusing:
            self.lent += [(kind, tensor, arrays.checksum(tensor)) for tensor in tensors]
            return reduced
        copies = {id(leaf): leaf for leaf in leaves if type(leaf) not in (tuple, list, dict)}
        copies |= {id(tensor): tensor.detach().clone() for tensor in tensors}
        return reduced[0], *copy.deepcopy(reduced[1:3], copies), *reduced[3:]

    def dump(self: Any, job: Any) -> None:
        job.pickler, self.job, self.storages = self, job, dict[str, torch.UntypedStorage]()
        # Each tensor that an object's own hook has given, with that class and its checksum then.
        self.lent = list[tuple[type, torch.Tensor, bytes]]()
        super().dump(job.obj)
        del type(self).torchs_id  # it holds the storages, and a class lasts until a collection
        if job.skips:
            # Only now: under skip_data, torch refuses to pickle quantised and nested tensors.
            job.undo.enter_context(serialization.skip_data())


_MODULE = types.SimpleNamespace(__name__="pickle", Pickler=_Pickler)


def _has_own_hook(kind: type) -> bool:
    hooks = (getattr(kind, name, None) for name in ("__reduce__", "__reduce_ex__", "__getstate__"))
    homes = (hook.__module__ for hook in hooks if isinstance(hook, types.FunctionType))
    return any(str(home).partition(".")[0] not in ("torch", "numpy") for home in homes)
