"""Starts other programs from a process in which any thread may fork at any time."""

import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from shmd_client.process import no_fork
from shmd_protos.system import memfd


def start(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    # Popen waits, with no timeout, for a pipe of its own to close. A fork would keep that open.
    with no_fork:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)


def run(
    command: Sequence[str], environment: Mapping[str, str], timeout: float, **options: Any
) -> tuple[int, str]:
    """Runs it in `/`, and returns its status and all output. Raises OSError or TimeoutExpired."""
    # A file, not a pipe: a child forked meanwhile would keep a pipe open, and us waiting.
    with (
        open(memfd.create("shmd-output"), encoding="utf-8", errors="replace") as output,
        start(command, env=environment, cwd="/", stdout=output, stderr=output, **options) as child,
    ):
        try:
            status = child.wait(timeout)
        except BaseException:
            child.kill()
            raise
        output.seek(0)
        return status, output.read()
