"""Spreads work that releases the GIL over this process's cores.

Plain threads, started for the occasion: OpenMP's pool, which torch would use, hangs in a forked
child and has one thread under torchrun, and an executor refuses work while Python exits.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from shmd_client import process
from shmd_client.process import greenlets

T = TypeVar("T")

_MAX_THREADS = 8
_JOIN_SECONDS = 0.1

# The thread that waits for each of ours.
_callers: dict[int, int] = {}


def caller() -> int:
    """This thread's or greenlet's id, or that of the one it works for. A finalizer runs in any."""
    me = greenlets.current()
    return _callers.get(me, me)


def for_each(work: Callable[[T], object], jobs: Iterable[T], worth: int) -> None:
    """Use at most `worth` threads. Stops at the first failure, and raises it."""
    pending = iter(list(jobs))
    failures: list[BaseException] = []

    def run() -> None:
        try:
            for job in pending:
                if failures:
                    return
                work(job)
        except BaseException as error:
            failures.append(error)

    def assist(working: threading.Lock) -> None:
        with working:
            _callers[threading.get_ident()] = waiting
            run()
            del _callers[threading.get_ident()]

    waiting = caller()
    # A signal handler may have interrupted the holder of this lock, which the work may need.
    if process.no_fork._is_owned():  # type: ignore[attr-defined]
        worth = 1
    wanted = min(len(os.sched_getaffinity(0)), worth, _MAX_THREADS) if worth > 1 else 1
    locks = [greenlets.thread_lock() for _ in range(wanted - 1)]
    # A handler may also have interrupted `threading` itself, inside a lock that a new thread needs.
    # Then a daemon thread still starts, but does not run or end until the handler has returned.
    threads: list[threading.Thread] = []
    try:
        for lock in locks:
            if "gevent" in sys.modules:  # whose threads are greenlets, which share one core
                greenlets.start_thread(assist, (lock,))
            else:
                threads.append(threading.Thread(target=assist, args=(lock,), daemon=True))
                threads[-1].start()
    except RuntimeError:
        pass  # at the limit on threads: those that did start do it all
    finally:
        run()
        list(pending)  # leave nothing for a thread that has yet to begin
        for lock in locks:
            _wait_for(lock, failures)
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(_JOIN_SECONDS)
    if failures:
        # A traceback would keep these, and through them the caller's memory.
        del failures[1:]
        work = id
        raise failures.pop()


def _wait_for(working: threading.Lock, failures: list[BaseException]) -> None:
    """Even through what a signal's handler raises: the caller is about to free what is in use.

    Not with join. Before Python 3.13, one that is interrupted marks the thread as ended.
    """
    while True:
        try:
            with working:
                return
        except BaseException as interrupt:
            failures.insert(0, interrupt)
