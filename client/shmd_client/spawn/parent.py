"""Runs a function in several new processes, and returns their results or the first failure."""

import contextlib
import json
import math
import multiprocessing
import multiprocessing.connection
import multiprocessing.context
import os
import pickle
import reprlib
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.popen_spawn_posix import _DupFd
from typing import Any, Generic, TypeVar

from shmd_client.link.discovery import find_namespace
from shmd_client.process import children
from shmd_client.process.clock import Deadline
from shmd_client.spawn.child import Carried, Payload, Raised, Setup
from shmd_protos.errors import InvalidRequest, PeerDied, ShmdError
from shmd_protos.system import memfd

T = TypeVar("T")

# Not multiprocessing's spawn, which runs the caller's main module again and so needs it in a file.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from shmd_client.spawn.child import main; main(int(sys.argv[2]))"
)
# How long to wait for more reports after a failure. It is longer if that rank only lost a peer,
# because the peer that caused it may not have reported yet.
_REPORT_SECONDS, _CAUSE_SECONDS = 0.05, 2.0
_STOP_SECONDS = 5.0


class RankFailed(PeerDied):
    """A rank of `spawn` raised, was killed or exited. If it raised, `__cause__` is the exception.

    It has that rank's `rank`, `pid` and `exitcode`, which is negative for a signal.

    One failure often causes more, so it names a rank that died, or else the first whose error is
    not about losing a peer. A rank that dies on a fault such as SIGSEGV prints its Python stack.
    """

    rank: int
    pid: int
    exitcode: int


def spawn(
    fn: Callable[..., T], args: Iterable[Any] = (), nprocs: int = 1, *, backend: str | None = "shmd"
) -> list[T]:
    """Run `fn(rank, *args)` in `nprocs` processes, and return the results in order of rank.

    `fn` may be defined anywhere, a notebook included. Shared tensors among `args` and in the
    results go by reference, and all else is copied. Each rank has its GPU selected, and a process
    group with that `backend` set up, unless it is None.

    If a rank fails, the others are stopped, and RankFailed gives its traceback or its signal.
    Raises InvalidRequest if `fn` or `args` cannot be pickled.
    """
    _check(fn, args, nprocs, backend)
    call = (fn, tuple(args))
    ranks: list[_Rank[T]] = []
    shipment = Carried()
    store = memfd.create("shmd-spawn-store")
    try:
        for number in range(nprocs):
            ranks.append(_Rank(number))
            ranks[-1].start(call, nprocs, backend, store, shipment)
        _listen(ranks)
        if not any(rank.failed for rank in ranks):
            return [rank.finish() for rank in ranks]
    finally:
        os.close(store)
        shipment.carriers.clear()
        _stop(ranks)
    raise _blame(ranks)


class _Inheritance:
    """Stands in for multiprocessing's Popen, so that its queues, locks and pipes can be passed."""

    DupFd = _DupFd

    def __init__(self, *descriptors: int) -> None:
        self.descriptors = list(descriptors)

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(descriptor)
        return descriptor


class _Rank(Generic[T]):
    def __init__(self, number: int) -> None:
        self.number = number
        self.process: subprocess.Popen[bytes] | None = None
        self.connection, self._far_end = multiprocessing.Pipe()
        for end in (self.connection, self._far_end):
            os.set_blocking(end.fileno(), True)  # gevent's sockets are not
        self.failed = False
        self.raised: Raised | None = None
        self.exception: BaseException | None = None
        self.results: list[T] = []

    def start(
        self, call: object, nprocs: int, backend: str | None, store: int, shipment: Carried
    ) -> None:
        with self._far_end, open(memfd.create("shmd-spawn-job"), "w+b") as job:
            socket, authkey = self._far_end.fileno(), multiprocessing.current_process().authkey
            who = (self.number, nprocs, backend, os.getpid())
            pickle.dump(Setup(*who, sys.argv, bytes(authkey), socket, store), job)
            inheritance = _Inheritance(job.fileno(), socket, store)
            payload = Payload(shipment)
            job.writelines(_pack_call(payload, call, inheritance))
            pickle.dump(payload.sources, job)
            job.seek(0)
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            path = json.dumps([str(entry) for entry in sys.path])
            # The rank inherits the mask, so Ctrl-C cannot hit it before it has a handler.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                self.process = children.start(
                    [sys.executable, *flags, "-c", _BOOT, path, str(job.fileno())],
                    env=_environment(self.number, nprocs, backend),
                    pass_fds=inheritance.descriptors,
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def receive(self) -> None:
        """Take its one report, and let it exit."""
        with self.connection:
            try:
                self.raised = self.connection.recv()
                result = b"" if self.raised else self.connection.recv_bytes()
            except (EOFError, OSError):
                self.failed = True
                return
            if self.raised:
                self.failed = True
                with contextlib.suppress(Exception):
                    self.exception = pickle.loads(self.raised.exception)
            else:
                self.results.append(pickle.loads(result))
            # Closing is not enough: a process forked from this one may have the socket too.
            with contextlib.suppress(OSError):
                self.connection.send_bytes(b"")

    @property
    def lost_a_peer(self) -> bool:
        return self.raised is not None and self.raised.lost_a_peer

    def finish(self) -> T:
        assert self.process
        if code := self.process.wait():
            warnings.warn(
                f"rank {self.number} returned its result, and then {_ending(code)}",
                RuntimeWarning,
                stacklevel=2,
            )
        return self.results.pop()


def _check(fn: object, args: object, nprocs: object, backend: object) -> None:
    if not callable(fn):
        raise InvalidRequest(f"fn is a function of the rank, not {reprlib.repr(fn)}")
    if not isinstance(args, tuple | list):
        raise InvalidRequest(f"args is a tuple, such as (x,), not a {type(args).__name__}")
    if isinstance(nprocs, bool) or not isinstance(nprocs, int) or nprocs < 1:
        raise InvalidRequest(f"nprocs is a whole number from 1 up, not {reprlib.repr(nprocs)}")
    if backend is not None and not (isinstance(backend, str) and backend):
        raise InvalidRequest(f'backend is a name, such as "shmd", or None, not {backend!r}')


def _environment(rank: int, nprocs: int, backend: str | None) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // nprocs, 1))}
    if backend is not None:
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    place = {"RANK": str(rank), "WORLD_SIZE": str(nprocs)}
    place |= {f"LOCAL_{name}": value for name, value in place.items()}
    return {**defaults, **os.environ, **place, "SHMD_NAMESPACE": find_namespace(None)}


def _pack_call(payload: Payload, call: object, inheritance: Any) -> list[bytes]:
    multiprocessing.context.set_spawning_popen(inheritance)
    try:
        return payload.pack(call).chunks
    except ShmdError:
        raise
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise InvalidRequest(
            f"fn, args and the globals that fn uses must be picklable, and are not: {error}"
        ) from error
    finally:
        multiprocessing.context.set_spawning_popen(None)


def _listen(ranks: list[_Rank[T]]) -> None:
    """Takes reports until all have come, or until a moment after a rank has failed."""
    waiting: dict[Any, _Rank[T]] = {rank.connection: rank for rank in ranks}
    deadline = Deadline(math.inf)
    while waiting and not deadline.expired:
        for connection in multiprocessing.connection.wait(waiting, 0.1):
            waiting.pop(connection).receive()
        # A process that another thread forked while the rank started has the rank's socket too, so
        # a death need not close it.
        for connection, rank in list(waiting.items()):
            if rank.process and rank.process.poll() is not None and not connection.poll():
                waiting.pop(connection).failed = True
        for rank in ranks:
            if rank.failed:
                patience = _CAUSE_SECONDS if rank.lost_a_peer else _REPORT_SECONDS
                deadline = min(deadline, Deadline(patience), key=lambda each: each.left)


def _stop(ranks: list[_Rank[T]]) -> None:
    started = {rank: rank.process for rank in ranks if rank.process}
    try:
        # One that has reported is exiting already. Popen sends nothing to one that has ended.
        for rank, process in started.items():
            if not rank.connection.closed:
                process.terminate()
        deadline = Deadline(_STOP_SECONDS)
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in started.values():
                process.wait(deadline.left)
    finally:
        for process in started.values():
            process.kill()
        for rank in ranks:
            rank.connection.close()
            rank.results.clear()
        for process in started.values():
            process.wait()


def _blame(ranks: list[_Rank[T]]) -> RankFailed:
    """The failure that caused the others: a death, else the first error that is not about one."""

    def order(rank: _Rank[T]) -> tuple[int, float]:
        if rank.raised is None:
            return 0, 0.0
        return (2 if rank.lost_a_peer else 1), rank.raised.when

    def describe(rank: _Rank[T]) -> str:
        assert rank.process
        how = f"raised {rank.raised.summary}" if rank.raised else _ending(rank.process.returncode)
        return f"rank {rank.number} (pid {rank.process.pid}) {how}"

    first, *others = sorted((rank for rank in ranks if rank.failed), key=order)
    lines = [describe(first)]
    if first.raised:
        lines += ["", first.raised.traceback.rstrip()]
    if others:
        lines += ["", *(f"Also, {describe(rank).splitlines()[0]}" for rank in others)]
    error = RankFailed("\n".join(lines))
    assert first.process
    error.rank, error.pid = first.number, first.process.pid
    error.exitcode, error.__cause__ = first.process.returncode, first.exception
    return error


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = ", which is what the kernel sends when memory runs out" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"
