"""A trainer swaps the model under running web server workers, and an operator rolls it back.

pip install uvicorn
uvicorn --workers 4 --app-dir examples weight_updates:app &
python examples/weight_updates.py train
curl localhost:8000
python examples/weight_updates.py rollback 1

Each request is answered by one whole version. A worker may join at any time, and accepts no
connection until there is a model.
"""

import argparse
import json
import os

import torch

import shmd

STEPS, PUBLISH_EVERY = 200, 50
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# A full name, since separate launches may have different namespaces. The last four versions stay
# for a rollback, and outlive the last process by an hour.
channel = shmd.Client().channel("/weight-updates/model", history=4, keep=3600)


async def app(scope, receive, send) -> None:
    # Once for each request, which then keeps to that model. With no news this is a memory read.
    version, model = channel.current()
    if scope["type"] != "http":  # the worker is starting
        return
    # On the CPU this computes straight from the shared copy. A GPU gets each version once.
    with torch.no_grad():
        answer = model.to(DEVICE)(torch.tensor([1.0, 2.0, 3.0, 4.0], device=DEVICE)).item()
    reply = {"version": version, "sum": answer, "worker": os.getpid()}
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(reply).encode()})


def train() -> None:
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Linear(16, 1)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(1, STEPS + 1):
        inputs = torch.randn(64, 4, device=DEVICE)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
        optimizer.step()
        if step % PUBLISH_EVERY == 0:
            print(f"published version {channel.publish(model)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train")
    commands.add_parser("rollback").add_argument("version", type=int, choices=channel.versions())
    given = parser.parse_args()
    if given.command == "train":
        train()
    else:
        channel.rewind(given.version)


if __name__ == "__main__":
    main()
