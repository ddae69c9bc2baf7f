"""The pause of transformers' Trainer to save distilgpt2 with AdamW, beside the stock Trainer's."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import huggingface_hub
import torch
import transformers

from benchmarks.measure import Row, faster, in_turns, seconds_of
from benchmarks.suites.models import MODEL
from shmd.integrations.transformers import Trainer
from shmd_client.checkpoints import folders
from tests.harness.daemon import Daemon
from tests.harness.rank import Rank

ROUNDS = 5


def rows() -> Iterator[Row]:
    huggingface_hub.utils.disable_progress_bars()
    files = ["config.json", "generation_config.json", "model.safetensors"]
    source = huggingface_hub.snapshot_download(MODEL, allow_patterns=files)
    # Not in /tmp, which is often memory.
    with (
        Daemon() as daemon,
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        contextlib.closing(Rank(daemon.address)) as rank,
    ):
        first, later = rank.start(measure, source, folder, ROUNDS).result(900)
    work, peer = "The Trainer's pause for distilgpt2 with AdamW", "The stock `Trainer`"
    yield faster(work, later[0], peer, later[1], 5)
    yield faster(f"{work}, at a job's first save", first[0], peer, first[1], None)


def measure(me: Any, source: str, folder: str, rounds: int) -> list[list[float]]:
    """Both have one model and optimizer. Each save starts with the disk idle."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.GPT2LMHeadModel.from_pretrained(source)
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}]
    options = {"max_steps": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    ours, theirs = (
        kind(model, transformers.TrainingArguments(path, **options), train_dataset=data)
        for kind, path in ((Trainer, f"{folder}/ours"), (transformers.Trainer, f"{folder}/theirs"))
    )
    theirs.remove_callback(transformers.PrinterCallback)
    theirs.train()
    ours.optimizer, ours.lr_scheduler = theirs.optimizer, theirs.lr_scheduler
    ours.state = theirs.state
    ours._expect_saves()  # as after its first step, long before its first save
    folders.shared().wait()

    def pause_of(trainer: Any) -> float:
        trainer.state.global_step += 1
        seconds = seconds_of(lambda: trainer._save_checkpoint(model, None))
        saved = f"{trainer.args.output_dir}/checkpoint-{trainer.state.global_step}"
        assert os.path.getsize(f"{saved}/optimizer.pt") > 8 * model.num_parameters()
        shutil.rmtree(saved)
        os.sync()
        return seconds

    contenders = lambda: pause_of(ours), lambda: pause_of(theirs)
    return [in_turns(*contenders, rounds=count, warm_up=0) for count in (1, rounds)]
