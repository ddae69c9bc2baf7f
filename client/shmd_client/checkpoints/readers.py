"""Makes this process wait when it is about to use a path that is still being written behind.

Python's audit events tell of nearly every such use. They leave out `stat`, which is patched.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from shmd_client import process
from shmd_client.checkpoints.errors import CheckpointError
from shmd_client.torch_glue import patches

# Each real path, with another whose end shows that it is done, and a way to wait for that.
unfinished: dict[str, tuple[str, Callable[[], object]]] = {}
_thread = threading.local()

# Whether a use of the first path could tell that the second is unfinished.
_Rule = Callable[[str, str], bool]


def _is_within(used: str, path: str) -> bool:
    return f"{used}/".startswith(f"{path}/")


def _lists(used: str, path: str) -> bool:
    return _is_within(used, path) or used == os.path.dirname(path)


def _moves(used: str, path: str) -> bool:
    return _is_within(used, path) or _is_within(path, used)


def _deletes(used: str, path: str) -> bool:
    """An older checkpoint beside it must outlast the writing of this one."""
    return _moves(used, path) or os.path.dirname(used) == os.path.dirname(path)


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("open", "os.mkdir", "os.remove", "os.chdir"), _is_within),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime", "os.truncate"), _is_within),
    **dict.fromkeys(("os.listdir", "os.scandir"), _lists),
    **dict.fromkeys(("os.rename", "os.link", "os.rmdir"), _moves),
    "shutil.rmtree": _deletes,
}
# Another program may read anything, and a link must not lead to nothing.
_WAIT_FOR_ALL = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.symlink"}


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For shmd's own use of the paths."""
    before, _thread.unwatched = getattr(_thread, "unwatched", False), True
    try:
        yield
    except CheckpointError:
        if not before:  # now that the program knows, it may want to make room on the disk
            unfinished.clear()
        raise
    finally:
        _thread.unwatched = before


def real_path(path: object) -> str:
    """Empty for what is no path, such as a file or a descriptor."""
    with unwatched(), contextlib.suppress(TypeError, ValueError, OSError):
        return os.path.realpath(os.fsdecode(path))  # type: ignore[arg-type]
    return ""


def wait_for(used: object = "/", rule: _Rule = lambda used, path: True) -> None:
    """By default, for everything."""
    # Nothing may block under `no_fork`, which shmd holds to start its own programs.
    is_ours = getattr(_thread, "unwatched", False) or process.no_fork._is_owned()  # type: ignore[attr-defined]
    if unfinished and not is_ours and (real := real_path(used)):
        with unwatched():
            for path, (work, wait) in unfinished.copy().items():
                if not os.path.exists(work):
                    forget(path, work)
                elif rule(real, path):
                    wait()
                    forget(path, work)


def before_using(path: object) -> None:
    wait_for(path, _is_within)


def forget(path: str, work: str) -> None:
    if unfinished.get(path, ("",))[0] == work:  # or else it has been saved again
        unfinished.pop(path, None)


@functools.cache
def watch() -> None:
    sys.addaudithook(_audit)
    patches.before_stat(_stat, ("stat", "lstat", "access"))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if unfinished:
        if event in _WAIT_FOR_ALL:
            wait_for()
        elif rule := _RULES.get(event):
            for path in arguments[: 1 + (rule is _moves)]:
                wait_for("." if path is None else path, rule)


def _stat(path: Any) -> None:
    if unfinished:
        before = unfinished.copy()
        try:
            before_using(path)
        except CheckpointError:  # `exists` and its like do not pass it on
            unfinished.update(before)
            raise
