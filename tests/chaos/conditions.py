"""Workloads that meet the conditions of a real node, as generators like those in workloads.py."""

import contextlib
import gc
import itertools
import os
import queue
import signal
import time
from pathlib import Path

import torch

import shmd
from tests.chaos.workloads import NameLost, check
from tests.harness.cgroup import enter

MIB = 1 << 20
# Two of `squeezed`'s tensors fit beside the margin that shmd leaves, and three would be a kill.
MEMORY_LIMIT = 64 * MIB
SEGMENT_LIMIT = 400
NEIGHBOUR = 54321


def squeezed(client, chooser, folder):
    """Races its like for the room in one cgroup. A kill by the kernel is a failure."""
    name = f"s{chooser.getrandbits(60)}"
    # What a forked Python copies of its parent's memory is not for shmd to foresee.
    gc.disable()
    check(client.share(torch.zeros(MIB, dtype=torch.uint8)), 0)
    enter(Path(folder, "cgroup"), 0)
    for number in itertools.count():
        with contextlib.suppress(shmd.OutOfMemory):
            held = client.acquire(f"{name}-{number}", 22 * MIB, "uint8")
            check(held[:: 1 << 12], 0)
            time.sleep(0.2)
            del held
        yield
        # Those that were out of step try again at the same instant.
        time.sleep(-time.monotonic() % 0.5)


def impatient(client, chooser, folder):
    """Goes on taking steps, if only by failing, while the daemon is paused."""
    client = shmd.Client(timeout=0.2)
    while True:
        with contextlib.suppress(shmd.DaemonUnavailable, shmd.Timeout, shmd.OutOfMemory):
            if chooser.random() < 0.5:
                check(client.acquire("impatient", 1000, init=lambda tensor: tensor.fill_(7)), 7)
            else:
                check(client.load("impatient-model", lambda: torch.full((1000,), 7)), 7)
        yield
        time.sleep(0.05)


def preempted(client, chooser, folder):
    """Saves from a signal handler, at any line of its own use of shmd."""
    channel, notes = client.channel(f"p{chooser.getrandbits(60)}"), client.queue("notes", maxsize=4)
    saved = []

    def work(value):
        with contextlib.suppress(shmd.OutOfMemory):
            channel.publish((value, torch.full((1000,), value)))
            found, tensor = channel.latest()[1]
            check(tensor, found)
            with contextlib.suppress(queue.Full):
                notes.put_nowait((value, client.share(torch.full((1000,), value))))
        with contextlib.suppress(queue.Empty):
            found, tensor = notes.get_nowait()
            check(tensor, found)

    def save(*_):
        with contextlib.suppress(shmd.InvalidRequest):  # what must raise at once
            work(-1)
        saved.append(True)

    signal.signal(signal.SIGALRM, save)
    try:
        for step in itertools.count():
            signal.setitimer(signal.ITIMER_REAL, chooser.uniform(1e-5, 0.003))
            while not saved:
                work(step)
            saved.clear()
            yield
            time.sleep(0.05)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        notes.close()


def hoarder(client, chooser, folder):
    """Keeps its user at the limit on segments, and leaves many to be freed at once."""
    name, held = f"h{chooser.getrandbits(60)}", []
    for step in itertools.count():
        with contextlib.suppress(shmd.OutOfMemory):
            client.barrier(f"{name}-step-{step}", 1).wait()
            for number in range(4):
                held = [*held[-60:], client.acquire(f"{name}-{step}-{number}", 1, keep=5)]
        yield
        time.sleep(0.02)


def neighbour(client, chooser, folder):
    """Another user, whose kept tensor is within its share of the pool and must not be evicted."""
    os.setuid(NEIGHBOUR)
    while True:
        with contextlib.suppress(shmd.OutOfMemory):
            client.acquire("checkpoint", MIB, init=lambda tensor: tensor.fill_(3), keep=5)
            for _ in range(5):
                time.sleep(0.1)
                try:
                    check(client.attach("checkpoint", timeout=0), 3)
                except shmd.NotFound as error:
                    if "when its keep ran out" in str(error):  # during a long pause
                        break
                    raise NameLost(str(error)) from None
        yield


CAST = [impatient, preempted, hoarder]
PRIVILEGED_CAST = [squeezed, squeezed, squeezed, neighbour]
