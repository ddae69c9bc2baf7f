"""`load` with a group, from one node to three, beside torch's broadcasts. It needs root.

A node is a daemon and a rank in a network namespace. A bridge in a fifth namespace joins them.
"""

import contextlib
import ctypes
import datetime
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import shmd
from benchmarks.measure import Row, faster
from tests.harness.daemon import Daemon
from tests.harness.rank import Rank
from tests.harness.waiting import wait_for

NODES, TENSORS = 4, 64
CLONE_NEWNET = 0x40000000
BARE, OBJECTS = "`dist.broadcast`, on gloo", "`broadcast_object_list`, on gloo"
TARGETS = {BARE: 0.85, OBJECTS: 2}


def rows() -> Iterator[Row]:
    if os.geteuid() or not all(map(shutil.which, ("ip", "tc", "nsenter"))):
        return
    with cluster() as ranks:
        work, times = "Load 512 MiB on 3 more nodes", run(ranks, 512 << 20, rounds=11)
        yield from compare(work, times)
        # A virtual machine may first have to get these pages from its host.
        yield faster(f"{work}, the first time", times["shmd"][0], BARE, times[BARE][0], None)
        for rank in ranks:
            inside(rank, "tc qdisc add dev eth0 root tbf rate 1gbit burst 1mb latency 20ms")
        yield from compare("Load 128 MiB on 3 more nodes, 1 Gbit/s", run(ranks, 128 << 20, 1))


def compare(work: str, times: dict[str, list[float]]) -> Iterator[Row]:
    ours = statistics.median(times["shmd"])
    for peer, target in TARGETS.items():
        yield faster(work, ours, peer, statistics.median(times[peer]), target)


def run(ranks: list[Rank], nbytes: int, rounds: int) -> dict[str, list[float]]:
    for rank in ranks:
        rank.start(measure, nbytes, rounds)
    times, *_ = [rank.result(300) for rank in ranks]
    return times


def measure(me: Any, nbytes: int, rounds: int) -> dict[str, list[float]]:
    """Seconds for the slowest rank. Only the bare broadcast has its memory beforehand."""
    name, first = f"weights-{nbytes}", dist.get_rank() == 0
    flat = torch.ones(nbytes // 4)
    weights = {f"layer{i}": part.clone() for i, part in enumerate(flat.chunk(TENSORS)) if first}
    me.source = me.client.load(name, lambda: weights) if first else None

    def as_objects() -> object:
        dist.broadcast_object_list(objects := [weights], 0)
        return objects

    contenders = {
        "shmd": lambda: me.client.load(name, group=dist.group.WORLD),
        BARE: lambda: dist.broadcast(flat, 0),
        OBJECTS: as_objects,
    }
    samples: dict[str, list[float]] = {title: [] for title in contenders}
    me.client.load("connect", dict, group=dist.group.WORLD)
    # The slow one last: in its seconds, a virtual machine would give freed pages back to its host.
    for title in ["shmd", BARE] * rounds + [OBJECTS] * min(rounds, 3):
        dist.barrier()
        began = time.perf_counter()
        result = contenders[title]()
        dist.all_reduce(took := torch.tensor(time.perf_counter() - began), dist.ReduceOp.MAX)
        samples[title].append(took.item())
        del result
        wait_for(lambda: first or me.client.pools()[0].used < nbytes)
    return samples


@contextlib.contextmanager
def cluster() -> Iterator[list[Rank]]:
    """The namespaces have no names, so they end with their processes."""
    with contextlib.ExitStack() as stack:
        switch, *ranks = [
            stack.enter_context(contextlib.closing(Rank(None))) for _ in range(NODES + 1)
        ]
        for rank in (switch, *ranks):
            assert rank.run(leave_the_network) == 0
        inside(switch, "ip link add switch up type bridge")
        daemons = []
        for index, rank in enumerate(ranks):
            pair = f"port{index} up master switch type veth peer name eth0 netns {rank.pid}"
            inside(switch, f"ip link add {pair}")
            inside(rank, f"ip address add 192.0.2.{index + 1}/24 dev eth0")
            inside(rank, "ip link set eth0 up")
            inside(rank, "ip link set lo up")
            daemons.append(stack.enter_context(Daemon(prefix=entering(rank))))
            rank.start(join, daemons[-1].address, f"{daemons[0].root}/store", index)
        for rank in ranks:
            rank.result()
        yield ranks


def leave_the_network(me: Any) -> int:
    return ctypes.CDLL(None).unshare(CLONE_NEWNET)


def entering(rank: Rank) -> list[str]:
    return ["nsenter", f"--target={rank.pid}", "--net"]


def inside(rank: Rank, command: str) -> None:
    subprocess.run([*entering(rank), *command.split()], check=True, timeout=30)


def join(me: Any, address: str, store: str, index: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    torch.set_num_threads(1)
    me.client = shmd.Client(address)
    dist.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(seconds=120), NODES, index
    )
