"""A job's hold on its run's file `id`, by which it keeps other savers out.

The claim is a lock of the kernel's, as a lease is, so it ends with its process. NFS and other
shared file systems show it to all nodes. A bucket's mount shows it only to its own. A URL has no
locks, so there the latest saver takes the run over, and the one before it is refused from then on.
"""

import contextlib
import errno
import os

from shmd_client.checkpoints import disk, mounts
from shmd_client.checkpoints.disk import CheckpointError, Folder
from shmd_client.link.sockets import Descriptor
from shmd_protos import locks

_keys: dict[int, int] = {}


def own_key() -> int:
    """All of one process's objects count as one saver."""
    return _keys.setdefault(os.getpid(), locks.new_key(os.getpid()))


class OpenRun:
    """It also tells a folder that was deleted from one that is away. Dropping it ends its claim."""

    def __init__(self, folder: Folder, key: int) -> None:
        self._path, self._key, self.claimed = folder.path, key, False
        with open(folder.id_file, "rb") as file:
            self.home = disk.home_in(file.read(100), os.fstat(file.fileno()).st_ino, folder.path)
            self._file = Descriptor(file.fileno())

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

    def __init__(self, folder: Folder, key: int) -> None:
        self._path, self._key, self.claimed, self.home = folder.path, key, False, folder.home()
        self._saver = os.path.join(os.path.dirname(folder.id_file), "saver")

    def other_savers(self) -> set[int]:
        return set()  # a live one cannot be told from a dead one

    def claim(self) -> None:
        if not self.claimed:
            mounts.write(self._saver, b"%d" % self._key)
            self.claimed = True
        elif mounts.tail(self._saver, 100) not in (b"", b"%d" % self._key):
            raise CheckpointError(errno.EBUSY, f"another job has begun saving to {self._path}")


def open_run(folder: Folder, key: int) -> OpenRun:
    return (OpenUrl if folder.is_url else OpenRun)(folder, key)
