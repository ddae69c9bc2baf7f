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
) -> "subprocess.CompletedProcess[str]":
    """Runs it in `/` and captures its output. Raises OSError or subprocess.TimeoutExpired."""
    # Files, not pipes: a child forked meanwhile would keep a pipe open, and us waiting.
    with (
        open(memfd.create("shmd-stdout"), encoding="utf-8", errors="replace") as stdout,
        open(memfd.create("shmd-stderr"), encoding="utf-8", errors="replace") as stderr,
        start(command, env=environment, cwd="/", stdout=stdout, stderr=stderr, **options) as child,
    ):
        try:
            status = child.wait(timeout)
        except BaseException:
            child.kill()
            raise
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())
