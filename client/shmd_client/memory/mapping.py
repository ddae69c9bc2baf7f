"""A segment as this process has it mapped. The mapping is the lease."""

import abc
import bisect
import math
import warnings
import weakref

import torch

from shmd_client.connection import link as links
from shmd_client.connection.link import Link
from shmd_client.memory.arguments import parse_dtype
from shmd_client.memory.storage import tensor_over
from shmd_client.process import no_fork
from shmd_protos.errors import InvalidRequest
from shmd_protos.v1 import shmd_pb2 as pb


class Mapping(abc.ABC):
    """Lives as long as any storage over it, and lets go of the segment when it is collected."""

    address: int
    # Whether a write faults. Where a read-only mapping is not protected, it goes to private pages.
    protected = False

    def __init__(self, link: Link, segment: pb.Segment, readonly: bool) -> None:
        self.link = link
        self.segment = segment
        self.readonly = readonly
        self.daemon_id = link.daemon_id
        # Whether a later request may be given this mapping, private writes and all. Not a channel's
        # version: an optimizer steps in place on the state that it loads.
        self.reusable = not (readonly and segment.generation)

    @abc.abstractmethod
    def prepare(self, descriptor: int) -> None:
        """Make new memory usable and all zeros. Only the creator calls this."""

    @abc.abstractmethod
    def storage(self, offset: int, nbytes: int, through: str | None = None) -> torch.UntypedStorage:
        """A shared storage over part of the segment, which keeps this mapping alive.

        A GPU's memory is reached `through` the GPU with that pool name, if this process sees it.
        """

    def finish(self) -> None:  # noqa: B027
        """Wait for writes that this process has launched but not yet made. A CPU has none."""

    def check_range(self, offset: int, nbytes: int) -> None:
        if not 0 <= offset < offset + nbytes <= self.segment.size:
            raise InvalidRequest(
                f"{nbytes:,} bytes at {offset:,} are not within a segment of {self.segment.size:,}"
            )

    def tensor(self, through: str | None = None) -> torch.Tensor:
        """The whole segment, as its spec describes it."""
        spec = self.segment.spec
        dtype, shape = parse_dtype(spec.dtype), tuple(spec.shape)
        # An empty storage could not keep us alive, so an empty tensor gets one element.
        nbytes = max(math.prod(shape), 1) * dtype.itemsize
        return tensor_over(self.storage(0, nbytes, through), dtype, shape)

    @property
    def forgotten(self) -> bool:
        """Whether the link has found its daemon replaced by one that knows nothing of this."""
        return self.daemon_id != self.link.daemon_id


# A collected mapping's entries stay until they are replaced or swept. A callback that removed them
# could run in the middle of another change, and would swallow a Ctrl-C that struck inside it.
_by_id: "dict[tuple[int, bool], weakref.ref[Mapping]]" = {}
_sweep_at = 0
# Sorted by address.
_starts: list[int] = []
_refs: "list[weakref.ref[Mapping]]" = []


def register(mapping: Mapping) -> None:
    global _sweep_at
    with no_fork:
        if mapping.reusable:
            _by_id[mapping.segment.id, mapping.readonly] = weakref.ref(mapping)
        first = bisect.bisect_left(_starts, mapping.address)
        last = bisect.bisect_left(_starts, mapping.address + mapping.segment.size, first)
        _starts[first:last], _refs[first:last] = [mapping.address], [weakref.ref(mapping)]
        if len(_refs) + len(_by_id) > _sweep_at:
            for key in [key for key, ref in _by_id.items() if not ref()]:
                del _by_id[key]
            live = [(start, ref) for start, ref in zip(_starts, _refs, strict=True) if ref()]
            _starts[:], _refs[:] = [start for start, _ in live], [ref for _, ref in live]
            _sweep_at = 4 * len(live) + 256


def mapped(segment_id: int, readonly: bool) -> Mapping | None:
    ref = _by_id.get((segment_id, readonly))
    return ref() if ref else None


def containing(address: int) -> Mapping | None:
    with no_fork:
        index = bisect.bisect_right(_starts, address) - 1
        mapping = _refs[index]() if index >= 0 else None
    return mapping if mapping and address < mapping.address + mapping.segment.size else None


def _warn_of_forgotten(link: Link) -> None:
    with no_fork:
        held = [m.segment for ref in _refs if (m := ref()) and m.link is link and m.forgotten]
    if names := sorted({segment.name or f"an unnamed {segment.spec.kind}" for segment in held}):
        more = f" and {len(names) - 20} more" if len(names) > 20 else ""
        warnings.warn(
            f"the shmd daemon at {link.address} was replaced and has forgotten its names. This "
            f"process still holds {', '.join(names[:20])}{more}: the data is intact and shared "
            "with its old holders, but acquiring those names now gives new memory.",
            RuntimeWarning,
            stacklevel=2,
        )


links.on_new_daemon.append(_warn_of_forgotten)
