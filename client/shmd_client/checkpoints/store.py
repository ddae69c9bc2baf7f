"""One process's parts in shared memory, and its queue of those that are still to be written."""

import contextlib
import dataclasses
import itertools
import logging
import math
import mmap
import os
import shutil
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from shmd_client.checkpoints import disk, parts
from shmd_client.checkpoints.image import Image
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.writer import Job, Writer
from shmd_client.link.link import Link, ignore_reply
from shmd_client.link.sockets import Descriptor
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.objects import building
from shmd_protos import locks
from shmd_protos.errors import LimitReached, NotFound, Timeout
from shmd_protos.units import format_duration
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb

log = logging.getLogger("shmd")

# Writers that may be killed in one wait before that is an error.
_MAX_RESTARTS = 5
_START_SECONDS = 2.0


class _Buffer(NamedTuple):
    mapping: SegmentMapping
    # To ask the kernel who else has it.
    descriptor: Descriptor


class Store:
    """Only the process that made an image ever writes to it. Any process may drop a part."""

    def __init__(self, link: Link, keep: float, timeout: float) -> None:
        self.link, self._keep, self._timeout = link, keep, timeout
        self.pid = os.getpid()
        # Held, so that their `keep` counts from the end of this process.
        self._labels: dict[Part, SegmentMapping] = {}
        # The last listing: whether each part had its guard.
        self._found: dict[Part, bool] = {}
        self._buffers: dict[Part, _Buffer] = {}
        self._spare: _Buffer | None = None
        self._writer: Writer | None = None
        self._queue: dict[int, Job] = {}
        self._numbers = itertools.count(1)
        # A part for which the disk seemed too full. The next call waits to see how that went.
        self._doubtful: Part | None = None
        self._quiet_until = 0.0

    @property
    def own(self) -> list[Part]:
        return list(self._buffers)

    @property
    def pending(self) -> list[Job]:
        return list(self._queue.values())

    def find(self, folder: str) -> dict[Part, bool]:
        self._found = found = parts.find(self.link, folder)
        for part in [part for part in self._labels if part.folder == folder and part not in found]:
            del self._labels[part]
        return found

    def put(self, part: Part, image: Image, what: str) -> Part:
        """Copy the image into shared memory, and label it. Returns the part with its place."""
        buffer = self._buffer_for(image.size, what, reuse=part.file != disk.METADATA)
        image.write(buffer.mapping)
        segment = buffer.mapping.segment.id
        part = dataclasses.replace(part, segment=segment, nbytes=image.nbytes, rows=image.rows)
        self._buffers[part] = buffer
        spec = pb.Spec(kind=parts.LABEL, note=part.note())
        label = self._publish(part.label, spec, self._keep, segment, part.ticket)
        self._labels[part] = label
        if part.persist:
            self._guard(part, label)
        return part

    def adopt(self, found: dict[Part, bool]) -> None:
        """Hold these parts, and write those that an earlier job or an interrupted call did not."""
        for part, guarded in found.items():
            if part not in self._labels:
                request = pb.AcquireRequest(name=part.label, keep=self._keep)
                try:
                    self._labels[part] = segments.obtain(self.link, request)
                except NotFound:
                    continue
            # Its maker may have been killed between the label and the guard.
            doubtful = part.persist and part not in self._buffers
            unwritten = guarded or (doubtful and os.path.exists(disk.staging_of(part)))
            if unwritten and part not in self._queue.values():
                self.submit(part)

    def submit(self, job: Job) -> None:
        if isinstance(job, Part) and not self._surely_fits(job):
            self._doubtful = job
        self._queue[next(self._numbers)] = job
        self._send()

    def hold_writer(self, holding: bool) -> None:
        """So that it takes no core from the rest of a save. It still has its jobs if we die."""
        if self._writer:
            self._writer.hold(holding)

    def drop(self, unwanted: Iterable[Part]) -> None:
        """Free these. The caller has waited for any that are to be written."""
        for part in unwanted:
            if self._found.get(part, part.persist):
                parts.remove(self.link, part.guard)
            parts.remove(self.link, part.label)
            if part.file != disk.METADATA:
                # Or the image would last until every process had let go of the label.
                self.link.call("Remove", pb.RemoveRequest(abandon=part.ticket), pb.RemoveReply)
            self._labels.pop(part, None)
            buffer = self._buffers.pop(part, None)
            if buffer and part.file != disk.METADATA:
                self._spare = buffer

    def drop_written(self, unwanted: Iterable[Part]) -> None:
        if self._writer:
            self._writer.listen(0)  # a failure is left for the next call, since this one succeeded
            self._forget_done(self._writer)
        self.drop([part for part in unwanted if part not in self._queue.values()])

    def check(self) -> None:
        """Raise if a write has failed since the last call. The call after this one tries again."""
        self._listen(0)
        doubtful, self._doubtful = self._doubtful, None
        self.wait([doubtful] if doubtful else [])

    def make_room(self, unwanted: Collection[Part]) -> None:
        self._listen(0)
        if not (self._writer and self._writer.done):  # it is starting: no fault of the disk's
            with contextlib.suppress(Timeout):
                self.wait(unwanted, min(_START_SECONDS, self._timeout))
        waiting = [part for part in unwanted if part in self._queue.values()]
        if waiting and time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + segments.REMINDER_SECONDS
            log.warning(
                "the disk is slower than the saves: waiting for %s to be written, since `history` "
                "allows no more in memory. Save less often, or some steps with persist=False.",
                _title(waiting[0]),
            )
        self.wait(waiting)
        self.drop(unwanted)

    def wait(self, jobs: Collection[Job], timeout: float | None = None) -> None:
        timeout = self._timeout if timeout is None else timeout
        began, restarts, reminders = time.monotonic(), 0, 1
        self._send()
        while left := [job for job in self._queue.values() if job in jobs]:
            waited = time.monotonic() - began
            restarts += not self._listen(min(max(timeout - waited, 0), 1))
            if restarts > _MAX_RESTARTS:
                raise disk.CheckpointError(f"each process that writes {_title(left[0])} is killed")
            self._send()
            if self._writer and left[0] in self._queue.values():
                text = f"{_title(left[0])} is still being written, by pid {self._writer.pid}, after"
                if waited >= timeout:
                    raise Timeout(f"{text} {format_duration(timeout)}")
                if waited > reminders * segments.REMINDER_SECONDS:
                    reminders += 1
                    log.warning("%s %s", text, format_duration(waited))

    def _listen(self, seconds: float) -> bool:
        """False if the writer turns out to have been killed."""
        if (writer := self._writer) is None:
            return True
        alive = writer.listen(seconds)
        self._forget_done(writer)
        if not alive:
            self._writer = None
            failed = next(iter(self._queue.values()), None)
            given_up = isinstance(failed, Part) and _is_absent(disk.staging_of(failed))
            if (failure := writer.end()) and not given_up:
                raise failure
        return alive

    def _forget_done(self, writer: Writer) -> None:
        self._queue = {number: job for number, job in self._queue.items() if number > writer.done}

    def _send(self) -> None:
        if self._queue and not self._writer:
            with disk.explained("start a process to write checkpoints"):
                self._writer = Writer(self, self.link.address, self._timeout)
        for number, job in list(self._queue.items()):
            assert self._writer
            if number > self._writer.sent:
                with contextlib.ExitStack() as stack:
                    try:
                        images = [self._lease(job, stack)] if isinstance(job, Part) else []
                    except NotFound:  # another process has written it and dropped it
                        del self._queue[number]
                        continue
                    if not self._writer.send(number, job, images):
                        return

    def _lease(self, part: Part, stack: contextlib.ExitStack) -> int:
        """A new one if possible, so that a writer's lock on it ends with the writer."""
        try:
            return stack.enter_context(contextlib.closing(self._open(part.segment))).number
        except NotFound:
            if part not in self._buffers:
                raise
            return self._buffers[part].descriptor.number  # the daemon has been replaced

    def _open(self, segment: int) -> Descriptor:
        request = wire.DescriptorRequest(redeem=wire.Redeem(segment=segment))
        return self.link.exchange(request, lambda _, descriptors: Descriptor(descriptors[0]))

    def _buffer_for(self, size: int, what: str, reuse: bool) -> _Buffer:
        if reuse:
            spare, self._spare = self._spare, None
            if spare and self._can_reuse(spare, size):
                return spare
            del spare
        # With room to grow, since what is pickled varies a little from one save to the next.
        nbytes = size + min(size // 64, 1 << 20) + mmap.PAGESIZE
        mapping = building.allocate(self.link, pb.Spec(kind=parts.IMAGE, pool="cpu"), nbytes, what)
        return _Buffer(mapping, self._open(mapping.segment.id))

    def _can_reuse(self, buffer: _Buffer, size: int) -> bool:
        """Not if another process, such as an evaluation job, is still loading from it."""
        fits = size <= buffer.mapping.size <= size * 1.1 + 4 * mmap.PAGESIZE
        others = locks.locked_keys(buffer.descriptor.number) - {self.link.presence.key}
        return fits and not others and not buffer.mapping.forgotten

    def _publish(
        self, name: str, spec: pb.Spec, keep: float, keeps: int, ticket: str
    ) -> SegmentMapping:
        """A small named segment that keeps the segment `keeps`."""

        def lend(parent: SegmentMapping) -> None:
            call = wire.Lend(segment=keeps, ticket=ticket, parent=parent.segment.id)
            self.link.exchange(wire.DescriptorRequest(lend=call), ignore_reply)

        spec.pool, spec.nbytes, spec.parameters = "cpu", 1, parts.LAYOUT
        request = pb.AcquireRequest(name=name, spec=spec, create=True, keep=keep)
        return segments.obtain(self.link, request, init=lend)

    def _guard(self, part: Part, label: SegmentMapping) -> None:
        spec, keeps = pb.Spec(kind=parts.GUARD), (label.segment.id, f"{part.ticket}.guard")
        try:
            self._publish(part.guard, spec, math.inf, *keeps)
        except LimitReached as error:
            if error.limit != "max_keep" or error.allowed is None:
                raise
            # The next best is the longest keep, and to be spared when the pool is full.
            guard = self._publish(part.guard, spec, error.allowed, *keeps)
            protect = wire.Protect(segment=guard.segment.id, unevictable=True)
            self.link.exchange(wire.DescriptorRequest(protect=protect), ignore_reply)

    def _surely_fits(self, part: Part) -> bool:
        """A guess, which takes the other ranks to have as much to write."""
        queued = sum(job.nbytes for job in self._queue.values() if isinstance(job, Part))
        try:
            total, _, free = shutil.disk_usage(part.folder)
        except OSError:
            return False
        return not total or free > (queued + part.nbytes) * max(part.ranks, 1)


def _is_absent(path: str) -> bool:
    """Not merely out of reach."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _title(job: Job) -> str:
    if isinstance(job, str):
        return job
    return disk.Folder(job.folder).step(job.step) if job.run else os.path.join(job.folder, job.file)


def open_images(link: Link, folder: str, wanted: Iterable[Part]) -> dict[Part, SegmentMapping]:
    """Those that are still there. While one is mapped, its owner will not fill it again."""
    mappings = {}
    for part in wanted:
        with contextlib.suppress(NotFound):
            mappings[part] = segments.redeem(link, part.segment, "", readonly=True)
    # Only now: the owner removes the label first, and then looks for holders.
    labelled = parts.find(link, folder) if mappings else {}
    return {part: mapping for part, mapping in mappings.items() if part in labelled}
