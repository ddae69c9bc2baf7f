"""One process's parts in shared memory.

It fills the image of a dropped part again, and does not leave that to the daemon's cache of pages:
the cache keeps pages for only seconds, and never those that were pinned for a GPU.
"""

import contextlib
import fcntl
import functools
import math
import mmap
import os
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from shmd_client.checkpoints import background, disk, parts
from shmd_client.checkpoints.image import Image, pin
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.writer import WriteQueue
from shmd_client.link.link import Link
from shmd_client.link.sockets import Descriptor
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping, mapped
from shmd_client.objects import building
from shmd_client.process import libc
from shmd_protos import locks
from shmd_protos.errors import LimitReached, NotFound, OutOfMemory, ShmdError
from shmd_protos.names import GUARD_KIND, IMAGE_KIND, LABEL_KIND
from shmd_protos.v1 import shmd_pb2 as pb

T = TypeVar("T")

_WORTH_A_SPARE = 8 << 20


class Store:
    """Only the process that made an image ever writes to it. Any process may drop a part.

    Its tables go by the names of labels. A part costs it two mappings, and no descriptor.
    """

    def __init__(self, link: Link, keep: float, timeout: float) -> None:
        self.link, self._keep, self.pid = link, keep, os.getpid()
        self.another = functools.partial(Store, link, keep, timeout)
        # The parts that this process made, and their images.
        self.own: dict[str, Part] = {}
        self._images: dict[str, SegmentMapping] = {}
        self._spare: SegmentMapping | None = None
        self.reserved: list[SegmentMapping] = []
        # Held, so that their `keep` counts from the end of this process.
        self.labels: dict[str, SegmentMapping] = {}
        self.queue = WriteQueue(link, timeout, self._images)

    def find(self, folder: str, everywhere: bool = False) -> list[Part]:
        """As `parts.find`. It lets go of the labels that another process has removed."""
        found, prefix = parts.find(self.link, folder, everywhere), parts.prefix_of(folder)
        for label in self.labels.keys() - {part.label for part in found}:
            if everywhere or label.startswith(prefix):
                del self.labels[label]
        return found

    def put(
        self,
        part: Part,
        image: Image,
        delay: contextlib.ExitStack | None = None,
        unwanted: Collection[Part] = (),
        promised: bool = True,
    ) -> Part:
        """Copy the image into shared memory, label it, and queue it. Returns the finished part.

        The writer does not start on it until `delay` is closed, or this process has died. If the
        pool is full, it waits for `unwanted` parts to be written, and drops them.
        """
        size, unwanted = image.nbytes + len(image.table) * parts.ROW.size, list(unwanted)
        mapping = self._with_room(lambda: self._image_for(part, size), unwanted)
        image.write(mapping)
        name = parts.prefix_of(part.folder) + part.save + (f"/{part.file}" if part.run else "")
        part = part._replace(segment=mapping.segment.id, nbytes=image.nbytes, rows=len(image.table))
        part = part._replace(label=name, protected=part.persist)
        self.own[name], self._images[name] = part, mapping

        def before_publishing(label: SegmentMapping) -> None:
            self.link.lend(part.segment, part.ticket, parent=label.segment.id)
            if part.persist:
                self.link.protect(label.segment.id)

        spec = pb.Spec(kind=LABEL_KIND, parameters=parts.LAYOUT, note=part.note())
        publish = functools.partial(self._publish, name, spec, self._keep, before_publishing)
        self.labels[name] = self._with_room(publish, unwanted)
        if part.persist:
            self._guard(part)
            if delay and (file := self._file_of(mapping)):
                delay.enter_context(contextlib.closing(file))
                with contextlib.suppress(BlockingIOError):  # the writer begins by taking this lock
                    fcntl.flock(file.number, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.queue.add(part, promised)
        return part

    def make_spare(self, like: Part, gpus: set[Any]) -> None:
        """Get the next save's pages ready in a thread, if that leaves half of the pool free."""
        size = like.nbytes + like.rows * parts.ROW.size
        if size >= _WORTH_A_SPARE and not self._spare:
            background.start(lambda: setattr(self, "_spare", self._get_ready(like, size, gpus)))

    def reserve(self, sizes: list[int], gpus: set[Any]) -> None:
        """As `make_spare`, for the files of a first save."""
        like = Part("", "", "a checkpoint", ranks=1)
        images = (self._get_ready(like, size, gpus) for size in sizes if size >= _WORTH_A_SPARE)
        background.start(lambda: self.reserved.extend(filter(None, images)))

    def _get_ready(self, like: Part, size: int, gpus: set[Any]) -> SegmentMapping | None:
        with contextlib.suppress(ShmdError):  # the save will try for itself
            pool = next(pool for pool in self.link.status().pools if pool.name == "cpu")
            if pool.used + size * like.ranks <= pool.capacity // 2:
                image = self._new_image(like, size)
                libc.madvise(image.address, image.size, libc.MADV_POPULATE_WRITE)
                pin(image, gpus)
                return image
        return None

    def adopt(self, found: Iterable[Part], staged: Collection[str]) -> None:
        """Hold these parts, and write those that are protected, or whose saves are `staged`."""
        queued = {part.label for part in self.queue.pending}
        for part in found:
            with contextlib.suppress(NotFound):
                if part.label not in self.labels:
                    wanted = pb.AcquireRequest(name=part.label, keep=self._keep)
                    self.labels[part.label] = segments.obtain(self.link, wanted)
                own, late = part.label in self.own, part.save in staged and not part.persist
                if late:
                    self._mark(part)
                due = late or part.protected or (part.save in staged and not own)
                if due and part.label not in queued:
                    self.queue.add(part, promised=own and late)

    def drop(self, unwanted: Collection[Part]) -> None:
        """Free these, written or not."""
        self.queue.cancel(unwanted)
        for part in unwanted:
            if part.protected and (part.label not in self.own or self._needs_guards):
                self.link.remove(part.guard, missing_ok=True)
            self.link.remove(part.label, missing_ok=True)
            image = self._images.pop(part.label, None)
            if part.file != disk.METADATA:
                # Or the image would last until every process had let go of the label.
                self.link.end_ticket(part.ticket)
                self._spare = image or self._spare
            self.labels.pop(part.label, None)
            self.own.pop(part.label, None)

    def drop_written(self, unwanted: Iterable[Part]) -> None:
        queued = {part.label for part in self.queue.pending}
        self.drop([part for part in unwanted if part.label not in queued])

    def _with_room(self, allocate: Callable[[], T], unwanted: list[Part]) -> T:
        while unwanted:
            with contextlib.suppress(OutOfMemory):
                return allocate()
            self.queue.wait_for_room(unwanted[:1])
            self.drop([unwanted.pop(0)])
        return allocate()

    def _publish(
        self, name: str, spec: pb.Spec, keep: float, init: Callable[[SegmentMapping], None]
    ) -> SegmentMapping:
        spec.pool, spec.nbytes = "cpu", 1
        wanted = pb.AcquireRequest(name=name, spec=spec, create=True, keep=keep)
        return segments.obtain(self.link, wanted, init=init)

    def _mark(self, part: Part) -> None:
        """Make a part that was only for memory like one that was saved with `persist`."""
        label = self.labels[part.label].segment.id
        self.link.protect(label)
        self._guard(part)
        with contextlib.suppress(OutOfMemory):  # it matters more that the part is written
            mark = segments.allocate(self.link, pb.Spec(kind=LABEL_KIND, pool="cpu", nbytes=1))
            self.link.publish_generation(mark.segment.id, label, 0, 1)

    def _guard(self, part: Part, keep: float = math.inf) -> None:
        def keep_label(guard: SegmentMapping) -> None:
            label = self.labels[part.label].segment.id
            self.link.lend(label, f"{part.ticket}.guard", parent=guard.segment.id)

        try:
            if self._needs_guards:
                self._publish(part.guard, pb.Spec(kind=GUARD_KIND), keep, keep_label)
        except LimitReached as error:
            if error.limit != "max_keep" or error.allowed in (None, keep):
                raise
            self._guard(part, error.allowed or 0)

    @functools.cached_property
    def _needs_guards(self) -> bool:
        return self.link.status().version.startswith("0.3.")

    def _image_for(self, part: Part, size: int) -> SegmentMapping:
        for number, image in enumerate(self.reserved):
            if self._can_reuse(image, size):
                return self.reserved.pop(number)
        if part.file != disk.METADATA:
            spare, self._spare = self._spare, None
            if spare and self._can_reuse(spare, size):
                return spare
            del spare
        return self._new_image(part, size)

    def _new_image(self, part: Part, size: int) -> SegmentMapping:
        # With room to grow, since what is pickled varies a little from one save to the next.
        nbytes = size + min(size // 64, 1 << 20) + mmap.PAGESIZE
        what = f"Step {part.step} of {part.folder}" if part.run else disk.target_of(part)
        return building.allocate(self.link, pb.Spec(kind=IMAGE_KIND, pool="cpu"), nbytes, what)

    def _can_reuse(self, image: SegmentMapping, size: int) -> bool:
        """Not if another process or thread, such as one that evaluates, is loading from it."""
        fits = size <= image.size <= size * 1.1 + 4 * mmap.PAGESIZE
        if not fits or mapped(image.segment.id, True) or not (file := self._file_of(image)):
            return False
        with contextlib.closing(file):
            return locks.locked_keys(file.number) <= {self.link.presence.key}

    def _file_of(self, image: SegmentMapping) -> Descriptor | None:
        """None if the daemon has been replaced."""
        with contextlib.suppress(NotFound):
            return self.link.file_of(image.segment.id)
        return None


def open_images(link: Link, wanted: Iterable[Part]) -> dict[Part, SegmentMapping]:
    """Those that are still there. While one is mapped, its owner will not fill it again."""
    mappings = {}
    for part in wanted:
        with contextlib.suppress(NotFound):
            mappings[part] = segments.redeem(link, part.segment, "", readonly=True)
    # Only now: the owner removes the label first, and then looks for holders.
    labels = parts.still_labelled(link, mappings)
    return {part: mapping for part, mapping in mappings.items() if part.label in labels}
