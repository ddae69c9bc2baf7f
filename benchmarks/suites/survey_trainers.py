"""Saving and resuming in each framework, on a small and a large model, beside its stock code."""

import contextlib
import itertools
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from typing import Any

import accelerate
import lightning
import torch
import transformers

from benchmarks import llamas
from benchmarks.measure import Row, faster, in_turns, seconds_of
from shmd.integrations.accelerate import Accelerator
from shmd.integrations.lightning import CheckpointIO
from shmd.integrations.transformers import Trainer
from shmd_client.checkpoints import folders
from tests.harness.daemon import Daemon
from tests.harness.rank import Rank

WARM_UP, ROUNDS = 3, 3


def rows() -> Iterator[Row]:
    frameworks = {
        "`Trainer`": in_trainer,
        "`Accelerator`": in_accelerate,
        "Lightning": in_lightning,
    }
    for (name, run), title in itertools.product(frameworks.items(), (llamas.SMALL, llamas.MEDIUM)):
        with Daemon() as daemon, contextlib.closing(Rank(daemon.address)) as rank:
            ours, theirs = (rank.run(measure, run, title, mine) for mine in (True, False))
        works = f"{name}: pause to save {title}", f"{name}: read back {title}"
        for work, mine, other in zip(works, ours, theirs, strict=True):
            yield faster(work, mine, "the stock code", other, None)


def measure(me: Any, run: Any, title: str, ours: bool) -> list[float]:
    """`run` gives a way to save to a path, and one to load it. Each starts with the disk idle."""
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        steps = itertools.count(1)
        save, load = run(title, folder, ours)

        def pause() -> float:
            seconds = save(next(steps))
            for _ in os.walk(folder):  # which waits for the writer
                os.sync()
            return seconds

        pauses = in_turns(pause, rounds=ROUNDS, warm_up=WARM_UP)
        return pauses + in_turns(lambda: load(WARM_UP + ROUNDS), rounds=ROUNDS, warm_up=WARM_UP)


def in_trainer(title: str, folder: str, ours: bool) -> Any:
    model, optimizer = llamas.with_optimizer(title)
    args = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True)
    trainer = (Trainer if ours else transformers.Trainer)(model, args, optimizers=(optimizer, None))
    trainer.create_scheduler(100)
    trainer.state.stateful_callbacks = {"TrainerControl": {}}

    def save(step: int) -> float:
        trainer.state.global_step = step
        return seconds_of(lambda: trainer._save_checkpoint(model, None))

    def load(step: int) -> float:
        began, path = time.perf_counter(), f"{folder}/checkpoint-{step}"
        with folders.shared().loading(folder, 0, 1) if ours else contextlib.nullcontext():
            trainer._load_from_checkpoint(path)
            trainer._load_optimizer_and_scheduler(path)
        return time.perf_counter() - began

    return save, load


def in_accelerate(title: str, folder: str, ours: bool) -> Any:
    accelerator = (Accelerator if ours else accelerate.Accelerator)(cpu=True)
    accelerator.prepare(*llamas.with_optimizer(title))
    return (
        lambda step: seconds_of(lambda: accelerator.save_state(f"{folder}/{step}")),
        lambda step: seconds_of(lambda: accelerator.load_state(f"{folder}/{step}")),
    )


def in_lightning(title: str, folder: str, ours: bool) -> Any:
    """Through the plug-in's own calls, which are all that differs from the stock Trainer."""
    logging.getLogger("lightning").setLevel(logging.ERROR)
    plugin = CheckpointIO() if ours else lightning.pytorch.plugins.TorchCheckpointIO()
    model, optimizer = llamas.with_optimizer(title)
    state = {"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}

    def load(step: int) -> None:
        loaded = plugin.load_checkpoint(f"{folder}/{step}.ckpt")
        assert torch.equal(loaded["state_dict"]["lm_head.weight"][0], model.lm_head.weight[0])

    return (
        lambda step: seconds_of(lambda: plugin.save_checkpoint(state, f"{folder}/{step}.ckpt")),
        lambda step: seconds_of(lambda: load(step)),
    )
