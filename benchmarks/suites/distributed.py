"""All-reduce and a DDP step through torch.distributed, beside gloo and Open MPI."""

import json
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.measure import Row, faster
from benchmarks.peers import mpirun
from tests.harness.daemon import Daemon

# The work, and for two ranks how many times faster than each peer it should be.
WORKS = {
    str(4 << 10): ("All-reduce 4 KiB", {"gloo": 30}),
    str(1 << 20): ("All-reduce 1 MiB", {"gloo": 12, "Open MPI": 1}),
    str(64 << 20): ("All-reduce 64 MiB", {"gloo": 2, "Open MPI": 1.5}),
    "ddp": ("DDP step, 25M parameters", {"gloo": 1.3}),
}


def rows() -> Iterator[Row]:
    for ranks in (2, 4, 8):
        yield from rows_for(ranks)


def rows_for(ranks: int) -> Iterator[Row]:
    for (work, targets), times in zip(WORKS.values(), measure(ranks, *WORKS), strict=True):
        ours = times.pop("shmd")
        for peer, theirs in times.items():
            target = (targets if ranks == 2 else {"gloo": 1}).get(peer)
            yield faster(f"{work}, {ranks} ranks", ours, peer, theirs, target)


def measure(ranks: int, *works: str) -> list[dict[str, float]]:
    # Unbound, as under torchrun: bound to one core, gloo's threads would compete with their rank.
    command = [*mpirun(ranks), "--bind-to", "none", "--timeout", "600"]
    with Daemon() as daemon:
        command += [sys.executable, "-m", "benchmarks.all_reduce_rank", f"{daemon.root}/store"]
        env = {**daemon.env, "GLOO_SOCKET_IFNAME": "lo"}
        output = subprocess.check_output([*command, *works], env=env, stdin=subprocess.DEVNULL)
    return json.loads(output.splitlines()[-1])
