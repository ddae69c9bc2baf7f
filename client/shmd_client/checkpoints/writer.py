"""Starts a writer process, talks to it, and waits for it when this process exits."""

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
import weakref

from shmd_client import process
from shmd_client.checkpoints import writer_main
from shmd_client.checkpoints.disk import CheckpointError
from shmd_client.checkpoints.parts import Part
from shmd_client.process import children, greenlets
from shmd_protos.address import Address
from shmd_protos.system import memfd

log = logging.getLogger("shmd")

# A part to write, or the path of a file to delete.
Job = Part | str

# Each stays here until it has ended, though its owner may have been collected.
_running: list["Writer"] = []


class Writer:
    _process: "subprocess.Popen[bytes]"
    _socket: socket.socket

    def __init__(self, owner: object, address: Address, patience: float) -> None:
        """It finishes its jobs and ends once `owner` is collected, or this process has gone."""
        for earlier in [writer for writer in _running if writer._process.poll() is not None]:
            if earlier._socket.fileno() < 0:
                earlier._finish()
        self._patience, self._parent = patience, os.getpid()
        # Not our stderr: whoever reads that through a pipe would wait for the writer too.
        self._stderr = open(memfd.create("shmd-stderr"), errors="replace")  # noqa: SIM115
        command = [sys.executable, "-m", writer_main.__name__, address.location]
        search_path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
        with process.no_fork:
            self._socket, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            process.close_in_children(self._socket)
            weakref.finalize(owner, self._socket.close).atexit = False
            with far_end:
                # In a session of its own, since launchers kill a rank's whole process group.
                self._process = children.start(
                    [*command, str(far_end.fileno())],
                    env={**os.environ, "PYTHONPATH": search_path},
                    cwd="/",
                    pass_fds=[far_end.fileno()],
                    stdout=subprocess.DEVNULL,
                    stderr=self._stderr,
                    start_new_session=True,
                )
        self._socket.setblocking(False)
        self._poll = greenlets.Poll(self._socket.fileno())
        self.pid = self._process.pid
        # The numbers of the last job that it was sent, and of the last that it has done.
        self.sent = self.done = 0
        _running.append(self)

    def send(self, number: int, job: Job, descriptors: list[int]) -> bool:
        """False if it has ended or its queue is full. A queued descriptor holds its segment."""
        message = json.dumps([number, job if isinstance(job, str) else vars(job)]).encode()
        try:
            socket.send_fds(self._socket, [message], descriptors, socket.MSG_NOSIGNAL)
        except (ConnectionError, BlockingIOError):
            return False
        self.sent = number
        return True

    def hold(self, holding: bool) -> None:
        """Have it wait before it starts on the jobs that follow, or end that wait."""
        with contextlib.suppress(ConnectionError, BlockingIOError):
            self._socket.send(writer_main.HOLD if holding else writer_main.GO, socket.MSG_NOSIGNAL)

    def listen(self, seconds: float) -> bool:
        """Wait that long for an answer, and update `done`. False once the writer has ended."""
        while self._poll.poll(seconds * 1000):
            with contextlib.suppress(ConnectionResetError):
                # Taken off the queue only once it is noted, in case of Ctrl-C.
                if not (answer := self._socket.recv(32, socket.MSG_PEEK)):
                    return False
                self.done, seconds = int(answer), 0
                self._socket.recv(32)
        return True

    def end(self, timeout: float | None = None) -> CheckpointError | None:
        """Wait until it has done its jobs. Returns why it failed, unless a signal killed it."""
        self._socket.close()
        status = self._process.wait(timeout)
        _running.remove(self)
        with self._stderr:
            self._stderr.seek(0)
            said = self._stderr.read()[-4000:].strip()
        if status > writer_main.FAILED:
            return CheckpointError(status - writer_main.FAILED, said)
        return CheckpointError(f"the checkpoint writer failed: {said}") if status > 0 else None

    def _finish(self) -> None:
        try:
            if failure := self.end(min(self._patience, 1e6)):
                log.error("%s. The next job on this node will try again.", failure)
        except subprocess.TimeoutExpired:
            log.warning("leaving the checkpoint writer, pid %d, to finish by itself", self.pid)


def _finish_all() -> None:
    for writer in list(_running):
        if writer._parent == os.getpid():
            writer._finish()


process.register(process.AtExit.FINISH_CHECKPOINTS, _finish_all)
