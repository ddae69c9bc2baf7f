"""What the keeper tells a server as it starts it. An upgraded server must still read it."""

import contextlib
import dataclasses
import json
import os
import resource
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from shmd.daemon.config import Source
from shmd.daemon.errors import CannotStart

# Exit statuses of a server that the keeper does not treat as crashes.
EXIT_IDLE, EXIT_CANNOT_START = 64, 78
# Not -m, which would put the working directory on the import path.
_SERVER_COMMAND = (
    sys.executable,
    "-c",
    "import sys; sys.path[:] = filter(None, sys.path); import shmd.daemon.server as s; s.main()",
)
# Not an argument, which would put the whole configuration file in the output of ps.
_VARIABLE = "SHMD_LAUNCH"


@dataclass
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

    def start(self, **options: Any) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(_SERVER_COMMAND, env=self.environment(), **options)
        except OSError as error:
            raise CannotStart(f"cannot start a server: {error}") from error

    def environment(self) -> dict[str, str]:
        # UTF-8 whatever the locale. Escapes could take a file past the kernel's limit for a value.
        text = json.dumps(dataclasses.asdict(self), ensure_ascii=False)
        return {**os.environ, _VARIABLE: os.fsdecode(text.encode(errors="surrogateescape"))}

    @classmethod
    def inherited(cls) -> "Launch":
        fields = json.loads(os.fsencode(os.environ[_VARIABLE]).decode(errors="surrogateescape"))
        return cls(**{**fields, "source": Source(**fields["source"])})


def raise_file_limit() -> int:
    """Every segment costs a descriptor. Returns the new limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Only a privileged process may raise the hard limit, but a shell's `ulimit -n` lowers it.
    with contextlib.suppress(ValueError, OSError):
        for limit in (hard, max(hard, 1 << 19)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
