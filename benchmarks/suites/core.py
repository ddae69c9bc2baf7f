"""Creating, attaching and sending tensors."""

import contextlib
import functools
import mmap
import subprocess
import sys
import time
from collections.abc import Iterator
from multiprocessing import shared_memory
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import torch

from benchmarks.measure import Row, faster, medians, within
from benchmarks.peers import huge_tmpfs, vineyard_client
from tests.harness.daemon import Daemon
from tests.harness.rank import Rank, context

LARGE = 512 << 20
STREAM = 200
MADV_POPULATE_READ = 22
STANDARD, TORCHS = "`shared_memory`, at its defaults", "torch's `share_memory_`"
HUGE = "`mmap`, as in `shared_memory`, on a tmpfs mounted with huge pages"


def rows() -> Iterator[Row]:
    with Daemon() as daemon, contextlib.closing(Rank(daemon.address)) as owner:
        with huge_tmpfs() as huge:
            yield from create(daemon, huge)
            yield from attach_large(daemon, owner, huge)
        yield from send(daemon)
        yield from attach_small(daemon, owner)
        yield from start_up(daemon)


def create(daemon: Daemon, huge: Path | None) -> Iterator[Row]:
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

    def on_huge_pages() -> None:
        fill_file(huge / "created")
        (huge / "created").unlink()

    peers = {STANDARD: standard, TORCHS: torchs} | ({HUGE: on_huge_pages} if huge else {})
    work = "Create, fill and free 512 MiB"
    taking_turns = peers | {"torch's private `_new_shared`": torchs_best}
    our_time, *times = medians(ours, *taking_turns.values(), rounds=5)
    for peer, theirs in zip(taking_turns, times, strict=True):
        yield faster(work, our_time, peer, theirs, 4 if peer in (STANDARD, TORCHS) else None)
    # A virtual machine may give huge pages that lie free during the others' turns back to its host.
    (our_time,) = medians(ours, rounds=5)
    for peer, create_one in (peers | {"huge pages that cannot be shared": private}).items():
        (theirs,) = medians(create_one, rounds=5)
        yield faster(f"{work}, without pause", our_time, peer, theirs, None)


def attach_large(daemon: Daemon, owner: Rank, huge: Path | None) -> Iterator[Row]:
    client = daemon.client()
    owner.hold("large", LARGE, torch.uint8, init=lambda tensor: tensor.fill_(1))
    block = shared_memory.SharedMemory(create=True, size=LARGE)

    def read(memory: Any) -> None:
        assert np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE].sum() == LARGE // mmap.PAGESIZE

    def standard(populate: bool) -> None:
        with contextlib.closing(shared_memory.SharedMemory(block.name)) as attached:
            if populate:
                attached.buf.obj.madvise(MADV_POPULATE_READ)
            read(attached.buf)

    def on_huge_pages() -> None:
        with map_file(huge / "attached") as memory:
            read(memory)

    peers = {
        STANDARD: functools.partial(standard, False),
        "`shared_memory`, with `MADV_POPULATE_READ`": functools.partial(standard, True),
    }
    try:
        np.frombuffer(block.buf, np.uint8).fill(1)
        if huge:
            fill_file(huge / "attached")
            peers[HUGE] = on_huge_pages
        ours, *others = medians(
            lambda: read(client.attach("large").numpy()), *peers.values(), rounds=15
        )
    finally:
        block.close()
        block.unlink()
    work = "Attach 512 MiB, read each page, let go"
    for peer, theirs in zip(peers, others, strict=True):
        yield faster(work, ours, peer, theirs, 6 if peer == STANDARD else None)


def map_file(path: Path) -> mmap.mmap:
    """What `shared_memory` does, which itself can only use /dev/shm."""
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), LARGE)


def fill_file(path: Path) -> None:
    with path.open("wb") as file:
        file.truncate(LARGE)
    with map_file(path) as memory:
        torch.frombuffer(memory, dtype=torch.uint8).fill_(1)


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
    yield within("Attach a small tensor", ours, "an empty grpcio call", empty, 2)
    yield faster("Attach a small tensor", ours, "Vineyard's `get`, by name", vineyards, 1)


def start_up(daemon: Daemon) -> Iterator[Row]:
    def program(call):
        """From the start of the interpreter until it has the memory, without its exit."""
        script = f"import os, shmd; shmd.Client().{call}('first', 16); os._exit(0)"
        return lambda: subprocess.run([sys.executable, "-c", script], env=daemon.env, check=True)

    ours, theirs = medians(program("acquire_array"), program("acquire"), rounds=5)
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
    yield faster("Send a small shared tensor, one at a time", ours, TORCHS, torchs, 1)

    queue, (pipe, far_end) = context.Queue(), context.Pipe()
    receiver = context.Process(target=drain, args=(queue, far_end), daemon=True)
    receiver.start()

    def stream(tensor):
        for _ in range(STREAM):
            queue.put(tensor)
        pipe.recv()

    ours, torchs = medians(*(functools.partial(stream, t) for t in tensors), rounds=15)
    receiver.kill()
    work = "Send small shared tensors through a `Queue`, each"
    yield faster(work, ours / STREAM, TORCHS, torchs / STREAM, 1)
