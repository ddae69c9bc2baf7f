"""Many calls from many clients, after which the daemon must be no larger. Run with `make soak`."""

import argparse
import contextlib
import os
import pickle
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

from tests.harness.daemon import Daemon
from tests.harness.rank import Rank

# Allocators settle by a few pages. Over the second half of a full run, this is 4 bytes a create.
SLACK_BYTES = 1 << 20
CALLS_A_ROUND = 100
READINGS = 10
# Low enough that most of the segments that `mix` leaves behind are evicted.
CONFIG = "[limits]\nsegments = 1000"


def mix(me, rounds):
    """Calls of every kind that a tensor's life has, over connections that come and go."""
    for _ in range(rounds):
        name = f"{me.number}-{time.monotonic_ns()}"
        tensor = me.client.acquire(name, 1, keep=3600).fill_(me.number)
        for step in range(8):
            assert me.client.attach(name, readonly=True).item() == me.number
            assert pickle.loads(ForkingPickler.dumps(tensor)).item() == me.number
            for size in range(6):
                me.client.acquire_array(f"{name}/{step}/{size}", 1 + 1000 * size)
            me.client.acquire_array(f"{name}/{step}/kept", 1, keep=3600)
            if step % 2:
                me.client._link.close_idle()  # as a process does at its exit
        me.client.remove(name)
        me.client.pools()
    if not (child := os.fork()):
        try:
            me.client.acquire_array(f"{name}/crashed", 1)
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def remove_all(me):
    for name in {info.name for info in me.client.list() if info.keep}:
        me.client.remove(name)


def footprint(daemon):
    """Resident bytes and descriptors, of the keeper and of the server.

    Pages of files are left out, since the kernel drops and reads those as it pleases.
    """
    daemon.wait_until_empty()
    found = []
    for folder in (Path(f"/proc/{pid}") for pid in (daemon.process.pid, daemon.server_pid)):
        resident, of_files = map(int, (folder / "statm").read_text().split()[1:3])
        descriptors = len(list((folder / "fd").iterdir()))
        found.append(((resident - of_files) * os.sysconf("SC_PAGE_SIZE"), descriptors))
    return found


def soak(daemon, calls, clients):
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(contextlib.closing(Rank(daemon.address))) for _ in range(clients)
        ]
        for number, rank in enumerate(ranks):
            rank.run(setattr, "number", number)

        def run_until(total):
            while (done := daemon.metric("shmd_rpc_duration_seconds_count")) < total:
                rounds = min(int(total - done) // (CALLS_A_ROUND * clients) + 1, 20)
                for rank in [rank.start(mix, rounds) for rank in ranks]:
                    rank.result(timeout=300)
            ranks[0].run(remove_all)
            for rank in ranks:
                rank.run(lambda me: me.client._link.close_idle())
            keeper, server = reading = footprint(daemon)
            creates = daemon.metric("shmd_acquires_total", result="created")
            print(
                f"{done:9,.0f} calls {creates:9,.0f} creates: keeper {keeper[0] / 2**20:.2f} MiB, "
                f"server {server[0] / 2**20:.2f} MiB",
                flush=True,
            )
            return reading

        readings = [run_until(calls * step // READINGS) for step in range(1, READINGS + 1)]
    # The first half fills the bounded tables, such as each client's receipts.
    early, late = readings[READINGS // 2 - 1], readings[-1]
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
    with Daemon(config=CONFIG) as daemon:
        soak(daemon, options.calls, options.clients)
