"""What goes wrong with a checkpoint's files."""

import contextlib
import errno
from collections.abc import Iterator

from shmd_protos.errors import NotFound, ShmdError


class CheckpointError(ShmdError, OSError):
    """A checkpoint cannot be written, or what is on disk is damaged or is no checkpoint.

    It is an `OSError`, whose `errno` is the file system's if that was the cause. After a failed
    write the step stays in memory, and the next call tries again. After a failed load the state is
    as it was.
    """


class Vanished(NotFound):
    """Another job has dropped or replaced a step since it was chosen. Nothing was loaded."""


def damaged(path: str, why: object) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged, or is not a checkpoint: {why}. Nothing was loaded. Move it away to "
        "go on without it."
    )


def away(path: str) -> CheckpointError:
    return CheckpointError(
        errno.ENOENT,
        f"{path} no longer has this run: it was unmounted, moved or deleted. Steps stay in memory, "
        "and are written if it comes back. To start afresh there, make a new Checkpoints.",
    )


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, ShmdError) or error.errno is None:
            raise
        raise CheckpointError(error.errno, f"cannot {doing}: {error.strerror}") from error
