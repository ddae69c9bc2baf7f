"""Frees what a build leaves behind, or its process would keep a second copy."""

import contextlib
import gc
import mmap
import sys
from pathlib import Path

from shmd_client import torch_glue
from shmd_client.link.link import Link
from shmd_client.memory.reservations import reserve
from shmd_client.process import libc
from shmd_protos.errors import OutOfMemory

# A full collection takes a quarter of a second in a process that has imported transformers.
WORTH_COLLECTING = 16 << 20
# PF_FORKNOEXEC, among the flags in /proc/PID/stat.
_FORKED_WITHOUT_EXEC = 0x40
# About what a collection copies for each block of Python's allocator.
_BYTES_PER_BLOCK = 80


class Leftovers:
    """The private memory that this process gains from now on."""

    def __init__(self, link: Link) -> None:
        self._link, self._before = link, _private_bytes()

    def free(self, in_use: int = 0) -> None:
        """Collects only if much more than `in_use` is left, or if a GPU may have some."""
        libc.trim_heap()
        on_gpu = torch_glue.is_imported() and sys.modules["torch"].cuda.is_initialized()
        if on_gpu or _private_bytes() - self._before - in_use >= WORTH_COLLECTING:
            free_if_there_is_room(self._link)


def _private_bytes() -> int:
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    return (resident - shared) * mmap.PAGESIZE


def free(generation: int = 2) -> None:
    """What is in cycles, in malloc's heap and in torch's cache."""
    gc.collect(generation)
    libc.trim_heap()
    if torch_glue.is_imported():
        import torch

        with contextlib.suppress(RuntimeError):  # a GPU that has faulted can free nothing
            torch.cuda.empty_cache()  # which does nothing until CUDA has started


def free_if_there_is_room(link: Link) -> None:
    """A full collection writes to every object, so a forked process copies its parent's heap."""
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    if not flags & _FORKED_WITHOUT_EXEC:
        return free()
    free(generation=1)
    heap = _BYTES_PER_BLOCK * sys.getallocatedblocks()
    with contextlib.suppress(OutOfMemory), reserve(link, heap, heap, "A collection"):
        free()
