"""One buffer on each GPU. Every worker writes into all of them, with a context only on its own.

python examples/gpu_buffers.py
"""

import subprocess
import sys

import shmd

SHAPE = (1024, 16384)


def worker(rank: int, devices: list[str], names: list[str]) -> str:
    client = shmd.Client()
    # Through this worker's GPU, wherever the memory is: torch never touches the others.
    buffers = [client.attach(name, device=devices[rank]) for name in names]
    for buffer in buffers:
        rows = buffer.tensor_split(len(devices))[rank]
        output = rows.new_full(rows.shape, rank + 1)
        rows.copy_(output)

    everyone = client.barrier("written", len(devices))
    everyone.wait()
    report = ask_doctor() if rank == 0 else ""
    everyone.wait()
    return report  # letting go of the buffers waits for the copies


def ask_doctor() -> str:
    command = [sys.executable, "-m", "shmd", "doctor"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    client = shmd.Client()
    gpus = [pool.device for pool in client.pools() if pool.device.startswith("cuda")]
    devices = gpus or ["cpu", "cpu"]
    names = [f"buffer/{index}" for index in range(len(devices))]
    buffers = [client.acquire(n, SHAPE, device=d) for n, d in zip(names, devices, strict=True)]

    reports = shmd.spawn(worker, (devices, names), nprocs=len(devices), backend=None)

    for name, device in zip(names, devices, strict=True):
        blocks = client.attach(name, device=devices[0]).tensor_split(len(buffers))
        print(f"{name} on {device}:", [block.unique().tolist() for block in blocks])
    if gpus:
        print(reports[0], end="")


if __name__ == "__main__":
    main()
