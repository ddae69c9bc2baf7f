"""Puts a file together in shared memory, with one copy of each tensor's bytes."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import torch

from shmd_client.checkpoints import archive
from shmd_client.checkpoints.arrays import is_dense, is_plain_memory, wait_for_gpus
from shmd_client.checkpoints.parts import ROW
from shmd_client.memory import copying
from shmd_client.memory.cuda import pinning
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.memory.sizes import round_up
from shmd_client.pickling.spans import of_buffer
from shmd_client.torch_glue.tensors import bytes_of
from shmd_protos.errors import DeviceUnavailable, OutOfMemory

_SHORT, _LONG = 4096, 1 << 20


class Image:
    """A file's plan. Dense tensors and storages are not read until `write`."""

    def __init__(self) -> None:
        self.nbytes = 0
        # A row for each gap. It follows the file's bytes in the segment.
        self.table: list[bytes] = []
        self._frames = [(0, b"")]
        # Where each gap is, and the tensor that goes there.
        self._gaps: list[int] = []
        self._tensors: list[torch.Tensor] = []
        self._owners: list[object] = []
        # If the caller has set this, it has also waited for the GPUs. It is called after the copy.
        self.check: Callable[[], object] | None = None
        self.gpus: set[torch.device] = set()

    def with_tensors(self, tensors: list[Any]) -> "Image":
        """A copy of the plan, with other tensors of the same dtypes and shapes in its gaps."""
        image = Image()
        image.nbytes, image.table, image._frames = self.nbytes, self.table[:], self._frames[:]
        image._gaps, image._tensors = self._gaps[:], tensors
        return image

    def add_bytes(self, content: bytes) -> tuple[int, int]:
        """Returns its offset and length in the file, as the other methods do."""
        return self._add(archive.Archive(len(content), [(0, content)], []), [])

    def add_tensor(self, tensor: torch.Tensor) -> tuple[int, int]:
        """As `torch.save` of a contiguous copy on the CPU."""
        if is_dense(tensor):
            return self._add(archive.of_dense(tensor.dtype, tensor.shape), [tensor])
        # Not with gaps: a reader takes an item that has a row in the table for a dense tensor.
        return self.add_bytes(archive.to_bytes(tensor.detach().cpu())[0])

    def add_object(self, obj: object, comment: bytes = b"") -> tuple[int, int]:
        """As `torch.save`. `comment` is the zip archive's, with which it ends."""
        laid_out, storages, owner = archive.of_object(obj, comment)
        self._owners.append(owner)
        return self._add(laid_out, [bytes_of(storage, 0, storage.nbytes()) for storage in storages])

    def add_raw(self, header: bytes, tensors: list[torch.Tensor]) -> None:
        """The header, and then the bytes of each dense tensor, with nothing between them."""
        self.add_bytes(header)
        for tensor in filter(torch.Tensor.numel, tensors):
            self._gaps.append(self.nbytes)
            self._tensors.append(tensor)
            self.nbytes += tensor.nbytes

    def _add(self, laid_out: archive.Archive, contents: list[torch.Tensor]) -> tuple[int, int]:
        start = round_up(self.nbytes, archive.ALIGNMENT)
        padding = -(start - self.nbytes), bytes(start - self.nbytes)
        for offset, frame in (padding, *laid_out.frames):
            at, last = self._frames[-1]
            # Short neighbours are joined, since each frame costs more than its bytes.
            if at + len(last) == start + offset and len(last) + len(frame) <= _SHORT:
                self._frames[-1] = at, last + frame
            else:
                self._frames.append((start + offset, frame))
        for (offset, length, first, second), content in zip(laid_out.gaps, contents, strict=False):
            row = ROW.pack(start, start + offset, length, start + first, start + second)
            self.table.append(row)
            self._gaps.append(start + offset)
            self._tensors.append(content)
        self.nbytes = start + laid_out.size
        return start, laid_out.size

    def write(self, mapping: SegmentMapping) -> None:
        memory, moves, others = mapping.whole().data, [], []
        for offset, frame in (*self._frames, (self.nbytes, b"".join(self.table))):
            memory[offset : offset + len(frame)] = frame
        for offset, tensor in zip(self._gaps, self._tensors, strict=True):
            if tensor.is_cpu and is_plain_memory(tensor):
                moves.append((mapping.address + offset, tensor.data_ptr(), tensor.nbytes))
            else:
                others.append((offset, tensor))
        self.gpus = {tensor.device for _, tensor in others if tensor.is_cuda}
        if not self.check:
            wait_for_gpus(tensor for _, tensor in others)
        pin(mapping, self.gpus)
        try:
            for offset, tensor in others:
                target = tensor_at(mapping.whole(), offset, tensor.dtype, tensor.shape)
                target.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
            copying.copy(moves)
        finally:
            for gpu in self.gpus:
                torch.cuda.current_stream(gpu).synchronize()
        if self.check:
            self.check()


def pin(mapping: SegmentMapping, gpus: set[torch.device]) -> None:
    """Pinning only makes a copy faster. A driver may refuse it, and ROCm has no cuInit."""
    for gpu in list(gpus)[:1]:
        with torch.cuda.device(gpu), contextlib.suppress(DeviceUnavailable, OutOfMemory):
            pinning.pin(mapping)


def tensor_at(memory: Any, offset: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=offset).view(shape)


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
        if len(found) < _LONG:
            target[: len(found)] = found
        else:  # most of the time goes to the target's new pages, which threads get in parallel
            copying.copy([(of_buffer(target).start, of_buffer(found).start, len(found))])
        self._position += len(found)
        return len(found)
