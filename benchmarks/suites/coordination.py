"""Barriers against Open MPI and gloo, and queues against multiprocessing, pyzmq and iceoryx2."""

import contextlib
import functools
import json
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing

from benchmarks import queues
from benchmarks.measure import Row, faster, medians, within
from benchmarks.peers import GLOO, OPEN_MPI, keep_freed_pages, mpirun
from tests.harness.daemon import Daemon
from tests.harness.programs import ROOT, run
from tests.harness.rank import context

# The items that each turn sends.
COUNTS = {"stream": 5000, "reply": 500, "tensor": 100}
ROUNDS = 7
STANDARD, ZMQ, ICEORYX = "`multiprocessing.Queue`", "pyzmq, PUSH and PULL", "iceoryx2, polling"
PEERS = {
    "stream": (STANDARD, ZMQ, ICEORYX),
    "reply": (STANDARD, ZMQ, ICEORYX),
    "tensor": (
        "`torch.multiprocessing.Queue`",
        f"{ZMQ}, `copy=False`",
        f"{ICEORYX}, with no copy on receipt",
    ),
}
WORKS = {
    "stream": "Queue, a stream of small dicts",
    "reply": "Queue, a small dict and its reply",
    "tensor": "Queue, an ordinary 1 MiB tensor",
}


def rows() -> Iterator[Row]:
    with Daemon() as daemon:
        yield from barrier_rows(daemon)
        yield from queue_rows(daemon)


def barrier_rows(daemon: Daemon) -> Iterator[Row]:
    for ranks in (2, 4, 8):
        with tempfile.TemporaryDirectory() as folder:
            program = [sys.executable, "-m", "benchmarks.barrier_ranks", f"{folder}/store"]
            ours, mpi, gloo = json.loads(run([*mpirun(ranks), *program], daemon.env, cwd=ROOT))
        work = f"Barrier, {ranks} ranks"
        if ranks == 2:
            yield within(work, ours, OPEN_MPI, mpi, at_most=2)
        else:
            yield faster(work, ours, OPEN_MPI, mpi, at_least=None)
        yield faster(work, ours, GLOO, gloo, at_least=1)


def queue_rows(daemon: Daemon) -> Iterator[Row]:
    for kind, work in WORKS.items():
        ours, *others = time_queues(daemon, kind)
        targets = (None if kind == "reply" else 3, None, None)
        for peer, theirs, target in zip(PEERS[kind], others, targets, strict=True):
            yield faster(work, ours, peer, theirs, target)


def time_queues(daemon: Daemon, kind: str) -> list[float]:
    """Seconds an item for shmd and for each of `PEERS`, each between two processes of its own."""
    for_tensors, count = kind == "tensor", COUNTS[kind]
    maxsize = queues.TENSORS_AHEAD if for_tensors else 0
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(queues.removing_iceoryx_files(folder))

        def each_kind(name: str) -> list[Any]:
            ours = stack.enter_context(contextlib.closing(daemon.client().queue(name, maxsize)))
            return [
                queues.Plain(ours),
                queues.Plain(context.Queue(maxsize)),
                queues.Zmq(folder / f"zmq-{name}", for_tensors),
                queues.Iceoryx(folder / f"iceoryx-{name}", for_tensors),
            ]

        def start(*arguments: object) -> Connection:
            pipe, far_end = context.Pipe()
            process = context.Process(target=serve, args=(far_end, kind, count, *arguments))
            process.start()
            far_end.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            await_answer(pipe)
            return pipe

        # Until the children have ended, since a multiprocessing queue goes with its last reference.
        pairs = list(zip(each_kind(f"{kind}-out"), each_kind(f"{kind}-back"), strict=True))
        turns = []
        for place, (out, back) in enumerate(pairs):
            is_peer = place > 0
            pipes = start(consume, back, out, is_peer), start(produce, out, back, is_peer)
            turns.append(functools.partial(take_turn, *pipes))
        return [seconds / count for seconds in medians(*turns, rounds=ROUNDS)]


def take_turn(*pipes: Connection) -> None:
    for pipe in pipes:
        pipe.send(None)
    for pipe in pipes:
        await_answer(pipe)


def await_answer(pipe: Connection) -> None:
    assert pipe.poll(60), "one end of a queue is stuck"
    pipe.recv()


def serve(
    pipe: Connection, kind: str, count: int, role: Any, outgoing: Any, incoming: Any, is_peer: bool
) -> None:
    torch.set_num_threads(1)
    if is_peer:
        keep_freed_pages()
    put, get = outgoing.putter(), incoming.getter()
    while True:
        pipe.send(None)
        pipe.recv()
        role(kind, count, put, get)


def produce(kind: str, count: int, put: queues.Put, get: queues.Get) -> None:
    for step in range(count):
        if kind == "tensor":
            put(torch.full((queues.TENSOR_BYTES // 4,), float(step)))
        else:
            put({"step": step, "loss": 0.25, "tag": "train"})
        if kind == "reply":
            assert get()["step"] == step


def consume(kind: str, count: int, put: queues.Put, get: queues.Get) -> None:
    for step in range(count):
        item = get()
        # One element of each page, so that a mapping is not left untouched.
        assert (item[::1024].max() if kind == "tensor" else item["step"]) == step
        if kind == "reply":
            put(item)
