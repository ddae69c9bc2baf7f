"""A daemon as a cluster runs it: in a PID namespace, with a log that may go unread."""

import contextlib
import ctypes
import fcntl
import os
import re
import subprocess
from pathlib import Path

from tests.harness.daemon import Daemon, paused
from tests.harness.waiting import is_running, wait_for

_CLONE_NEWPID = 0x20000000
_libc = ctypes.CDLL(None)


@contextlib.contextmanager
def new_pid_namespace(wanted=True):
    """The process that the block starts is the first of one, as a container's is."""
    if not wanted:
        yield
        return
    with open("/proc/self/ns/pid") as own:
        parent = os.getpid()
        assert _libc.unshare(_CLONE_NEWPID) == 0
        try:
            yield
        finally:
            assert os.getpid() != parent or _libc.setns(own.fileno(), _CLONE_NEWPID) == 0


class NodeDaemon(Daemon):
    """Its log is a pipe of one page, which is read only when `log` is called."""

    is_sidecar = False

    def __init__(self, *flags, **options):
        self._log, self._stderr = os.pipe()
        fcntl.fcntl(self._log, fcntl.F_SETPIPE_SZ, 4096)
        os.set_blocking(self._log, False)
        self._lines = []
        super().__init__(*flags, **options)

    def start(self):
        prefix = ["unshare", "--mount-proc"] if self.is_sidecar else []
        with new_pid_namespace(self.is_sidecar):
            self.process = subprocess.Popen([*prefix, *self.command], stderr=self._stderr)
        self._server = wait_for(self._serving_pid, "the daemon serves")

    def read_log(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self._lines.append(os.read(self._log, 1 << 16))

    def log(self):
        self.read_log()
        return b"".join(self._lines).decode(errors="replace")

    @property
    def server_pid(self):
        if not is_running(self._server):
            self._server = wait_for(self._serving_pid, "a server")
        return self._server

    def paused(self, server, keeper):
        return paused(*[self.server_pid] * server, *[self.process.pid] * keeper)

    def _serving_pid(self):
        """In this process's namespace, where the server knows only its pid in its own."""
        assert self.process.poll() is None, self.log()[-5000:]
        keeper = self.process.pid
        with contextlib.suppress(OSError):
            own = str(self.status().pid)
            for child in Path(f"/proc/{keeper}/task/{keeper}/children").read_text().split():
                status = Path(f"/proc/{child}/status").read_text()
                if re.search(r"NSpid:.*\s(\d+)\n", status)[1] == own:
                    return int(child)
        return None
