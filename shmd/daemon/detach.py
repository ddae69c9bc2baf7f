"""Turns the process that a client started into a daemon."""

import contextlib
import os
from pathlib import Path

_MAX_LOG_BYTES = 16 << 20


def detach() -> None:
    """The parent exits, which tells the client that the sockets are bound."""
    if os.fork():
        os._exit(0)
    log = _open_log()
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)


def _open_log() -> int:
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "shmd")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # By host, as clusters share home folders.
        path = folder / f"{os.uname().nodename}.log"
        if path.exists() and path.stat().st_size > _MAX_LOG_BYTES:
            path.replace(f"{path}.old")
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    return os.open(os.devnull, os.O_WRONLY)
