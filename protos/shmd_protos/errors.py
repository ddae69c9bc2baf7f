"""The errors that shmd raises, and the gRPC status code that carries each."""


class ShmdError(Exception):
    """The base of every error that shmd raises."""

    code = 13  # INTERNAL


class InvalidRequest(ShmdError, ValueError):
    """A bad name, shape, dtype or option, or a request past a limit."""

    code = 3  # INVALID_ARGUMENT


class Timeout(ShmdError, TimeoutError):
    """A wait ran out."""

    code = 4  # DEADLINE_EXCEEDED


class NotFound(ShmdError, LookupError):
    """No such name, version or ticket."""

    code = 5  # NOT_FOUND


class Mismatch(ShmdError, ValueError):
    """The name exists with another shape, dtype, device or kind."""

    code = 6  # ALREADY_EXISTS


class PermissionDenied(ShmdError, PermissionError):
    """Not the caller's to touch."""

    code = 7  # PERMISSION_DENIED


class OutOfMemory(ShmdError, MemoryError):
    """The pool, quota, cgroup or GPU is full."""

    code = 8  # RESOURCE_EXHAUSTED


class DeviceUnavailable(ShmdError, RuntimeError):
    """No such GPU, driver or feature."""

    code = 9  # FAILED_PRECONDITION


class PeerDied(ShmdError, RuntimeError):
    """A process that the call needs has gone."""

    code = 10  # ABORTED


class DaemonUnavailable(ShmdError, ConnectionError):
    """No daemon answers."""

    code = 14  # UNAVAILABLE


class UnknownToken(PermissionDenied):
    """The daemon does not know the caller, who must say hello. The client does so by itself."""

    code = 16  # UNAUTHENTICATED


_BY_CODE = {error.code: error for error in ShmdError.__subclasses__()}
_BY_CODE[UnknownToken.code] = UnknownToken


def from_status(code: int, message: str) -> ShmdError:
    return _BY_CODE.get(code, ShmdError)(message)
