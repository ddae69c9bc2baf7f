"""Publishing, loading models and reading records."""

import contextlib
import gc
import pickle
import random
from collections.abc import Iterator

import torch

from benchmarks.measure import Row, faster, medians, within
from benchmarks.peers import vineyard_client
from shmd_protos.units import format_size
from tests.harness.daemon import Daemon
from tests.harness.memory import memory_of
from tests.harness.rank import Rank

MODEL = "distilbert/distilgpt2"
HOLDERS = 4
RECORDS = 1_000_000


def rows() -> Iterator[Row]:
    with Daemon() as daemon:
        yield from publish(daemon)
        yield from load(daemon)
        yield from hold(daemon)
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
    work = "publish 256 MiB, repeated"
    yield within(work, whole, "copy_ into warm memory", plain, 1.5)
    yield faster(work, whole, "Vineyard put", theirs, 1)
    yield within(f"{work}, as 256 tensors", split, "copy_ into warm memory", plain, 1.5)


def model_builder():
    """From a folder, so that the peer's time has no network in it."""
    import huggingface_hub
    import transformers

    huggingface_hub.utils.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    files = ["config.json", "generation_config.json", "model.safetensors"]
    folder = huggingface_hub.snapshot_download(MODEL, allow_patterns=files)
    kind = transformers.GPT2LMHeadModel
    return lambda: kind.from_pretrained(folder)


def load(daemon: Daemon) -> Iterator[Row]:
    client, build = daemon.client(), model_builder()
    client.load("model", build, keep=60)
    ours, theirs = medians(lambda: client.load("model", build), build, rounds=15)
    client.remove("model")
    yield faster("load distilgpt2, already there", ours, "from_pretrained", theirs, 10)


def hold(daemon: Daemon) -> Iterator[Row]:
    def start(me):
        me.build = model_builder()

    def use(me):
        me.model = me.client.load("model", me.build)
        for parameter in me.model.parameters():
            parameter.detach().numpy().max()  # reads every page
        return sum(parameter.nbytes for parameter in me.model.parameters())

    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(contextlib.closing(Rank(daemon.address))) for _ in range(HOLDERS)
        ]
        for rank in [rank.start(start) for rank in ranks]:
            rank.result()
        before = sum(memory_of(rank.pid)["Pss"] for rank in ranks)
        size = max(rank.result() for rank in [rank.start(use) for rank in ranks])
        grown = sum(memory_of(rank.pid)["Pss"] for rank in ranks) - before
    work, copies = f"{HOLDERS} processes hold distilgpt2, by PSS", grown / size
    peer = f"one copy {format_size(size)}"
    yield Row(work, format_size(grown), peer, f"{copies:.3f} copies", "< 1.1", copies < 1.1)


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
    yield within("Read a random record", mine, "pickle.loads of that item", plain, 2)
    yield within("Read a random record", mine, "pickle.loads of one cached item", best, 2)
