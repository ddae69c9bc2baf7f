import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import shmd
from shmd_client.link.rpc import GrpcConnection
from shmd_protos.address import Address
from shmd_protos.v1 import shmd_pb2 as pb
from tests.harness.waiting import is_running, wait_for

SHMD = [sys.executable, "-m", "shmd"]


def _segments_of(pid):
    found = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # a connection that has just been closed
            if os.readlink(descriptor) == "/memfd:shmd (deleted)":
                found.append(descriptor)
    return found


def sum_samples(scrape, name, labels):
    """None if no sample has these labels."""
    lines = "".join(line for line in scrape.splitlines(keepends=True) if line.startswith(name))
    values = [
        sample.value
        for family in text_string_to_metric_families(lines)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


@contextlib.contextmanager
def paused(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


class Daemon:
    """`shmd serve` in a folder of its own. `prefix` is a command to run it under."""

    def __init__(self, *flags, config=None, env=None, prefix=()):
        self.root = Path(tempfile.mkdtemp(prefix="shmd-"))
        self.root.chmod(0o755)
        self.address = str(self.root / "run")
        self.config = self.root / "shmd.toml"
        self.command = [*prefix, *SHMD, "serve", "--socket-dir", self.address]
        self.command += ["--metrics", "127.0.0.1:0", *flags]
        if config is not None:
            self.config.write_text(config)
            self.command += ["--config", str(self.config)]
        self._own_env = {**os.environ, **(env or {})}
        self.start()

    def start(self):
        served = self.log().count(" serving ")
        with open(self.root / "log", "a") as log:
            self.process = subprocess.Popen(self.command, env=self._own_env, stderr=log)

        def settled():
            return self.log().count(" serving ") > served or self.process.poll() is not None

        try:
            wait_for(settled, "the daemon serves")
        except BaseException:
            print(self.log())
            self.stop()
            raise
        assert self.process.poll() is None, self.log()

    def stop(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.terminate()
        return self.process.wait(20)

    def kill_everything(self):
        server = self.server_pid
        self.process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.kill(server, signal.SIGKILL)
        self.process.wait(20)
        wait_for(lambda: not is_running(server))

    def signal_server(self, number):
        os.kill(self.server_pid, number)

    def replace_server(self, how="kill"):
        """By SIGKILL or by "reload". Returns once the next one serves."""
        old = self.server_pid
        if how == "kill":
            os.kill(old, signal.SIGKILL)
        else:
            self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: self.server_pid != old, "a new server")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        log = self.remove()
        assert "Traceback" not in log, log

    def remove(self):
        """Stops it and deletes its folder. Returns its log."""
        self.stop()
        log = self.log()
        shutil.rmtree(self.root)
        return log

    @property
    def env(self):
        """For a program that should use this daemon."""
        return {**os.environ, "SHMD_ADDRESS": self.address}

    @property
    def server_pid(self):
        return int(re.findall(r"\(pid (\d+)\) serving", self.log())[-1])

    @property
    def metrics_url(self):
        return "http://{}/metrics".format(re.findall(r"metrics on (\S+)\n", self.log())[-1])

    def log(self):
        path = self.root / "log"
        return path.read_text() if path.exists() else ""

    def client(self, **options):
        return shmd.Client(self.address, **options)

    def run(self, *arguments, prefix=()):
        """Run the `shmd` command against this daemon."""
        command = [*prefix, *SHMD, *arguments]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=60)

    def status(self, patience=float("inf")):
        """Without saying hello, so that looking adds no client."""
        with contextlib.closing(GrpcConnection(Address(self.address))) as connection:
            return pb.StatusReply.FromString(connection.call("Status", b"", "", patience))

    def used(self):
        return sum(pool.used for pool in self.status().pools)

    def scrape(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(self.metrics_url, timeout=20) as reply:
            return reply.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples with these labels."""
        total = sum_samples(self.scrape(), name, labels)
        assert total is not None, f"no {name} with {labels}"
        return total

    def open_segments(self):
        """How many segment descriptors the keeper and the server have, as the kernel sees it."""
        return sum(len(_segments_of(pid)) for pid in (self.process.pid, self.server_pid))

    def backed_bytes(self):
        """What the kernel has given to the daemon's one segment."""
        (file,) = _segments_of(self.server_pid)
        return file.stat().st_blocks * 512

    def wait_until_empty(self):
        wait_for(lambda: self.used() == 0, "the pools are empty")
        wait_for(lambda: self.open_segments() == 0, "no segment is open")

    def wait_for_waiters(self, count):
        wait_for(lambda: self.status().waiters == count, f"{count} waiters")
