"""A process's queue of files to write, and the writer process that works through it."""

import contextlib
import itertools
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import weakref
from collections.abc import Collection

from shmd_client import process
from shmd_client.checkpoints import disk, writer_main
from shmd_client.checkpoints.disk import CheckpointError
from shmd_client.checkpoints.parts import Part
from shmd_client.link.link import Link
from shmd_client.link.sockets import Descriptor
from shmd_client.memory.segments import REMINDER_SECONDS
from shmd_client.process import children, greenlets
from shmd_client.process.clock import Deadline
from shmd_protos.errors import NotFound, Timeout
from shmd_protos.system import memfd
from shmd_protos.units import format_duration

log = logging.getLogger("shmd")

# Writers that may be killed in one wait before that is an error.
_MAX_RESTARTS = 5

# Each stays here until it has ended, though its queue may have been collected.
_running: list["_Writer"] = []


class WriteQueue:
    """Jobs are done in order. If the writer fails or is killed, the next call starts another."""

    def __init__(self, link: Link, timeout: float) -> None:
        self._link, self._timeout = link, timeout
        self._jobs: dict[int, tuple[Part, Descriptor | None]] = {}
        self._numbers = itertools.count(1)
        self._writer: _Writer | None = None
        # A part for which the disk seemed too full. The next `check` waits to see how that went.
        self._may_not_fit: list[Part] = []
        self._next_warning = Deadline(0)

    @property
    def pending(self) -> list[Part]:
        """As of the writer's last answer. A failure is left for `check` or `wait` to raise."""
        if self._writer:
            self._writer.listen(0)
            self._jobs = {n: job for n, job in self._jobs.items() if n > self._writer.done}
        return [part for part, _ in self._jobs.values()]

    def add(self, part: Part, image: Descriptor | None = None) -> None:
        """`image` serves in case the daemon is replaced, and so forgets the segment."""
        if part.save and not self._surely_fits(part):
            self._may_not_fit = [part]
        self._jobs[next(self._numbers)] = part, image
        self._send()

    def check(self) -> None:
        """Raise if a write has failed since the last call. The call after this one tries again."""
        self._listen(0)
        unsure, self._may_not_fit = self._may_not_fit, []
        self.wait(unsure)

    def wait_for_room(self, parts: Collection[Part]) -> None:
        """As `wait`, for parts that hold up a save."""
        waiting = [part for part in self.pending if part in parts]
        # A writer that has done nothing yet is still starting, which is no fault of the disk's.
        if waiting and self._writer and self._writer.done and self._next_warning.expired:
            self._next_warning = Deadline(REMINDER_SECONDS)
            log.warning(
                "the disk is slower than the saves: waiting for %s to be written, since `history` "
                "allows no more in memory. Save less often, or some steps with persist=False.",
                disk.target_of(waiting[0]),
            )
        self.wait(waiting)

    def wait(self, parts: Collection[Part] | None = None, timeout: float | None = None) -> None:
        """Until those parts, or all, are on disk."""
        deadline = Deadline(self._timeout if timeout is None else timeout)
        reminder, restarts = Deadline(REMINDER_SECONDS), 0
        self._send()
        while left := [part for part in self.pending if parts is None or part in parts]:
            target = disk.target_of(left[0])
            restarts += not self._listen(min(deadline.left, 1))
            if restarts > _MAX_RESTARTS:
                raise CheckpointError(f"each process that writes {target} is killed")
            self._send()
            if self._writer and left[0] in self.pending:
                text = f"{target} is still being written, by pid {self._writer.process.pid}, after"
                if deadline.expired:
                    raise Timeout(f"{text} {format_duration(deadline.seconds)}")
                if reminder.expired:
                    reminder = Deadline(REMINDER_SECONDS)
                    log.warning("%s %s", text, format_duration(deadline.spent))

    def _listen(self, seconds: float) -> bool:
        """False if the writer turns out to have been killed."""
        if (writer := self._writer) is None or writer.listen(seconds):
            return True
        failed, self._writer = self.pending[:1], None
        given_up = any(part.save and _is_absent(disk.staging_of(part)) for part in failed)
        if (failure := writer.end()) and not given_up:
            raise failure
        return False

    def _send(self) -> None:
        for number, (part, image) in list(self._jobs.items()):
            if not self._writer:
                with disk.explained("start a process to write checkpoints"):
                    self._writer = _Writer(self, self._link.address.location, self._timeout)
            if number <= self._writer.sent:
                continue
            with contextlib.ExitStack() as stack:
                # A new lease if possible, so that the writer's lock on it ends with the writer.
                with contextlib.suppress(NotFound):
                    if part.save:
                        image = self._link.file_of(part.segment)
                        stack.callback(image.close)
                if part.save and not image:  # another process has written it and dropped it
                    del self._jobs[number]
                elif not self._writer.send(number, part, image):
                    return

    def _surely_fits(self, part: Part) -> bool:
        """A guess, which takes the other ranks to have as much to write."""
        queued = sum(earlier.nbytes for earlier in self.pending)
        try:
            total, _, free = shutil.disk_usage(part.folder)
        except OSError:
            return False
        return not total or free > (queued + part.nbytes) * max(part.ranks, 1)


def _is_absent(path: str) -> bool:
    """Not merely out of reach."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


class _Writer:
    process: "subprocess.Popen[bytes]"
    _socket: socket.socket

    def __init__(self, queue: WriteQueue, address: str, patience: float) -> None:
        """It finishes its jobs and ends once `queue` is collected, or this process has gone."""
        for earlier in [writer for writer in _running if writer.process.poll() is not None]:
            if earlier._socket.fileno() < 0:
                earlier.finish()
        self._patience, self.parent = patience, os.getpid()
        # Not our stderr: whoever reads that through a pipe would wait for the writer too.
        self._stderr = open(memfd.create("shmd-stderr"), errors="replace")  # noqa: SIM115
        search_path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
        with process.no_fork:
            self._socket, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            process.close_in_children(self._socket)
            weakref.finalize(queue, self._socket.close).atexit = False
            with far_end:
                # In a session of its own, since launchers kill a rank's whole process group.
                self.process = children.start(
                    [sys.executable, "-m", writer_main.__name__, address, str(far_end.fileno())],
                    env={**os.environ, "PYTHONPATH": search_path},
                    cwd="/",
                    pass_fds=[far_end.fileno()],
                    stdout=subprocess.DEVNULL,
                    stderr=self._stderr,
                    start_new_session=True,
                )
        self._socket.setblocking(False)
        self._poll = greenlets.Poll(self._socket.fileno())
        # The numbers of the last job that it was sent, and of the last that it has done.
        self.sent = self.done = 0
        _running.append(self)

    def send(self, number: int, part: Part, image: Descriptor | None) -> bool:
        """False if it has ended or its socket is full. A queued descriptor holds its segment."""
        message, descriptors = json.dumps([number, *part]).encode(), [image.number] if image else []
        try:
            socket.send_fds(self._socket, [message], descriptors, socket.MSG_NOSIGNAL)
        except (ConnectionError, BlockingIOError):
            return False
        self.sent = number
        return True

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
        status = self.process.wait(timeout)
        _running.remove(self)
        with self._stderr:
            self._stderr.seek(0)
            said = self._stderr.read()[-4000:].strip()
        if status > writer_main.FAILED:
            return CheckpointError(status - writer_main.FAILED, said)
        return CheckpointError(f"the checkpoint writer failed: {said}") if status > 0 else None

    def finish(self) -> None:
        try:
            if failure := self.end(min(self._patience, 1e6)):
                log.error("%s. The next job on this node will try again.", failure)
        except subprocess.TimeoutExpired:
            log.warning("leaving the checkpoint writer, pid %d, to finish alone", self.process.pid)


def _finish_all() -> None:
    for writer in list(_running):
        if writer.parent == os.getpid():
            writer.finish()


process.register(process.AtExit.FINISH_CHECKPOINTS, _finish_all)
