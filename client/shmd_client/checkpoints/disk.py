"""A run's folder, and how a step gets into it whole with nobody to coordinate.

    step-7/                      an ordinary dcp checkpoint
    shmd-run/id                  tells this run from an earlier one that had the same path
    shmd-run/<save>-8-2/files/   step 8 of 2 ranks, while it is being written

`save` makes the last of these, and writers never make a folder: if it is gone, the user has deleted
the run or the step has been given up. A file gets its name once it is synced. Whichever writer then
sees all the files commits the step, by renaming `files`.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from shmd_client.checkpoints.parts import Part
from shmd_protos.errors import ShmdError

FORMAT = 1
METADATA = ".metadata"
# Not hidden, so that `rm -r folder/*` ends the run too.
_RUN = "shmd-run"
# The stamp is a line at the end of the metadata, past where pickle stops reading.
_STAMP, _STAMP_BYTES = b"\nshmd ", 256


class CheckpointError(ShmdError, OSError):
    """A checkpoint cannot be written, or what is on disk is damaged or is no checkpoint.

    It is an `OSError`, whose `errno` is the file system's if that was the cause. After a failed
    write the step stays in memory, and the next call tries again. After a failed load the state is
    as it was.
    """


class Save(NamedTuple):
    """One call of `save`. For a step that shmd did not write, `id` only gives its place in time."""

    id: str
    step: int
    ranks: int

    @classmethod
    def of(cls, part: Part) -> "Save":
        return cls(part.save, part.step, part.ranks)

    @property
    def files(self) -> set[str]:
        return {METADATA, *map(file_of, range(self.ranks))}


def file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


def damaged(path: str, why: object) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged, or is not a checkpoint: {why}. Nothing was loaded. Move it away to "
        "go on without it."
    )


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, ShmdError) or error.errno is None:
            raise
        raise CheckpointError(error.errno, f"cannot {doing}: {error.strerror}") from error


def stamped(metadata: bytes, save: Save) -> bytes:
    stamp = {"format": FORMAT, "save": save.id, "ranks": save.ranks, "crc": zlib.crc32(metadata)}
    text = json.dumps(stamp).encode()
    return b"%b%b%b %08x\n" % (metadata, _STAMP, text, zlib.crc32(text))


def ending(save: str) -> bytes:
    """Ends each file of data. Checksums alone would not tell it from another save's file."""
    return b"%b%b\n" % (_STAMP, save.encode())


def check_stamp(content: bytes, path: str) -> None:
    """`content` is the metadata of the step at `path`. One that dcp wrote has no stamp."""
    stamp = _stamp_in(content[-_STAMP_BYTES:])
    if stamp and stamp["format"] != FORMAT:
        raise CheckpointError(f"{path} has format {stamp['format']}, which needs a later shmd")
    if stamp and stamp["crc"] != zlib.crc32(content[: content.rindex(_STAMP)]):
        raise damaged(path, f"{METADATA} does not match its checksum")


def _stamp_in(tail: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        text, checksum = tail[tail.rindex(_STAMP) + len(_STAMP) :].rsplit(None, 1)
        if zlib.crc32(text) == int(checksum, 16):
            return dict(json.loads(text))
    return None


def _tail_of(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _STAMP_BYTES, 0))
            return file.read()
    except OSError:
        return b""


def _id_at_end(path: str) -> str:
    found = re.search(ending("([0-9a-f]{24})") + rb"\Z", _tail_of(path))
    return found[1].decode() if found else ""


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # a file system that cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def delete(path: str) -> None:
    with explained(f"delete {path}"), contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _names_in(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []


def staging_of(part: Part) -> str:
    """What exists for as long as the part is wanted on disk and has not been committed."""
    if part.run:
        return Folder(part.folder).staging(Save.of(part))
    return os.path.join(part.folder, f"shmd-{part.save}.partial")


def target_of(part: Part) -> str:
    return Folder(part.folder).step(part.step) if part.run else os.path.join(part.folder, part.file)


def is_staged(part: Part) -> bool:
    return os.path.exists(staging_of(part))


def is_committed(part: Part) -> bool:
    if part.run:
        return Folder(part.folder).save_of(part.step) == Save.of(part)
    with contextlib.suppress(OSError):
        return save_at(target_of(part)) == part.save
    return False


def save_at(path: str) -> str:
    """The id of a file that stands alone, or nothing. Another program's gets one by its time."""
    try:
        # 0.3.0 made the id the name of the archive's folder.
        with contextlib.suppress(PermissionError), open(path, "rb") as file:
            if root := re.search(rb"([0-9a-f]{24})/data\.pkl", file.read(64)):
                return root[1].decode()
        return _id_at_end(path) or f"{max(os.stat(path).st_mtime_ns, 0):016x}"
    except FileNotFoundError:
        return ""


def is_due(part: Part) -> bool:
    """Whether a file that stands alone is to be written. Its job may have gone on elsewhere."""
    return is_staged(part) and save_at(target_of(part)) < part.save


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self._run = os.path.join(path, _RUN)

    def run(self) -> str:
        """Its id, or nothing if there has been no save since the folder was made."""
        path = os.path.join(self._run, "id")
        try:
            with open(path, "rb") as file:
                found = re.fullmatch(rb"(\d+) (\w+)\s*", file.read(100))
        except FileNotFoundError:
            return ""
        if not found:
            raise damaged(self._run, "its file `id` has no id")
        if int(found[1]) != FORMAT:
            raise CheckpointError(f"{path} has format {int(found[1])}, which needs a later shmd")
        return found[2].decode()

    def start_run(self) -> str:
        run, path = os.urandom(8).hex(), os.path.join(self._run, "id")
        os.makedirs(self._run, exist_ok=True)
        with open(f"{path}.partial", "w") as file:
            file.write(f"{FORMAT} {run}\n")
        sync(file.name)
        os.rename(file.name, path)
        for folder in (self._run, self.path, os.path.dirname(self.path)):
            with contextlib.suppress(PermissionError):  # a parent that we may not read
                sync(folder)
        return run

    def step(self, step: int) -> str:
        return os.path.join(self.path, f"step-{step}")

    def staging(self, save: Save) -> str:
        return os.path.join(self._run, "-".join(map(str, save)), "files")

    def save_of(self, step: int) -> Save | None:
        """None for a step that is absent or has no stamp."""
        stamp = _stamp_in(_tail_of(os.path.join(self.step(step), METADATA)))
        known = stamp and stamp["format"] == FORMAT
        return Save(stamp["save"], step, stamp["ranks"]) if stamp and known else None

    def steps(self) -> list[int]:
        found = (re.fullmatch(r"step-(0|[1-9][0-9]*)", name) for name in _names_in(self.path))
        return sorted(int(name[1]) for name in found if name)

    def committed(self) -> list[Save]:
        """A step that shmd did not write counts as just after those with lower numbers."""
        saves: list[Save] = []
        newest = ""
        for step in self.steps():
            # A step's data gives its place in time even if its metadata is damaged.
            data = os.path.join(self.step(step), file_of(0))
            saves.append(self.save_of(step) or Save(_id_at_end(data) or newest, step, 0))
            newest = max(newest, saves[-1].id)
        return saves

    def staged(self) -> dict[Save, set[str]]:
        """The saves that are being written, and the files that each has so far."""
        found = (re.fullmatch(r"([0-9a-f]{24})-(\d+)-(\d+)", name) for name in _names_in(self._run))
        saves = (Save(name[1], int(name[2]), int(name[3])) for name in found if name)
        return {save: set(_names_in(self.staging(save))) for save in saves}

    def stage(self, save: Save) -> None:
        self._check_replaceable(save.step)
        if not os.access(self.path, os.W_OK):  # only the commit would find that out
            raise PermissionError(errno.EACCES, "it is read-only for this user")
        os.makedirs(self.staging(save))

    def commit(self, save: Save) -> None:
        """If it has all its files. Any number of processes may try at once, and be killed."""
        files, target = self.staging(save), self.step(save.step)
        if not save.files <= set(_names_in(files)):
            if self.save_of(save.step) == save:  # whoever committed it may have got no further
                sync(self.path)
                self.discard(save)
            return
        with contextlib.suppress(FileNotFoundError):  # another has done it
            for name in set(os.listdir(files)) - save.files:
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(files, name))
            sync(files)
            # The last rename replaces an empty folder by itself.
            if os.path.islink(target) or _names_in(target):
                if (there := self.save_of(save.step)) and there.id >= save.id:
                    return self.discard(save)
                self._check_replaceable(save.step)
                # Whoever comes second finds the place taken, and so cannot move the new step away.
                try:
                    os.rename(target, os.path.join(os.path.dirname(files), "replaced"))
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                        raise
            os.rename(files, target)
            sync(self.path)
            self.discard(save)

    def discard(self, save: Save) -> None:
        path = os.path.dirname(self.staging(save))
        with contextlib.suppress(FileNotFoundError):
            os.rename(path, f"{path}.discarded")
        shutil.rmtree(f"{path}.discarded", ignore_errors=True)

    def commit_all(self) -> None:
        """Finish what processes that were killed in `discard` or `commit` began."""
        for name in _names_in(self._run):
            if name.endswith(".discarded"):
                shutil.rmtree(os.path.join(self._run, name), ignore_errors=True)
        for save in self.staged():
            self.commit(save)

    def _check_replaceable(self, step: int) -> None:
        """Saving a step again replaces a checkpoint, but nothing else of the user's."""
        path = self.step(step)
        names = [""] if os.path.isfile(path) else _names_in(path)
        if not all(name.startswith(METADATA) or name.endswith(".distcp") for name in names):
            raise CheckpointError(
                f"cannot save step {step}: {path} holds something other than a checkpoint, and "
                "would be replaced. Move it away."
            )
