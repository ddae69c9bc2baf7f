"""Tensors go out through a queue and a scatter, and come back through a queue and a gather.

python examples/scatter_gather.py
"""

import torch
import torch.distributed as dist

import shmd

RANKS = 3


def run(rank: int, inputs: shmd.Queue, outputs: shmd.Queue) -> list[torch.Tensor] | None:
    mine = torch.empty(1)
    dist.scatter(mine, [inputs.get() for _ in range(RANKS)] if rank == 0 else None)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    result = (mine.to(device) * 10).cpu()

    outputs.put((rank, result))
    gathered = [torch.empty(1) for _ in range(RANKS)] if rank == 0 else None
    dist.gather(result, gathered)
    return gathered


def main() -> None:
    client = shmd.Client()
    inputs, outputs = client.queue("inputs"), client.queue("outputs")
    for number in range(1, RANKS + 1):
        inputs.put(torch.tensor([float(number)]))

    gathered = shmd.spawn(run, (inputs, outputs), nprocs=RANKS)[0]

    # Every rank has exited by now, and what it put is still there.
    queued = dict(outputs.get() for _ in range(RANKS))
    print("queue: ", [queued[rank].item() for rank in range(RANKS)])
    print("gather:", [tensor.item() for tensor in gathered])


if __name__ == "__main__":
    main()
