"""File operations that also hold on NFS, on a bucket's mount, and on one that comes and goes.

They take a URL too, once `connect` has been given its folder.
"""

import contextlib
import errno
import functools
import hashlib
import os
import random
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeVar, cast

from shmd_client.checkpoints import buckets
from shmd_client.process import address_space, greenlets
from shmd_client.process.clock import Deadline
from shmd_protos.errors import InvalidRequest

F = TypeVar("F", bound=Callable[..., Any])

# For how long a folder may be away, or claimed by a job that is ending, before that is an error.
_PATIENCE_SECONDS = 5
# What buckets and overlays answer to a rename that they do not support. EMFILE is gcsfuse's.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV, errno.EINVAL, errno.EMFILE)


class View(Protocol):
    """A file's bytes. A slice stays as it is, but only what has been sliced is sure to be there."""

    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> memoryview: ...


def connect(folder: str, options: Mapping[str, Any] | None = None) -> buckets.Bucket | None:
    """With no options, a URL that is within an earlier one keeps that one's."""
    if not buckets.is_url(folder):
        if options:
            raise InvalidRequest(f"storage_options are for a URL, which {folder} is not")
        return None
    if options is not None or not buckets.of(folder):
        (bucket := buckets.Bucket(folder, options)).check()
        buckets.known[folder] = bucket
    return buckets.of(folder)


def _or_in_bucket(local: F) -> F:
    @functools.wraps(local)
    def either(path: str, *args: Any, **options: Any) -> Any:
        if not buckets.is_url(path):
            return local(path, *args, **options)
        if not (bucket := buckets.of(path)):
            raise OSError(errno.EHOSTUNREACH, "this process has not been given that bucket", path)
        return getattr(bucket, local.__name__)(path, *args, **options)

    return cast(F, either)


def attempts(patient: bool = True) -> Iterator[None]:
    """Loop over it to try something for a few seconds, or only once."""
    deadline = Deadline(_PATIENCE_SECONDS * patient)
    yield
    while not deadline.expired:
        greenlets.sleep(random.SystemRandom().uniform(0.01, 0.05))  # two rivals fall out of step
        yield


def volume_of(path: str) -> str:
    """What is mounted over a real path, as `name@device`. Only the name outlasts a remount."""
    if buckets.is_url(path):
        return bucket.volume if (bucket := buckets.of(path)) else ""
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


@_or_in_bucket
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


@_or_in_bucket
def is_file(path: str) -> bool:
    return exists(path) and os.path.isfile(path)


@_or_in_bucket
def modified(path: str) -> int | None:
    """In nanoseconds. None if there is no such file."""
    with contextlib.suppress(FileNotFoundError):
        return max(os.stat(path).st_mtime_ns, 0)
    return None


@_or_in_bucket
def tail(path: str, length: int) -> bytes:
    """Nothing if there is no such file."""
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        if exists(path):
            with open(path, "rb") as file:
                file.seek(max(os.fstat(file.fileno()).st_size - length, 0))
                return file.read()
    return b""


@_or_in_bucket
def view(path: str) -> View:
    exists(path)  # this node may not know of it yet
    with open(path, "rb") as file:
        empty = not os.fstat(file.fileno()).st_size
        return memoryview(b"" if empty else address_space.map_file(file.fileno(), path))


@_or_in_bucket
def makedirs(path: str) -> None:
    os.makedirs(path, exist_ok=True)


@_or_in_bucket
def unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


@_or_in_bucket
def rmtree(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)


@_or_in_bucket
def names_in(path: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        if exists(path):
            return os.listdir(path)
    return []


@_or_in_bucket
def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # a file system that cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@_or_in_bucket
def touch(path: str) -> None:
    with contextlib.suppress(FileExistsError):
        open(path, "x").close()


@_or_in_bucket
def write(path: str, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@_or_in_bucket
def rename(source: str, target: str, or_if_full: bool = False) -> bool:
    """False if the file system does not support that."""
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno in _UNSUPPORTED + (errno.ENOSPC, errno.EDQUOT) * or_if_full:
            return False
        raise
    return True


@_or_in_bucket
def move(source: str, target: str) -> None:
    """Rename a file, or else copy it, and leave the source for the caller to delete."""
    if not rename(source, target):
        with open(source, "rb") as old, open(target, "wb") as new:
            shutil.copyfileobj(old, new, 16 << 20)
            new.flush()
            os.fsync(new.fileno())
