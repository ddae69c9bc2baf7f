"""Puts a file together in shared memory, with one copy of each tensor's bytes."""

import collections
import contextlib
import ctypes
import functools
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shmd_client import native
from shmd_client.checkpoints import archive
from shmd_client.memory.cuda import pinning
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.process import threads
from shmd_client.torch_glue import private as torch_private
from shmd_client.torch_glue.tensors import bytes_of
from shmd_protos.errors import DeviceUnavailable, OutOfMemory

_CHUNK = 4 << 20
_TOO_LARGE_TO_CACHE = 16 << 20

# The address to copy to, the address to copy from, and the length.
Move = tuple[int, int, int]


class Image:
    def __init__(self) -> None:
        self.nbytes = 0
        self._frames: list[tuple[int, bytes]] = []
        self._tensors: list[tuple[int, torch.Tensor]] = []
        self._table: list[bytes] = []
        # Their memos hold the temporaries that pickling made, which may own a storage's bytes.
        self._picklers: list[pickle.Pickler] = []

    @property
    def rows(self) -> int:
        return len(self._table)

    @property
    def size(self) -> int:
        return self.nbytes + self.rows * archive.ROW.size

    def add_bytes(self, content: bytes) -> tuple[int, int]:
        """Returns its offset and length in the file, as the other methods do."""
        return self._add(archive.Archive(len(content), [(0, content)], []), [])

    def add_tensor(self, tensor: torch.Tensor) -> tuple[int, int]:
        """As `torch.save` of a contiguous copy."""
        if is_dense(tensor):
            return self._add(_archive_for(tensor.dtype, tensor.shape), [tensor])
        torch.save(tensor.detach().cpu(), buffer := io.BytesIO())
        return self.add_bytes(buffer.getvalue())

    def add_object(self, obj: object, root: str) -> tuple[int, int]:
        """As `torch.save`."""
        pickler = _Pickler(buffer := io.BytesIO())
        pickler.dump(obj)
        self._picklers.append(pickler)
        contents = [bytes_of(storage, 0, storage.nbytes()) for storage in pickler.storages]
        sizes = [content.nbytes for content in contents]
        return self._add(archive.lay_out(buffer.getvalue(), sizes, root), contents)

    def _add(self, laid_out: archive.Archive, contents: list[torch.Tensor]) -> tuple[int, int]:
        start = self.nbytes + -self.nbytes % archive.ALIGNMENT
        if start > self.nbytes:
            self._frames.append((self.nbytes, bytes(start - self.nbytes)))
        self._frames += [(start + offset, frame) for offset, frame in laid_out.frames]
        for (offset, length, local, central), content in zip(laid_out.gaps, contents, strict=True):
            row = archive.ROW.pack(start, start + offset, length, start + local, start + central)
            self._table.append(row)
            if length:
                self._tensors.append((start + offset, content))
        self.nbytes = start + laid_out.size
        return start, laid_out.size

    def write(self, mapping: SegmentMapping) -> None:
        memory = mapping.whole().data
        for offset, frame in (*self._frames, (self.nbytes, b"".join(self._table))):
            memory[offset : offset + len(frame)] = frame
        gpus = {tensor.device for _, tensor in self._tensors if tensor.is_cuda}
        for gpu in gpus:
            torch.cuda.synchronize(gpu)  # other streams may still be writing the tensors
        if gpus:
            # Pinning only makes the copy faster. A driver may refuse it, and ROCm has no cuInit.
            unpinnable = contextlib.suppress(DeviceUnavailable, OutOfMemory)
            with torch.cuda.device(next(iter(gpus))), unpinnable:
                pinning.pin(mapping)
        moves = []
        try:
            for offset, tensor in self._tensors:
                if is_plain_memory(tensor):
                    moves.append((mapping.address + offset, tensor.data_ptr(), tensor.nbytes))
                else:
                    target = tensor_at(mapping, offset, tensor.dtype, tensor.shape)
                    target.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
            move(moves)
        finally:
            for gpu in gpus:
                torch.cuda.synchronize(gpu)


def is_dense(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether its values are just the bytes at its address."""
    return (
        tensor.is_cpu
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.data_ptr() != 0  # as FSDP leaves a parameter whose storage it has freed
    )


def tensor_at(
    mapping: SegmentMapping, offset: int, dtype: torch.dtype, shape: torch.Size
) -> torch.Tensor:
    flat = torch.frombuffer(mapping.whole(), dtype=dtype, count=shape.numel(), offset=offset)
    return flat.view(shape)


def move(moves: Sequence[Move]) -> None:
    total = sum(length for _, _, length in moves)
    memcpy: Callable[[int, int, int], object] = ctypes.memmove
    if total >= _TOO_LARGE_TO_CACHE:
        memcpy = native.core.copy_past_cache
    pieces = (
        (target + done, source + done, min(_CHUNK, length - done))
        for target, source, length in moves
        for done in range(0, length, _CHUNK)
    )
    threads.for_each(lambda piece: memcpy(*piece), pieces, worth=total // _CHUNK)


class _Pickler(pickle.Pickler):
    """Refers to storages as `torch.save` does, and collects them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=torch.serialization.DEFAULT_PROTOCOL)
        self.storages: list[torch.UntypedStorage] = []
        self._keys: dict[tuple[object, ...], str] = {}

    def persistent_id(self, obj: Any) -> tuple[object, ...] | None:
        if isinstance(obj, _Bytes):
            return "storage", torch.UntypedStorage, "0", "cpu", obj.count
        if isinstance(obj, torch.TypedStorage):
            storage, itemsize = torch_private.untyped(obj), obj.dtype.itemsize
            kind = getattr(torch, torch_private.storage_class_name(obj))
        elif isinstance(obj, torch.UntypedStorage):
            storage, itemsize, kind = obj, 1, torch.UntypedStorage
        else:
            return None
        # torch has one Python object for a storage, and `storages` keeps its id from being reused.
        if (id(storage), kind) not in self._keys:
            self._keys[id(storage), kind] = str(len(self.storages))
            self.storages.append(storage)
        key, location = self._keys[id(storage), kind], torch.serialization.location_tag(storage)
        return "storage", kind, key, location, storage.nbytes() // itemsize


class _Bytes:
    """Pickles as a storage of that many."""

    def __init__(self, count: int) -> None:
        self.count = count


class _Contiguous:
    """Pickles as such a tensor, without taking its memory."""

    def __init__(self, dtype: torch.dtype, shape: torch.Size) -> None:
        self._dtype, self._shape = dtype, shape

    def __reduce__(self) -> tuple[Any, ...]:
        storage = _Bytes(self._shape.numel() * self._dtype.itemsize)
        strides = torch.empty(self._shape, device="meta").stride()
        hooks: dict[int, object] = collections.OrderedDict()
        arguments = storage, 0, tuple(self._shape), strides, False, hooks, self._dtype
        return torch_private.rebuild_dense_with_dtype, arguments


@functools.lru_cache(maxsize=4096)
def _archive_for(dtype: torch.dtype, shape: torch.Size) -> archive.Archive:
    _Pickler(buffer := io.BytesIO()).dump(_Contiguous(dtype, shape))
    return archive.lay_out(buffer.getvalue(), [shape.numel() * dtype.itemsize])


class Window(io.RawIOBase):
    """Memory as a file to read. BytesIO would begin with a copy."""

    def __init__(self, memory: memoryview) -> None:
        self._memory, self._position = memory, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, len(self._memory))[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        found = self._memory[self._position : self._position + len(target)]
        target[: len(found)] = found
        self._position += len(found)
        return len(found)
