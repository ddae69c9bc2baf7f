"""Messages on a stream socket. Neither sending nor reading ever waits for the other side."""

import contextlib
import os
import socket
import struct
import threading
from collections import deque

_LENGTH = struct.Struct("Q")
_BUFFER = 4 << 20
_AT_ONCE = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL


class Unbuffered:
    """A base for the stand-ins for torch's queues, which have no feeder thread to close or join."""

    def close(self) -> None:
        pass

    cancel_join_thread = close


class FramedSocket:
    """Sending to a peer that has gone does nothing. It is `read` that reports the loss."""

    def __init__(self, end: socket.socket) -> None:
        self._socket, self._pid = end, os.getpid()
        end.setblocking(True)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self.received: deque[bytearray] = deque()
        self._header = bytearray(_LENGTH.size)
        self._incoming, self._filled = self._header, 0
        self._backlog: deque[bytes | memoryview] = deque()
        self._lock = threading.RLock()
        self._writer: threading.Thread | None = None

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: bytes) -> None:
        header, sent = _LENGTH.pack(len(message)), 0
        with self._lock:
            idle = not self._backlog
            try:
                sent = self._socket.sendmsg([header, message], (), _AT_ONCE) if idle else 0
            except BlockingIOError:
                pass
            except ConnectionError:
                return
            if sent < len(header) + len(message):
                # Waiting here would deadlock with a peer that is itself sending something large.
                self._backlog += header[sent:], memoryview(message)[max(sent - len(header), 0) :]
                if idle:
                    self._writer = threading.Thread(target=self._write, daemon=True)
                    self._writer.start()

    def read(self) -> bool:
        """Move whole messages to `received`. False once the peer has gone and none is waiting."""
        while not self.received:
            try:
                space = memoryview(self._incoming)[self._filled :]
                count = self._socket.recv_into(space, 0, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except ConnectionError:
                return False
            if not count:
                return False
            self._filled += count
            if self._filled == len(self._incoming):
                if self._incoming is self._header:
                    self._incoming = bytearray(*_LENGTH.unpack(self._header))
                else:
                    self.received.append(self._incoming)
                    self._incoming = self._header
                self._filled = 0
        return True

    def close(self) -> None:
        # In a forked child, hanging up would cut its parent's connection.
        if self._pid == os.getpid():
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            # Or the thread could write to whichever file gets the descriptor's number next.
            if self._writer and self._writer is not threading.current_thread():
                self._writer.join(1)
        self._socket.close()

    def _write(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                self._socket.sendall(self._backlog[0], socket.MSG_NOSIGNAL)
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    return
