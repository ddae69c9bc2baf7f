"""Jobs that stop in the middle, and go on in new processes, against jobs that never stopped."""

import contextlib
import inspect
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.optim import lr_scheduler

import shmd
from tests.harness.group import World
from tests.harness.states import described

pytestmark = pytest.mark.filterwarnings("ignore")
STOP, END = 3, 7


def subclasses_in(module, base):
    found = {name: kind for name, kind in vars(module).items() if inspect.isclass(kind)}
    return [
        n
        for n, kind in found.items()
        if issubclass(kind, base) and kind is not base and n[0] != "_"
    ]


def stepper(model, optimizer, batch=lambda: torch.randn(4, 3)):
    def step():
        inputs = batch()

        def closure():
            optimizer.zero_grad()
            (loss := model(inputs).square().mean()).backward()
            return loss

        return optimizer.step(closure).item()

    return step


def optimizer_job(name):
    if name in ("SparseAdam", "sparse SGD"):
        model = nn.Embedding(5, 3, sparse=True)
        batch = lambda: torch.randint(5, (2,))  # noqa: E731
    else:
        model = nn.Sequential(
            nn.Linear(3, 4, bias=False), nn.Dropout(), nn.Linear(4, 2, bias=False)
        )
        batch = lambda: torch.randn(4, 3)  # noqa: E731
    kind = getattr(optim, name.removeprefix("sparse "))
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2}, "Adam": {"amsgrad": True}}
    optimizer = kind(model.parameters(), lr=0.01, **options.get(kind.__name__, {}))
    return {"model": model, "optimizer": optimizer}, stepper(model, optimizer, batch)


def scheduler_job(name):
    state, step = optimizer_job("SGD")
    optimizer = state["optimizer"]

    def two():
        return [lr_scheduler.ConstantLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [2, 3, 3])]

    arguments = {
        "LambdaLR": lambda: [lambda epoch: 0.9**epoch],
        "MultiplicativeLR": lambda: [lambda epoch: 0.9],
        "StepLR": lambda: [2],
        "MultiStepLR": lambda: [[2, 5, 5]],
        "ExponentialLR": lambda: [0.9],
        "SequentialLR": lambda: [two(), [2]],
        "CosineAnnealingLR": lambda: [5],
        "CosineAnnealingWarmRestarts": lambda: [2, 2],
        "CyclicLR": lambda: [0.01, 0.1, 2],
        "OneCycleLR": lambda: [0.1, 10],
        "ReduceLROnPlateau": lambda: ["min", 0.5, 1],
    }
    if name == "SWALR":
        scheduler = optim.swa_utils.SWALR(optimizer, 0.05)
    elif name == "ChainedScheduler":
        scheduler = lr_scheduler.ChainedScheduler(two())
    else:
        scheduler = getattr(lr_scheduler, name)(optimizer, *arguments.get(name, list)())
    average = optim.swa_utils.AveragedModel(state["model"])

    def scheduled():
        loss = step()
        scheduler.step(*[loss] * (name == "ReduceLROnPlateau"))
        average.update_parameters(state["model"])
        return loss, optimizer.param_groups[0]["lr"]

    return state | {"scheduler": scheduler, "average": average}, scheduled


def quantised_job(name):
    from torch.ao import quantization

    model = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 2))
    model.qconfig = quantization.get_default_qat_qconfig("x86", int(name))
    optimizer = optim.Adam((model := quantization.prepare_qat(model)).parameters())
    return {"model": model, "optimizer": optimizer}, stepper(model, optimizer)


def loader_job(name):
    from torchdata import nodes
    from torchdata.stateful_dataloader import StatefulDataLoader

    data = range(100 * dist.get_rank(), 100 * dist.get_rank() + 40)
    if name.isdigit():
        loader = StatefulDataLoader(data, batch_size=2, shuffle=True, num_workers=int(name))
    else:
        node = nodes.Batcher(nodes.IterableWrapper(data), 2)
        loader = nodes.Loader(nodes.Prefetcher(node, 2) if name == "prefetching" else node)

    def batches():
        yield from loader

    stream = batches()
    return {"loader": loader}, lambda: described(next(stream))


def zero_job(name):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    layers = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.Adam, lr=0.01)
    step = stepper(model, optimizer)

    def consolidated():
        loss = step()
        optimizer.consolidate_state_dict()
        return loss

    if name == "local":
        return {"model": model, "optimizer": optimizer.optim}, step
    return {"model": model, "optimizer": optimizer}, consolidated


def pipeline_job(name):
    """Both stages have the same keys, with other shapes or with the same."""
    rank = dist.get_rank()
    model = nn.Linear(3, 3 + rank * (name == "uneven"))
    optimizer = optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        if rank:
            dist.recv(inputs := torch.empty(4, 3), 0)
            model(inputs.requires_grad_()).square().mean().backward()
            dist.send(inputs.grad, 0)
        else:
            dist.send((outputs := model(torch.randn(4, 3))).detach(), 1)
            dist.recv(gradient := torch.empty(4, 3), 1)
            outputs.backward(gradient)
        optimizer.step()

    return {"model": model, "optimizer": optimizer}, step


def start(me, job, name, seed):
    warnings.simplefilter("ignore")
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed + me.rank)
    state, step = job(name)
    return state | {"random": shmd.RandomState()}, step


def finish(state, step):
    outputs = [(step(), random.random(), np.random.randn()) for _ in range(STOP, END)]
    return outputs, described(state.get("model"))


def never_stopping(me, job, name, number):
    state, step = start(me, job, name, 0)
    for _ in range(STOP):
        step()
    if name == "consolidated" and me.rank:  # only rank 0 has it, and all load it
        del state["optimizer"]
    me.checkpoints.save(number, state)
    me.checkpoints.wait()
    return finish(state, step)


def resumed(me, job, name, number):
    state, step = start(me, job, name, 50)
    assert me.checkpoints.load(state) == number
    if job is loader_job:  # as after torch.load, its first batch draws a seed for the workers
        return [step() for _ in range(STOP, END)]
    return finish(state, step)


@pytest.mark.parametrize(
    ("job", "ranks", "names"),
    [
        (optimizer_job, 1, [*subclasses_in(optim, optim.Optimizer), "sparse SGD"]),
        (scheduler_job, 1, [*subclasses_in(lr_scheduler, lr_scheduler.LRScheduler), "SWALR"]),
        (quantised_job, 1, ["0", "1"]),
        (pipeline_job, 2, ["even", "uneven"]),
        pytest.param(zero_job, 2, ["local", "consolidated"], marks=pytest.mark.integration),
        pytest.param(
            loader_job, 2, ["0", "2", "nodes", "prefetching"], marks=pytest.mark.integration
        ),
    ],
)
def test_a_resumed_job_equals_one_that_never_stopped(daemon, client, folder, job, ranks, names):
    with contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(World([daemon] * ranks, "gloo")) for _ in "ab")
        for world in (first, second):
            world.run(lambda me: setattr(me, "checkpoints", shmd.Checkpoints(folder)))
        for number, name in enumerate(names):
            expected = first.run(never_stopping, job, name, number)
            if job is loader_job:
                expected = [[output[0] for output in outputs] for outputs, _ in expected]
            for source in ("memory", "disk"):
                assert second.run(resumed, job, name, number) == expected, (name, source)
                for segment in client.list("/shmd.checkpoints/"):
                    client.remove(segment.name, missing_ok=True)
