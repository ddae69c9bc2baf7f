"""Checkpoints that are single files of `torch.save`, at paths that a framework chooses."""

import contextlib
import logging
import multiprocessing
import os
import re
import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from shmd_client import process
from shmd_client.checkpoints import buckets, disk, meeting, mounts, parts, readers, staging, stamps
from shmd_client.checkpoints.call_lock import CallLock
from shmd_client.checkpoints.image import Image, Window
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.store import Store, open_images
from shmd_client.link.link import Link
from shmd_client.process import libc
from shmd_client.process.tracebacks import releasing_on_failure
from shmd_protos.errors import NotFound, ShmdError, Timeout

log = logging.getLogger("shmd")

_warned = set[str]()
_all: "weakref.WeakSet[Files]" = weakref.WeakSet()


def warn_once(why: object) -> None:
    """That the framework's own code saves instead. Errors of one class count as one reason."""
    if (reason := why if isinstance(why, str) else type(why).__name__) not in _warned:
        _warned.add(reason)
        log.warning("saving straight to disk: %s", why)


class Files:
    """Writes and deletions happen in order, so an old file outlasts the making of its successor."""

    def __init__(self, link: Link, history: int, keep: float, timeout: float) -> None:
        self._link, self._history, self._keep, self._timeout = link, history, keep, timeout
        self._store, self._lock = Store(link, keep, timeout), CallLock()
        self._swept: set[str] = set()
        # Keeps the writer from taking cores from a save of several files.
        self._delay = contextlib.ExitStack()
        _all.add(self)

    def finish_earlier_jobs(self, needed: str = "") -> list[Part]:
        """Write whatever this user has waiting on this node, and return all that is in memory.

        A failure is raised only for a checkpoint in the folder `needed`.
        """
        found = [part for part in parts.find(self._link, everywhere=True) if not part.run]
        waiting = list(filter(_is_waiting, found))
        for part in found:
            if part.protected and part not in waiting and _is_ours(part):
                parts.unprotect(self._link, part)  # it was written, or its folder has gone
        for folder in sorted({part.folder for part in found}):
            store = Store(self._link, 0, self._timeout)
            try:
                store.adopt([p._replace(protected=True) for p in waiting if p.folder == folder], ())
                store.queue.wait()
                if staging.is_work(folder):
                    staging.commit(folder, left_over=True)
            except ShmdError as error:
                if os.path.dirname(folder) == needed:
                    raise
                log.warning("%s", error)  # it may well be another run's
        return found

    @releasing_on_failure
    def save(self, obj: object, path: str) -> tuple[str, str]:
        """Returns the arguments of `watch`, for the job's other processes."""
        folder, name = _split(path)
        mounts.connect(folder)
        with self._call() as store:
            store.queue.check()
            found = self._in_memory(folder)
            left = (part for part in found if part.label not in store.own)
            store.adopt(found, {part.save for part in left if _is_waiting(part)})
            older = sorted((store.own | {part.label: part for part in found}).values())
            store.queue.wait_for_room(older[: -self._history])
            store.drop(older[: -self._history])
            with disk.explained(f"write {path}"):
                there = disk.save_at(os.path.join(folder, name))
            part = Part(parts.new_save(max([there, *(old.save for old in older)])), folder, name)
            image = Image()
            image.add_object(obj, stamps.ending(part.save))
            with disk.explained(f"write {path}"):
                mounts.makedirs(folder)
                self._sweep(folder, older)
            part = self._stage(store, part, image)
            store.drop_written([*older[-self._history :], part][: -self._history])
        self.watch(*(unfinished := (disk.target_of(part), disk.staging_of(part))))
        return unfinished

    def watch(self, path: str, marker: str) -> None:
        """Make any use of `path` in this process wait for as long as `marker` is there."""

        def wait() -> None:
            Files.wait(self)
            # Another rank, or a forked child, has not got the queue.
            is_pending = staging.is_pending if staging.is_work(marker) else os.path.exists
            meeting.wait_until(lambda: not is_pending(marker), path)

        if not buckets.is_url(path):
            readers.watch()
            readers.unfinished[path] = marker, wait

    @releasing_on_failure
    def load(self, path: str, **options: Any) -> Any:
        """From memory, or it raises NotFound."""
        folder, name = os.path.split(parts.real_path(path))
        with self._call() as store:
            newest = [part for part in self._in_memory(folder) if part.file == name][-1:]
            if (jobs := self._jobs_for(path)) and not jobs[-1].save:
                newest = []  # it is about to be deleted
            for part, mapping in open_images(self._link, newest).items():
                # Otherwise the file has been deleted, or another put in its place.
                if disk.is_due(part) or disk.is_committed(part):
                    window: Any = Window(mapping.whole().data[: part.nbytes])
                    return torch.load(window, **options)
            store.queue.wait(jobs)
        raise NotFound(f"{path} is not in memory")

    def remove(self, path: str) -> None:
        folder, name = _split(path)
        mounts.connect(folder)
        with self._call() as store:
            copies = [part for part in self._in_memory(folder) if part.file == name]
            store.adopt([p._replace(protected=True) for p in copies if disk.is_staged(p)], ())
            store.drop_written(copies)
            if store.queue.pending:
                store.queue.add(Part("", folder, name))
            else:
                disk.delete(path)

    def settle(self, path: str) -> None:
        """Wait until whether the file exists is as it will be once the queue is done."""
        with self._call() as store:
            jobs = self._jobs_for(path)
            if jobs and not (mounts.is_file(path) and all(job.save for job in jobs)):
                store.queue.wait(jobs)

    def wait(self, timeout: float | None = None) -> None:
        with self._call() as store:
            self._delay.close()  # a hook or another thread may be asking
            store.queue.wait(timeout=timeout)

    def close(self) -> None:
        """Wait, and then let go of the memory and the writer. It can be used again."""
        self.wait()
        self._store = Store(self._link, self._keep, self._timeout)

    @contextlib.contextmanager
    def _call(self) -> Iterator[Store]:
        if self._store.pid != os.getpid():  # the parts and the writer are our parent's
            self._store, self._lock = Store(self._link, self._keep, self._timeout), CallLock()
        with readers.unwatched(), self._lock.held():
            yield self._store

    def _stage(self, store: Store, part: Part, image: Image, **options: Any) -> Part:
        """As `Store.put`, with the empty file that shows that the part is wanted on disk."""
        part = part._replace(volume=mounts.volume_of(part.folder))
        with disk.explained(f"write {disk.target_of(part)}"):
            if bucket := buckets.of(part.folder):
                # The name says which upload to abort if this save is abandoned.
                bucket.write(disk.staging_of(part), os.fsencode(part.file))
            else:
                mounts.touch(disk.staging_of(part))
        try:
            return store.put(part, image, **options)
        except BaseException:
            disk.delete(disk.staging_of(part))
            raise

    def _in_memory(self, folder: str) -> list[Part]:
        """Not those of another container, which has another volume at that path."""
        found = [part for part in self._store.find(folder) if not part.run and _reach(part)]
        return [part for part in found if part.label in self._store.own or _is_ours(part)]

    def _jobs_for(self, path: str) -> list[Part]:
        place = _split(path)
        return [job for job in self._store.queue.pending if (job.folder, job.file) == place]

    def _sweep(self, folder: str, known: list[Part]) -> None:
        if folder not in self._swept:
            self._swept.add(folder)
            names = (n for n in mounts.names_in(folder) if re.fullmatch(r"shmd-\w{24}\.partial", n))
            for path in {f"{folder}/{n}" for n in names} - set(map(disk.staging_of, known)):
                with contextlib.suppress(OSError):
                    if (mounts.modified(path) or 0) / 1e9 < time.time() - staging.ABANDONED_SECONDS:
                        if bucket := buckets.of(folder):
                            bucket.abort_uploads(f"{folder}/{os.fsdecode(bucket.tail(path, 1024))}")
                        mounts.unlink(path)


def _reach(part: Part) -> bool:
    """False for a URL that this process's settings of fsspec would send to another server."""
    if buckets.is_url(part.folder) and not buckets.of(part.folder):
        with contextlib.suppress(ShmdError):
            if (bucket := buckets.Bucket(part.folder, None)).volume == part.volume:
                buckets.known[part.folder] = bucket
        return part.folder in buckets.known
    return True


def _is_ours(part: Part) -> bool:
    """Whether this process sees the folder that a file was saved to."""
    with contextlib.suppress(OSError):
        if disk.is_staged(part) or disk.is_committed(part):
            return True
    return part.volume in ("", mounts.volume_of(part.folder))


def _is_waiting(part: Part) -> bool:
    if buckets.is_url(part.folder):  # the writer asks the bucket, which may not answer
        return part.protected and _reach(part)
    return os.path.exists(disk.staging_of(part))


def _split(path: str) -> tuple[str, str]:
    """A link at the path itself is replaced or deleted, not followed."""
    folder, name = os.path.split(path)
    return parts.real_path(folder or "."), name


def _finish_all() -> None:
    """An exception would change nothing here, and a job that lost its checkpoint has failed."""
    for files in list(_all):
        try:
            with contextlib.suppress(Timeout):  # the writer goes on alone
                Files.wait(files)  # only for this process's own: rank 0 may have been killed
        except disk.CheckpointError as error:
            log.error("the last checkpoint is not on disk: %s", error)
            libc.set_exit_status(1)
            if multiprocessing.parent_process():  # a forked one never calls `exit`
                process.register(process.AtExit.SAY_GOODBYE, _exit_failing)


def _exit_failing() -> None:
    with contextlib.suppress(AttributeError, ValueError, OSError):
        sys.stdout.flush()
    os._exit(1)


process.register(process.AtExit.WAIT_FOR_FOLDERS, _finish_all)
