"""File operations that also hold on NFS, on buckets, and on a mount that comes and goes."""

import contextlib
import errno
import hashlib
import os
import random
import re
import shutil
from collections.abc import Iterator

from shmd_client.process import greenlets
from shmd_client.process.clock import Deadline

# For how long a folder may be away, or claimed by a job that is ending, before that is an error.
_PATIENCE_SECONDS = 5
# What buckets and overlays answer to a rename that they do not support. EMFILE is gcsfuse's.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV, errno.EINVAL, errno.EMFILE)


def attempts(patient: bool = True) -> Iterator[None]:
    """Loop over it to try something for a few seconds, or only once."""
    deadline = Deadline(_PATIENCE_SECONDS * patient)
    yield
    while not deadline.expired:
        greenlets.sleep(random.SystemRandom().uniform(0.01, 0.05))  # two rivals fall out of step
        yield


def volume_of(path: str) -> str:
    """What is mounted over a real path, as `name@device`. Only the name outlasts a remount."""
    volume, longest, inside = "", 0, os.fsencode(path) + b"/"
    with open("/proc/self/mountinfo", "rb") as lines:
        for line in lines:
            mount, _, source = line.partition(b" - ")
            _, _, device, root, point = mount.split(b" ")[:5]
            point = re.sub(rb"\\(\d{3})", lambda octal: bytes([int(octal[1], 8)]), point)
            if inside.startswith(point.rstrip(b"/") + b"/") and len(point) >= longest:
                name = hashlib.sha256(b" ".join([root, point, *source.split()[:2]])).hexdigest()
                volume, longest = f"{name[:16]}@{device.decode()}", len(point)
    return volume


def exists(path: str) -> bool:
    """Raises if it cannot tell. It sees what another node has made, and so can later calls.

    NFS remembers a failed lookup for up to a minute. Listing the parent makes it look again, and a
    FUSE mount does so for a mkdir.
    """
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return bool(os.lstat(path))
    parent, name = os.path.split(path)
    try:
        if name not in names_in(parent):
            return False
    except (PermissionError, NotADirectoryError):
        return False
    if not os.path.lexists(path):
        with contextlib.suppress(OSError):
            os.mkdir(path)
            os.rmdir(path)  # it has been deleted since the listing
    return os.path.lexists(path)


def names_in(path: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        if exists(path):
            return os.listdir(path)
    return []


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # a file system that cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def touch(path: str) -> None:
    with contextlib.suppress(FileExistsError):
        open(path, "x").close()


def write(path: str, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def rename(source: str, target: str, or_if_full: bool = False) -> bool:
    """False if the file system does not support that."""
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno in _UNSUPPORTED + (errno.ENOSPC, errno.EDQUOT) * or_if_full:
            return False
        raise
    return True


def move(source: str, target: str) -> None:
    """Rename a file, or else copy it, and leave the source for the caller to delete."""
    if not rename(source, target):
        with open(source, "rb") as old, open(target, "wb") as new:
            shutil.copyfileobj(old, new, 16 << 20)
            new.flush()
            os.fsync(new.fileno())
