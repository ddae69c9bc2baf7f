"""One line on a terminal, for work that takes long enough to look stuck."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

from shmd_protos.units import format_size

DELAY_SECONDS = 1.0

_REFRESH_SECONDS = 0.2
_STDERR = 2
_CLEAR_REST = "\x1b[K"


class Progress:
    """Writes straight to the descriptor: a `build` may fork, and must inherit no held lock."""

    def __init__(self, name: str, doing: str = "waiting for another process to build it") -> None:
        self._name = name
        self._doing: Callable[[], str] = lambda: doing
        self._over = threading.Event()
        self._thread: threading.Thread | None = None

    def show(self, doing: Callable[[], str]) -> None:
        self._doing = doing

    def doing(self) -> str:
        return self._doing()

    def copying(self, total: int) -> Callable[[int], None]:
        """Returns a function to call with the length of each piece copied."""
        pieces: list[int] = []
        self.show(lambda: f"copied {format_size(sum(pieces))} of {format_size(total)}")
        return pieces.append

    def __enter__(self) -> "Progress":
        if os.isatty(_STDERR) and os.environ.get("TERM") != "dumb":
            thread = threading.Thread(target=self._draw, daemon=True)
            with contextlib.suppress(RuntimeError):  # at the limit on threads
                thread.start()
                self._thread = thread
        return self

    def __exit__(self, *exception: object) -> None:
        if self._thread:
            self._over.set()
            # Its terminal may be stopped, or a signal handler may hold a lock that it needs.
            self._thread.join(1.0)
        self._doing = str  # the last one may refer to the data

    def _draw(self) -> None:
        began = time.monotonic()
        if self._over.wait(DELAY_SECONDS):
            return
        with contextlib.suppress(OSError):
            while True:
                line = f'shmd: "{self._name}": {self._doing()} ({time.monotonic() - began:.0f} s)'
                width = os.get_terminal_size(_STDERR).columns or 80
                # The cursor ends at the start, so that other output overwrites the line.
                os.write(_STDERR, f"\r{line[-(width - 1) :]}{_CLEAR_REST}\r".encode())
                if self._over.wait(_REFRESH_SECONDS):
                    break
            os.write(_STDERR, f"\r{_CLEAR_REST}".encode())
