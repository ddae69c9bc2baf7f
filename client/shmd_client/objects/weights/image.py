"""How weights lie in a segment, and how they get there.

On the CPU the segment is a safetensors file. That format allows no gap and nothing after the last
tensor, so the tensors end with the segment's last page, and spaces pad the header. A GPU's segment
has the same header, but gaps that align each tensor as torch would.
"""

import functools
import json
import mmap
import os
import struct
from dataclasses import dataclass
from typing import Any

import torch

from shmd_client.memory.copying import Report
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.memory.sizes import round_up
from shmd_client.objects.weights.source import (
    DTYPES,
    PAIRED,
    Shard,
    Source,
    Stored,
    is_floating,
    size_of,
)
from shmd_client.pickling.placing import CPU_ALIGNMENT, GPU_ALIGNMENT, copy_in
from shmd_client.pickling.spans import region_of
from shmd_client.process import threads
from shmd_client.torch_glue import private as torch_private
from shmd_client.torch_glue.tensors import host_bytes, tensor_over
from shmd_protos.errors import InvalidRequest

_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
# One thread reads this much in order, so that the kernel reads ahead of it.
_JOB = 16 << 20
# For a GPU, each thread has a pinned buffer as large as its job.
_GPU_JOB = 4 << 20
# What is converted at a time. It is still in the processor's cache from being read.
_PIECE = 1 << 20
# torch gives more elements than this to OpenMP, which hangs in a forked child.
_GRAIN = 32768


@dataclass(slots=True)
class _Run:
    """Elements that lie end to end both in a file and in the segment."""

    source: int
    target: int
    count: int
    stored: torch.dtype
    wanted: torch.dtype

    def offsets_of(self, element: int) -> tuple[int, int]:
        """In the file, and in the segment."""
        source, target = element * self.stored.itemsize, element * self.wanted.itemsize
        return self.source + source, self.target + target

    def is_followed_by(self, run: "_Run") -> bool:
        alike = self.stored == run.stored and self.wanted == run.wanted
        return alike and self.offsets_of(self.count) == (run.source, run.target)

    def split(self, nbytes: int) -> list["_Run"]:
        step = nbytes // max(self.stored.itemsize, self.wanted.itemsize)
        if self.count <= step:
            return [self]
        return [
            _Run(*self.offsets_of(start), min(step, self.count - start), self.stored, self.wanted)
            for start in range(0, self.count, step)
        ]


class Image:
    """The segment that a source makes. With a `code`, floating-point tensors get that dtype."""

    def __init__(self, source: Source, code: str, on_cpu: bool) -> None:
        self._tensors, metadata = _contents(source)
        self._entries: dict[str, Any] = {}
        entries, sizes = self._entries, {}
        for shard, found in self._tensors.items():
            for name, stored, shape, _, _ in found:
                if code and stored == PAIRED:
                    raise InvalidRequest(f"torch cannot convert {name!r} in {shard.path} from F4")
                wanted = code if code and is_floating(stored) else stored
                entries[name] = {"dtype": wanted, "shape": shape}
                sizes[name] = size_of(wanted, shape)
        end = 0
        # The roundest sizes come last, so each tensor is as well aligned as its own size is.
        for name in sorted(sizes, key=lambda name: min(sizes[name] & -sizes[name], CPU_ALIGNMENT)):
            entries[name]["data_offsets"] = end, end + sizes[name]
            end += round_up(sizes[name], 1 if on_cpu else GPU_ALIGNMENT)
        described = {_METADATA: metadata, **entries} if metadata else entries
        text = json.dumps(described, separators=(",", ":"), ensure_ascii=False).encode()
        self.size = round_up(_LENGTH.size + len(text) + end, mmap.PAGESIZE)
        length = self.size - end - _LENGTH.size
        self._header = _LENGTH.pack(length) + text.ljust(length)

    def write(self, mapping: SegmentMapping, report: Report) -> None:
        copy_in(mapping, [region_of(self._header)], report)
        memory = mapping.whole().data if mapping.device == "cpu" else None
        size = _JOB if memory else _GPU_JOB
        for shard in self._tensors:
            jobs = [job for run in self._runs(shard) for job in run.split(size)]
            with shard.reading() as file:
                work = functools.partial(_read_job, file, memory or mapping, report)
                threads.for_each(work, jobs, worth=shard.status.st_size // size)
        mapping.finish()

    def _runs(self, shard: Shard) -> list[_Run]:
        runs: list[_Run] = []
        for tensor in self._tensors[shard]:
            entry = self._entries[tensor.name]
            stored, wanted = DTYPES[tensor.code], DTYPES[entry["dtype"]]
            if stored == wanted:
                stored = wanted = torch.uint8
            target = len(self._header) + entry["data_offsets"][0]
            run = _Run(tensor.offset, target, tensor.nbytes // stored.itemsize, stored, wanted)
            if runs and runs[-1].is_followed_by(run):
                runs[-1].count += run.count
            elif run.count:
                runs.append(run)
        return runs


def tensors_in(mapping: SegmentMapping) -> dict[str, torch.Tensor]:
    """Each has a storage of its own size, or torch.save of one would write them all."""
    (length,) = _LENGTH.unpack(mapping.bytes(0, _LENGTH.size).data)
    entries = json.loads(mapping.bytes(_LENGTH.size, length).tobytes())
    entries.pop(_METADATA, None)
    memory = mapping.whole().data if mapping.device == "cpu" else None
    found = {}
    for name, entry in entries.items():
        dtype, shape, (start, stop) = DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
        if entry["dtype"] == PAIRED:
            shape[-1] //= 2
        offset, nbytes = _LENGTH.size + length + start, stop - start
        if not nbytes:
            found[name] = torch.empty(shape, dtype=dtype, device=mapping.device)
        elif memory:
            count = nbytes // dtype.itemsize
            flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
            found[name] = flat if len(shape) == 1 else flat.resize_(shape)
        else:
            found[name] = tensor_over(mapping.storage(offset, nbytes), dtype, tuple(shape))
    return found


def _contents(source: Source) -> tuple[dict[Shard, list[Stored]], dict[str, str]]:
    """Each shard's tensors, and the metadata. Where shards differ, the first one's counts."""
    tensors: dict[Shard, list[Stored]] = {}
    homes: dict[str, Shard] = {}
    metadata: dict[str, str] = {}
    for shard in source.shards:
        tensors[shard], more = shard.contents()
        metadata = more | metadata
        for tensor in tensors[shard]:
            if (first := homes.setdefault(tensor.name, shard)) is not shard:
                raise InvalidRequest(f"{tensor.name!r} is in both {first.path} and {shard.path}")
    for name, file in source.index.items():
        if name not in homes:
            raise InvalidRequest(f"{source.path} says that {name!r} is in {file}, which lacks it")
    return tensors, metadata


def _read_job(file: int, into: memoryview | SegmentMapping, report: Report, job: _Run) -> None:
    nbytes = job.count * job.wanted.itemsize
    if isinstance(into, memoryview):
        _fill(into[job.target : job.target + nbytes], file, job)
    else:
        with torch.cuda.device(into.device):  # or pinning would make a context on another
            pinned = torch.empty(job.count, dtype=job.wanted, device="cpu", pin_memory=True)
        _fill(host_bytes(pinned.untyped_storage(), 0, nbytes).data, file, job)
        tensor_over(into.storage(job.target, nbytes), job.wanted, (job.count,)).copy_(pinned)
    report(nbytes)


def _fill(target: memoryview, file: int, job: _Run) -> None:
    if job.stored == job.wanted:
        return _read(file, job.source, target)
    nbytes = job.count * job.stored.itemsize
    scratch, targets = bytearray(), _grains(target, job.wanted)
    for done in range(0, nbytes, _PIECE):
        if len(scratch) != (size := min(_PIECE, nbytes - done)):
            sources = _grains(scratch := bytearray(size), job.stored)
        _read(file, job.source + done, memoryview(scratch))
        torch_private.copy_each(targets[: len(sources)], sources)
        targets = targets[len(sources) :]


def _grains(memory: memoryview | bytearray, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    whole = torch.frombuffer(memory, dtype=dtype)
    return whole.split(_GRAIN) if whole.numel() > _GRAIN else (whole,)


def _read(file: int, offset: int, into: memoryview) -> None:
    """Not with mmap, which would kill the process if the file were truncated meanwhile."""
    while into:
        if not (got := os.preadv(file, [into], offset)):
            raise EOFError("it ends too soon")
        into, offset = into[got:], offset + got
