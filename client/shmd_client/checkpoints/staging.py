"""How a folder that a framework saves gets into its place whole, whoever is killed meanwhile.

    out/checkpoint-10/               an earlier one
    out/_shmd-<save>-<name's CRC>/   the work folder of one save
        files/checkpoint-20/         the framework has saved to `files`, in place of `out`
        plan.json                    the save has returned. Some files may still be only in memory
        0/, 1/                       the folders that it replaces, while they are being deleted
        whole                        every file is on disk, and they are being moved into `out`

Any number of processes may commit at once. The underscore keeps a work folder out of the Trainer's
uploads to the Hub.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import time
import zlib
from pathlib import Path

from shmd_client.checkpoints import disk, mounts, parts

FORMAT = 1
FILES = "files"
# What is staged and untouched for so long has been left by a dead job.
ABANDONED_SECONDS = 3600


def is_work(path: str) -> bool:
    return bool(re.search(r"/_shmd-[0-9a-f]{24}-[0-9a-f]{8}\Z", path))


def is_pending(work: str) -> bool:
    """The work folder itself may stay: NFS keeps a deleted file that a process has open."""
    return bool(work) and os.path.exists(os.path.join(work, FILES))


def found_in(place: str) -> dict[str, float]:
    """This user's work folders, and when each was last changed."""
    found = {}
    with contextlib.suppress(OSError):
        for work in filter(is_work, (os.path.join(place, name) for name in os.listdir(place))):
            with contextlib.suppress(FileNotFoundError):
                if (status := os.lstat(work)).st_uid == os.geteuid():
                    found[work] = status.st_mtime
    return found


def start(place: str, name: str, in_use: list[str]) -> str | None:
    """A work folder for `name`, which may have slashes, unless none can be renamed to it."""
    ending, target = f"-{zlib.crc32(os.fsencode(name)):08x}", Path(place, name)
    for old, changed in found_in(place).items():
        if old not in in_use and (
            old.endswith(ending) or changed < time.time() - ABANDONED_SECONDS
        ):
            discard(old)
    with contextlib.suppress(OSError):
        os.makedirs(place, exist_ok=True)
        nearest = next(filter(os.path.exists, (target, *target.parents)))
        if name and nearest.is_dir() and nearest.stat().st_dev == os.stat(place).st_dev:
            work = os.path.join(place, f"_shmd-{parts.new_save()}{ending}")
            Path(work, FILES, name).parent.mkdir(parents=True)
            return work
    return None


def seal(work: str, name: str, in_memory: list[parts.Part], unwanted: list[str]) -> int:
    """Write the plan, and return its time. `unwanted` folders go once `name` is in place."""
    root = Path(work, FILES)
    paths = (Path(folder, file) for folder, _, files in os.walk(root) for file in files)
    sizes = {str(path.relative_to(root)): path.lstat().st_size for path in paths}
    sizes |= {part.file.removeprefix(f"{FILES}/"): part.nbytes for part in in_memory}
    times = {part.file: time_of(part) for part in in_memory}
    plan = {"format": FORMAT, "name": name, "sizes": sizes, "times": times, "unwanted": unwanted}
    (path := Path(work, "plan.json")).write_text(json.dumps(plan))
    return path.stat().st_mtime_ns


def time_of(part: parts.Part) -> int:
    """Its file gets this time of modification, by which a load knows that memory has the same."""
    return int(part.save[:16], 16)


def commit(work: str, left_over: bool = False) -> bool:
    """False if it lacks a file, or has gone. One that is `left_over` gives way to a later save."""
    root, place, whole = Path(work, FILES), Path(work).parent, Path(work, "whole")
    try:
        plan = json.loads((path := Path(work, "plan.json")).read_bytes())
        saved_at = path.stat().st_mtime_ns
    except (FileNotFoundError, ValueError):  # its save has not returned
        return False
    if plan["format"] > FORMAT:
        raise disk.CheckpointError(f"{work} needs a later release of shmd")
    with disk.explained(f"write {place / plan['name']}"):
        if not whole.exists():
            targets = (place / name for name in plan["sizes"])
            later = (path.exists() and path.stat().st_mtime_ns > saved_at for path in targets)
            if left_over and any(later) and not whole.exists():
                discard(work)
                return False
            with contextlib.suppress(FileNotFoundError):
                if all((root / name).lstat().st_size == n for name, n in plan["sizes"].items()):
                    _make_durable(work, plan["times"])
                    mounts.touch(str(whole))
            if not whole.exists():
                return False
        _move(root, place)
        set_time(place / plan["name"], saved_at)  # the Trainer orders its folders by this
        mounts.sync(str(place))
        for number, name in enumerate(plan["unwanted"]):
            with contextlib.suppress(FileNotFoundError):
                if not mounts.rename(str(place / name), f"{work}/{number}", or_if_full=True):
                    shutil.rmtree(place / name)
    discard(work)
    return True


def conclude(work: str, target: str) -> bool:
    """For the save's own writer, after the last file. False if something has been deleted."""
    done = commit(work) or (not os.path.exists(work) and os.path.isdir(target))
    discard(work)
    return done


def discard(work: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(work, "plan.json"))
    for path in (*Path(work).glob("[0-9]*"), Path(work)):  # the folders that it replaced go first
        shutil.rmtree(path, ignore_errors=True)


def _make_durable(work: str, times: dict[str, int]) -> None:
    for name, nanoseconds in times.items():
        set_time(Path(work, name), nanoseconds)
    for path in Path(work).rglob("*"):
        if not path.is_symlink():
            mounts.sync(str(path))


def set_time(path: Path, nanoseconds: int) -> None:
    with contextlib.suppress(OSError):  # a bucket's mount may refuse
        os.utime(path, ns=(nanoseconds, nanoseconds))


def _move(source: Path, target: Path) -> None:
    """What is in a folder. A folder that exists keeps its other files, as after a plain save."""
    with contextlib.suppress(FileNotFoundError):  # another process has moved it all
        for old in list(source.iterdir()):
            with contextlib.suppress(FileNotFoundError):
                if old.is_symlink() or not old.is_dir():
                    mounts.move(str(old), str(target / old.name))
                elif not _renamed(old, target / old.name):
                    (target / old.name).mkdir(exist_ok=True)
                    _move(old, target / old.name)
                    mounts.sync(str(target / old.name))


def _renamed(old: Path, new: Path) -> bool:
    """An empty folder is left in place too, since a process may be in it."""
    try:
        return not os.path.lexists(new) and mounts.rename(str(old), str(new))
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
    return False
