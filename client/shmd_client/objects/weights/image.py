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


@dataclass
class _Run:
    """Elements that lie end to end both in a file and in the segment."""

    source: int
    target: int
    count: int
    stored: torch.dtype
    wanted: torch.dtype

    def is_followed_by(self, run: "_Run") -> bool:
        return self.part(self.count, 0) == run.part(0, 0)

    def part(self, start: int, count: int) -> "_Run":
        source = self.source + start * self.stored.itemsize
        target = self.target + start * self.wanted.itemsize
        return _Run(source, target, min(count, self.count - start), self.stored, self.wanted)

    def split(self, nbytes: int) -> list["_Run"]:
        step = nbytes // max(self.stored.itemsize, self.wanted.itemsize)
        return [self.part(start, step) for start in range(0, self.count, step)]


class Image:
    """The segment that a source makes. With a `code`, floating-point tensors get that dtype."""

    def __init__(self, source: Source, code: str, on_cpu: bool) -> None:
        self._tensors, metadata = _contents(source)
        self._entries: dict[str, Any] = {}
        sizes = {}
        for name, (shard, tensor) in self._tensors.items():
            if code and tensor.code == PAIRED:
                raise InvalidRequest(f"torch cannot convert {name!r} in {shard.path} from {PAIRED}")
            wanted = code if code and is_floating(tensor.code) else tensor.code
            self._entries[name] = {"dtype": wanted, "shape": tensor.shape}
            sizes[name] = size_of(wanted, tensor.shape)
        end = 0
        # The roundest sizes come last, so each tensor is as well aligned as its own size is.
        for name in sorted(sizes, key=lambda name: min(sizes[name] & -sizes[name], CPU_ALIGNMENT)):
            self._entries[name]["data_offsets"] = end, end + sizes[name]
            end += round_up(sizes[name], 1 if on_cpu else GPU_ALIGNMENT)
        described = {_METADATA: metadata, **self._entries} if metadata else self._entries
        text = json.dumps(described, separators=(",", ":"), ensure_ascii=False).encode()
        self.size = round_up(_LENGTH.size + len(text) + end, mmap.PAGESIZE)
        length = self.size - end - _LENGTH.size
        self._header = _LENGTH.pack(length) + text.ljust(length)

    def write(self, mapping: SegmentMapping, report: Report) -> None:
        copy_in(mapping, [region_of(self._header)], report)
        size = _JOB if mapping.device == "cpu" else _GPU_JOB
        for shard, runs in self._runs().items():
            jobs = [job for run in runs for job in run.split(size)]
            with shard.reading() as file:
                work = functools.partial(_read_job, file, mapping, report)
                threads.for_each(work, jobs, worth=shard.status.st_size // size)
        mapping.finish()

    def _runs(self) -> dict[Shard, list[_Run]]:
        found: dict[Shard, list[_Run]] = {}
        for name, (shard, tensor) in self._tensors.items():
            entry, runs = self._entries[name], found.setdefault(shard, [])
            stored, wanted = DTYPES[tensor.code], DTYPES[entry["dtype"]]
            if stored == wanted:
                stored = wanted = torch.uint8
            target = len(self._header) + entry["data_offsets"][0]
            run = _Run(tensor.offset, target, tensor.nbytes // stored.itemsize, stored, wanted)
            if runs and runs[-1].is_followed_by(run):
                runs[-1].count += run.count
            else:
                runs.append(run)
        return found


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


def _contents(source: Source) -> tuple[dict[str, tuple[Shard, Stored]], dict[str, str]]:
    """Each tensor with its shard, and the metadata. Where shards differ, the first one's counts."""
    found: dict[str, tuple[Shard, Stored]] = {}
    metadata: dict[str, str] = {}
    for shard in source.shards:
        tensors, more = shard.contents()
        metadata = more | metadata
        for tensor in tensors:
            if (first := found.setdefault(tensor.name, (shard, tensor))[0]) is not shard:
                raise InvalidRequest(f"{tensor.name!r} is in both {first.path} and {shard.path}")
    for name, file in source.index.items():
        if name not in found:
            raise InvalidRequest(f"{source.path} says that {name!r} is in {file}, which lacks it")
    return found, metadata


def _read_job(file: int, mapping: SegmentMapping, report: Report, job: _Run) -> None:
    storage = mapping.storage(job.target, job.count * job.wanted.itemsize)
    target = tensor_over(storage, job.wanted, (job.count,))
    if mapping.device == "cpu":
        _fill(target, file, job)
    else:
        with torch.cuda.device(mapping.device):  # or pinning would make a context on another
            pinned = torch.empty(job.count, dtype=job.wanted, device="cpu", pin_memory=True)
        _fill(pinned, file, job)
        target.copy_(pinned)
    report(target.nbytes)


def _fill(target: torch.Tensor, file: int, job: _Run) -> None:
    if job.stored == job.wanted:
        return _read(file, job.source, _bytes_of(target))
    step = _PIECE // job.stored.itemsize
    scratch = torch.empty(min(step, job.count), dtype=job.stored, device="cpu")
    into, sources, targets = _bytes_of(scratch), scratch.split(_GRAIN), target.split(_GRAIN)
    for start in range(0, job.count, step):
        if job.count - start < scratch.numel():
            scratch = scratch[: job.count - start]
            into, sources = _bytes_of(scratch), scratch.split(_GRAIN)
        _read(file, job.source + start * job.stored.itemsize, into)
        first = start // _GRAIN
        torch_private.copy_each(targets[first : first + len(sources)], sources)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return host_bytes(tensor.untyped_storage(), 0, tensor.nbytes).data


def _read(file: int, offset: int, into: memoryview) -> None:
    """Not with mmap, which would kill the process if the file were truncated meanwhile."""
    while into:
        if not (got := os.preadv(file, [into], offset)):
            raise EOFError("it ends too soon")
        into, offset = into[got:], offset + got
