"""Ranks share one tensor, and each owns a row of it.

torchrun --standalone --nproc-per-node 2 examples/shared_rows.py
"""

import torch.distributed as dist

import shmd


def main() -> None:
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    # Whichever rank asks first creates it, and nobody has to unlink it.
    rows = shmd.Client().acquire("shared_tensor", (world_size, 5))
    if rank == 0:
        rows[0] += 5
    rows[rank] -= 2

    dist.barrier()
    if rank == 0:
        print(rows.tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
