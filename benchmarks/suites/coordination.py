"""Barriers against Open MPI and gloo, and queues against multiprocessing's and torch's."""

import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing

from benchmarks.measure import Row, faster, medians, within
from tests.harness.daemon import Daemon
from tests.harness.programs import ROOT, run
from tests.harness.rank import context

# A producer that may run far ahead measures allocation as much as the queue.
_MAXSIZE = {"small": 0, "tensor": 8}


def rows() -> Iterator[Row]:
    with Daemon() as daemon:
        yield from barrier_rows(daemon)
        yield from queue_rows(daemon)


def barrier_rows(daemon: Daemon) -> Iterator[Row]:
    cores = len(os.sched_getaffinity(0))
    for ranks in (2, 4, 8):
        ours, mpi, gloo = _time_barriers(daemon, ranks)
        work = f"client.barrier, {ranks} ranks on {cores} cores"
        if ranks == 2:
            yield within(work, ours, "Open MPI", mpi, at_most=2)
        else:
            yield faster(work, ours, "Open MPI", mpi, at_least=None)
        yield faster(work, ours, "gloo", gloo, at_least=1)


def queue_rows(daemon: Daemon) -> Iterator[Row]:
    for work, kind, peer, count in (
        ("Queue, a small dict", "small", "multiprocessing", 5000),
        ("Queue, an ordinary 1 MiB tensor", "tensor", "torch.multiprocessing", 100),
    ):
        ours, theirs = _time_queues(daemon, kind, count)
        yield faster(work, ours, peer, theirs, at_least=3)


def _time_barriers(daemon: Daemon, ranks: int) -> list[float]:
    mpirun = [str(Path(sys.executable).with_name("mpirun")), "-n", str(ranks), "--oversubscribe"]
    mpirun += ["--allow-run-as-root", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
    with tempfile.TemporaryDirectory() as folder:
        program = [sys.executable, "-m", "benchmarks.barrier_ranks", f"{folder}/store"]
        return json.loads(run([*mpirun, *program], daemon.env, cwd=ROOT))


def _time_queues(daemon: Daemon, kind: str, count: int) -> list[float]:
    """Seconds an item, from one process to another. Importing torch made the peer torch's."""
    queues = (daemon.client().queue(kind, _MAXSIZE[kind]), context.Queue(_MAXSIZE[kind]))
    orders, far_end = multiprocessing.Pipe()
    producer = context.Process(target=_produce, args=(far_end, queues, kind, count), daemon=True)
    producer.start()

    def stream(which: int) -> None:
        orders.send(which)
        for step in range(count):
            item = queues[which].get(timeout=60)
            # One element of each page, so that a mapping is not left untouched.
            assert (item["step"] if kind == "small" else item[::1024].max()) == step

    try:
        torch.set_num_threads(1)
        return [
            seconds / count for seconds in medians(lambda: stream(0), lambda: stream(1), rounds=7)
        ]
    finally:
        producer.kill()
        producer.join()
        queues[0].close()


def _produce(orders: Any, queues: tuple[Any, Any], kind: str, count: int) -> None:
    torch.set_num_threads(1)
    while True:
        queue = queues[orders.recv()]
        for step in range(count):
            if kind == "small":
                queue.put({"step": step, "loss": 0.25, "tag": "train"})
            else:
                queue.put(torch.full((1 << 18,), float(step)))
