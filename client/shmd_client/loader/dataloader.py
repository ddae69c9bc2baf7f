"""The DataLoader: torch's own sampling, order, seeding and errors, over another transport.

torch takes its queues, its event and its processes from a multiprocessing context. The usual ones
are built on semaphores, which are files in /dev/shm. `Workers` is one built on sockets.
"""

import contextlib
import os
import queue
import select
import socket
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch.utils.data

from shmd_client import torch_private
from shmd_client.connection.discovery import find_daemon
from shmd_client.connection.link import link_to
from shmd_client.loader import batches, worker_main
from shmd_client.loader.dataset_transfer import DatasetTransfer
from shmd_client.loader.framing import FramedSocket, Unbuffered
from shmd_client.memory import segments
from shmd_client.memory.mapping import Mapping
from shmd_client.process import AfterFork, AtExit, register
from shmd_protos.v1 import shmd_pb2 as pb

T_co = TypeVar("T_co", covariant=True)

_EXIT_SECONDS = 2.0

_open: set["Workers"] = set()


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """Takes torch's arguments and gives torch's results.

    Workers collate into the daemon's memory, so a batch needs no /dev/shm, no descriptor and no
    second copy. The daemon is the one that `shmd.Client()` would use.
    """

    def _get_iterator(self) -> Any:
        if self.num_workers == 0:
            return super()._get_iterator()
        self.check_worker_number_rationality()
        return _Iterator(self, Workers(self.multiprocessing_context or torch.multiprocessing))


class _Iterator(torch_private.WorkerIterator):
    def __init__(self, loader: DataLoader[Any], workers: "Workers") -> None:
        self._context = workers
        try:
            super().__init__(_WithContext(loader, workers))
        except BaseException:
            workers.stop()
            # torch's clean-up gets as far as its constructor did.
            with contextlib.suppress(AttributeError):
                self._shutdown_workers()
            raise

    def _shutdown_workers(self) -> None:
        if not self._context.closed:
            try:
                super()._shutdown_workers()
            finally:
                self._context.close()


class _WithContext:
    """The loader as torch's iterator sees it. The user's own attribute stays as they set it."""

    def __init__(self, loader: DataLoader[Any], context: "Workers") -> None:
        self._loader = loader
        self.multiprocessing_context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class Workers:
    """One iterator's workers, as the main process sees them."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._pid = os.getpid()
        # The tickets of batches in transit end with this segment, so no death can leak a batch.
        spec = pb.Spec(kind="loader", pool="cpu", nbytes=0)
        self._carrier: Mapping | None = segments.allocate(link_to(*find_daemon(None)), spec)
        self._packer: batches.Packer | None = batches.Packer(self._carrier)
        self._transfer: DatasetTransfer | None = DatasetTransfer(self._carrier)
        self._done = _Done()
        self._results = _Results(self._done, self._pack)
        self._handed_out_results = False
        self._workers: list[_Worker] = []
        _open.add(self)

    @property
    def closed(self) -> bool:
        # A forked child may collect the iterator before shmd's fork hook has run.
        return self._carrier is None or self._pid != os.getpid()

    def Event(self) -> "_Done":
        return self._done

    def Queue(self) -> "_Results | _Tasks":
        """torch asks first for the queue of results, and then for one of tasks for each worker."""
        if self._handed_out_results:
            return _Tasks(self._pack)
        self._handed_out_results = True
        return self._results

    def Process(self, target: Callable[..., None], args: tuple[Any, ...]) -> "_Worker":
        assert self._carrier and self._transfer
        (tasks,) = (value for value in args if isinstance(value, _Tasks))
        arguments = [... if isinstance(value, Unbuffered | _Done) else value for value in args]
        # The carrier is wrapped too, so that its own ticket is tied to it like the rest.
        call = (self._carrier, target, arguments)
        process = self._context.Process(
            target=worker_main.main,
            args=(tasks.far_end, self._done.far_end, self._transfer.wrap(call)),
            daemon=True,
        )
        self._workers.append(_Worker(process, tasks))
        self._results.listen(tasks, process)
        return self._workers[-1]

    def stop(self) -> None:
        self._done.set()
        deadline = time.monotonic() + _EXIT_SECONDS
        for worker in self._workers:
            if worker.pid is not None:
                worker.join(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        _open.discard(self)
        for framed in self._results.sockets:
            framed.hang_up()
        self._done.far_end.close()
        self._let_go()

    def _pack(self, message: Any) -> bytes:
        assert self._packer
        return self._packer.pack(None, message)

    def _let_go(self) -> None:
        self._carrier = self._packer = self._transfer = None
        self._workers.clear()
        self._results.forget()
        self._done.near_end.close()


class _Done:
    """torch's stop event. Workers see a byte when it is set, and EOF when this process is gone."""

    def __init__(self) -> None:
        self.near_end, self.far_end = socket.socketpair()
        self._set = False

    def set(self) -> None:
        self._set = True
        with contextlib.suppress(OSError):
            self.near_end.send(b"x", socket.MSG_NOSIGNAL)

    def is_set(self) -> bool:
        return self._set


class _Tasks(Unbuffered):
    def __init__(self, pack: Callable[[Any], bytes]) -> None:
        near_end, self.far_end = socket.socketpair()
        self.framed = FramedSocket(near_end)
        self.retired = False
        self._pack = pack

    def put(self, task: Any) -> None:
        self.retired |= task is None
        self.framed.send(self._pack(task))


class _Results(Unbuffered):
    def __init__(self, done: _Done, pack: Callable[[Any], bytes]) -> None:
        self._done = done
        self._poll = select.poll()
        self._sources: dict[int, tuple[_Tasks, BaseProcess | None]] = {}
        # torch wakes the thread that pins memory by putting a result itself. This carries it.
        alarm = _Tasks(pack)
        self._alarm = FramedSocket(alarm.far_end)
        self.sockets = [self._alarm]
        self._pack = pack
        self.listen(alarm, None)

    def listen(self, tasks: _Tasks, process: BaseProcess | None) -> None:
        self.sockets.append(tasks.framed)
        self._sources[tasks.framed.fileno()] = tasks, process
        self._poll.register(tasks.framed, select.POLLIN)

    def forget(self) -> None:
        for framed in self.sockets:
            framed.close()
        self._sources.clear()

    def put(self, result: tuple[None, None]) -> None:
        self._alarm.send(self._pack(None))

    def get(self, timeout: float) -> tuple[Any, Any]:
        deadline = time.monotonic() + timeout
        while True:
            for framed in self.sockets:
                if framed.received:
                    return batches.unpack(framed.received.popleft())
            left = deadline - time.monotonic()
            # In slices: a signal that lands on another thread does not interrupt poll.
            events = self._poll.poll(1000 * min(max(left, 0), 0.2))
            for descriptor, _ in events:
                tasks, process = self._sources[descriptor]
                if not tasks.framed.read():
                    self._poll.unregister(descriptor)
                    if process and not tasks.retired and not self._done.is_set():
                        # torch looks for dead workers when `get` raises, and must find this one.
                        process.join(_EXIT_SECONDS)
                        raise RuntimeError(_describe_exit(process))
            if left <= 0 and not any(framed.received for framed in self.sockets):
                raise queue.Empty


class _Worker:
    """A process, whose end of the socket we close once it has its own copy."""

    def __init__(self, process: BaseProcess, tasks: _Tasks) -> None:
        self._process = process
        self._far_end = tasks.far_end

    def start(self) -> None:
        with self._far_end:
            self._process.start()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)


def _describe_exit(process: BaseProcess) -> str:
    code = process.exitcode
    how = f"with exit code {code}" if code is None or code >= 0 else f"on signal {-code}"
    return f"DataLoader worker (pid {process.pid}) exited unexpectedly {how}"


def _stop_all() -> None:
    for workers in list(_open):
        workers.stop()


def _drop_all() -> None:
    while _open:
        _open.pop()._let_go()


register(AtExit.STOP_LOADERS, _stop_all)
register(AfterFork.DROP_LOADERS, _drop_all)
