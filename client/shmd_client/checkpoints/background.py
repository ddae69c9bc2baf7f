"""Work that goes on in a thread after its call returns. The next call and an exit wait for it."""

import contextlib
import multiprocessing.util
from collections.abc import Callable

from shmd_client import process
from shmd_client.process import greenlets

_running: set[object] = set()
# The threads that are in `wait`.
waiting: set[int] = set()


def start(work: Callable[[], object]) -> bool:
    """False if no thread can be had, or the process is past waiting for one."""

    def run() -> None:
        try:
            job.pop()()  # so that what it holds is freed before an exit can go on
        finally:
            _running.discard(token)

    job, token, started = [work], object(), list[int]()
    try:
        _running.add(token)
        with contextlib.suppress(RuntimeError):
            if not multiprocessing.util.is_exiting():
                started.extend(map(greenlets.start_thread, [run], [()]))  # one step, for Ctrl-C
    finally:
        if not started:
            _running.discard(token)
    return bool(started)


def wait(only_while: Callable[[], object] = lambda: True) -> None:
    if _running:
        try:
            waiting.add(greenlets.current())
            greenlets.wait_until(lambda: not (_running and only_while()))
        finally:
            waiting.discard(greenlets.current())


process.register(process.AfterFork.FORGET_SAVES, waiting.clear)
process.register(process.AfterFork.FORGET_SAVES, _running.clear)
process.register(process.AtExit.FINISH_SAVES, wait)
