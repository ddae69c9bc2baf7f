"""Publishing, sharing many tensors and reading records."""

import contextlib
import functools
import gc
import pickle
import random
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch

from benchmarks.measure import Row, faster, medians, within
from benchmarks.peers import tmpfs_folders, vineyard_client
from benchmarks.tensors import check_equal
from shmd_protos.units import format_size
from tests.harness.daemon import Daemon
from tests.harness.memory import memory_of
from tests.harness.rank import Rank

TENSORS = 10_000
RECORDS = 1_000_000


def rows() -> Iterator[Row]:
    with Daemon() as daemon:
        yield from publish(daemon)
        yield from many_tensors(daemon)
        yield from read_records(daemon)


def publish(daemon: Daemon) -> Iterator[Row]:
    weights = torch.rand(64 << 20)
    layers = {f"layer {n}": part.clone() for n, part in enumerate(weights.chunk(256))}
    warm = torch.zeros_like(weights)
    with daemon.client().channel("weights") as channel, vineyard_client() as vineyard:
        channel.publish(weights)  # a channel alternates between two sets of pages
        versions = [vineyard.put(weights.numpy())]

        def put():
            versions.append(vineyard.put(weights.numpy()))
            vineyard.delete(versions.pop(0))

        whole, plain, theirs, split = medians(
            lambda: channel.publish(weights),
            lambda: warm.copy_(weights),
            put,
            lambda: channel.publish(layers),
            rounds=11,
        )
    work = "`publish` 256 MiB, repeated"
    yield within(work, whole, "one `copy_` into warm memory", plain, 1.5)
    yield faster(work, whole, "Vineyard's `put`, on a local socket", theirs, 1)
    yield within(f"{work}, as 256 tensors", split, "one `copy_` into warm memory", plain, 1.5)


def many_tensors(daemon: Daemon) -> Iterator[Row]:
    client = daemon.client()
    tensors = {f"layer {n}": torch.rand(32, 32) for n in range(TENSORS)}

    def through_file(folder: Path) -> dict[str, torch.Tensor]:
        safetensors.torch.save_file(tensors, folder / "tensors")
        return safetensors.torch.load_file(folder / "tensors")

    def load() -> dict[str, torch.Tensor]:
        return client.load("tensors", lambda: tensors, keep=60)

    with tmpfs_folders() as folders:
        for copy in (client.share(tensors), load(), *map(through_file, folders)):
            check_equal(copy, tensors)
        del copy
        writes = [functools.partial(through_file, folder) for folder in folders]
        ours, *theirs = medians(lambda: client.share(tensors), *writes, rounds=5)
        peer = "safetensors on a tmpfs, `save_file` and `load_file`"
        yield faster(f"`share` {TENSORS:,} small tensors", ours, peer, min(theirs), 1.5)
        reads = [functools.partial(safetensors.torch.load_file, f / "tensors") for f in folders]
        ours, checked, *theirs = medians(lambda: client.load("tensors"), load, *reads, rounds=5)
        work = f"Get {TENSORS:,} small tensors, already on the node"
        peer = "safetensors on a tmpfs, `load_file`"
        yield faster(f"{work}, with no `build`", ours, peer, min(theirs), 2)
        yield faster(f"{work}, with a `build` that captures them", checked, peer, min(theirs), 2)
    client.remove("tensors")


def sample(number: int) -> dict:
    return {"id": number, "path": f"train/{number:08}.jpg", "label": number % 1000, "box": [1, 2]}


def read_records(daemon: Daemon) -> Iterator[Row]:
    def items():
        return map(sample, range(RECORDS))

    def scan(me):
        me.records = me.client.records("samples", items)
        before = memory_of()["Anonymous"]
        for number in range(RECORDS):
            me.records[number * 7919 % RECORDS]
        return memory_of()["Anonymous"] - before

    client = daemon.client()
    records = client.records("samples", items)
    with contextlib.closing(Rank(daemon.address)) as worker:
        grown = worker.run(scan)
    work, met = f"A worker reads {RECORDS:,} records", grown < 10 << 20
    yield Row(work, format_size(grown), "", f"grows by {format_size(grown)}", "< 10 MiB", met)

    pickles = [pickle.dumps(item) for item in items()]
    chosen = [random.Random(n).choices(range(RECORDS), k=20_000) for n in range(32)]

    def ours():
        for number in chosen.pop():
            records[number]

    def theirs():
        for number in chosen.pop():
            pickle.loads(pickles[number])

    hot = pickles[12345]

    def theirs_hot():
        for _ in range(20_000):
            pickle.loads(hot)

    gc.collect()
    mine, plain, best = (time / 20_000 for time in medians(ours, theirs, theirs_hot, rounds=15))
    yield within("Read a random record", mine, "`pickle.loads` of that item", plain, 2)
    yield within("Read a random record", mine, "`pickle.loads` of one cached item", best, 2)
