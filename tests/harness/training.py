"""A small training job, and its checkpoints' writers."""

import contextlib
import os
import signal
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from tests.harness.waiting import is_running, wait_for

# In torch 2.6, FSDP calls methods that only a GPU's stream has, and gloo takes AVG for SUM.
FSDP_RUNS_ON_GLOO = hasattr(torch.cpu.Stream, "record_event")


def let_fsdp_run_on_the_cpu():
    if not FSDP_RUNS_ON_GLOO:
        torch.cpu.Stream.record_event = lambda stream: torch.cpu.Event()
        torch.cpu.Stream.wait_event = lambda stream, event: None


def make(seed=0, wrap=lambda model: model):
    """A state of a model, its optimizer and their scheduler, none of which has taken a step."""
    torch.manual_seed(seed)
    layers = torch.nn.Linear(6, 7), torch.nn.ReLU(), torch.nn.Linear(7, 1)
    model = wrap(torch.nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, *steps):
    for step in steps:
        inputs = torch.randn(4, 6, generator=torch.Generator().manual_seed(step))
        state["optimizer"].zero_grad()
        state["model"](inputs).square().mean().backward()
        state["optimizer"].step()
        state["scheduler"].step()
    return state


def weights(state):
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in state["model"].parameters())
    return [parameter.tolist() for parameter in whole]


def writers_of(pid):
    """The writer processes that this one has started."""
    found = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for child in children.read_text().split():
                if b"checkpoints.writer_main" in Path(f"/proc/{child}/cmdline").read_bytes():
                    found.append(int(child))
    return found


def kill(*pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, pids)))
