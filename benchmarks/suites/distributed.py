"""Collectives and a DDP step through torch.distributed, beside gloo and Open MPI."""

import contextlib
import dataclasses
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence

from benchmarks import links
from benchmarks.measure import Row, faster, within
from benchmarks.peers import GLOO, OPEN_MPI, mpirun
from tests.harness.daemon import Daemon

# An operation, and the bytes of its whole tensor.
Work = tuple[str, int]

SMALL, MEDIUM, LARGE = 4 << 10, 1 << 20, 64 << 20
SIZES = {SMALL: "4 KiB", MEDIUM: "1 MiB", LARGE: "64 MiB"}
NAMES = {
    "all_reduce": "All-reduce",
    "broadcast": "Broadcast",
    "all_gather": "All-gather",
    "reduce_scatter": "Reduce-scatter",
}
COLLECTIVES = [(name, nbytes) for name in NAMES for nbytes in SIZES]
ALL_REDUCES = COLLECTIVES[: len(SIZES)]
DDP = ("ddp", 0)

# How many times faster than a peer shmd should be, by work, ranks and peer. On one node it should
# also beat gloo everywhere.
TARGETS = {
    (("all_reduce", SMALL), 2, GLOO): 30,
    (("all_reduce", MEDIUM), 2, GLOO): 12,
    (("all_reduce", MEDIUM), 2, OPEN_MPI): 1,
    (("all_reduce", LARGE), 2, GLOO): 2,
    (("all_reduce", LARGE), 2, OPEN_MPI): 1.5,
    (DDP, 2, GLOO): 1.3,
}


def rows() -> Iterator[Row]:
    yield from on_one_node(2, [*COLLECTIVES, DDP], rounds=11)
    yield from on_one_node(4, [*COLLECTIVES, DDP], rounds=5)
    yield from on_one_node(8, [*ALL_REDUCES, DDP], rounds=3)
    yield from over_loopback()
    if links.possible():
        yield from over_a_slow_link()
    else:
        print("not measured: a 1 Gbit/s link, which needs root, ip and tc", file=sys.stderr)


def on_one_node(ranks: int, works: Sequence[Work], rounds: int) -> Iterator[Row]:
    for work, times in zip(works, measure(ranks, works, rounds), strict=True):
        ours, label = times.pop("shmd"), f"{title(work)}, {ranks} ranks"
        for peer, theirs in times.items():
            if peer == "a backend that does nothing":
                row = within(label, ours, peer, theirs, None)
                yield dataclasses.replace(row, target="<= 10 us", met=ours <= 10e-6)
            else:
                target = TARGETS.get((work, ranks, peer), 1 if peer == GLOO else None)
                yield faster(label, ours, peer, theirs, target)


def over_loopback() -> Iterator[Row]:
    works = [*ALL_REDUCES, *((name, LARGE) for name in NAMES if name != "all_reduce")]
    for work, times in zip(works, measure(4, works, 7, [None, None]), strict=True):
        target = 1.1 if work == ("all_reduce", LARGE) else None
        yield faster(f"{title(work)}, 2 nodes of 2", times["shmd"], GLOO, times[GLOO], target)


def over_a_slow_link() -> Iterator[Row]:
    work = ("all_reduce", LARGE)
    with links.limited_link("1gbit") as networks:
        (times,) = measure(4, [work], 3, networks)
    label = f"{title(work)}, 2 nodes of 2 at 1 Gbit/s"
    yield faster(label, times["shmd"], "gloo, on that link", times[GLOO], 1.3)


def title(work: Work) -> str:
    return "DDP step, 25M parameters" if work == DDP else f"{NAMES[work[0]]} {SIZES[work[1]]}"


def measure(
    ranks: int, works: Sequence[Work], rounds: int, networks: Sequence[str | None] = (None,)
) -> list[dict[str, float]]:
    """There is a node for each of `networks`: a namespace, or None for this one's loopback."""
    # Unbound, as under torchrun: bound to one core, gloo's threads would compete with their rank.
    command = [*mpirun(ranks), "--bind-to", "none", "--timeout", "600"]
    with contextlib.ExitStack() as stack:
        daemons = [stack.enter_context(Daemon()) for _ in networks]
        nodes = [
            {"daemon": d.address, "network": net, "interface": links.INTERFACE if net else "lo"}
            for d, net in zip(daemons, networks, strict=True)
        ]
        plan = {"store": f"{daemons[0].root}/store", "nodes": nodes, "works": works}
        command += [sys.executable, "-m", "benchmarks.collective_rank"]
        command += [json.dumps({**plan, "rounds": rounds})]
        output = subprocess.check_output(command, env=daemons[0].env, stdin=subprocess.DEVNULL)
    return json.loads(output.splitlines()[-1])
