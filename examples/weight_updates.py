"""A trainer publishes weights, and inference workers that were launched separately follow it.

python examples/weight_updates.py infer &
python examples/weight_updates.py infer &
python examples/weight_updates.py train

A worker may join at any time, and waits if there are no weights yet.
"""

import argparse

import torch

import shmd

STEPS = 200
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(model: torch.nn.Module, channel: shmd.Channel) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, STEPS + 1):
        inputs = torch.randn(64, 4, device=DEVICE)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
        optimizer.step()
        # Never waits for a reader. One that is slow skips versions.
        version = channel.publish({"weights": model.state_dict(), "final": step == STEPS})
    report(model, version)


def infer(model: torch.nn.Module, channel: shmd.Channel) -> None:
    version, final = 0, False
    while not final:
        version, update = channel.latest(after=version)
        # On the CPU, assign=True computes straight from the shared copy.
        model.load_state_dict(update["weights"], assign=DEVICE == "cpu")
        final = update["final"]
        report(model, version)


@torch.no_grad()
def report(model: torch.nn.Module, version: int) -> None:
    answer = model(torch.tensor([1.0, 2.0, 3.0, 4.0], device=DEVICE)).item()
    print(f"version {version}: 1 + 2 + 3 + 4 = {answer:.3f}", flush=True)


def main() -> None:
    roles = {"train": train, "infer": infer}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=roles)
    role = roles[parser.parse_args().role]
    # A full name, since separate launches may have different namespaces.
    channel = shmd.Client().channel("/weight-updates/policy")
    role(torch.nn.Linear(4, 1).to(DEVICE), channel)


if __name__ == "__main__":
    main()
