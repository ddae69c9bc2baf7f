"""A run's file `id`, which tells it from other runs, and by which a job keeps other savers out.

The claim is a lock of the kernel's, as a lease is, so it ends with its process. NFS and other
shared file systems show it to all nodes. A bucket's mount shows it only to its own. A URL has no
locks, so there the latest saver takes the run over, and the one before it is refused from then on.
"""

import contextlib
import errno
import os
import re
import zlib
from typing import BinaryIO, NamedTuple

from shmd_client.checkpoints import buckets, mounts
from shmd_client.checkpoints.errors import CheckpointError, damaged
from shmd_client.link.sockets import Descriptor
from shmd_protos import locks

# Of `shmd-run`. A step has its own, in its stamp.
FORMAT = 1
# Not hidden, so that `rm -r folder/*` ends the run too.
RUN = "shmd-run"

_keys: dict[int, int] = {}


class Home(NamedTuple):
    """A run's id, and the inode of the file that has it, which follows a move but not a copy."""

    run: str = ""
    inode: int = 0


def home_at(id_file: str, folder: str) -> Home:
    """Empty if there has been no save since the folder was made."""
    if bucket := buckets.of(folder):
        if content := bucket.read(id_file):  # a copy has another URL or server
            return Home(_parse(content, folder), zlib.crc32(os.fsencode(bucket.volume + folder)))
        bucket.check()
    elif mounts.exists(id_file):
        with contextlib.suppress(FileNotFoundError), open(id_file, "rb") as file:
            return _home_in(file, folder)
    return Home()


def start_run(id_file: str) -> None:
    """Of two jobs that do so at once, the first gives the run its id."""
    run = _with_checksum(os.urandom(8).hex())
    mounts.makedirs(inner := os.path.dirname(id_file))
    content = f"{FORMAT} {run}\n".encode()
    if buckets.is_url(id_file):
        return mounts.write(id_file, content)
    try:
        mounts.write(partial := f"{id_file}.{run}", content)
        try:
            os.link(partial, id_file)
        except OSError:
            if not mounts.exists(id_file):  # the file system has no links
                mounts.move(partial, id_file)
    finally:
        mounts.unlink(partial)
    for folder in (inner, f"{inner}/..", f"{inner}/../.."):
        with contextlib.suppress(PermissionError):  # a parent that we may not read
            mounts.sync(folder)


def _home_in(file: BinaryIO, folder: str) -> Home:
    return Home(_parse(file.read(100), folder), os.fstat(file.fileno()).st_ino)


def _parse(content: bytes, folder: str) -> str:
    found, path = re.fullmatch(rb"(\d+) (\w+)\s*", content), f"{folder}/{RUN}"
    if found and int(found[1]) > FORMAT:
        raise CheckpointError(f"{path}/id has format {int(found[1])}, which needs a later shmd")
    run = found[2].decode() if found else ""
    if len(run) != 16 and run != _with_checksum(run[:16]):  # those of 0.3.0 have none
        raise damaged(path, "its file `id` has no id")
    return run


def _with_checksum(run: str) -> str:
    return f"{run}{zlib.crc32(run.encode()):08x}"


def own_key() -> int:
    """All of one process's objects count as one saver."""
    return _keys.setdefault(os.getpid(), locks.new_key(os.getpid()))


class OpenRun:
    """It also tells a folder that was deleted from one that is away. Dropping it ends its claim."""

    def __init__(self, id_file: str, folder: str, key: int) -> None:
        self._path, self._key, self.claimed = folder, key, False
        with open(id_file, "rb") as file:
            self.home, self._file = _home_in(file, folder), Descriptor(file.fileno())

    @property
    def deleted(self) -> bool:
        try:
            # NFS and FUSE rename an open file in place of deleting it.
            renamed = not os.readlink(f"/proc/self/fd/{self._file.number}").endswith("/id")
            return renamed or not os.fstat(self._file.number).st_nlink
        except OSError as error:
            return error.errno == errno.ESTALE

    def other_savers(self) -> set[int]:
        with contextlib.suppress(OSError):  # a file system with no locks
            return locks.locked_keys(self._file.number) - {self._key, 0}
        return set()

    def claim(self) -> None:
        """Each saver locks a byte of its own and then looks for others, so two never both win."""
        if self.claimed:
            return
        for _ in mounts.attempts():
            if not (others := self.other_savers()):
                with contextlib.suppress(OSError):
                    locks.lock(self._file.number, self._key)
                if not (others := self.other_savers()):
                    self.claimed = True
                    return
                locks.unlock(self._file.number, self._key)
        raise CheckpointError(
            errno.EBUSY,
            f"another job is saving to {self._path}, as pid {locks.pid_of(others.pop())} on its "
            "node. End that job, or give this one a folder of its own.",
        )


class OpenUrl(OpenRun):
    deleted = True  # if its id is missing, since a bucket that is away raises

    def __init__(self, id_file: str, folder: str, key: int) -> None:
        self._path, self.claimed, self.home = folder, False, home_at(id_file, folder)
        self._saver, self._token = f"{folder}/{RUN}/saver", f"{key} {self.home.run}".encode()

    def is_held(self) -> bool:
        """False once another job has taken the run over, or it has been deleted."""
        return self._holder() == self._token

    def other_savers(self) -> set[int]:
        return set()  # a live one cannot be told from a dead one

    def claim(self) -> None:
        if not (self.claimed and (holder := self._holder())):
            mounts.write(self._saver, self._token)
            self.claimed = True
        elif holder != self._token:
            raise CheckpointError(errno.EBUSY, f"another job has begun saving to {self._path}")

    def _holder(self) -> bytes:
        return bucket.read(self._saver) if (bucket := buckets.of(self._path)) else b""
