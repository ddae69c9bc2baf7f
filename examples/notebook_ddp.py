"""DistributedDataParallel from a notebook, with one process per GPU, or else per core.

Each `# %%` starts a cell. It runs as a script too, and needs no main guard:

python examples/notebook_ddp.py
"""

# %%
import os

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shmd

RANKS = torch.cuda.device_count() or len(os.sched_getaffinity(0))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# One copy of the data, however many ranks read it.
client = shmd.Client()
inputs = client.acquire(f"inputs-{RANKS}", (256 * RANKS, 10), init=torch.Tensor.normal_)
targets = client.share(inputs[:, :5].sin())


# %%
class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(10, 32), nn.Linear(32, 5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.output(self.hidden(x).tanh())


def new_model() -> Net:
    torch.manual_seed(0)
    return Net().to(DEVICE)


def fit(model: nn.Module, rows: slice) -> None:
    x, y = inputs[rows].to(DEVICE), targets[rows].to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(50):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()


def train(rank: int) -> Net:
    # Each rank has its own weights: over shared ones, every step would be applied once per rank.
    model = new_model()
    fit(DistributedDataParallel(model), slice(rank, None, RANKS))
    return model.cpu()


# %%
trained = shmd.spawn(train, nprocs=RANKS)[0]

# %%
alone = new_model()
before = nn.functional.mse_loss(alone.cpu()(inputs), targets).item()
fit(alone.to(DEVICE), slice(None))
torch.testing.assert_close(trained.state_dict(), alone.cpu().state_dict(), rtol=0, atol=1e-4)
after = nn.functional.mse_loss(trained(inputs), targets).item()
print(f"loss {before:.3f} -> {after:.3f}; {RANKS} ranks reached the same weights as one process")
