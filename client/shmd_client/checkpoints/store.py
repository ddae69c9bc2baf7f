"""One process's parts in shared memory.

It fills the image of a dropped part again, and does not leave that to the daemon's cache of pages:
the cache keeps pages for only seconds, and never those that were pinned for a GPU.
"""

import contextlib
import fcntl
import mmap
import os
from collections.abc import Iterable
from typing import NamedTuple

from shmd_client.checkpoints import disk, parts
from shmd_client.checkpoints.image import Image
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.writer import WriteQueue
from shmd_client.link.link import Link
from shmd_client.link.sockets import Descriptor
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.objects import building
from shmd_protos import locks
from shmd_protos.errors import NotFound
from shmd_protos.names import IMAGE_KIND, LABEL_KIND
from shmd_protos.v1 import shmd_pb2 as pb


class _Buffer(NamedTuple):
    mapping: SegmentMapping
    # To ask the kernel who else has it, and to lock it.
    descriptor: Descriptor


class Store:
    """Only the process that made an image ever writes to it. Any process may drop a part."""

    def __init__(self, link: Link, keep: float, timeout: float) -> None:
        self.link, self._keep, self.pid = link, keep, os.getpid()
        self.queue = WriteQueue(link, timeout)
        # The parts that this process made.
        self.own: dict[Part, _Buffer] = {}
        self._spare: _Buffer | None = None
        # Held, so that their `keep` counts from the end of this process.
        self._labels: dict[Part, SegmentMapping] = {}

    def find(self, folder: str) -> dict[Part, bool]:
        """As `parts.find`. It lets go of the labels that another process has removed."""
        found = parts.find(self.link, folder)
        for part in [part for part in self._labels if part.folder == folder and part not in found]:
            del self._labels[part]
        return found

    def put(self, part: Part, image: Image, delay: contextlib.ExitStack | None = None) -> Part:
        """Copy the image into shared memory, label it, and queue it. Returns the finished part.

        The writer does not start on it until `delay` is closed, or this process has died.
        """
        buffer = self._buffer_for(part, image.nbytes + len(image.table) * parts.ROW.size)
        image.write(buffer.mapping)
        segment = buffer.mapping.segment.id
        part = part._replace(segment=segment, nbytes=image.nbytes, rows=len(image.table))
        self.own[part] = buffer

        def before_publishing(label: SegmentMapping) -> None:
            self.link.lend(segment, part.ticket, parent=label.segment.id)
            if part.persist:
                self.link.protect(label.segment.id)

        note = part.note()
        spec = pb.Spec(kind=LABEL_KIND, pool="cpu", nbytes=1, parameters=parts.LAYOUT, note=note)
        wanted = pb.AcquireRequest(name=part.label, spec=spec, create=True, keep=self._keep)
        self._labels[part] = segments.obtain(self.link, wanted, init=before_publishing)
        if part.persist:
            if delay:
                delay.callback(lambda: fcntl.flock(buffer.descriptor.number, fcntl.LOCK_UN))
                with contextlib.suppress(BlockingIOError):  # the writer begins by taking this lock
                    fcntl.flock(buffer.descriptor.number, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.queue.add(part, buffer.descriptor)
        return part

    def adopt(self, found: dict[Part, bool]) -> None:
        """Hold these parts, and write those that an earlier job or an interrupted call did not."""
        queued = self.queue.pending
        for part, protected in found.items():
            with contextlib.suppress(NotFound):
                if part not in self._labels:
                    wanted = pb.AcquireRequest(name=part.label, keep=self._keep)
                    self._labels[part] = segments.obtain(self.link, wanted)
                own = self.own.get(part)
                if part not in queued and (protected or (not own and disk.is_staged(part))):
                    self.queue.add(part, own.descriptor if own else None)

    def drop(self, unwanted: Iterable[Part]) -> None:
        """Free these. The caller has waited for any that are to be written."""
        for part in unwanted:
            if part.persist and part not in self.own:
                self.link.remove(part.guard, missing_ok=True)
            self.link.remove(part.label, missing_ok=True)
            if part.file != disk.METADATA:
                # Or the image would last until every process had let go of the label.
                self.link.end_ticket(part.ticket)
                self._spare = self.own.get(part, self._spare)
            self._labels.pop(part, None)
            self.own.pop(part, None)

    def drop_written(self, unwanted: Iterable[Part]) -> None:
        queued = self.queue.pending
        self.drop([part for part in unwanted if part not in queued])

    def make_room(self, unwanted: list[Part]) -> None:
        self.queue.wait_for_room(unwanted)
        self.drop(unwanted)

    def _buffer_for(self, part: Part, size: int) -> _Buffer:
        if part.file != disk.METADATA:
            spare, self._spare = self._spare, None
            if spare and self._can_reuse(spare, size):
                return spare
            del spare
        # With room to grow, since what is pickled varies a little from one save to the next.
        nbytes = size + min(size // 64, 1 << 20) + mmap.PAGESIZE
        what = f"Step {part.step} of {part.folder}" if part.run else disk.target_of(part)
        mapping = building.allocate(self.link, pb.Spec(kind=IMAGE_KIND, pool="cpu"), nbytes, what)
        return _Buffer(mapping, self.link.file_of(mapping.segment.id))

    def _can_reuse(self, buffer: _Buffer, size: int) -> bool:
        """Not if another process, such as an evaluation job, is still loading from it."""
        fits = size <= buffer.mapping.size <= size * 1.1 + 4 * mmap.PAGESIZE
        others = locks.locked_keys(buffer.descriptor.number) - {self.link.presence.key}
        return fits and not others and not buffer.mapping.forgotten


def open_images(link: Link, folder: str, wanted: Iterable[Part]) -> dict[Part, SegmentMapping]:
    """Those that are still there. While one is mapped, its owner will not fill it again."""
    mappings = {}
    for part in wanted:
        with contextlib.suppress(NotFound):
            mappings[part] = segments.redeem(link, part.segment, "", readonly=True)
    # Only now: the owner removes the label first, and then looks for holders.
    labelled = parts.find(link, folder) if mappings else {}
    return {part: mapping for part, mapping in mappings.items() if part in labelled}
