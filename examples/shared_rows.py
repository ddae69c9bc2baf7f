"""Ranks share one tensor, and each owns a row of it.

torchrun --standalone --nproc-per-node 2 examples/shared_rows.py
"""

import os

import shmd


def main() -> None:
    rank, world_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    client = shmd.Client()
    gpus = [pool.device for pool in client.pools() if pool.device.startswith("cuda")]
    device = gpus[rank % len(gpus)] if gpus else "cpu"

    result = client.acquire(f"result/{rank}", 5, device=device)
    # Whichever rank asks first creates it, and nobody has to unlink it.
    rows = client.acquire("shared_tensor", (world_size, 5), pin=bool(gpus))
    if rank == 0:
        result += 5  # on the GPU, if there is one
    rows[rank].copy_(result)
    rows[rank] -= 2  # on the CPU
    result.copy_(rows[rank])
    assert result.tolist() == rows[rank].tolist()

    client.barrier("written", world_size).wait()
    if rank == 0:
        print(rows.tolist())


if __name__ == "__main__":
    main()
