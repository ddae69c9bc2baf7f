"""Run by mpirun: times each kind of barrier in the same processes, and prints the medians."""

import json
import sys

import torch.distributed as dist
from mpi4py import MPI

import shmd
from benchmarks.measure import medians


def main() -> None:
    world = MPI.COMM_WORLD
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=world.rank, world_size=world.size)
    barrier = shmd.Client().barrier("benchmark", world.size)
    ours, mpi = medians(barrier.wait, world.Barrier, rounds=15, calls=20_000 // world.size**2)
    (gloo,) = medians(dist.barrier, rounds=5, calls=20)
    if world.rank == 0:
        print(json.dumps([ours, mpi, gloo]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
