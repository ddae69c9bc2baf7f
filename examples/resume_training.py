"""Ranks train from one in-memory dataset, checkpoint to RAM at every step, and survive a crash.

torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/resume_training.py --kill-at 7

With or without --kill-at, it prints the same digest of the final weights.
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


def last_step_that_all_saved(checkpoints: shmd.Channel) -> int:
    saved = [None] * dist.get_world_size()
    dist.all_gather_object(saved, set(checkpoints.versions()))
    return max(set.intersection(*saved), default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", default="demo", help="the name under which a restart finds us")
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

    # Full names, so that a relaunched job finds them; keep, so that they outlive every rank.
    client = shmd.Client()
    names = f"/{options.job}/dataset", f"/{options.job}/checkpoints/{rank}"
    inputs, targets = client.load(names[0], make_dataset, keep=600)
    # Ranks are never more than a step apart, so two versions always include a common one.
    checkpoints = client.channel(names[1], history=2, keep=600)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.01)
    sampler = torch.Generator().manual_seed(rank)

    done = last_step_that_all_saved(checkpoints)
    checkpoints.rewind(done)
    if done:
        saved = checkpoints.get(done)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        sampler.set_state(saved["sampler"])
        if rank == 0:
            print(f"resumed after step {done}", flush=True)

    parallel = DistributedDataParallel(model)
    for step in range(done + 1, STEPS + 1):
        batch = torch.randint(len(inputs), (BATCH,), generator=sampler)
        predicted = parallel(inputs[batch].to(device))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(predicted, targets[batch].to(device)).backward()
        optimizer.step()
        if (step, rank, attempt) == (options.kill_at, world_size - 1, "0"):
            os.kill(os.getpid(), signal.SIGKILL)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        checkpoints.publish({**state, "sampler": sampler.get_state()}, version=step)

    dist.barrier()
    if rank == 0:
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
        print("weights", hashlib.sha256(weights.numpy()).hexdigest())
    for name in names:
        client.remove(name, missing_ok=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
