"""Uses each feature, and prints what that has changed in other libraries' modules and classes."""

import importlib
import sys
import tempfile
from multiprocessing.reduction import ForkingPickler

import torch
import torch.distributed as dist

LIBRARIES = ("torch", "multiprocessing", "multiprocess", "billiard", "joblib", "loky")
# Imported beforehand, so that they are compared too.
MODULES = """
torch._dynamo torch.distributed.algorithms.join torch.distributed.checkpoint
multiprocessing.pool multiprocess.connection billiard.connection joblib.pool loky
"""


def attributes():
    """By owner and name: every attribute of a class, and the code in a module or its dicts."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in LIBRARIES:
            continue
        for key, value in list(vars(module).items()):
            if issubclass(type(value), type) and str(value.__module__).startswith(LIBRARIES):
                owner = f"{value.__module__}.{value.__name__}"
                found[owner] = dict(vars(value))
            if type(value) is dict and not key.startswith("__"):
                value = [each for each in value.values() if is_shmds(each)]
            elif not callable(value):
                continue
            found.setdefault(name, {})[key] = value
    return found


def is_shmds(value):
    return type(value) is type(is_shmds) and "shmd_client" in value.__code__.co_filename


def changes(*_):
    changed = set()
    for owner, now in attributes().items():
        before = BEFORE.get(owner, now)
        for key, value in now.items():
            old = before.get(key, [] if type(value) is list else before)
            if value != old if type(value) is list else value is not old:
                changed.add(f"{owner}.{key}")
    return changed


def use(folder, device):
    import joblib

    import shmd

    client = shmd.Client()
    tensor = client.acquire("x", 4, device=device)
    ForkingPickler.loads(ForkingPickler.dumps(tensor))
    joblib.externals.loky.backend.reduction.dumps(tensor)
    model = client.load("model", lambda: torch.nn.Linear(2, 2))
    client.channel("channel").publish(model.state_dict())
    client.queue("queue").put(torch.ones(1 << 18))
    client.records("records", lambda: [b"a"])
    dist.init_process_group("shmd", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1))
    checkpoints = shmd.Checkpoints(folder, keep=0)
    checkpoints.save(1, {"model": model})
    checkpoints.wait()
    dist.destroy_process_group()
    dataset = shmd.CachedDataset([0], "dataset", capacity=1 << 20)
    options = {"num_workers": 1, "collate_fn": changes, "multiprocessing_context": "fork"}
    (in_worker,) = shmd.DataLoader(dataset, **options)
    return changes() | in_worker


if __name__ == "__main__":
    for each in MODULES.split():
        importlib.import_module(each)
    isinstance(None, torch.Generator)  # torch fills in a global of its own at the first such check
    BEFORE = attributes()
    with tempfile.TemporaryDirectory() as path:
        print(*sorted(use(path, sys.argv[1])), sep="\n")
