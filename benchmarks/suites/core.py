"""Creating, attaching and sending tensors."""

import contextlib
import functools
import mmap
import subprocess
import sys
import time
from collections.abc import Iterator
from multiprocessing import shared_memory

import grpc
import numpy as np
import torch

from benchmarks.measure import Row, faster, medians, within
from benchmarks.peers import vineyard_client
from tests.harness.daemon import Daemon
from tests.harness.rank import Rank, context

LARGE = 512 << 20
STREAM = 200


def rows() -> Iterator[Row]:
    with Daemon() as daemon, contextlib.closing(Rank(daemon.address)) as owner:
        yield from create(daemon)
        yield from attach_large(daemon, owner)
        yield from send(daemon)
        yield from attach_small(daemon, owner)
        yield from start_up(daemon)


def create(daemon: Daemon) -> Iterator[Row]:
    client = daemon.client()

    def ours():
        client.acquire("created", LARGE, torch.uint8).fill_(1)
        # The daemon does the freeing, so wait until the kernel shows it done.
        while daemon.open_segments():
            time.sleep(0.0005)

    def standard():
        block = shared_memory.SharedMemory(create=True, size=LARGE)
        torch.frombuffer(block.buf, dtype=torch.uint8).fill_(1)
        block.close()
        block.unlink()

    def torchs():
        torch.empty(LARGE, dtype=torch.uint8).share_memory_().fill_(1)

    def torchs_best():
        storage = torch.UntypedStorage._new_shared(LARGE)
        torch.empty(0, dtype=torch.uint8).set_(storage).fill_(1)

    def private():
        # The limit: what the kernel takes to supply huge pages that nobody can share.
        with mmap.mmap(-1, LARGE, mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            torch.frombuffer(memory, dtype=torch.uint8).fill_(1)

    times = medians(ours, standard, torchs, torchs_best, rounds=7)
    work = "Create, fill and free 512 MiB"
    yield faster(work, times[0], "shared_memory", times[1], 4)
    yield faster(work, times[0], "torch share_memory_", times[2], 4)
    yield faster(work, times[0], "torch _new_shared", times[3], None)
    # A virtual machine may give huge pages that lie free during the others' turns back to its host.
    times = [medians(one, rounds=7)[0] for one in (ours, standard, torchs, private)]
    work = f"{work}, without pause"
    yield faster(work, times[0], "shared_memory", times[1], None)
    yield faster(work, times[0], "torch share_memory_", times[2], None)
    yield faster(work, times[0], "private huge pages", times[3], None)


def attach_large(daemon: Daemon, owner: Rank) -> Iterator[Row]:
    client = daemon.client()
    owner.hold("large", LARGE, torch.uint8, init=lambda tensor: tensor.fill_(1))
    block = shared_memory.SharedMemory(create=True, size=LARGE)
    np.frombuffer(block.buf, np.uint8).fill(1)

    def ours():
        client.attach("large").numpy()[:: mmap.PAGESIZE].sum()

    def standard():
        attached = shared_memory.SharedMemory(block.name)
        np.frombuffer(attached.buf, np.uint8)[:: mmap.PAGESIZE].sum()
        attached.close()

    try:
        times = medians(ours, standard, rounds=15)
    finally:
        block.close()
        block.unlink()
    yield faster("Attach 512 MiB, read each page, let go", times[0], "shared_memory", times[1], 6)


def attach_small(daemon: Daemon, owner: Rank) -> Iterator[Row]:
    client = daemon.client()
    owner.hold("small", 16)
    with (
        vineyard_client() as store,
        grpc.insecure_channel(f"unix:{daemon.address}/shmd.sock") as channel,
    ):
        store.put(np.zeros(16, np.float32), name="small", persist=True)
        # Health's Check on the same server: as near to an empty call as gRPC has.
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        ours, empty, vineyards = medians(
            lambda: client.attach("small"),
            lambda: check(b""),
            lambda: store.get(name="small"),
            rounds=15,
            calls=100,
        )
    yield within("Attach a small tensor", ours, "empty grpcio call", empty, 2)
    yield faster("Attach a small tensor", ours, "Vineyard by name", vineyards, 1)


def start_up(daemon: Daemon) -> Iterator[Row]:
    def program(call):
        """From the start of the interpreter until it has the memory, without its exit."""
        script = f"import os, shmd; shmd.Client().{call}('first', 16); os._exit(0)"
        return lambda: subprocess.run([sys.executable, "-c", script], env=daemon.env, check=True)

    ours, theirs = medians(program("acquire_array"), program("acquire"), rounds=7)
    yield within("A new process reaches its first array", ours, "its first tensor", theirs, 0.2)


def echo(pipe) -> None:
    while (tensor := pipe.recv()) is not None:
        value = tensor[0].item()
        del tensor  # or the next round would find it mapped already
        pipe.send(value)


def drain(queue, pipe) -> None:
    while True:
        pipe.send(sum(queue.get()[0].item() for _ in range(STREAM)))


def send(daemon: Daemon) -> Iterator[Row]:
    pipe, far_end = context.Pipe()
    receiver = context.Process(target=echo, args=(far_end,), daemon=True)
    receiver.start()
    tensors = daemon.client().acquire("sent", 16), torch.zeros(16).share_memory_()
    senders = [lambda tensor=tensor: (pipe.send(tensor), pipe.recv()) for tensor in tensors]
    ours, torchs = medians(*senders, rounds=15, calls=50)
    pipe.send(None)
    receiver.join(10)
    yield faster("Send a small shared tensor, one at a time", ours, "torch", torchs, 1)

    queue, (pipe, far_end) = context.Queue(), context.Pipe()
    receiver = context.Process(target=drain, args=(queue, far_end), daemon=True)
    receiver.start()

    def stream(tensor):
        for _ in range(STREAM):
            queue.put(tensor)
        pipe.recv()

    ours, torchs = medians(*(functools.partial(stream, t) for t in tensors), rounds=15)
    receiver.kill()
    work = "Send small shared tensors through a Queue, each"
    yield faster(work, ours / STREAM, "torch", torchs / STREAM, 1)
