"""One line per event, on standard error. A reader that stalls costs lines, never service."""

import atexit
import contextlib
import io
import logging
import os
import select
import signal
import stat
import sys
import threading
import time

MAX_FILE_BYTES = 16 << 20

_SYSLOG = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}
_MAX_QUEUED_BYTES = 256 << 10
# Waking the writer for each line would take the interpreter from the call that is being answered.
_GATHER_SECONDS = 0.005
_FLUSH_SECONDS = 0.25
_STDERR = 2


class _Journald(logging.Formatter):
    """The journal adds the time itself, and takes the priority from a prefix."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_SYSLOG.get(record.levelno, 3)}>"
        return prefix + super().format(record).replace("\n", f"\n{prefix}")


class _Stream(io.TextIOBase):
    """Takes the place of sys.stderr, so that warnings and tracebacks cannot block either.

    A file is written at once. A pipe, socket or terminal is written by a thread: O_NONBLOCK would
    also apply to every other process that has it, such as the operator's shell.
    """

    def __init__(self) -> None:
        # How many lines this process has lost.
        self.dropped = 0
        self._reported = 0
        self._queue = bytearray()
        self._changed = threading.Condition()
        self._writer: threading.Thread | None = None

    def configure(self, bounded: bool) -> None:
        found = os.fstat(_STDERR)
        self.formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
        if os.environ.get("JOURNAL_STREAM") == f"{found.st_dev}:{found.st_ino}":
            self.formatter = _Journald()
        self._is_file, self._path = stat.S_ISREG(found.st_mode), ""
        if bounded and self._is_file:
            # A server may inherit a file that an earlier one has moved aside.
            path = os.readlink(f"/proc/self/fd/{_STDERR}")
            self._path = path.removesuffix(" (deleted)").removesuffix(".old")
        if bounded or not self._is_file:
            # gRPC's C code writes straight to the descriptor, past both the queue and the bound.
            os.environ["GRPC_VERBOSITY"] = "NONE"

    def fileno(self) -> int:
        return _STDERR

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        with self._changed:
            if self._is_file:
                self._rotate()
                self._report_drops()
                self._send(data)
            elif len(self._queue) + len(data) > _MAX_QUEUED_BYTES:
                self.dropped += data.count(b"\n")
            else:
                self._queue += data
                self._changed.notify_all()
                # A fork leaves it behind.
                if not (self._writer and self._writer.is_alive()):
                    self._writer = threading.Thread(target=self._drain, name="log", daemon=True)
                    self._writer.start()
        return len(text)

    def wait_until_written(self) -> None:
        """Before an exit. It does not wait long."""
        with self._changed:
            self._changed.wait_for(lambda: not self._queue, _FLUSH_SECONDS)

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                # A write of up to PIPE_BUF is never mixed with the other process's.
                size = self._queue.rfind(b"\n", 0, select.PIPE_BUF) + 1 or select.PIPE_BUF
                data = bytes(self._queue[:size])
            self._send(data)
            with self._changed:
                del self._queue[: len(data)]
                self._changed.notify_all()
            if not self._queue:
                self._report_drops()
                time.sleep(_GATHER_SECONDS)

    def _report_drops(self) -> None:
        if count := self.dropped - self._reported:
            message = f"dropped {count:,} log lines, which standard error did not take in time"
            record = logging.LogRecord("shmd", logging.WARNING, "", 0, message, None, None)
            if not _write_all(f"{self.formatter.format(record)}\n".encode()):
                self._reported += count

    def _send(self, data: bytes) -> None:
        if rest := _write_all(data):
            with self._changed:
                self.dropped += rest.count(b"\n")

    def _rotate(self) -> None:
        """The keeper and the server share the file. One moves it aside, and the other follows."""
        if not self._path or (ours := os.fstat(_STDERR)).st_size < MAX_FILE_BYTES:
            return
        try:
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(ours, os.stat(self._path)):
                    os.replace(self._path, f"{self._path}.old")
            fresh = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(_STDERR, 0)
            return
        os.dup2(fresh, 1)
        os.dup2(fresh, _STDERR)
        os.close(fresh)


def _write_all(data: bytes) -> bytes:
    """Returns what is left if the disk is full, or the reader has gone."""
    while data:
        try:
            data = data[os.write(_STDERR, data) :]
        except BlockingIOError:
            select.select([], [_STDERR], [])
        except OSError:
            break
    return data


stream = _Stream()


def set_up(level: str, bounded: bool = False) -> None:
    """With `bounded`, a file is moved to its name plus ".old" when it reaches MAX_FILE_BYTES."""
    stream.configure(bounded)
    if sys.stderr is not stream:
        sys.stderr = stream
        atexit.register(stream.wait_until_written)
        # With `stty tostop`, a write from the background would stop the whole process.
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    handler = logging.StreamHandler(stream)
    handler.setFormatter(stream.formatter)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("shmd").setLevel(level.upper())
    # No line shows any of these, and finding the caller's source line is a third of its cost.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
