"""A lease is an open-file-description read lock on one byte. Its offset is the holder's key."""

import fcntl
import secrets
import struct
from collections.abc import Iterator

_FLOCK = struct.Struct("hhqqi4x")
_PID_BITS = 22  # the kernel's PID_MAX_LIMIT
# Clients use the offsets beyond to reserve memory on the presence page, and elsewhere for marks.
END_OF_KEYS = 1 << 62


def new_key(pid: int) -> int:
    """A key for a new client. The random part tells apart two processes that had one pid."""
    return (1 + secrets.randbelow((END_OF_KEYS >> _PID_BITS) - 1)) << _PID_BITS | pid


def pid_of(key: int) -> int:
    return key & ((1 << _PID_BITS) - 1)


def lock(descriptor: int, key: int, length: int = 1) -> None:
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, key, length, 0))


def unlock(descriptor: int, key: int) -> None:
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, key, 1, 0))


def is_locked(descriptor: int, key: int) -> bool:
    """Whether `key` has a lease on the file. `descriptor` must not be a lease itself."""
    return _find(descriptor, key, key + 1) is not None


def locked_keys(descriptor: int) -> set[int]:
    """Every key with a lease on the file."""
    return {start for start, _ in locked_spans(descriptor, 0, END_OF_KEYS)}


def set_process_lock(descriptor: int, kind: int, start: int, length: int) -> None:
    """Unlike a lease, it is the process's own: a forked child does not keep it."""
    fcntl.fcntl(descriptor, fcntl.F_SETLK, _FLOCK.pack(kind, 0, start, length, 0))


def locked_spans(descriptor: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The start and end of each lock between two offsets."""
    spans = [(start, end)]
    while spans:
        start, end = spans.pop()
        # The kernel reports any one lock in the span, not the lowest, so look on both sides.
        if start < end and (found := _find(descriptor, start, end)):
            yield found
            spans += [(start, found[0]), (found[1], end)]


def _find(descriptor: int, start: int, end: int) -> tuple[int, int] | None:
    question = _FLOCK.pack(fcntl.F_WRLCK, 0, start, end - start, 0)
    kind, _, offset, length, _ = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, question))
    return None if kind == fcntl.F_UNLCK else (offset, offset + length if length else end)
