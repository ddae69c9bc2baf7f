"""Checkpoints that are single files of `torch.save`, at paths that a framework chooses."""

import contextlib
import glob
import itertools
import logging
import os
import time
from typing import Any

import torch

from shmd_client.checkpoints import disk, parts, store
from shmd_client.checkpoints.image import Image, Window
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.store import Store
from shmd_client.checkpoints.turns import Turns
from shmd_client.link.link import Link
from shmd_client.process.tracebacks import releasing_on_failure
from shmd_protos.errors import NotFound, ShmdError

log = logging.getLogger("shmd")

# A file that no part on this node is for, and that nobody has written to for so long, is litter.
_ABANDONED_SECONDS = 3600


class Files:
    """Writes and deletions happen in order, so an old file outlasts the making of its successor."""

    def __init__(self, link: Link, history: int, keep: float, timeout: float) -> None:
        self._link, self._history, self._keep, self._timeout = link, history, keep, timeout
        self._store, self._turns = Store(link, keep, timeout), Turns()
        self._swept: set[str] = set()

    def finish_earlier_jobs(self) -> None:
        """Write whatever files this user has waiting on this node, in whichever folder."""
        # A job that cannot see a part's folder, as in another container, takes away its guard.
        unwritten = [
            part
            for part, guarded in parts.find(self._link).items()
            if not part.run and (guarded or os.path.exists(disk.staging_of(part)))
        ]
        unwritten.sort(key=lambda part: part.folder)
        for _, found in itertools.groupby(unwritten, lambda part: part.folder):
            helper = Store(self._link, 0, self._timeout)
            try:
                helper.adopt(dict.fromkeys(found, True))
                helper.wait(helper.pending)
            except ShmdError as error:  # it may well be another run's
                log.warning("%s", error)

    @releasing_on_failure
    def save(self, obj: object, path: str) -> None:
        folder, name = _split(path)
        with self._turns.take():
            self._own_store().check()
            found = self._in_memory(folder)
            self._store.adopt(found)
            older = sorted({*found, *self._store.own})
            self._store.make_room(older[: -self._history])
            with disk.explained(f"write {path}"):
                there = disk.save_at(os.path.join(folder, name))
            part = Part(parts.new_save(max([there, *(old.save for old in older)])), folder, name)
            image = Image()
            image.add_object(obj, root=part.save)
            with disk.explained(f"write {path}"):
                os.makedirs(folder, exist_ok=True)
                self._sweep(folder, older)
                open(disk.staging_of(part), "x").close()
            try:
                part = self._store.put(part, image, path)
            except BaseException:
                os.unlink(disk.staging_of(part))
                raise
            self._store.submit(part)
            staying = [*older[-self._history :], part]
            self._store.drop_written(staying[: -self._history])

    @releasing_on_failure
    def load(self, path: str, **options: Any) -> Any:
        """From memory, or it raises NotFound."""
        folder, name = os.path.split(parts.real_path(path))
        with self._turns.take():
            newest = [part for part in self._in_memory(folder) if part.file == name][-1:]
            if any(isinstance(job, str) for job in self._jobs_for(path)[-1:]):
                newest = []  # it is about to be deleted
            for part, mapping in store.open_images(self._link, folder, newest).items():
                # Otherwise the file has been deleted, or another put in its place.
                if disk.is_due(part) or disk.is_committed(part):
                    window: Any = Window(mapping.whole().data[: part.nbytes])
                    return torch.load(window, **options)
            self._store.wait(self._jobs_for(path))
        raise NotFound(f"{path} is not in memory")

    def remove(self, path: str) -> None:
        folder, name = _split(path)
        with self._turns.take():
            copies = [part for part in self._in_memory(folder) if part.file == name]
            self._store.adopt({p: True for p in copies if os.path.exists(disk.staging_of(p))})
            self._store.drop_written(copies)
            if self._store.pending:
                self._store.submit(os.path.join(folder, name))
            else:
                with disk.explained(f"delete {path}"), contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(folder, name))

    def settle(self, path: str) -> None:
        """Wait until whether the file exists is as it will be once the queue is done."""
        with self._turns.take():
            jobs = self._jobs_for(path)
            removed = any(isinstance(job, str) for job in jobs)
            if jobs and (removed or not os.path.exists(path)):
                self._store.wait(jobs)

    def wait(self, timeout: float | None = None) -> None:
        with self._turns.take():
            self._own_store().wait(self._store.pending, timeout)

    def close(self) -> None:
        """Wait, and then let go of the memory and the writer. It can be used again."""
        self.wait()
        self._store = Store(self._link, self._keep, self._timeout)

    def _own_store(self) -> Store:
        if self._store.pid != os.getpid():
            self._store = Store(self._link, self._keep, self._timeout)
        return self._store

    def _in_memory(self, folder: str) -> dict[Part, bool]:
        found = self._own_store().find(folder)
        return {part: guarded for part, guarded in found.items() if not part.run}

    def _jobs_for(self, path: str) -> list[Part | str]:
        place = _split(path)
        return [
            job
            for job in self._own_store().pending
            if place == (os.path.split(job) if isinstance(job, str) else (job.folder, job.file))
        ]

    def _sweep(self, folder: str, known: list[Part]) -> None:
        if folder not in self._swept:
            self._swept.add(folder)
            pattern = disk.staging_of(Part("[0-9a-f]" * 24, glob.escape(folder), ""))
            for path in set(glob.glob(pattern)) - set(map(disk.staging_of, known)):
                with contextlib.suppress(OSError):
                    if os.path.getmtime(path) < time.time() - _ABANDONED_SECONDS:
                        os.unlink(path)


def _split(path: str) -> tuple[str, str]:
    """A link at the path itself is replaced or deleted, not followed."""
    folder, name = os.path.split(path)
    return parts.real_path(folder or "."), name
