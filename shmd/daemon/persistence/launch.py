"""What the keeper tells a server as it starts it. An upgraded server must still read it."""

import dataclasses
import json
import os
import resource
import signal
import sys
from dataclasses import dataclass

from shmd.daemon.config import Source

# Exit statuses of a server that the keeper does not treat as crashes.
EXIT_IDLE, EXIT_CANNOT_START = 64, 78
# Not -m, which would put the working directory on the import path.
SERVER_COMMAND = (
    sys.executable,
    "-c",
    "import sys; sys.path[:] = filter(None, sys.path); import shmd.daemon.server as s; s.main()",
)
# Not an argument, which would put the whole configuration file in the output of ps.
_VARIABLE = "SHMD_LAUNCH"


@dataclass(frozen=True)
class Launch:
    source: Source
    # Where the keeper listens, which a reload cannot change.
    address: str
    # Descriptors that the server inherits. With neither, it only checks `source`.
    listener: int | None = None
    channel: int | None = None
    restarts: int = 0
    # Of the keeper's own log.
    dropped_lines: int = 0

    def environment(self) -> dict[str, str]:
        # UTF-8 whatever the locale. Escapes could take a file past the kernel's limit for a value.
        text = json.dumps(dataclasses.asdict(self), ensure_ascii=False)
        return {**os.environ, _VARIABLE: os.fsdecode(text.encode(errors="surrogateescape"))}

    @classmethod
    def inherited(cls) -> "Launch":
        fields = json.loads(os.fsencode(os.environ[_VARIABLE]).decode(errors="surrogateescape"))
        return cls(**{**fields, "source": Source(**fields["source"])})


def describe_exit(status: int) -> str:
    return signal.strsignal(-status) or "signal" if status < 0 else f"exit status {status}"


def raise_file_limit() -> int:
    """Every segment costs a descriptor. Returns the new limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Only a privileged process may raise the hard limit, but a shell's `ulimit -n` lowers it.
    for limit in (max(hard, 1 << 19), hard):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
            break
        except (ValueError, OSError):
            continue
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
