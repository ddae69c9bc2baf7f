"""Workers on several nodes count steps at their own pace, and every process gets the exact total.

On each node, with its own number and as many workers as it has room for:

python examples/parameter_server.py --node 0 --nodes 2 --workers 2 --master first-node:29500
python examples/parameter_server.py --node 1 --nodes 2 --workers 1 --master first-node:29500
"""

import argparse

import torch
import torch.distributed as dist

import shmd


def work(rank: int, steps: int, counter: shmd.Counter) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch = torch.randn(200 * rank, 200 * rank, device=device)
    for _ in range(steps):
        (batch @ batch).sum().item()
        counter.add()


def sum_over_nodes(count: int, options: argparse.Namespace) -> int:
    if options.nodes == 1:
        return count
    master = f"tcp://{options.master}"
    dist.init_process_group("gloo", master, rank=options.node, world_size=options.nodes)
    total = torch.tensor(count)
    dist.all_reduce(total)
    dist.destroy_process_group()
    return int(total)


def run(rank: int, options: argparse.Namespace) -> int:
    """Rank 0 is the node's server, and the others are its workers."""
    client = shmd.Client()
    steps, total = client.counter("steps"), client.counter("total")
    everyone = client.barrier("everyone", options.workers + 1)

    if rank > 0:
        work(rank, options.steps, steps)
    everyone.wait()
    if rank == 0:
        total.add(sum_over_nodes(steps.value, options))
    everyone.wait()
    return total.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--node", type=int, default=0)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--master", default="127.0.0.1:29500")
    options = parser.parse_args()
    print(shmd.spawn(run, (options,), nprocs=options.workers + 1, backend=None))


if __name__ == "__main__":
    main()
