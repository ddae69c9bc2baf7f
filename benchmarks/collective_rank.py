"""One rank of the distributed suite, under mpirun, so that the same processes try each library."""

import copy
import json
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from mpi4py import MPI
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

from benchmarks import links
from benchmarks.peers import GLOO, OPEN_MPI

WORLD = MPI.COMM_WORLD
# From `measure` in suites/distributed.py. The ranks are divided evenly among the nodes.
PLAN = json.loads(sys.argv[1])
NODES = PLAN["nodes"]
SECONDS_A_TURN = 0.03


def timed(call: Callable[[], object], calls: int) -> float:
    """Seconds a call, for the slowest rank."""
    WORLD.Barrier()
    began = time.perf_counter()
    for _ in range(calls):
        call()
    return WORLD.allreduce(time.perf_counter() - began, MPI.MAX) / calls


def medians(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """They take turns, so that a noisy moment hits all of them alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    calls = {}
    for name, call in contenders.items():
        call()
        calls[name] = max(1, int(SECONDS_A_TURN / timed(call, 1)))
        # One short call is mostly the barrier before it, so it gives too few.
        if calls[name] > 1:
            calls[name] = max(1, int(SECONDS_A_TURN / timed(call, calls[name])))
    for _ in range(rounds):
        for name, call in contenders.items():
            samples[name].append(timed(call, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


class Idle(dist.ProcessGroup):
    """Shows what `dist.all_reduce` costs before any backend has done anything."""

    def allreduce(self, tensors: list[torch.Tensor], options: object) -> None:
        return None


def collective(name: str, nbytes: int, gloo: dist.ProcessGroup, rounds: int) -> dict[str, float]:
    """`nbytes` is the size of the whole tensor, of which a rank gathers or is left with a part."""
    whole, part = torch.zeros(nbytes // 4), torch.zeros(nbytes // 4 // WORLD.size)
    array, piece = whole.numpy(), part.numpy()
    through_torch, through_mpi = {
        "all_reduce": (
            lambda group: lambda: dist.all_reduce(whole, group=group),
            lambda: WORLD.Allreduce(MPI.IN_PLACE, array),
        ),
        "broadcast": (
            lambda group: lambda: dist.broadcast(whole, 0, group=group),
            lambda: WORLD.Bcast(array, 0),
        ),
        "all_gather": (
            lambda group: lambda: dist.all_gather_single(whole, part, group=group),
            lambda: WORLD.Allgather(piece, array),
        ),
        "reduce_scatter": (
            lambda group: lambda: dist.reduce_scatter_single(part, whole, group=group),
            lambda: WORLD.Reduce_scatter_block(array, piece),
        ),
    }[name]
    contenders = {"shmd": through_torch(None), GLOO: through_torch(gloo)}
    # Open MPI knows nothing of the daemons, and would use shared memory between the nodes.
    if len(NODES) == 1:
        contenders[OPEN_MPI] = through_mpi
    check_agreement(contenders, whole, part)
    if (name, nbytes, WORLD.size) == ("all_reduce", 4096, 2):
        contenders["a backend that does nothing"] = through_torch(Idle(0, 1))
    return medians(contenders, rounds)


def check_agreement(contenders: dict[str, Callable[[], object]], *tensors: torch.Tensor) -> None:
    """Whole numbers add up exactly in any order. It leaves zeros, whose sums never overflow."""
    inputs = [torch.randint(100, tensor.shape, dtype=torch.uint8) for tensor in tensors]
    wanted = None
    for name, call in contenders.items():
        for tensor, values in zip(tensors, inputs, strict=True):
            tensor.copy_(values)
        call()
        wanted = wanted or [tensor.clone() for tensor in tensors]
        assert all(map(torch.equal, tensors, wanted)), f"{name} and shmd gave different results"
    for tensor in tensors:
        tensor.zero_()


def ddp_step(gloo: dist.ProcessGroup, rounds: int) -> dict[str, float]:
    """Six layers of 2048 by 2048 are 25.2M parameters."""
    layers = [part for _ in range(6) for part in (torch.nn.Linear(2048, 2048), torch.nn.ReLU())]
    batch = torch.randn(8, 2048)

    def stepper(group: dist.ProcessGroup | None, silent: bool = False) -> Callable[[], None]:
        module = torch.nn.Sequential(*copy.deepcopy(layers))
        network = DistributedDataParallel(module, process_group=group)
        if silent:
            network.register_comm_hook(None, noop_hook)
        optimizer = torch.optim.SGD(network.parameters(), lr=0.01)

        def step() -> None:
            optimizer.zero_grad()
            network(batch).square().mean().backward()
            optimizer.step()

        return step

    contenders = {"shmd": stepper(None), GLOO: stepper(gloo)}
    if WORLD.size == 2:
        contenders["no communication"] = stepper(gloo, silent=True)
    return medians(contenders, rounds)


def main() -> None:
    node = NODES[WORLD.rank * len(NODES) // WORLD.size]
    os.environ.update(SHMD_ADDRESS=node["daemon"], GLOO_SOCKET_IFNAME=node["interface"])
    if node["network"]:
        links.enter(node["network"])
    torch.set_num_threads(1)
    torch.manual_seed(WORLD.rank)
    store = f"file://{PLAN['store']}"
    dist.init_process_group("shmd", store, rank=WORLD.rank, world_size=WORLD.size)
    gloo, rounds = dist.new_group(backend="gloo"), PLAN["rounds"]
    times = [
        ddp_step(gloo, rounds) if name == "ddp" else collective(name, nbytes, gloo, rounds)
        for name, nbytes in PLAN["works"]
    ]
    dist.destroy_process_group()
    if WORLD.rank == 0:
        print(json.dumps(times))


if __name__ == "__main__":
    main()
