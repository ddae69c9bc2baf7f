"""What identifies a public copy: the files that it was made from, as the kernel describes them."""

import functools
import hashlib
import os
from collections.abc import Iterable


def stamp_of(file: os.stat_result) -> bytes:
    """A file's owner can set none of these but the size and mtime, and that changes the ctime."""
    fields = file.st_dev, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns
    return b"%d %d %d %d %d\n" % fields


def digest_of(stamps: Iterable[bytes]) -> bytes:
    """For Spec.public. It is a chain, so that the daemon can take one file at a time."""
    return functools.reduce(with_file, stamps, b"")


def with_file(digest: bytes, stamp: bytes) -> bytes:
    return hashlib.sha256(digest + stamp).digest()
