"""The life of a process that `spawn` started, and what passes between it and its caller."""

import contextlib
import ctypes
import faulthandler
import io
import linecache
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from shmd_client import process
from shmd_client.distributed.register import register
from shmd_client.link.link import Link
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.pickling.by_value import CodeByValue
from shmd_client.pickling.references import Sender
from shmd_client.pickling.shipment import Shipment
from shmd_client.process.interrupts import in_main_thread
from shmd_client.torch_glue import patches
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import PeerDied
from shmd_protos.v1 import shmd_pb2 as pb

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Setup:
    """What a rank must know before it unpickles the function."""

    rank: int
    nprocs: int
    backend: str | None
    caller: int
    argv: list[str]
    authkey: bytes
    # Descriptors: the socket to the caller, and the file in which the ranks meet.
    connection: int
    store: int


@dataclass(frozen=True)
class Raised:
    summary: str
    traceback: str
    when: float
    # Empty if the exception cannot be pickled.
    exception: bytes
    # Whether it may be only the effect of another rank's failure.
    lost_a_peer: bool


class Carried(Shipment):
    """Has a carrier for each daemon that it refers to. Its tickets end when it is collected."""

    def __init__(self) -> None:
        super().__init__()
        self.carriers: dict[Link, SegmentMapping] = {}

    def carrier_of(self, mapping: SegmentMapping) -> SegmentMapping:
        if mapping.link not in self.carriers:
            spec = pb.Spec(kind="spawn", pool="cpu", nbytes=0)
            self.carriers[mapping.link] = segments.allocate(mapping.link, spec)
        return self.carriers[mapping.link]


class Payload(Sender):
    """Pickles code by value, and shared memory by reference."""

    keeps_dev_shm = True

    def __init__(self, shipment: Shipment) -> None:
        super().__init__(shipment)
        self.code = CodeByValue(everything=True)
        # The text of code that has no file, for the receiver's tracebacks.
        self.sources: dict[str, list[str]] = {}

    def other(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType) and not os.path.exists(obj.co_filename):
            self.sources[obj.co_filename] = linecache.getlines(obj.co_filename)
        return super().other(obj)


def main(job: int) -> None:
    """`job` is a file of pickles: the Setup, the call, and the source of its functions."""
    with open(job, "rb") as file:
        setup: Setup = pickle.load(file)
        connection = _prepare_process(setup)
        shipment = Carried()
        try:
            _choose_gpu_at_first_use(setup.rank)
            function, args = pickle.load(file)
            sources = pickle.load(file)
            file.close()
            for name, lines in sources.items():
                linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
            _join_group(setup)
            result = Payload(shipment).pack(_call(function, setup.rank, args)).structure()
        except BaseException as error:
            _fail(connection, error, shipment)
    connection.send(None)
    connection.send_bytes(result)
    # What the result refers to is ours to keep alive until the caller has it.
    with contextlib.suppress(EOFError):
        connection.recv_bytes()
    if dist.is_initialized():
        dist.destroy_process_group()


def _prepare_process(setup: Setup) -> Connection:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != setup.caller:
        os._exit(1)
    # Ctrl-C reaches the whole process group, and the caller answers it. Not SIG_IGN, which
    # programs that the rank runs would inherit.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    if sys.stderr:
        faulthandler.enable()
    sys.argv = setup.argv
    multiprocessing.current_process().authkey = setup.authkey
    os.set_inheritable(setup.store, False)
    os.set_inheritable(setup.connection, False)
    connection = Connection(setup.connection)
    process.close_in_children(connection)
    return connection


def _choose_gpu_at_first_use(rank: int) -> None:
    """Choosing a GPU makes a context there, which would cost a rank on the CPU hundreds of MiB."""

    def choose() -> None:
        if threading.current_thread() is threading.main_thread():
            torch.cuda.set_device(rank % torch.cuda.device_count())
        else:
            in_main_thread(choose)  # the choice is per thread

    torch_private.when_cuda_starts(choose)
    if torch.version.cuda:
        # These reach CUDA without starting it as all else does, and so would take GPU 0.
        patches.around("torch.cuda.Stream.__new__", _starting_cuda)
        patches.around("torch.Tensor.pin_memory", _starting_cuda)


def _starting_cuda(theirs: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    torch.cuda.init()
    return theirs(*args, **keywords)


def _join_group(setup: Setup) -> None:
    if setup.backend is None:
        return
    # `import torch` has not done it if autoloading is off, or if shmd is on the path uninstalled.
    if "shmd" not in torch_private.backend_names:
        register()
    # A file with no name: no port to choose, and nothing to leave behind.
    store = dist.FileStore(f"/proc/self/fd/{setup.store}", -1)  # type: ignore[attr-defined]
    dist.init_process_group(setup.backend, store=store, rank=setup.rank, world_size=setup.nprocs)
    # A rank that returned at once would otherwise hang up on those still connecting to it.
    store.set(f"spawn/joined/{setup.rank}", "1")
    store.wait([f"spawn/joined/{rank}" for rank in range(setup.nprocs)])


def _call(function: Any, rank: int, args: tuple[Any, ...]) -> Any:
    try:
        return function(rank, *args)
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
        return None


def _lost_a_peer(error: BaseException) -> bool:
    """gloo's errors have no class of their own. They come out of torch's calls into C++."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    from_cpp = module.startswith(("torch.distributed", "torch.nn.parallel", "torch.autograd"))
    return isinstance(error, PeerDied) or (from_cpp and isinstance(error, RuntimeError))


def _fail(connection: Connection, error: BaseException, shipment: Shipment) -> NoReturn:
    when, exception = time.monotonic(), b""
    try:
        with contextlib.suppress(Exception):
            exception = Payload(shipment).pack(error).structure()
        # A SyntaxError's place comes first, indented, and any notes come last.
        parts = traceback.format_exception_only(error)
        summary = next(part for part in parts if not part.startswith(" ")).strip()
        trace = "".join(traceback.format_exception(error))
        connection.send(Raised(summary, trace, when, exception, _lost_a_peer(error)))
        sys.stdout.flush()
        connection.recv_bytes()
    finally:
        # An orderly exit could wait for ever, on a thread or on a collective that is half done.
        os._exit(1)
