"""Ctrl-C, signal handlers and finalizers: code that runs in the middle of other code.

Python runs a signal's handler in the main thread, as a function begins, as a call returns or as a
loop turns. It runs a finalizer in any thread that frees or allocates an object. Three things can
then go wrong, and the client has one answer to each.

1. The handler raises, as Ctrl-C's does, after something has been taken and before the `try` that
   would give it back. Python never runs a handler inside a call into C that does not block. So
   `taken.extend(map(take, ...))` takes a thing and records that in one step, as `if_free` does.
   `with lock:` is safe for a lock written in C, and never for a context manager written in Python.
   A call that cannot be undone halfway puts the handlers off, with `handlers_put_off`.

2. The handler calls shmd, and waits for the call that it has interrupted, which cannot go on until
   the handler returns. A `Guard` records which threads are inside a call, and refuses one that
   comes in again, whatever brought it there. The exception is a `Lock`, which is held between
   calls. Its thread may rightly wait for another to release it, so it asks `is_interrupting`.

3. shmd swallows what the handler raised. An alarm's handler usually raises TimeoutError, which is
   an OSError, so code that does without a failed system call uses `ignoring_os_errors`. Python
   itself swallows whatever is raised in a finalizer, so shmd's are in C wherever they can be.

Nothing may read `f_locals` of a running frame. That leaves a copy in the frame, which keeps the
caller's tensors alive after it has deleted them.
"""

import collections
import contextlib
import ctypes
import gc
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from shmd_client.process import greenlets
from shmd_protos.errors import InvalidRequest

T = TypeVar("T")

# What schedulers and people send to say that a job is about to end.
_WARNINGS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT)

_for_main_thread: collections.deque[Callable[[], object]] = collections.deque()


def if_free(
    lock: "threading.Lock | threading.RLock", action: Callable[[], object], within: float = 0
) -> bool:
    """Runs `action` under the lock, or returns False if another thread has it for that long."""
    taken: list[bool] = []
    try:
        taken.extend(map(lock.acquire, [True], [within]))
        if taken[0]:
            action()
    finally:
        if taken == [True]:
            lock.release()
    return taken[0]


@contextlib.contextmanager
def handlers_put_off() -> Iterator[None]:
    """Runs the handlers of SIGTERM and the like after the block, except Python's own for Ctrl-C.

    A signal mask would not do, because any other thread can take the signal.
    """
    arrived: list[int] = []

    def deliver() -> None:
        for number in dict.fromkeys(arrived):
            # Not by raising it again: Python has told the wakeup descriptor, which asyncio reads.
            if callable(handler := signal.getsignal(number)):
                arguments = number, sys._getframe()  # the tuple that `is_interrupting` looks for
                try:
                    handler(*arguments)
                finally:
                    del arguments  # or this frame would refer to itself, and so outlive the call

    with contextlib.ExitStack() as stack:
        stack.callback(deliver)
        for number in _WARNINGS if threading.current_thread() is threading.main_thread() else ():
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: arrived.append(number))
        yield


class Guard:
    """Raises InvalidRequest, with the text `refusal`, in a thread that is inside `run` already."""

    def __init__(self, refusal: str) -> None:
        self._refusal = refusal
        self._inside: set[int] = set()

    def is_inside(self) -> bool:
        return greenlets.current() in self._inside

    def check(self) -> None:
        if self.is_inside():
            raise InvalidRequest(self._refusal)

    def run(self, action: Callable[..., T], *arguments: Any) -> T:
        if (me := greenlets.current()) in self._inside:
            raise InvalidRequest(self._refusal)
        try:
            self._inside.add(me)
            return action(*arguments)
        finally:
            self._inside.discard(me)


def is_interrupting() -> bool:
    """Whether this thread is in a signal handler or a finalizer. It may scan the whole heap."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    finalize = weakref.finalize.__call__.__code__
    if any(frame.f_code.co_name == "__del__" or frame.f_code is finalize for frame in frames):
        return True
    if threading.current_thread() is not threading.main_thread():
        return False
    # Python keeps the tuple (signal, interrupted frame) until the handler returns, whatever kind
    # of callable that is, and whatever it does with its arguments or with `signal.signal`.
    pairs = [
        holder
        for holder in gc.get_referrers(*frames)
        if type(holder) is tuple and len(holder) == 2 and isinstance(holder[0], int)
    ]
    # Only this list refers to Python's own. Any other is one that an earlier handler has stored.
    return 1 in map(len, map(gc.get_referrers, pairs))


class ignoring_os_errors:
    """As `contextlib.suppress(OSError, *others)`, but it lets a TimeoutError through."""

    def __init__(self, *others: type[Exception]) -> None:
        self._kinds: tuple[type[Exception], ...] = (OSError, *others)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, self._kinds) and not isinstance(error, TimeoutError)


def in_main_thread(action: Callable[[], object]) -> None:
    """Has the main thread call `action` before it runs any more Python, as it would a handler.

    Asking again before that has happened adds nothing.
    """
    if action not in _for_main_thread:
        _for_main_thread.append(action)
        if ctypes.pythonapi.Py_AddPendingCall(_run_in_main_thread, None):
            _for_main_thread.remove(action)  # Python's own list of such calls is full


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _run_in_main_thread(unused: object) -> int:
    _for_main_thread.popleft()()
    return 0
