"""A run's folder, and how a step gets into it whole with nobody to coordinate.

    step-7/                           an ordinary dcp checkpoint
    shmd-run/id                       tells this run from any other that has had the same path
    shmd-run/<save>-8-2/files/        step 8 of 2 ranks, while it is being written
    shmd-run/deleted-<from>-<to>-9    saves of step 9, or of `all` steps, that were deleted

`save` stages a step by making its `files`, and writers never make that folder: if it is gone, the
step has been committed or given up. A file gets its name once it is synced. Whichever writer then
sees all the files commits the step, by renaming `files`.

A bucket may rename no folder. The files then move one by one, and the metadata commits the step, as
in dcp. Where not even a file can be renamed, an empty `<name>.done` says that `<name>.partial` is
whole. At a URL a move is a copy, so data goes straight into a `step-8` that was empty at the save.

Whoever commits a step then deletes those that have expired, and only then its staging folder. So
that is done again if it was cut short.
"""

import contextlib
import errno
import glob
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shmd_client.checkpoints import buckets, claim, errors, mounts, stamps
from shmd_client.checkpoints.errors import CheckpointError as CheckpointError
from shmd_client.checkpoints.errors import Vanished
from shmd_client.checkpoints.errors import damaged as damaged
from shmd_client.checkpoints.errors import explained as explained
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.retention import Rule
from shmd_client.process import threads

METADATA = ".metadata"


class Save(NamedTuple):
    """One call of `save`. For a step that shmd did not write, `id` only gives its place in time."""

    id: str
    step: int
    ranks: int

    @classmethod
    def of(cls, part: Part) -> "Save":
        return cls(part.save, part.step, part.ranks)

    @classmethod
    def named(cls, name: str) -> "Save | None":
        found = re.fullmatch(r"([0-9a-f]{24})-(\d+)-(\d+)", name)
        return cls(found[1], int(found[2]), int(found[3])) if found else None

    @property
    def name(self) -> str:
        return "-".join(map(str, self))

    @property
    def files(self) -> set[str]:
        return {METADATA, *map(file_of, range(self.ranks))}


class Deletion(NamedTuple):
    """Tells the nodes that took no part in a `delete` or `rewind` which saves it covered."""

    after: str
    until: str
    step: str

    def covers(self, save: Save) -> bool:
        return self.after < save.id <= self.until and self.step in ("all", str(save.step))


def file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


def delete(path: str) -> None:
    with explained(f"delete {path}"):
        mounts.unlink(path)


def run_was_deleted(part: Part) -> bool:
    """False if its folder may only be unmounted, renamed, or in another container."""
    try:
        if part.volume != mounts.volume_of(part.folder) or Folder(part.folder).run() == part.run:
            return False
    except OSError:
        return False
    parent = os.path.dirname(part.folder)
    for path in [] if buckets.is_url(parent) else glob.glob(f"*/{claim.RUN}", root_dir=parent):
        with contextlib.suppress(OSError):
            if Folder(os.path.join(parent, os.path.dirname(path))).home() == (part.run, part.inode):
                return False
    return True


@contextlib.contextmanager
def folder_of(part: Part, patient: bool = True) -> Iterator["Folder | None"]:
    """Its run's, pinned, or None if the run was deleted. Raises if it is away."""
    for _ in mounts.attempts(patient):
        with Folder(part.folder).pinned() as folder:
            if (there := folder.run() == part.run) or run_was_deleted(part):
                yield folder if there else None
                return
    raise errors.away(part.folder)


def staging_of(part: Part) -> str:
    """What exists for as long as the part is wanted on disk and has not been committed."""
    if part.run:
        return Folder(part.folder).staging(Save.of(part))
    return os.path.join(part.folder, f"shmd-{part.save}.partial")


def target_of(part: Part) -> str:
    return Folder(part.folder).step(part.step) if part.run else os.path.join(part.folder, part.file)


def is_staged(part: Part) -> bool:
    return mounts.exists(staging_of(part))


def is_committed(part: Part) -> bool:
    if part.run:
        return Folder(part.folder).save_of(part.step) == Save.of(part)
    with contextlib.suppress(OSError):
        return save_at(target_of(part)) == part.save
    return False


def save_at(path: str) -> str:
    """The id of a file that stands alone, or nothing. Another program's gets one by its time."""
    # 0.3.0 made the id the name of the archive's folder.
    with contextlib.suppress(PermissionError, FileNotFoundError), open(path, "rb") as file:
        if root := re.search(rb"([0-9a-f]{24})/data\.pkl", file.read(64)):
            return root[1].decode()
    return stamps.id_at_end(path) or ("" if (at := mounts.modified(path)) is None else f"{at:016x}")


def is_due(part: Part) -> bool:
    """Whether a file that stands alone is to be written. Its job may have gone on elsewhere."""
    return is_staged(part) and save_at(target_of(part)) < part.save


class Folder:
    def __init__(self, path: str, through: str = "") -> None:
        self.path, self._root, self.is_pinned = path, through or path, bool(through)
        self._run = os.path.join(self._root, claim.RUN)
        self.id_file, self.is_url = os.path.join(self._run, "id"), buckets.is_url(path)

    @contextlib.contextmanager
    def pinned(self) -> Iterator["Folder"]:
        """The folder that is at the path now, whatever is unmounted or renamed meanwhile.

        Through it, a file that is missing has really been deleted.
        """
        with contextlib.ExitStack() as stack:
            number = -1
            if not self.is_url and mounts.exists(self.path):
                with contextlib.suppress(FileNotFoundError):
                    number = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
                    stack.callback(os.close, number)
            yield Folder(self.path, self.path if self.is_url else f"/proc/self/fd/{number}")

    def home(self) -> claim.Home:
        return claim.home_at(self.id_file, self.path)

    def open_run(self, key: int) -> claim.OpenRun:
        return (claim.OpenUrl if self.is_url else claim.OpenRun)(self.id_file, self.path, key)

    def run(self) -> str:
        return self.home().run

    def step(self, step: int) -> str:
        return os.path.join(self._root, f"step-{step}")

    def staging(self, save: Save) -> str:
        return os.path.join(self._run, save.name, "files")

    def save_of(self, step: int) -> Save | None:
        """None for a step that is absent or has no stamp."""
        return Save(stamp["save"], step, stamp["ranks"]) if (stamp := self._stamp(step)) else None

    def _stamp(self, step: int) -> dict[str, Any]:
        return stamps.stamp_of(os.path.join(self.step(step), METADATA)) or {}

    def _has_metadata(self, step: int) -> bool:
        return any(name.endswith(METADATA) for name in self.names_of(step))

    def names_of(self, step: int) -> list[str]:
        """What cannot be listed counts as having one file, with no name."""
        with contextlib.suppress(NotADirectoryError, PermissionError):
            return mounts.names_in(self.step(step))
        return [""]

    def has(self, step: int) -> bool:
        """At a URL, what has no metadata is unfinished or half deleted. Elsewhere it is damaged."""
        return self._has_metadata(step) if self.is_url else os.path.exists(self.step(step))

    def id_of(self, step: int) -> str:
        """A step's data gives its id even if its metadata is damaged."""
        if save := self.save_of(step):
            return save.id
        return stamps.id_at_end(f"{self.step(step)}/{file_of(0)}") if self.has(step) else ""

    def steps(self) -> list[int]:
        names = mounts.names_in(self._root)
        found = (re.fullmatch(r"step-(0|[1-9][0-9]*)", name) for name in names)
        return sorted(int(name[1]) for name in found if name)

    def committed(self) -> dict[Save, dict[str, Any]]:
        """With their stamps. A step with none counts as just after those with lower numbers."""
        found, before, saves, newest = dict[int, dict[str, Any]](), None, {}, ""

        def read(step: int) -> None:
            found[step] = self._stamp(step)

        # A step may have expired since the listing, and then its successor is not in that.
        while found != before:
            before, found = found, {step: found.get(step, {}) for step in self.steps()}
            unread = [step for step in found if not found[step]]
            threads.for_each(read, unread, buckets.THREADS if self.is_url else 1)
            if all(found.values()):
                break
        for step, stamp in found.items():
            if stamp or not self.is_url or self.has(step):
                own = stamp.get("save") or self.id_of(step) or newest
                saves[Save(own, step, stamp.get("ranks", 0))], newest = stamp, max(newest, own)
        return saves

    def _expired(self, found: dict[Save, dict[str, Any]]) -> list[Save]:
        """By the rule of the newest step, if that is whole."""
        newest = max((save for save in found if save.ranks), default=None)
        if not (newest and found[newest].get("keep")):
            return []
        if not newest.files <= set(self.names_of(newest.step)):
            return []
        saves = {
            s.step: s
            for s in sorted(found)
            if s <= newest and (s.ranks or self._has_metadata(s.step))
        }
        losses = {step: found[save].get("loss") for step, save in saves.items()}
        return [saves[step] for step in Rule(*found[newest]["keep"]).expired(losses)]

    def staged(self) -> dict[Save, set[str]]:
        """The saves that are being written, and the files that each has so far."""
        return {save: self.files_of(save) for save in self._staged_saves()}

    def _staged_saves(self) -> Iterable[Save]:
        return filter(None, map(Save.named, mounts.names_in(self._run)))

    def files_of(self, save: Save) -> set[str]:
        names = {name.removesuffix(".done") for name in mounts.names_in(self.staging(save))}
        if METADATA in names and not self.is_url and mounts.exists(target := self.step(save.step)):
            moved = (n for n in save.files - names if stamps.id_at_end(f"{target}/{n}") == save.id)
            names |= set(moved)
        return names & save.files

    def staged_file(self, save: Save, name: str) -> str:
        names, path = mounts.names_in(self.staging(save)), os.path.join(self.staging(save), name)
        return f"{path}.partial" if name not in names and f"{name}.done" in names else path

    def place_for(self, save: Save, name: str) -> str:
        """Where a file is to be uploaded. Nowhere once its save is committed or given up."""
        names = mounts.names_in(staging := self.staging(save))
        if "direct" in names and name != METADATA and not self._has_metadata(save.step):
            return os.path.join(self.step(save.step), name)
        return os.path.join(staging, f"{name}.partial") if {"direct", "staged"} & {*names} else ""

    def deletions(self) -> list[Deletion]:
        names = (name.split("-") for name in mounts.names_in(self._run))
        return [Deletion(*name[1:]) for name in names if name[0] == "deleted" and len(name) == 4]

    def was_deleted(self, save: Save) -> bool:
        """By `delete` or `rewind`."""
        return any(deletion.covers(save) for deletion in self.deletions())

    def accounts_for(self, save: Save) -> bool:
        """For a save that was sent to disk: False if it has been deleted behind shmd's back."""
        staged = mounts.exists(self.staging(save))  # first, so that a commit is not missed
        if staged or self.id_of(save.step) >= save.id or self.was_deleted(save):
            return True
        return any(s > save and stamp.get("keep") for s, stamp in self.committed().items())

    def is_replaced(self, step: int) -> bool:
        """Whether a save of that number is on its way."""
        return any(save.step == step for save in self._staged_saves())

    def stage(self, save: Save, direct: bool = False) -> None:
        """With `direct`, the caller knows that the bucket has nothing of that number."""
        if not direct and self._check_replaceable(save.step) and self.is_url:
            direct = not self.is_replaced(save.step)
        if not (self.is_url or os.access(self._root, os.W_OK)):  # or only the commit would find out
            raise PermissionError(errno.EACCES, "it is read-only for this user")
        mounts.makedirs(self.staging(save))
        # A bucket has no empty folders.
        mounts.touch(os.path.join(self.staging(save), "direct" if direct else "staged"))

    def commit(self, save: Save) -> None:
        """If it has all its files. Any number of processes may try at once, and be killed."""
        whole, there = self.files_of(save) == save.files, self.save_of(save.step)
        if whole and not (there and there.id >= save.id):
            self._check_replaceable(save.step)
            try:
                if self.is_url or not self._rename_into_place(save):
                    self._move_into_place(save)
            except (FileNotFoundError, Vanished):  # another process is doing it, or has given it up
                return
        elif not (whole or there == save):  # whoever committed it may have got no further
            return
        mounts.sync(self._root)
        if self._stamp(save.step).get("keep"):
            with explained(f"delete old steps of {self.path}"):
                self._prune()
        self.discard(save)

    def _prune(self) -> None:
        """This commits and then looks for a deletion. `rewind` does the reverse, so one sees it."""
        expired = self._expired(found := self.committed())
        if expired and not self.was_deleted(max(found)):
            for save in expired:
                if not self.is_replaced(save.step):
                    self._remove_step(save)
        self.clear_remains(found)

    def clear_remains(self, committed: Iterable[Save]) -> None:
        """Where no folder is renamed, a write or a deletion may leave data with no metadata."""
        for step in set(self.steps()) - {save.step for save in committed if save.ranks}:
            names, path = self.names_of(step), self.step(step)
            ours = names and all(name.endswith(".distcp") for name in names)
            # In this order, since a step's data is never without either staging or metadata.
            if ours and stamps.id_at_end(f"{path}/{names[0]}") and not self.is_replaced(step):  # noqa: SIM102
                if not self._has_metadata(step):
                    self._remove(path)

    def _rename_into_place(self, save: Save) -> bool:
        files, target = self.staging(save), self.step(save.step)
        if not save.files <= (names := set(os.listdir(files))):
            return False
        for name in names - save.files:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(files, name))
        mounts.sync(files)
        # The last rename replaces an empty folder by itself.
        if (os.path.islink(target) or mounts.names_in(target)) and self.id_of(save.step) != save.id:
            # Whoever comes second finds the place taken, and so cannot move the new step away.
            try:
                mounts.rename(target, os.path.join(os.path.dirname(files), "replaced"))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                    raise
        return mounts.rename(files, target)

    def _move_into_place(self, save: Save) -> None:
        """The metadata stays staged, so the step is whole at every moment, in one place or two."""
        metadata = bytes(mounts.view(self.staged_file(save, METADATA))[:])
        mounts.makedirs(target := self.step(save.step))
        there = set(mounts.names_in(target))  # first, so as not to delete what a rival commits
        if self.save_of(save.step) == save:
            return
        for name in sorted(there - (save.files - {METADATA})):
            delete(os.path.join(target, name))
        for name in save.files - {METADATA}:
            if stamps.id_at_end(path := os.path.join(target, name)) != save.id:
                mounts.move(self.staged_file(save, name), path)
        mounts.write(os.path.join(target, METADATA), metadata)
        mounts.sync(target)
        # A `delete` that came meanwhile saw no step to remove.
        if not mounts.exists(self.staging(save)) and self.was_deleted(save):
            self._remove_step(save)

    def discard(self, save: Save) -> None:
        if bucket := buckets.of(self.path):
            for path in (self.staging(save), self.step(save.step)):
                bucket.abort_uploads(path)
        self._remove(os.path.dirname(self.staging(save)))

    def delete(
        self, saves: list[Save], deletion: Deletion | None, keep: Save | None = None
    ) -> bool:
        """These saves, staged or committed. False, with nothing done, if `keep` has expired.

        The record comes first, unless the disk is full.
        """
        record = deletion and os.path.join(self._run, "-".join(["deleted", *deletion]))
        with contextlib.suppress(OSError):
            if record:
                mounts.touch(record)
        if record and keep:
            expired, staged = self._expired(self.committed()), mounts.exists(self.staging(keep))
            if keep in expired or not (staged or self.has(keep.step)):
                delete(record)
                return False
        for save in sorted(saves, reverse=True):
            self.discard(save)
            self._remove_step(save)
        if self.is_url:
            self.clear_remains(self.committed())
        if record:
            mounts.touch(record)
            mounts.sync(self._run)
        mounts.sync(self._root)
        return True

    def _remove_step(self, save: Save) -> None:
        if not save.ranks or self.id_of(save.step) == save.id:
            self._remove(self.step(save.step))

    def _remove(self, path: str) -> None:
        """All at once, where a folder can be renamed."""
        parent = self._run if self.is_url or mounts.exists(self._run) else self._root
        bin_ = os.path.join(parent, f"{os.urandom(8).hex()}.discarded")
        with contextlib.suppress(FileNotFoundError):
            if os.path.islink(path) or os.path.isfile(path):
                os.unlink(path)
            elif mounts.rename(path, bin_, or_if_full=True):
                mounts.rmtree(bin_)
            else:
                delete(os.path.join(path, METADATA))
                mounts.rmtree(path)

    def commit_all(self) -> None:
        """Finish what processes that were killed in `discard` or `commit` began."""
        for name in mounts.names_in(self._run):
            if name.endswith(".discarded"):
                mounts.rmtree(os.path.join(self._run, name))
        for save in self._staged_saves():
            (self.discard if self.was_deleted(save) else self.commit)(save)

    def _check_replaceable(self, step: int) -> bool:
        """A checkpoint is replaced, but nothing else of the user's. True if there is nothing."""
        names = self.names_of(step)
        if not all(METADATA in name or name.endswith(".distcp") for name in names):
            raise CheckpointError(
                f"cannot save step {step}: {self.path}/step-{step} holds something other than a "
                "checkpoint, and would be replaced. Move it away."
            )
        return not names
