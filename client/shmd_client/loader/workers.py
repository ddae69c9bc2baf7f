"""The main process's side of a loader: its queues, its event and its workers, over sockets.

torch's iterator makes a queue of results and an event, and then for each worker a queue of tasks
and a process. The process's arguments are the first sign of which of those belong together.
"""

import contextlib
import os
import queue
import socket
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from shmd_client.link.discovery import find_daemon
from shmd_client.link.link import link_to
from shmd_client.loader import batches, packing, worker_main
from shmd_client.loader.dataset_transfer import Wrapped
from shmd_client.loader.framing import FramedSocket, Unbuffered
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.process import AfterFork, AtExit, greenlets, register
from shmd_client.process.clock import Deadline

# This checks all the private names that workers need, where a missing one is not a worker's death.
from shmd_client.torch_glue.private import ExceptionWrapper
from shmd_protos.errors import InvalidRequest
from shmd_protos.v1 import shmd_pb2 as pb

_EXIT_SECONDS = 2.0
_ONLY_FOR_LOADERS = (
    "shmd.loader_context() serves only loaders that are built on torch's workers. For other "
    "processes and queues, use multiprocessing.get_context() or client.queue()."
)

_open: "weakref.WeakSet[Workers]" = weakref.WeakSet()


class Event:
    """Tells an iterator's workers to stop."""

    workers: "Workers | None" = None
    _set = False

    def set(self) -> None:
        self._set = True
        if self.workers:
            self.workers.stop()

    def is_set(self) -> bool:
        return self._set


class Queue(Unbuffered):
    """The results of all of an iterator's workers, or the tasks of the one numbered `worker`."""

    workers: "Workers | None" = None
    worker: int | None = None

    def put(self, item: Any) -> None:
        if not self.workers:
            raise InvalidRequest(_ONLY_FOR_LOADERS)
        if self.worker is None:
            self.workers.wake()
        else:
            self.workers.send(self.worker, item)

    def get(self, timeout: float = float("inf")) -> tuple[Any, Any]:
        if not self.workers:
            raise InvalidRequest(_ONLY_FOR_LOADERS)
        return self.workers.receive(timeout)

    def close(self) -> None:
        # torch closes the queues of tasks last, once it has stopped and joined the workers.
        if self.workers and self.worker is not None and self.workers.exit_by is not None:
            self.workers.close()


def add(
    context: Any, loop: Callable[..., None] | None, args: list[Any], **options: Any
) -> "Worker":
    """A process of `context` that will run torch's `loop`, or one with the same queues."""
    ours = [value for value in args if isinstance(value, Queue | Event)]
    if loop is None or [type(value) for value in ours] != [Queue, Queue, Event]:
        raise InvalidRequest(_ONLY_FOR_LOADERS)
    tasks, results, done = ours
    assert isinstance(tasks, Queue)
    workers = results.workers or Workers(context, loop)
    tasks.workers = results.workers = done.workers = workers
    args = [... if isinstance(value, Queue | Event) else value for value in args]
    tasks.worker, worker = workers.add(args, options)
    return worker


class Workers:
    """One iterator's. They end when it shuts them down, or else when it is collected."""

    def __init__(self, context: Any, loop: Callable[..., None]) -> None:
        self._context, self._loop = context, loop
        self._pid = os.getpid()
        # The tickets of batches in transit end with this segment, so no death can leak a batch.
        spec = pb.Spec(kind="loader", pool="cpu", nbytes=0)
        self._carrier: SegmentMapping | None = segments.allocate(link_to(*find_daemon(None)), spec)
        self._loky = packing.loky_of(context)
        self._dataset_copies: dict[int, Any] = {}
        # Set once the workers have been told to stop: the time by which they should have.
        self.exit_by: Deadline | None = None
        self._processes: list[BaseProcess] = []
        self._sockets: list[FramedSocket] = []
        # By descriptor, the number of the worker at the other end.
        self._numbers: dict[int, int] = {}
        self._retired: set[int] = set()
        self._poll = greenlets.Poll()
        # Workers see a byte on theirs when they are to stop, and EOF when this process is gone.
        self._done, self._far_done = socket.socketpair()
        self._alarm, self._far_alarm = socket.socketpair()
        self._poll.register(self._alarm.fileno())
        ends = self._done, self._far_done, self._alarm, self._far_alarm
        self._close_sockets = weakref.finalize(self, _close, self._sockets, ends)
        self._close_sockets.atexit = False
        _open.add(self)

    @property
    def inherited(self) -> bool:
        """A forked child may collect the iterator, even before shmd's fork hook has run."""
        return self._pid != os.getpid()

    def add(self, args: list[Any], options: dict[str, Any]) -> tuple[int, "Worker"]:
        assert self._carrier
        near_end, far_end = socket.socketpair()
        # A duplicate, since a forked worker closes all of this object's sockets.
        ends = far_end, self._far_done.dup()
        call = Wrapped((self._loop, args), self._carrier, self._loky, self._dataset_copies)
        process = self._context.Process(target=worker_main.main, args=(*ends, call), **options)
        process.daemon = True
        number = self._numbers[near_end.fileno()] = len(self._processes)
        self._processes.append(process)
        self._sockets.append(FramedSocket(near_end))
        self._poll.register(near_end.fileno())
        return number, Worker(self, process, *ends)

    def send(self, worker: int, task: Any) -> None:
        if task is None:
            self._retired.add(worker)
        # If the iterator was in a reference cycle, the sockets are closed before it shuts down.
        if self._carrier and self._close_sockets.alive and not self.inherited:
            self._sockets[worker].send(batches.pack(None, task, self._carrier, self._loky, None))

    def wake(self) -> None:
        """torch wakes the thread that pins memory by putting a result of its own."""
        if not self.inherited:
            self._far_alarm.send(b"x")

    def receive(self, timeout: float) -> tuple[Any, Any]:
        deadline = Deadline(timeout)
        while True:
            for worker, framed in enumerate(self._sockets):
                if framed.received:
                    return self._result(worker, framed.received.popleft())
            left = deadline.left
            # In slices: a signal that lands on another thread does not interrupt poll.
            for descriptor, _ in self._poll.poll(1000 * min(left, 0.2)):
                if descriptor not in self._numbers:
                    self._alarm.recv(1)
                    return None, None
                worker = self._numbers[descriptor]
                if not self._sockets[worker].read():
                    self._poll.unregister(descriptor)
                    if worker not in self._retired and self.exit_by is None:
                        raise _death_of(self._processes[worker])
            if not left and not any(framed.received for framed in self._sockets):
                raise queue.Empty

    def _result(self, worker: int, message: bytearray) -> tuple[Any, Any]:
        key, value = batches.unpack(message)
        is_torchdatas = str(getattr(self._loop, "__module__", "")).startswith("torchdata.")
        if isinstance(value, ExceptionWrapper) and is_torchdatas:
            # The batch could not travel. torchdata expects an error in the shape of its results,
            # and has no place for one in a worker's report that it is ready.
            if not isinstance(key, int):
                value.reraise()
            return key, (value, worker, None)
        return key, value

    def stop(self) -> None:
        if self.exit_by is None and not self.inherited:
            self.exit_by = Deadline(_EXIT_SECONDS)
            with contextlib.suppress(OSError):
                self._done.send(b"x", socket.MSG_NOSIGNAL)

    def wait_for_exits(self) -> None:
        """Gives workers that were told to stop the time to, since SIGTERM may count as a crash."""
        for process in self._processes:
            if self.exit_by is not None and process.pid is not None:
                process.join(self.exit_by.left)

    def close(self) -> None:
        _open.discard(self)
        self._close_sockets()
        self._carrier, self._dataset_copies = None, {}
        self._processes.clear()


class Worker:
    """A process, as far as it is its parent's: in a forked child, it seems to have ended."""

    def __init__(self, workers: Workers, process: BaseProcess, *ends: socket.socket) -> None:
        self._workers, self._process, self._ends = workers, process, ends

    def start(self) -> None:
        try:
            self._process.start()
        finally:
            # It has its own copies of its sockets now, and ours would hide its death.
            for end in self._ends:
                end.close()

    def is_alive(self) -> bool:
        return not self._workers.inherited and self._process.is_alive()

    def join(self, timeout: float | None = None) -> None:
        if not self._workers.inherited:
            self._process.join(timeout)

    def terminate(self) -> None:
        # torch comes straight here when an iterator that it did not finish making is collected.
        self._workers.wait_for_exits()
        self._process.terminate()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)


def _death_of(process: BaseProcess) -> RuntimeError:
    # torch looks for dead workers when `get` raises, and must find this one.
    process.join(_EXIT_SECONDS)
    code = process.exitcode
    how = f"with exit code {code}" if code is None or code >= 0 else f"on signal {-code}"
    return RuntimeError(f"DataLoader worker (pid {process.pid}) exited unexpectedly {how}")


def _close(framed: list[Any], others: tuple[Any, ...]) -> None:
    for end in (*framed, *others):
        end.close()


def _stop_all() -> None:
    for workers in list(_open):
        workers.stop()
    for workers in list(_open):
        workers.wait_for_exits()


def _drop_all() -> None:
    for workers in list(_open):
        workers.close()


register(AtExit.STOP_LOADERS, _stop_all)
register(AfterFork.DROP_LOADERS, _drop_all)
