"""The errors that shmd raises, and the gRPC status code that carries each."""

from typing import TypeVar

from shmd_protos.units import format_size


class ShmdError(Exception):
    """The base of every error that shmd raises."""

    code = 13  # INTERNAL
    # The two halves of the message, for an error that was made by `with_remedy`.
    problem = remedy = ""


class InvalidRequest(ShmdError, ValueError):
    """A bad name, shape, dtype or option."""

    code = 3  # INVALID_ARGUMENT


class LimitReached(InvalidRequest):
    """The request is sound, but would pass a limit. It shares its base's status code.

    `limit` is a key of the daemon's configuration, such as "segments" or "max_keep", or is
    "descriptors". `allowed` is that limit's value, or None if it is not known.
    """

    limit = ""
    allowed: float | None = None


class Timeout(ShmdError, TimeoutError):
    """A wait ran out."""

    code = 4  # DEADLINE_EXCEEDED


class NotFound(ShmdError, LookupError):
    """No such name, version or ticket."""

    code = 5  # NOT_FOUND


class Mismatch(ShmdError, ValueError):
    """A name has another shape, dtype, device, kind, capacity or format, or ranks disagree."""

    code = 6  # ALREADY_EXISTS


class PermissionDenied(ShmdError, PermissionError):
    """The socket's permissions, a security policy or another user's ownership forbids the call."""

    code = 7  # PERMISSION_DENIED


class OutOfMemory(ShmdError, MemoryError):
    """The pool, quota, cgroup, machine or GPU is full.

    `needed` and `free` are in bytes, or None if not known. `shortage` is the part of the message
    that says what is too full, and what to do about it.
    """

    code = 8  # RESOURCE_EXHAUSTED
    needed: int | None = None
    free: int | None = None
    shortage = ""
    # Bytes that holders must let go of, at the least, for the request to fit. 0 if not known.
    lacking = 0


class DeviceUnavailable(ShmdError, RuntimeError):
    """No such GPU, driver or feature."""

    code = 9  # FAILED_PRECONDITION


class PeerDied(ShmdError, RuntimeError):
    """A process that the call needs has gone."""

    code = 10  # ABORTED


class DaemonUnavailable(ShmdError, ConnectionError):
    """No daemon answers, the daemon is too old, or the name is still held from a lost daemon."""

    code = 14  # UNAVAILABLE


class UnknownToken(PermissionDenied):
    """The daemon does not know the caller, who must say hello. The client does so by itself."""

    code = 16  # UNAUTHENTICATED


_BY_CODE = {error.code: error for error in ShmdError.__subclasses__()}
_BY_CODE[UnknownToken.code] = UnknownToken


E = TypeVar("E", bound=ShmdError)


def with_fields(error: E, **fields: object) -> E:
    vars(error).update(fields)
    return error


def with_remedy(kind: type[E], problem: str, remedy: str) -> E:
    return with_fields(kind(f"{problem}. {remedy}"), problem=problem, remedy=remedy)


def limit_reached(limit: str, allowed: float | None, message: str) -> LimitReached:
    return with_fields(LimitReached(message), limit=limit, allowed=allowed)


def out_of_memory(
    subject: str, needed: int, free: int | None, shortage: str, lacking: int = 0
) -> OutOfMemory:
    """`subject` is what needs the memory, and may be empty if that has no name."""
    error = OutOfMemory(f"{subject or 'A new segment'} needs {format_size(needed)}, and {shortage}")
    # Rounding a request up to whole pages can take it past what the wire carries.
    needed, lacking = (min(max(nbytes, 0), 2**64 - 1) for nbytes in (needed, lacking))
    return with_fields(error, needed=needed, free=free, shortage=shortage, lacking=lacking)


def from_status(code: int, message: str, **fields: object) -> ShmdError:
    kind = LimitReached if "limit" in fields else _BY_CODE.get(code, ShmdError)
    return with_fields(kind(message), **fields)
