"""Ranks train from one in-memory dataset, checkpoint at every step, and survive a crash.

torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/resume_training.py --kill-at 7

With or without --kill-at, it prints the same digest of the final weights. Every step is saved to
memory, and every tenth to disk as well. Delete the folder to start afresh.
"""

import argparse
import hashlib
import os
import signal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shmd

STEPS, BATCH = 20, 32


def make_dataset() -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(10_000, 16, generator=torch.Generator().manual_seed(0))
    return inputs, inputs.sin().sum(1, keepdim=True)


class Sampler:
    """Anything with `state_dict` and `load_state_dict` can go in a checkpoint."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.generator.set_state(state["generator"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="checkpoints", help="by which a restart finds the run")
    parser.add_argument("--kill-at", type=int, help="SIGKILL the last rank at this step, once")
    options = parser.parse_args()
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    # torchrun's store outlives a restart, and still has the dead ranks' addresses in it.
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt {attempt}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    gpus = torch.cuda.device_count()
    device = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu"
    if gpus:
        torch.cuda.set_device(device)

    # A full name, so that a relaunched job finds it; keep, so that it outlives every rank.
    inputs, targets = shmd.Client().load("/resume/dataset", make_dataset, keep=600)
    checkpoints = shmd.Checkpoints(options.folder)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.01)
    sampler = Sampler(seed=rank)
    # What has one key in all ranks is stored once. What differs needs a key for each rank.
    state = {"model": model, "optimizer": optimizer, f"sampler {rank}": sampler}

    done = checkpoints.load(state) or 0
    if done and rank == 0:
        print(f"resumed after step {done}", flush=True)

    parallel = DistributedDataParallel(model)
    for step in range(done + 1, STEPS + 1):
        batch = torch.randint(len(inputs), (BATCH,), generator=sampler.generator)
        predicted = parallel(inputs[batch].to(device))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(predicted, targets[batch].to(device)).backward()
        optimizer.step()
        if (step, rank, attempt) == (options.kill_at, world_size - 1, "0"):
            os.kill(os.getpid(), signal.SIGKILL)
        checkpoints.save(step, state, persist=step % 10 == 0)

    checkpoints.wait()
    if rank == 0:
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
        print("weights", hashlib.sha256(weights.numpy()).hexdigest())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
