"""A segment as this process has it mapped. The mapping is the lease."""

from __future__ import annotations

import abc
import bisect
import functools
import math
import os
import warnings
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from shmd_client import native, torch_glue
from shmd_client.link.link import Link
from shmd_client.memory.reservations import Reservation
from shmd_client.process import address_space, no_fork
from shmd_protos.advice import SEE_DOCTOR, how_to_let_go
from shmd_protos.errors import InvalidRequest, Mismatch, OutOfMemory, PermissionDenied, with_remedy
from shmd_protos.units import format_size
from shmd_protos.v1 import shmd_pb2 as pb

if TYPE_CHECKING:
    import torch


class PrivateMemoryWarning(UserWarning):
    """Something that looks shared is in fact each process's own copy.

    shmd gives this warning when `share_memory()` is called on a read-only tensor, whose writes stay
    private, and when much of an object cannot be put in shared memory. See `shmd.private_bytes`.
    """


@functools.cache
def tensor_glue() -> Any:
    """`torch_glue.tensors`. An import statement in each call would add 5% to an attach."""
    torch_glue.require()
    from shmd_client.torch_glue import tensors

    return tensors


class Memory(abc.ABC):
    """Bytes at an address, which live as long as any array or storage over them."""

    address: int
    size: int
    device = "cpu"
    # Whether a write faults. Where a read-only mapping is not protected, it goes to private pages.
    protected = False

    @abc.abstractmethod
    def whole(self) -> npt.NDArray[np.uint8]: ...

    def bytes(self, offset: int, nbytes: int) -> npt.NDArray[np.uint8]:
        """The memory itself if it is the CPU's, and a copy if it is a GPU's."""
        self.check_range(offset, nbytes)
        part = self.whole()[offset : offset + nbytes]
        part.flags.writeable = not self.protected
        return part

    def storage(self, offset: int, nbytes: int, through: str | None = None) -> torch.UntypedStorage:
        """A GPU's is reached `through` the GPU with that pool name, if this process sees it."""
        self.check_range(offset, nbytes)
        storage: torch.UntypedStorage = tensor_glue().storage_over(self.whole(), offset, nbytes)
        return storage

    def finish(self) -> None:  # noqa: B027
        """Wait for writes that this process has launched but not yet made. A CPU has none."""

    def check_range(self, offset: int, nbytes: int) -> None:
        if not 0 <= offset < offset + nbytes <= self.size:
            raise InvalidRequest(f"{nbytes:,} bytes at {offset:,} are not within {self.size:,}")


class PrivateMemory(Memory):
    """Stands in for a mapping."""

    def __init__(self, data: npt.ArrayLike, device: str = "cpu") -> None:
        self._data: npt.NDArray[np.uint8] = np.asarray(data)
        self.address, self.size, self.device = self._data.ctypes.data, len(self._data), device

    def whole(self) -> npt.NDArray[np.uint8]:
        return self._data


class SegmentMapping(Memory):
    """Lets go of the segment when it is collected."""

    # For a Lock's segment: the presence key, the pid and the thread with which this process last
    # took it. Here, since all its handles share this.
    locked_by = (0, 0, 0)

    def __init__(self, link: Link, segment: pb.Segment, readonly: bool) -> None:
        self.link = link
        self.segment = segment
        self.readonly = readonly
        self.daemon_id = link.daemon_id
        # Keeps others from taking the name anew, should the daemon be lost. See `marks.take`.
        self.mark: object = None
        self.size = segment.size
        # Whether a later request may be given this mapping, private writes and all. Not an
        # object's: a server merges an adapter into what it loads, and an optimizer steps in place.
        self.reusable = not (readonly and segment.spec.kind in ("object", "version", "weights"))
        # Starts its tickets, so that a receiver can tell which of our mappings each came from.
        self.label = "" if self.reusable else os.urandom(8).hex()

    def _map_file(self, descriptor: int, length: int, flags: int) -> native.core.Region:
        try:
            return native.core.Region(descriptor, length, flags)
        except TimeoutError:
            raise  # from the caller's alarm
        except PermissionError as error:
            problem = "this process may not map the daemon's memory"
            raise with_remedy(PermissionDenied, problem, SEE_DOCTOR) from error
        except OSError as error:
            reason = why_unmappable(length, error)
            raise OutOfMemory(f"cannot map {format_size(self.size)}: {reason}") from error

    @abc.abstractmethod
    def prepare(self, descriptor: int, room: Reservation) -> None:
        """Make new memory usable and all zeros. Only the creator calls this."""

    def tensor(self, through: str | None = None) -> torch.Tensor:
        """The whole segment, as its spec describes it."""
        spec, tensors = self.segment.spec, tensor_glue()
        dtype, shape = tensors.find_dtype(spec.dtype), tuple(spec.shape)
        if dtype is None:
            raise Mismatch(
                f'"{self.segment.name}" has dtype {spec.dtype}, which torch lacks. If NumPy has '
                "it, use attach_array."
            )
        # An empty storage could not keep the mapping alive, so an empty tensor gets one element.
        nbytes = max(math.prod(shape), 1) * dtype.itemsize
        tensor: torch.Tensor = tensors.tensor_over(self.storage(0, nbytes, through), dtype, shape)
        return tensor

    def open(self) -> None:
        """The part of mapping that may be slow, and so must not hold up a fork. A CPU has none."""

    def reached_through(self, storage: torch.UntypedStorage) -> str | None:
        """The pool name of the GPU that torch takes a storage over this mapping to be on."""
        return None

    def written(self, start: int, stop: int) -> int:
        """How many bytes between these addresses are in pages that only this process sees."""
        return 0

    @property
    def forgotten(self) -> bool:
        """Whether the link has found its daemon replaced by one that knows nothing of this."""
        return self.daemon_id != self.link.daemon_id


# A collected mapping's entries stay until they are replaced or swept. A callback that removed them
# could run in the middle of another change, and would swallow a Ctrl-C that struck inside it.
_by_id: dict[tuple[int, bool], weakref.ref[SegmentMapping]] = {}
_sweep_at = 0
# Sorted. Searches are by `(address,)`, which goes before the entry that starts there.
_by_address: list[tuple[int, weakref.ref[SegmentMapping]]] = []
# `no_fork` keeps other threads out of those tables, but not a signal handler or a finalizer. One
# that finds them in use leaves its mapping here, for the next `register` to enter.
_arrivals: list[weakref.ref[SegmentMapping]] = []
_in_use = False


def register(mapping: SegmentMapping) -> None:
    global _in_use
    with no_fork:
        _arrivals.append(weakref.ref(mapping))
        if _in_use:
            return
        try:
            _in_use = True
            while _arrivals:
                _enter(_arrivals[0])
                del _arrivals[0]
        finally:
            _in_use = False


def _enter(ref: weakref.ref[SegmentMapping]) -> None:
    global _sweep_at, _by_address
    if not (mapping := ref()):
        return
    if mapping.reusable:
        _by_id[mapping.segment.id, mapping.readonly] = ref
    first = bisect.bisect(_by_address, (mapping.address,))
    end = bisect.bisect(_by_address, (mapping.address + mapping.size,), first)
    _by_address[first:end] = [(mapping.address, ref)]
    if len(_by_address) + len(_by_id) > _sweep_at:
        for key in [key for key, ref in _by_id.items() if not ref()]:
            del _by_id[key]
        _by_address = [(start, ref) for start, ref in _by_address if ref()]
        _sweep_at = 4 * len(_by_address) + 256


def mapped(segment_id: int, readonly: bool) -> SegmentMapping | None:
    for arrival in _arrivals.copy():
        if (m := arrival()) and m.reusable and (m.segment.id, m.readonly) == (segment_id, readonly):
            return m
    ref = _by_id.get((segment_id, readonly))
    return ref() if ref else None


def mapped_ids() -> set[int]:
    """Of all segments that this process maps, whether or not `mapped` would give them."""
    return {mapping.segment.id for _, ref in _by_address if (mapping := ref())}


def containing(address: int) -> SegmentMapping | None:
    global _in_use
    with no_fork:
        was_in_use = _in_use
        try:
            _in_use = True
            for ref in _arrivals:
                if (mapping := ref()) and 0 <= address - mapping.address < mapping.segment.size:
                    return mapping
            index = bisect.bisect(_by_address, (address + 1,)) - 1
            mapping = _by_address[index][1]() if index >= 0 else None
        finally:
            _in_use = was_in_use
    return mapping if mapping and address < mapping.address + mapping.segment.size else None


def why_unmappable(size: int, error: OSError) -> str:
    """For an mmap that failed. It samples, as this process may be unable to map a long list."""
    sample = [m.segment for _, ref in _by_address[:: len(_by_address) // 500 + 1] if (m := ref())]
    let_go = ""
    for kind, _ in Counter(segment.spec.kind for segment in sample).most_common(1):
        name = next(segment.name for segment in sample if segment.spec.kind == kind)
        example = name and f', such as "{name}"'
        let_go = (
            f'Of the segments that it maps, the greatest number are of kind "{kind}"{example}: '
            f"{how_to_let_go(kind)}"
        )
    return address_space.shortage(size, error, let_go)


def _warn_of_forgotten(link: Link) -> None:
    with no_fork:
        held = [m for _, ref in _by_address if (m := ref()) and m.link is link and m.forgotten]
    if names := sorted({m.segment.name or f"an unnamed {m.segment.spec.kind}" for m in held}):
        more = f" and {len(names) - 20} more" if len(names) > 20 else ""
        warnings.warn(
            f"the shmd daemon at {link.address} was replaced and has forgotten its names. This "
            f"process still holds {', '.join(names[:20])}{more}: the data is intact and shared "
            "with its old holders, and nobody can acquire it until they have all let go.",
            RuntimeWarning,
            stacklevel=2,
        )


Link.on_new_daemon.append(_warn_of_forgotten)
