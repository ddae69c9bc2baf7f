"""Runs shared_rows under torchrun, then kills a rank and watches its memory come back.

It needs no daemon: the first client starts one, which exits by itself a minute after the last.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import shmd


def hold(client: shmd.Client, parent: Connection) -> None:
    tensor = client.acquire("activations", (64, 1024, 1024))
    parent.send(tensor.nbytes)
    parent.recv()


def used_mib(client: shmd.Client) -> int:
    return sum(info.nbytes for info in client.list(f"/{client.namespace}/")) >> 20


def main() -> None:
    print("Two ranks share a tensor:", flush=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    example = Path(__file__).with_name("shared_rows.py")
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, *rendezvous, example], env=environment, check=True, timeout=120)

    client = shmd.Client(namespace=f"demo-{os.getpid()}")
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    rank = context.Process(target=hold, args=(client, theirs), daemon=True)
    rank.start()
    theirs.close()
    ours.recv()
    print(f"\nRank {rank.pid} holds {used_mib(client)} MiB. Sending it SIGKILL.")
    killed = time.monotonic()
    os.kill(rank.pid, signal.SIGKILL)
    while used_mib(client):
        if time.monotonic() - killed > 10:
            sys.exit("The memory did not come back.")
    print(f"{(time.monotonic() - killed) * 1000:.0f} ms later the daemon has freed it.")


if __name__ == "__main__":
    main()
