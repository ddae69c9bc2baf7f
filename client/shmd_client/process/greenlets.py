"""Waiting in a process that uses gevent, where a wait must let the thread's other greenlets run.

gevent may patch the standard library before shmd is imported or after, as gunicorn does with
`--preload`. So shmd uses the original sockets, locks and `poll` in either case, and asks at each
wait whether this thread has gevent's hub. A greenlet is then switched out only where shmd waits.
Nothing here imports gevent unless the program has.
"""

import contextlib
import contextvars
import select
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from shmd_client import process
from shmd_client.process.clock import Deadline

_EV_READ = 1

_stay_until = contextvars.ContextVar[Deadline | None]("stay_until", default=None)
# The hub's watchers of the descriptors that greenlets are waiting for.
_watchers: set[Any] = set()


def original(module: str, name: str) -> Any:
    """A part of a standard module that has been imported, as it is without gevent's patches."""
    if get_original := getattr(sys.modules.get("gevent.monkey"), "get_original", None):
        return get_original(module, name)
    return getattr(sys.modules[module], name)


# Starts a thread that runs while this one is busy or blocked, which a greenlet would not.
start_thread: Callable[[Callable[..., object], tuple[Any, ...]], int]
start_thread = original("_thread", "start_new_thread")
thread_lock: Callable[[], threading.Lock] = original("_thread", "allocate_lock")

_sleep = original("time", "sleep")
_poll = original("select", "poll")


def present() -> bool:
    """Whether this thread may have other greenlets. It has none until gevent has made its hub."""
    return "gevent" in sys.modules and _hub() is not None


def current() -> int:
    """The id of this greenlet, or of this thread if it has none."""
    if "gevent" in sys.modules and present():
        return id(sys.modules["gevent"].getcurrent())
    return threading.get_ident()


def sleep(seconds: float) -> None:
    (sys.modules["gevent"].sleep if _may_switch() else _sleep)(seconds)


def wait_until(ready: Callable[[], object]) -> None:
    """It polls, so that the thread's other greenlets can make `ready()` true."""
    while not ready():
        sleep(0.005)


@contextlib.contextmanager
def without_switching(seconds: float) -> Iterator[None]:
    """For so long, a `Poll` in the block stops the thread, so that no Timeout or kill comes."""
    token = _stay_until.set(Deadline(seconds))
    try:
        yield
    finally:
        _stay_until.reset(token)


class Poll:
    """As `select.poll`, for input. gevent's is tied to one thread, and switches even at 0 ms."""

    def __init__(self, *descriptors: int) -> None:
        self._poll: select.poll = _poll()
        self._descriptors: set[int] = set()
        for descriptor in descriptors:
            self.register(descriptor)

    def register(self, descriptor: int) -> None:
        self._poll.register(descriptor, select.POLLIN)
        self._descriptors.add(descriptor)

    def unregister(self, descriptor: int) -> None:
        self._poll.unregister(descriptor)
        self._descriptors.discard(descriptor)

    def poll(self, milliseconds: float) -> list[tuple[int, int]]:
        if milliseconds and _may_switch():
            staying = 1000 * until.left if (until := _stay_until.get()) else 0
            events = self._poll.poll(min(staying, milliseconds))
            if events or staying >= milliseconds:
                return events
            _wait_in_hub(self._descriptors, milliseconds / 1000)
            milliseconds = 0
        return self._poll.poll(milliseconds)


def _stop_watching() -> None:
    """For a forked child, which closes shmd's sockets. libev aborts if it watches a closed one."""
    for watcher in list(_watchers):
        watcher.stop()


def _wait_in_hub(descriptors: set[int], seconds: float) -> None:
    from gevent.event import Event  # type: ignore[import-untyped]

    has_input = Event()
    watchers = [_hub().loop.io(descriptor, _EV_READ) for descriptor in descriptors]
    try:
        _watchers.update(watchers)
        for watcher in watchers:
            watcher.start(has_input.set)
        has_input.wait(seconds)
    finally:
        _watchers.difference_update(watchers)
        for watcher in watchers:
            watcher.stop()
            watcher.close()


def _hub() -> Any:
    # `gevent.get_hub` would make one. Another thread may be halfway through importing gevent.
    find = getattr(sys.modules.get("gevent.hub"), "_get_hub", None)
    return find and find()


def _may_switch() -> bool:
    """Not in the hub itself, where signal handlers and finalizers may run."""
    return present() and _hub() is not sys.modules["gevent"].getcurrent()


process.register(process.AfterFork.STOP_WATCHING, _stop_watching)
