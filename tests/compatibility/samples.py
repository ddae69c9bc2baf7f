"""One of everything that outlives a release: how each is made, and what it must still hold.

Every later release runs these checks on what this one made. Add samples; never change one.
Earlier releases import this module too, so of shmd it imports only the public package.
"""

import concurrent.futures
import contextlib
import fcntl
import os
import pickle
import shutil
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import shmd

GPU = "GPU-00000000-0000-0000-0000-000000000000"
CONFIG = f"""\
version = 1
socket_dir = "/srv/shmd"
metrics = "127.0.0.1:9900"
log_level = "debug"
publishers = ["54321"]

[pools.cpu]
capacity = "64MiB"
quota = "100%"
max_keep = "forever"

[pools.gpu]
capacity = "90%"
quota = "8 GB"
max_keep = "1h 30m"

[pools.{GPU}]
capacity = "16g"

[limits]
segments = 1001
clients = 1002
connections = 1003
waiters = 1004
tickets = 1005

[users.54321]
quota = "1MiB"
gpu_quota = "10%"
"""
KEPT = {"keep": "forever"}


def grid():
    return torch.arange(24.0).reshape(4, 6)


def arrays():
    """One for each function that a stored pickle can name."""
    whole, tagged = grid(), grid()
    tagged.tag = "kept"
    return {
        "whole": whole,
        "row": whole[1],
        "tagged": tagged,
        "negated": torch.tensor([1 + 2j]).conj().imag,
        "half": grid().bfloat16().t(),
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(grid()),
        "sparse": grid().to_sparse(),
        "quantised": torch.quantize_per_tensor(grid(), 0.5, 3, torch.quint8),
        "array": np.arange(12).reshape(3, 4).T,
        "masked": np.ma.masked_array([1, 2, 3], [False, True, False]),
        "subclass": np.arange(3).view(np.recarray),
        "buffer": pickle.PickleBuffer(bytearray(b"out of band")),
        "plain": ["text", 1, None],
    }


def assert_same(found, expected):
    if isinstance(expected, pickle.PickleBuffer):
        assert bytes(found) == bytes(expected)
        return
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
        assert (found.requires_grad, vars(found)) == (expected.requires_grad, vars(expected))
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())
    else:
        assert found == expected


def assert_whole(found):
    assert found.keys() == arrays().keys()
    for key, expected in arrays().items():
        assert_same(found[key], expected)
    assert found["row"].data_ptr() == found["whole"][1].data_ptr()


def giving(value):
    """A build with no code, so that its note names no file."""
    return [value].pop


class Tensor:
    def make(client, name):
        client.acquire(name, (4, 6), init=lambda tensor: tensor.copy_(grid()), **KEPT)

    def check(client, name):
        assert_same(client.attach(name, timeout=0), grid())
        assert_same(client.acquire(name, (4, 6)), grid())


class Object:
    def make(client, name):
        client.load(name, giving(arrays()), version=3, **KEPT)

    def check(client, name):
        assert_whole(client.load(name))
        assert_whole(client.load(name, giving(None), version=3, check=False))


class Records:
    def make(client, name):
        client.records(name, giving([*arrays().values(), arrays()]), **KEPT)

    def check(client, name):
        *items, aliased = client.records(name)
        for found, expected in zip(items, arrays().values(), strict=True):
            assert_same(found, expected)
        assert_whole(aliased)


class Channel:
    def make(client, name):
        channel = client.channel(name, history=2, **KEPT)
        channel.publish("dropped")
        channel.publish("older", version=5)
        channel.publish(arrays())

    def check(client, name):
        channel = client.channel(name)
        assert (channel.versions(), channel.get(5)) == ([5, 6], "older")
        assert_whole(channel.latest(timeout=0)[1])
        assert channel.publish(None) == 7


class Cache:
    def items():
        """Every kind of key and of value, and enough of them for an index of several levels."""
        keys = [-1, 2**64, "text", "\udcff", b"bytes", (), (1, "1", b"1")]
        values = [b"raw", "pickled", grid().t(), np.arange(6).reshape(2, 3).T, bytes(50_000)]
        values += [bytearray(600), torch.nn.Parameter(grid())]
        return [*zip(keys, values, strict=True), *((n, n) for n in range(300))]

    def make(client, name):
        dataset = shmd.CachedDataset(range(300), name, "3MiB", version=2, client=client, **KEPT)
        for key, value in [*Cache.items(), ("aliased", arrays())]:
            dataset.cache.get(key, giving(value))

    def check(client, name):
        cache = client.cache(name, "3MiB", version=2)
        assert (cache.stats().misses, len(cache), client.list(name)[0].nbytes) == (
            308,
            308,
            2 << 20,
        )
        for key, expected in Cache.items():
            assert_same(cache.get(key, None), expected)
        assert_whole(cache.get("aliased", None))
        cache.get("next", giving(bytes(2 << 20)))
        assert (cache.get("next", None), len(cache)) == (bytes(2 << 20), 309)
        with pytest.raises(shmd.Mismatch, match="dataset of 300"):
            shmd.CachedDataset(range(3), name, "3MiB", version=2, client=client, check=False)


class Checkpoints:
    """Step 1 is only on disk, 2 there and in memory, 3 still to be written, and 4 never to be."""

    def state(step):
        model = torch.nn.Linear(6, 4)
        model.load_state_dict({"weight": grid() * step, "bias": torch.full((4,), step)})
        return {"model": model, "half": (grid() * step).bfloat16().t(), "seen": {7: [step]}}

    def assert_is(state, step):
        expected = Checkpoints.state(step)
        assert torch.equal(state["model"].weight, expected["model"].weight)
        assert torch.equal(state["half"], expected["half"])
        assert state["seen"] == expected["seen"]

    def make(client, name):
        with tempfile.TemporaryDirectory(prefix="shmd-sample-", dir="/tmp") as folder:
            checkpoints = shmd.Checkpoints(folder, history=3, client=client, **KEPT)
            for step in (1, 2):
                checkpoints.save(step, Checkpoints.state(step))
            checkpoints.wait()
            checkpoints = shmd.Checkpoints(folder, history=3, client=client, **KEPT)
            with mock.patch("sys.executable", shutil.which("true")):  # a writer that does nothing
                checkpoints.save(3, Checkpoints.state(3))
                checkpoints.save(4, Checkpoints.state(4), persist=False)
            paths = sorted(Path(checkpoints.folder).rglob("*"))
            files = {str(path): path.read_bytes() if path.is_file() else None for path in paths}
            client.load(name, giving((checkpoints.folder, files)), **KEPT)

    def check(client, name):
        import torch.distributed.checkpoint as dcp

        folder, files = client.load(name)
        with contextlib.ExitStack() as stack:
            # Its path identifies a run, so test runs on one machine have to take turns at it.
            stack.callback(os.close, turn := os.open(os.path.dirname(folder), os.O_RDONLY))
            fcntl.flock(turn, fcntl.LOCK_EX)
            shutil.rmtree(folder, ignore_errors=True)
            os.mkdir(folder, 0o700)
            stack.callback(shutil.rmtree, folder)
            for path, content in files.items():
                os.mkdir(path) if content is None else Path(path).write_bytes(content)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "torch.distributed is")

            checkpoints = shmd.Checkpoints(folder, client=client)
            assert checkpoints.steps() == [1, 2, 3, 4]
            state = Checkpoints.state(0) | {"seen": {}}
            assert checkpoints.load(state) == 4
            Checkpoints.assert_is(state, 4)
            checkpoints.wait()
            for step in (1, 2, 3):
                reader = {"storage_reader": checkpoints.reader(step)}
                for source in (reader, {"checkpoint_id": f"{folder}/step-{step}"}):
                    dcp.load(flat := {"half": torch.empty(6, 4)}, **source)
                    assert torch.equal(flat["half"], grid().t() * step)
            for step in (5, 6):
                checkpoints.save(step, Checkpoints.state(step), persist=False)
            assert checkpoints.steps() == [1, 2, 3, 5, 6]


class Counter:
    def make(client, name):
        client.counter(name, **KEPT).add(-(2**40))

    def check(client, name):
        assert client.counter(name).add() == 1 - 2**40


class Event:
    def make(client, name):
        client.event(name, **KEPT).set()

    def check(client, name):
        event = client.event(name)
        assert event.wait(0)
        event.clear()
        assert not event.wait(0)


class Lock:
    def make(client, name):
        client.lock(name, **KEPT).acquire()

    def check(client, name):
        lock = client.lock(name)
        with pytest.raises(shmd.PeerDied, match=f"pid {lock.mapping.segment.creator_pid} "):
            lock.acquire(5)
        assert lock.acquire(5, recover=True)
        lock.release()


class Barrier:
    def make(client, name):
        Barrier.meet(client.barrier(name, 2, **KEPT))

    def check(client, name):
        barrier = client.barrier(name, 2)
        assert barrier.mapping.segment.creator_pid != os.getpid(), "it was replaced"
        Barrier.meet(barrier)

    def meet(barrier):
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            assert sorted(threads.map(barrier.wait, [5, 5])) == [0, 1]


class Queue:
    def items():
        """In the first ring, in a chained one, and in a segment of its own."""
        return ["text", grid().t(), torch.nn.Parameter(grid()), bytes(100_000), bytes(5 << 20)]

    def make(client, name):
        queue, shared = client.queue(name, 8, **KEPT), client.share([grid(), np.arange(3)])
        for item in ["taken", *Queue.items(), *shared, client.counter(f"{name}/counter")]:
            queue.put(item)
            if isinstance(item, str) and item == "taken":
                queue.get()

    def check(client, name):
        queue = client.queue(name, 8)
        assert queue.full()
        for expected in [*Queue.items(), grid(), np.arange(3)]:
            assert_same(queue.get_nowait(), expected)
        assert queue.get_nowait().add() == 1
        queue.put("next")
        assert (queue.get_nowait(), queue.empty()) == ("next", True)


SAMPLES = {
    kind.__name__.lower(): kind
    for kind in (
        *(Tensor, Object, Records, Channel, Cache, Checkpoints),
        *(Counter, Event, Lock, Barrier, Queue),
    )
}
