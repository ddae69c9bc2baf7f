"""A process's queue of files to write, and the writer process that works through it."""

import contextlib
import errno
import itertools
import logging
import os
import pickle
import shutil
import socket
import subprocess
import sys
import weakref
from collections.abc import Collection

from shmd_client import process
from shmd_client.checkpoints import buckets, disk, parts, writer_main
from shmd_client.checkpoints.disk import CheckpointError
from shmd_client.checkpoints.parts import Part
from shmd_client.link.link import Link
from shmd_client.link.sockets import Descriptor
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.memory.segments import REMINDER_SECONDS
from shmd_client.objects.progress import Progress
from shmd_client.process import children, greenlets
from shmd_client.process.clock import Deadline
from shmd_protos.errors import NotFound, Timeout
from shmd_protos.system import memfd
from shmd_protos.units import format_duration, format_size

log = logging.getLogger("shmd")

# Writers that may be killed in one wait before that is an error.
_MAX_STARTS = 6
# How often saves to memory start a writer again, while each fails.
_RETRY_SECONDS = 5

# Each stays here until it has ended, though its queue may have been collected.
_running: list["_Writer"] = []


class WriteQueue:
    """Jobs are done in order. If the writer fails or is killed, a later call starts another."""

    def __init__(self, link: Link, timeout: float, images: dict[str, SegmentMapping]) -> None:
        """`images` has this process's own, by label."""
        self._link, self._timeout, self._images = link, timeout, images
        # Each job's part, and whether this process has promised its caller to write it.
        self._jobs: dict[int, tuple[Part, bool]] = {}
        self._numbers = itertools.count(1)
        self._writer: _Writer | None = None
        # Why the last writer failed, until a job has been done since.
        self._failure: CheckpointError | None = None
        # Promised parts that were given up. The next `check` or `wait` for all raises.
        self.lost: list[Part] = []
        # A part for which the disk seemed too full. The next `check` waits to see how that went.
        self._may_not_fit: list[Part] = []
        self._next_warning, self._next_try = Deadline(0), Deadline(0)

    @property
    def pending(self) -> list[Part]:
        """As of the writer's last answer."""
        self._listen(0)
        return [part for part, _ in self._jobs.values()]

    def add(self, part: Part, promised: bool = False) -> None:
        if part.save and not self._surely_fits(part):
            self._may_not_fit = [part]
        self._jobs[next(self._numbers)] = part, promised
        self._send()

    def cancel(self, unwanted: Collection[Part]) -> None:
        labels = {part.label for part in unwanted}
        self._jobs = {n: job for n, job in self._jobs.items() if job[0].label not in labels}

    def keep_going(self) -> None:
        """For a call that neither waits for the disk nor fails for it."""
        if not self.pending or (self._failure and not (self._writer or self._next_try.expired)):
            return
        if self._failure and not self._writer:
            self._next_try = Deadline(_RETRY_SECONDS)
            self._warn("%s. The step stays in memory, and is tried again.", self._failure)
        with contextlib.suppress(CheckpointError):
            self._send()

    def check(self) -> None:
        """Raise if an earlier write has failed, and fails again."""
        first, unsure, self._may_not_fit = self.pending[:1], self._may_not_fit, []
        self.wait(unsure + first * bool(self._failure))
        self._raise_for_lost()

    def wait_for_room(self, held_up_by: Collection[Part]) -> None:
        """As `wait`, for parts that hold up a save."""
        waiting = self._among(held_up_by)
        # A writer that has done nothing yet is still starting, which is no fault of the disk's.
        if waiting and self._writer and self._writer.done:
            self._warn(
                "the disk is slower than the saves: waiting for %s to be written, since memory "
                "allows no more. Save less often%s.",
                disk.target_of(waiting[0]),
                ", or some steps with persist=False" if waiting[0].run else "",
            )
        self.wait(waiting)

    def wait(self, wanted: Collection[Part] | None = None, timeout: float | None = None) -> None:
        """Until those parts, or all, are on disk. Only a failure that is met anew is raised."""
        if left := self._among(wanted):
            with Progress(left[0].folder) as progress:
                progress.show(lambda: writer.doing() if (writer := self._writer) else "writing")
                self._wait(wanted, Deadline(self._timeout if timeout is None else timeout))
        if wanted is None:
            self._raise_for_lost()

    def _wait(self, wanted: Collection[Part] | None, deadline: Deadline) -> None:
        reminder, starts = Deadline(REMINDER_SECONDS), 0
        while left := self._among(wanted):
            target = disk.target_of(left[0])
            if not self._writer:
                if starts and self._failure:
                    raise CheckpointError(*self._failure.args)
                if (starts := starts + 1) > _MAX_STARTS:
                    raise CheckpointError(f"each process that writes {target} is killed")
            self._send()
            if left[0] in self.pending:
                self._listen(min(deadline.left, 1))
            if left[0] in self.pending and self._writer:
                text = f"{target} is still being written, by pid {self._writer.process.pid}, after"
                if deadline.expired:
                    raise Timeout(f"{text} {format_duration(deadline.seconds)}")
                if reminder.expired:
                    reminder = Deadline(REMINDER_SECONDS)
                    log.warning("%s %s", text, format_duration(deadline.spent))

    def _among(self, wanted: Collection[Part] | None) -> list[Part]:
        places = {part[:3] for part in wanted or ()}
        return [part for part in self.pending if wanted is None or part[:3] in places]

    def _warn(self, *message: object) -> None:
        if self._next_warning.expired:
            self._next_warning = Deadline(REMINDER_SECONDS)
            log.warning(*message)

    def _raise_for_lost(self) -> None:
        lost, self.lost = self.lost, []
        if targets := ", ".join(dict.fromkeys(map(disk.target_of, lost))):
            raise CheckpointError(f"{targets} was deleted before it had been written")

    def _listen(self, seconds: float) -> None:
        if writer := self._writer:
            alive = writer.listen(seconds)
            for number in list(itertools.takewhile(lambda n: n <= writer.done, self._jobs)):
                (part, promised), self._failure = self._jobs.pop(number), None
                self.lost += [part] * (promised and number in writer.given_up)
            if not alive:
                self._writer = None
                self._failure = writer.end()

    def _send(self) -> None:
        for number, (part, _) in list(self._jobs.items()):
            if not self._writer:
                with disk.explained("start a process to write checkpoints"):
                    self._writer = _Writer(self, self._link.address.location, self._timeout)
            if number <= self._writer.sent:
                continue
            with contextlib.ExitStack() as stack:
                if image := self._file_of(part) if part.save else None:
                    stack.callback(image.close)
                if part.save and not image:  # another process has written it and dropped it
                    del self._jobs[number]
                elif not self._writer.send(number, part, image):
                    return

    def _file_of(self, part: Part) -> Descriptor | None:
        """A new lease, so that the writer's lock on it ends with the writer."""
        own = self._images.get(part.label)
        with contextlib.suppress(NotFound):
            file = self._link.file_of(part.segment)
            # Once its label has gone, its owner may fill it again.
            return file if own or part.label in parts.still_labelled(self._link, [part]) else None
        if not own:
            return None
        with open(memfd.create("shmd-image"), "wb") as copy:  # the daemon has been replaced
            copy.write(own.whole().data)
            return Descriptor(copy.fileno())

    def _surely_fits(self, part: Part) -> bool:
        """A guess, which takes the other ranks to have as much to write."""
        queued = sum(earlier.nbytes for earlier in self.pending)
        if buckets.is_url(part.folder):
            return True
        try:
            total, _, free = shutil.disk_usage(part.folder)
        except OSError:
            return False
        return not total or free > (queued + part.nbytes) * max(part.ranks, 1)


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
        self._report = open(memfd.create("shmd-progress"), "rb", 0)  # noqa: SIM115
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
                    stdout=self._report,
                    stderr=self._stderr,
                    start_new_session=True,
                )
        self._socket.setblocking(False)
        self._poll = greenlets.Poll(self._socket.fileno())
        # The numbers of the last job that it was sent, and of the last that it has done.
        self.sent = self.done = 0
        self.given_up: set[int] = set()
        _running.append(self)

    def send(self, number: int, part: Part, image: Descriptor | None) -> bool:
        """False if it has ended or its socket is full. A queued descriptor holds its segment."""
        message = pickle.dumps((number, part, buckets.of(part.folder)))
        descriptors = [image.number] if image else []
        try:
            socket.send_fds(self._socket, [message], descriptors, socket.MSG_NOSIGNAL)
        except OSError as error:
            # Descriptors that wait in sockets count against the limit on open files.
            if error.errno not in (errno.EPIPE, errno.ECONNRESET, errno.EAGAIN, errno.ETOOMANYREFS):
                raise
            return False
        self.sent = number
        return True

    def doing(self) -> str:
        with contextlib.suppress(ValueError):  # it has ended, or has yet to begin
            done, total = map(int, os.pread(self._report.fileno(), 40, 0).split())
            return f"wrote {format_size(done)} of {format_size(total)}"
        return "writing"

    def listen(self, seconds: float) -> bool:
        """Wait that long for an answer, and update `done`. False once the writer has ended."""
        while self._poll.poll(seconds * 1000):
            with contextlib.suppress(ConnectionResetError):
                # Taken off the queue only once it is noted, in case of Ctrl-C.
                if not (answer := self._socket.recv(32, socket.MSG_PEEK)):
                    return False
                self.given_up |= {-int(answer)} if int(answer) < 0 else set()
                self.done, seconds = abs(int(answer)), 0
                self._socket.recv(32)
        return True

    def end(self, timeout: float | None = None) -> CheckpointError | None:
        """Wait until it has done its jobs. Returns why it failed, unless a signal killed it."""
        self._socket.close()
        status = self.process.wait(timeout)
        _running.remove(self)
        with self._stderr, self._report:
            self._stderr.seek(0)
            said = self._stderr.read()[-4000:].strip()
        if status > writer_main.FAILED:
            return CheckpointError(status - writer_main.FAILED, said)
        return CheckpointError(f"the checkpoint writer failed: {said}") if status > 0 else None

    def finish(self) -> None:
        try:
            with Progress("checkpoints") as progress:
                progress.show(self.doing)
                failure = self.end(min(self._patience, 1e6))
            if failure:
                log.warning("%s. It stays in memory, to be tried again.", failure)
        except subprocess.TimeoutExpired:
            log.warning("leaving the checkpoint writer, pid %d, to finish alone", self.process.pid)


def _finish_all() -> None:
    for writer in list(_running):
        if writer.parent == os.getpid():
            writer.finish()


process.register(process.AtExit.FINISH_CHECKPOINTS, _finish_all)
