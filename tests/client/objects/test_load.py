import contextlib
import functools
import os
import pickle
import pty
import signal
import threading
import time
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import shmd
from shmd_client.link.link import Link
from shmd_client.memory import segments
from shmd_client.objects import progress
from tests.harness.memory import memory_of
from tests.harness.waiting import wait_for

MIB = 1 << 20


def ones():
    return torch.ones(10)


def zeros():
    return torch.zeros(10)


@pytest.fixture(params=["load", "records"])
def method(request):
    return request.param


def test_one_of_eight_builds_and_together_they_hold_one_copy(daemon, rank, tmp_path):
    def load(me):
        def build():
            (tmp_path / str(os.getpid())).touch()
            # Small enough for malloc to keep, and in a cycle.
            model = {"layers": [torch.ones(16_000) for _ in range(1000)]}
            model["self"] = model
            return model

        me.model = me.client.load("model", build)
        return sum(float(layer.numpy().min()) for layer in me.model["layers"])

    ranks = [rank() for _ in range(8)]
    for each in ranks:
        each.run(lambda me: me.client.load(f"warm {os.getpid()}", ones).numpy().min())
    before = sum(memory_of(each.pid)["Anonymous"] for each in ranks)
    assert [each.result() for each in [each.start(load) for each in ranks]] == [1000] * 8
    assert len(list(tmp_path.iterdir())) == 1
    assert sum(memory_of(each.pid)["Anonymous"] for each in ranks) - before < 32 * MIB
    assert 64_000_000 < daemon.used() < 65_000_000
    for each in ranks:
        each.kill()
    daemon.wait_until_empty()


def test_a_model_that_is_there_takes_one_call(client, monkeypatch):
    def build():
        return [torch.ones(3) for _ in range(100)]

    client.load("x", build, keep=30)
    calls = []
    for name in ("_call", "_submit", "_exchange"):
        real = getattr(Link, name)
        monkeypatch.setattr(Link, name, lambda *a, f=real, **k: calls.append(a) or f(*a, **k))
    assert len(client.load("x", build)) == 100
    assert len(calls) == 1


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_waiter_takes_over_from_a_builder_that_ends(daemon, rank, method, ending, tmp_path):
    def call(me, stall):
        def build():
            (tmp_path / "building").touch()
            while stall:
                time.sleep(0.01)
            return [torch.tensor(os.getpid())]

        return getattr(me.client, method)("x", build)[0].item()

    builder = rank().start(call, True)
    wait_for((tmp_path / "building").exists)
    with pytest.raises(shmd.Timeout, match=f"pid {builder.pid}"):
        getattr(daemon.client(), method)("x", list, timeout=0.01)
    waiter = rank().start(call, False)
    daemon.wait_for_waiters(1)
    builder.signal(ending)
    assert waiter.result() == waiter.pid
    daemon.wait_until_empty()


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_build_that_fails_in_any_way_leaves_nothing(start_daemon):
    daemon = start_daemon("--capacity", "4MiB")
    client = daemon.client()
    failures = [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: [ones(), threading.Lock()], shmd.InvalidRequest, r"obj\[1\]"),
        (lambda: [ones(), Unloadable()], shmd.InvalidRequest, "cannot be unpickled"),
        (lambda: torch.ones(2 * MIB), shmd.OutOfMemory, '"/default/x" needs 8.0 MiB'),
        (lambda: client.load("x", ones), shmd.InvalidRequest, "its own"),
    ]
    for build, kind, words in failures:
        with pytest.raises(kind, match=words) as kept:
            client.load("x", build, keep="forever")
        daemon.wait_until_empty()
        assert client.list() == [], kept
    assert client.load("x", ones).sum() == 10


@pytest.mark.parametrize("readonly", [True, False])
def test_writes_are_private_unless_asked_otherwise(daemon, rank, readonly):
    mine = daemon.client().load("x", ones, readonly=readonly)
    mine += 1
    assert rank().run(lambda me: me.client.load("x", ones)[0].item()) == (1 if readonly else 2)


@pytest.mark.parametrize("make", [ones, lambda: np.ones(10)])
def test_each_read_only_load_starts_as_what_was_built(client, make):
    earlier, written = client.load("x", make), client.load("x", make)
    written += 1
    received = pickle.loads(ForkingPickler.dumps(earlier))
    received += 2
    assert [earlier[0], written[0], received[0], client.load("x", make)[0]] == [1, 2, 3, 1]


@pytest.mark.filterwarnings("error")
def test_share_memory_warns_where_writes_stay_private(client):
    build = functools.partial(torch.nn.Linear, 2, 2)
    client.load("x", build, readonly=False).share_memory()
    with pytest.warns(shmd.PrivateMemoryWarning, match="readonly=False"):
        client.load("x", build).share_memory()
    with pytest.warns(shmd.PrivateMemoryWarning, match="readonly=False"):
        client.acquire("y", 1, readonly=True).share_memory_()


def forest():
    from sklearn.ensemble import RandomForestRegressor

    inputs = np.random.default_rng(0).random((2000, 2))
    return RandomForestRegressor(20, random_state=0).fit(inputs, inputs.sum(1))


@pytest.mark.parametrize("make", [forest, lambda: [ones(), *map(str, range(300_000))]])
def test_an_object_that_ends_up_mostly_private_warns_every_caller(client, make):
    held = []
    for _ in range(2):
        with pytest.warns(shmd.PrivateMemoryWarning, match=r"most of .*/x.* is private") as caught:
            held.append(client.load("x", make))
        assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        client.load("mostly shared", lambda: [make(), np.ones(MIB), torch.ones(MIB)])
        client.load("small", lambda: ["text"] * 1000)


def test_versions_are_separate_copies_and_remove_frees_them_all(client):
    first, second = client.load("x", ones, version="a"), client.load("x", zeros, version=2)
    assert (first[0], second[0]) == (1, 0)
    assert client.load("x", zeros, version="2")[0] == 0
    assert sorted(info.version for info in client.list("x")) == ["2", "a"]
    client.remove("x")
    assert client.load("x", zeros, version="a")[0] == 0
    assert first[0] == 1


def test_an_object_with_no_arrays_is_built_once_too(daemon):
    client, built = daemon.client(), []

    def build():
        built.append(1)
        return {"a": 1}

    assert client.load("dict", build) == client.load("dict", build) == {"a": 1}
    assert len(built) == 1
    client.remove("dict")
    daemon.wait_until_empty()
    module = client.load("module", torch.nn.ReLU)
    assert client.list()[0].holders == [os.getpid()]
    del module
    daemon.wait_until_empty()


@pytest.mark.parametrize(
    "options",
    [
        {"build": "model.pt"},
        {"build": torch.nn.ReLU()},
        {"version": None},
        {"version": "a\n"},
        {"keep": -1},
        {"timeout": "soon"},
        {"name": ""},
    ],
)
def test_bad_arguments(client, method, options):
    with pytest.raises(shmd.InvalidRequest):
        getattr(client, method)(**{"name": "x", "build": ones, **options})


def test_a_name_has_one_kind(client):
    held = client.load("x", ones)
    for other in (lambda x: client.records(x, ones), client.attach, client.channel):
        with pytest.raises(shmd.Mismatch, match="exists as object"):
            other("x")
    assert held.all()


def test_another_format_is_refused(client, method):
    held = getattr(client, method)("x", ones)
    (info,) = client.list("x")
    header = segments.redeem(client._link, info.id, "", readonly=False).whole()
    header[8] = 3
    with pytest.raises(shmd.Mismatch, match=r"format 3.*up to 2"):
        getattr(client, method)("x", ones)
    assert held[0] == 1


@pytest.mark.parametrize(
    ("method", "words"), [("load", b'x": building'), ("records", b'x": 2 records')]
)
def test_a_long_build_shows_progress_on_a_terminal_and_only_there(rank, method, words):
    def shown(me, terminal):
        reader, writer = pty.openpty() if terminal else os.pipe()
        os.dup2(writer, 2)
        os.set_blocking(reader, False)
        progress.DELAY_SECONDS = 0
        seen = bytearray()

        def read():
            with contextlib.suppress(BlockingIOError):
                seen.extend(os.read(reader, 4096))
            return seen

        def items():
            yield from (1, 2)
            wait_for(lambda: not terminal or words in read())

        getattr(me.client, method)(
            f"{terminal} x", items if method == "records" else lambda: [*items()]
        )
        wait_for(lambda: not terminal or read().endswith(b"\r\x1b[K"), "the line is erased")
        return bytes(read())

    process = rank(env={"TERM": "xterm"})
    assert words in process.run(shown, True)
    assert process.run(shown, False) == b""


class Repacked:
    """As a quantised layer does, it copies its weights as it is unpickled."""

    def __init__(self):
        self.weight = torch.ones(4)

    def __setstate__(self, state):
        self.weight = state["weight"].clone()


def test_an_object_that_copies_its_arrays_still_holds_its_name(daemon):
    client = daemon.client()
    obj = client.load("x", Repacked)
    assert [info.holders for info in client.list()] == [[os.getpid()]]
    del obj
    daemon.wait_until_empty()
