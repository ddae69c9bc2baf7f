"""What the tests of transformers' Trainer and of accelerate share."""

import contextlib
import json
import logging
import os
import signal
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map

from tests.harness import training
from tests.harness.waiting import wait_for


def contents(folder):
    """Each file's values, without the folder's own path, the clock or a temporary name."""

    def read(path):
        if path.name in ("training_args.bin", "README.md") or path.is_dir():
            return None
        if path.suffix in (".pt", ".pth", ".bin", ".pkl"):
            plain = lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf  # noqa: E731
            return tree_map(plain, torch.load(path, weights_only=False))
        if path.name != "trainer_state.json":
            return path.read_bytes()
        state = json.loads(path.read_text().replace(str(folder), ""))
        return state | {"log_history": [row.get("eval_loss") for row in state["log_history"]]}

    return {str(path.relative_to(folder)): read(path) for path in Path(folder).rglob("*")}


def stop_writer(folder):
    """Once it has nothing left to do there. The disk is then as slow as can be."""
    wait_for(lambda: not [name for name in os.listdir(folder) if name.startswith("_shmd")])
    (writer,) = training.writers_of(os.getpid())
    os.kill(writer, signal.SIGSTOP)
    return writer


def die():
    """With the writer, as under Slurm."""
    training.kill(*training.writers_of(os.getpid()))
    os.kill(os.getpid(), signal.SIGKILL)


def expect_death(*started):
    for rank in started:
        with pytest.raises(EOFError):
            rank.result()
        rank.process.join(20)


def spoil(*paths):
    """So that only memory has them, though they look untouched."""
    for path in paths:
        before = path.stat()
        path.write_bytes(bytes(before.st_size))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def join(me):
    """Have accelerate take a `World` for its own."""
    names = {"RANK": me.rank, "LOCAL_RANK": me.rank, "WORLD_SIZE": me.size}
    names |= {"LOCAL_WORLD_SIZE": me.size, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in names.items()})


@contextlib.contextmanager
def warnings_of_shmd():
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    handler.addFilter(lambda record: "the disk is slower" not in record.msg)
    logging.getLogger("shmd").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("shmd").removeHandler(handler)
