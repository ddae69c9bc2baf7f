"""Starts a server that only loads, to learn whether the installed code accepts some settings."""

import contextlib
import os
import subprocess
import time

from shmd.daemon.config import Source
from shmd.daemon.errors import CannotStart
from shmd.daemon.persistence.launch import SERVER_COMMAND, Launch, describe_exit
from shmd_protos.address import Address
from shmd_system import memfd

LOOK_SECONDS = 0.01
_LOAD_SECONDS = 20.0


class ConfigCheck:
    """It runs beside its caller. A keeper that waited for it would stall the real server."""

    def __init__(self, source: Source, address: Address) -> None:
        self.source = source
        self._deadline = time.monotonic() + _LOAD_SECONDS
        with contextlib.ExitStack() as on_failure:
            try:
                self._output = memfd.create("shmd-config-check")
                on_failure.callback(os.close, self._output)
                self._process = subprocess.Popen(
                    SERVER_COMMAND,
                    env=Launch(source, str(address)).environment(),
                    stdout=subprocess.DEVNULL,
                    stderr=self._output,
                )
            except OSError as error:
                raise CannotStart(f"cannot start a server: {error}") from error
            on_failure.pop_all()

    def has_passed(self) -> bool:
        """False while it runs. Raises CannotStart once it has failed."""
        status = self._process.poll()
        if status is None and time.monotonic() > self._deadline:
            raise CannotStart(f"the check did not finish in {_LOAD_SECONDS:.0f} s")
        if status:
            output = os.pread(self._output, os.fstat(self._output).st_size, 0)
            reason = output.decode(errors="replace").strip().rpartition("\n")[2]
            raise CannotStart(
                reason.removeprefix("shmd: ") or f"the check ended ({describe_exit(status)})"
            )
        return status == 0

    def close(self) -> None:
        os.close(self._output)
        self._process.kill()
        # One that is stuck in a dead file system cannot even be killed.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)


def check(source: Source, address: Address) -> None:
    """Raises CannotStart unless the code now installed accepts the settings."""
    with contextlib.closing(ConfigCheck(source, address)) as running:
        while not running.has_passed():
            time.sleep(LOOK_SECONDS)
