"""Many calls from many clients, after which the daemon must be no larger. Run with `make soak`."""

import argparse
import contextlib
import pickle
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

from tests.harness.daemon import Daemon
from tests.harness.rank import Rank

# Allocators settle by a few pages. One leaked object per call would be tens of MiB.
SLACK_BYTES = 4 << 20


def mix(me, rounds):
    """About 55 calls a round, of every kind that a tensor's life has."""
    for _ in range(rounds):
        name = f"{me.number}-{time.monotonic_ns()}"
        tensor = me.client.acquire(name, 1, keep=3600).fill_(me.number)
        for _ in range(16):
            assert me.client.attach(name, readonly=True).item() == me.number
            assert pickle.loads(ForkingPickler.dumps(tensor)).item() == me.number
        me.client.remove(name)
        me.client.pools()


def footprint(daemon):
    """Resident bytes and descriptors, of the keeper and of the server."""
    daemon.wait_until_empty()
    folders = [Path(f"/proc/{pid}") for pid in (daemon.process.pid, daemon.server_pid)]
    return [
        (int((f / "statm").read_text().split()[1]) * 4096, len(list((f / "fd").iterdir())))
        for f in folders
    ]


def soak(daemon, calls, clients):
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(contextlib.closing(Rank(daemon.address))) for _ in range(clients)
        ]
        for number, rank in enumerate(ranks):
            rank.run(setattr, "number", number)

        def run_until(total):
            while (done := daemon.metric("shmd_rpc_duration_seconds_count")) < total:
                rounds = min(int(total - done) // (55 * clients) + 1, 200)
                for rank in [rank.start(mix, rounds) for rank in ranks]:
                    rank.result(timeout=300)
            return footprint(daemon)

        # Until the bounded tables, such as each client's receipts, are full.
        early, late = run_until(calls // 2), run_until(calls)
    for who, before, after in zip(("keeper", "server"), early, late, strict=True):
        print(f"{who}: (resident bytes, descriptors) went from {before} to {after}")
        assert after[0] <= before[0] + SLACK_BYTES
        assert after[1] <= before[1] + 1  # a scrape's connection may still be closing
    assert daemon.metric("shmd_server_restarts_total") == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.soak")
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--clients", type=int, default=4)
    options = parser.parse_args()
    with Daemon() as daemon:
        soak(daemon, options.calls, options.clients)
