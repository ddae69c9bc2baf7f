"""Every way to get a model, on small and large inputs. Each time includes reading each page."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

import shmd
from benchmarks import llamas
from benchmarks.measure import Row, faster, in_turns, listed, medians, seconds_of
from benchmarks.tensors import check_equal, read_each_page
from tests.harness.daemon import Daemon
from tests.harness.rank import Rank

ROUNDS = 5
CONVERT = """
import pathlib, sys, safetensors.torch
shards = map(safetensors.torch.load_file, pathlib.Path(sys.argv[1]).glob("*.safetensors"))
kept = [tensor.float() for shard in shards for tensor in shard.values()]
"""

Get = Callable[[], Any]


def rows() -> Iterator[Row]:
    for title in (llamas.SMALL, llamas.LARGE, llamas.EXPERTS):
        with (
            Daemon() as daemon,
            tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
            contextlib.closing(Rank(daemon.address)) as rank,
        ):
            rank.run(save, title, Path(folder))
            for measure in (weights, load, channel):
                yield from rank.run(listed, measure, title, Path(folder))
            yield preload(daemon, title, folder)


def save(me: Any, title: str, folder: Path) -> None:
    llamas.make(title, torch.bfloat16).save_pretrained(folder, max_shard_size="250MB")
    os.sync()


def read(get: Get) -> Get:
    def work() -> None:
        got = get()
        read_each_page(got.values() if isinstance(got, dict) else got.parameters())

    return work


def first(me: Any, *contenders: Get) -> list[float]:
    def turn(get: Get) -> float:
        for segment in me.client.list():
            me.client.remove(segment.name, missing_ok=True)
        return seconds_of(read(get))

    return in_turns(*(functools.partial(turn, get) for get in contenders), rounds=ROUNDS)


def weights(me: Any, title: str, folder: Path) -> Iterator[Row]:
    def plain(dtype: torch.dtype) -> dict[str, torch.Tensor]:
        shards = map(load_file, sorted(folder.glob("*.safetensors")))
        return {name: tensor.to(dtype) for shard in shards for name, tensor in shard.items()}

    for dtype, how, peer in (
        (torch.bfloat16, "as stored", "`load_file`, which maps the file"),
        (torch.float32, "as float32", "`load_file` and `.to(dtype)`"),
    ):
        both = (
            functools.partial(me.client.weights, folder, dtype=dtype),
            functools.partial(plain, dtype),
        )
        ours, theirs = first(me, *both)
        yield faster(f"First `weights` of {title}, {how}", ours, peer, theirs, None)
        check_equal(_held := both[0](), both[1]())
        ours, theirs = medians(*map(read, both), rounds=ROUNDS)
        yield faster(f"`weights` that is there, {title}, {how}", ours, peer, theirs, None)


def load(me: Any, title: str, folder: Path) -> Iterator[Row]:
    def plain() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def shared() -> Any:
        return me.client.load("model", plain)

    ours, theirs = first(me, shared, plain)
    yield faster(f"First `load` of {title}, as float32", ours, "`from_pretrained`", theirs, None)
    check_equal((held := shared()).state_dict(), (model := plain()).state_dict())
    torch.save(model, saved := folder / "whole.pt")
    os.sync()
    mapped = functools.partial(torch.load, saved, mmap=True, weights_only=False)
    ours, theirs = medians(read(shared), read(mapped), rounds=ROUNDS)
    peer = "`torch.load(mmap=True)` of a model that was converted and saved beforehand"
    yield faster(f"`load` that is there, {title}, as float32", ours, peer, theirs, None)
    del held


def channel(me: Any, title: str, folder: Path) -> Iterator[Row]:
    state = {
        k: v.clone() for file in folder.glob("*.safetensors") for k, v in load_file(file).items()
    }
    writer, reader = shmd.Client().channel("swaps"), shmd.Client().channel("swaps")

    def shared() -> Any:
        writer.publish(state)
        return reader.current()[1]

    def plain() -> Any:
        save_file(state, f"{tmpfs}/next")
        os.rename(f"{tmpfs}/next", f"{tmpfs}/current")
        return load_file(f"{tmpfs}/current")

    with tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs:
        check_equal(shared(), plain())
        ours, theirs = medians(read(shared), read(plain), rounds=ROUNDS)
    work, peer = f"`publish` and `current`, {title}", "safetensors on a tmpfs, renamed into place"
    yield faster(work, ours, peer, theirs, None)


def preload(daemon: Daemon, title: str, folder: str) -> Row:
    def shared() -> None:
        done = daemon.run("preload", folder, "--dtype", "float32", "--keep", "0")
        assert done.returncode == 0, done.stderr

    plain = functools.partial(subprocess.check_call, [sys.executable, "-c", CONVERT, folder])
    ours, theirs = medians(shared, plain, rounds=1)
    peer = "a program that calls `load_file` and `.to(dtype)`"
    return faster(f"`shmd preload` of {title}, as float32", ours, peer, theirs, None)
