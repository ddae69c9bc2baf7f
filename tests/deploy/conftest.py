import os
import re
import signal
import sys

import pytest

from tests.deploy.systemd import REPOSITORY, SHIPPED, booted, run, scratch_folder
from tests.harness.waiting import wait_for

# These take root, or the mount namespaces that a user manager cannot make.
_NEEDS_ROOT = re.compile(
    r"^(User|Group|CapabilityBoundingSet|OOMScoreAdjust|Private\w+|Protect\w+)=.*\n", re.MULTILINE
)


class Unit:
    """The shipped unit and configuration, under a user manager."""

    def __init__(self, scratch, systemd_pid):
        self._run = scratch / "run"
        self._enter = ["nsenter", f"--target={systemd_pid}", "--mount", "--cgroup"]
        self._enter += ["--setuid=65534", "--setgid=65534", "env", "XDG_RUNTIME_DIR=/run/user"]
        self.systemd_pid = systemd_pid
        self.address = str(self._run / "user/shmd")
        self.config = self._run / "shmd.toml"
        # Ahead of the installed code on the daemon's import path.
        self.patches = self._run / "patches"
        self.patches.mkdir()
        sample = (SHIPPED / "shmd.toml").read_text().replace("/run/shmd", "/run/user/shmd")
        self.config.write_text(sample.replace(":9847", ":0"))
        unit = _NEEDS_ROOT.sub("", (SHIPPED / "shmd.service").read_text())
        unit = unit.replace("/opt/shmd/bin/python", sys.executable).replace("/etc/shmd", "/run")
        (self._run / "units/shmd.service").write_text(unit)
        (self._run / "units/shmd.service.d").mkdir()
        wait_for(lambda: not self.systemctl("is-system-running", check=False).returncode)
        self.override("StandardOutput=append:/run/user/log", "Environment=PYTHONPATH=/run/patches")

    def override(self, *settings):
        with open(self._run / "units/shmd.service.d/test.conf", "a") as file:
            print("[Service]", *settings, sep="\n", file=file)
        self.systemctl("daemon-reload")

    def systemctl(self, *arguments, check=True):
        return run(*self._enter, "systemctl", "--user", *arguments, check=check)

    def show(self, name):
        return self.systemctl("show", "--value", f"--property={name}", "shmd").stdout.strip()

    def log(self):
        path = self._run / "user/log"
        return path.read_text() if path.exists() else ""

    def servers(self):
        return list(map(int, re.findall(r"\(pid (\d+)\) serving", self.log())))

    def kill_keeper(self, number=signal.SIGKILL):
        keeper = int(self.show("MainPID"))
        assert keeper
        os.kill(keeper, number)

    def kill_server(self, number=signal.SIGKILL):
        os.kill(self.servers()[-1], number)

    def replaced_by(self, event):
        """Returns once `event` has led to a new server, which systemd knows to be ready."""
        before = len(self.servers())
        event()
        wait_for(lambda: len(self.servers()) > before, "a new server", timeout=60)
        wait_for(lambda: self.show("SubState") == "running", "the unit runs")


@pytest.fixture
def unit():
    """Loaded, and not yet started."""
    with scratch_folder() as scratch:
        for folder in ("units", "user"):
            (scratch / "run" / folder).mkdir()
        readable = sorted({sys.base_prefix, sys.prefix, str(REPOSITORY)})
        with booted("user-systemd.sh", (), scratch, *readable) as process:
            wait_for((scratch / "run/user/systemd/private").exists, "systemd listens")
            unit = Unit(scratch, process.pid)
            yield unit
            print(unit.log())
