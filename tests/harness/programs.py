"""Whole programs, as a user runs them."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

from shmd_client.link.sockets import Socket
from shmd_protos.address import DESCRIPTOR_SOCKET, SYSTEM_FOLDER, Address
from tests.harness.needs import need
from tests.harness.waiting import is_running, wait_for

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
# Any program that saves checkpoints says this, and rightly, whenever the machine's disk is busy.
_SLOW_DISK = re.compile(r"^the disk is slower than the saves: .*\n", re.MULTILINE)
# transformers imports torchao where it is installed, which then complains about a CPU's torch.
_TORCHAO = re.compile(
    r"^.*(Failed to load \S+/torchao/|Calling register_constant\(\) on Enum).*\n", re.M
)


def without_gloo_greetings(output):
    """Some releases of gloo print a line for each rank that connects, in pieces that interleave."""
    kept, unfinished = [], 0
    for line in output.splitlines(keepends=True):
        unfinished += line.count("[Gloo] Rank ")
        if unfinished:
            unfinished -= 1
        else:
            kept.append(line)
    return "".join(kept)


def run(command, env, timeout=250, **options):
    """The program's output. It must succeed, and complain of nothing but a slow disk."""
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **env}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes, **options) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        finally:
            if process.poll() is None:
                process.terminate()  # so that torchrun stops its ranks
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    complaints = _TORCHAO.sub("", _SLOW_DISK.sub("", errors))
    assert (process.returncode, complaints) == (0, ""), f"{output}\n{errors}"
    return without_gloo_greetings(output)


def torchrun(script, *arguments, ranks=2, python=sys.executable):
    launcher = [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*launcher, *rendezvous, str(script), *arguments]


class NoDaemon:
    """An environment in which clients start a daemon, apart from any that the user has."""

    def __init__(self, folder):
        need(not os.path.exists(SYSTEM_FOLDER), f"a machine without {SYSTEM_FOLDER}")
        job = uuid.uuid4().hex
        self.address = None
        self.own = Address(f"@shmd-{os.geteuid()}-job-{job}")
        self.variables = {"SLURM_JOB_ID": job, "XDG_STATE_HOME": str(folder)}
        self.env = {**os.environ, **self.variables}
        self._folder = folder

    def log(self):
        return "".join(path.read_text() for path in self._folder.glob("shmd/*.log"))

    def keeper_pid(self):
        """None if no daemon is listening."""
        try:
            connection = Socket(self.own, DESCRIPTOR_SOCKET, socket.SOCK_SEQPACKET)
        except ConnectionRefusedError:
            return None
        connection.close()
        server = int(re.findall(r"\(pid (\d+)\) serving", wait_for(self.log))[-1])
        parent = int(Path(f"/proc/{server}/stat").read_text().rpartition(") ")[2].split()[1])
        # A server whose keeper has died is the child of init, which no test may signal.
        if self.own.location.encode() not in Path(f"/proc/{parent}/cmdline").read_bytes():
            raise ProcessLookupError(f"the keeper of pid {server} has ended")
        return parent

    def close(self):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if pid := self.keeper_pid():
                os.kill(pid, signal.SIGTERM)
                wait_for(lambda: not is_running(pid))
