import builtins
import math
import pickle
import signal
from unittest import mock

import numpy as np
import pytest
import torch

import shmd
from shmd_client.process.greenlets import Poll
from tests.harness.clock import driven


@pytest.fixture
def bystander(client):
    tensor = client.acquire("bystander", 3, init=lambda t: t.fill_(1))
    yield tensor
    assert [info.name for info in client.list(f"/{client.namespace}/")] == [
        f"/{client.namespace}/bystander"
    ]
    assert client.attach("bystander", timeout=0).tolist() == [1, 1, 1]


BAD = {
    "name": ["", "/", "a\nb", "a\0", "\x1b[31m", "\ud800", "é" * 513, b"x", None, 3],
    "shape": [
        -1,
        (2, -1),
        2.0,
        (2, None),
        "23",
        None,
        True,
        {2, 3},
        [[2]],
        (1,) * 65,
        range(10**30),
    ],
    "dtype": ["float33", "nn", torch.qint8, torch.uint4, np.dtype(">f4"), np.str_, object, None, 4],
    "device": ["gpu", "cuda:x", -1, 1.5],
    "keep": [-1, math.nan, "always", "10", True],
    "timeout": [-1, math.nan, "1"],
    "init": [0, "zeros"],
}


@pytest.mark.parametrize(
    ("argument", "value"),
    [pytest.param(k, v, id=f"{k}-{i}") for k, values in BAD.items() for i, v in enumerate(values)],
)
def test_a_bad_argument_is_named_in_the_error(client, bystander, argument, value):
    with pytest.raises(shmd.InvalidRequest, match=argument):
        client.acquire(**{"name": "x", "shape": 2, argument: value})


@pytest.mark.parametrize("shape", [(2**32, 2**32), 2**61, 10**40, (0, 2**62, 2**62)])
def test_a_size_that_overflows(client, bystander, shape):
    with pytest.raises(shmd.InvalidRequest, match="overflows"):
        client.acquire("x", shape)


def test_the_longest_name_works(client):
    name = "é" * 512
    tensor = client.acquire(name, 1)
    assert client.attach(name).data_ptr() == tensor.data_ptr()
    with pytest.raises(shmd.Mismatch, match="remove"):
        client.acquire(name, 2)


@pytest.mark.parametrize(("shape", "dtype"), [(4, "float32"), ((3, 1), "float32"), (3, "int32")])
def test_a_mismatch_gives_both_and_the_creator(client, bystander, shape, dtype):
    with pytest.raises(shmd.Mismatch) as raised:
        client.acquire("bystander", shape, dtype)
    creator = client.list("bystander")[0].creator
    asked = f"{torch.empty(shape).numpy().shape} and dtype {dtype}"
    for part in ("(3,) and dtype float32", asked, f"pid {creator}", "remove"):
        assert part in str(raised.value)


def test_more_than_the_pool_has(client, bystander):
    with pytest.raises(shmd.OutOfMemory, match=r'needs 4.0 PiB, and pool "cpu" has .* free'):
        client.acquire("x", 2**50)


def test_a_name_that_never_comes(client, bystander):
    with pytest.raises(shmd.NotFound, match="does not exist"):
        client.attach("x", timeout=0)
    with pytest.raises(shmd.Timeout, match="does not exist"):
        shmd.Client(client.address, timeout=0.05).attach("x")
    client.acquire("x", 1)
    with pytest.raises(shmd.Timeout, match=r"freed .* ago, when its last holder let go; pass keep"):
        client.attach("x", timeout=0.01)


def test_a_device_that_has_no_pool(client, bystander):
    with pytest.raises(shmd.DeviceUnavailable):
        client.acquire("x", 1, device="meta")
    with pytest.raises(shmd.InvalidRequest, match="readonly"):
        client.acquire("x", 1, pin=True, readonly=True)


@pytest.mark.parametrize("address", ["", "localhost:9847", "http://localhost/x", "a\0b", 3])
def test_what_is_no_address(address):
    with pytest.raises(shmd.InvalidRequest, match="socket folder"):
        shmd.Client(address)


@pytest.mark.parametrize("namespace", ["", "/job", "a\n", "x" * 256, 3])
def test_what_is_no_namespace(namespace):
    with pytest.raises(shmd.InvalidRequest, match="namespace"):
        shmd.Client(namespace=namespace)


@pytest.mark.parametrize("leaf", ["absent", "file", "x" * 200])
def test_an_address_where_nothing_listens(tmp_path, leaf):
    (tmp_path / "file").touch()
    advice = f"shmd serve --socket-dir {tmp_path / leaf}"
    with driven(speed=20), pytest.raises(shmd.DaemonUnavailable, match=advice):
        shmd.Client(tmp_path / leaf).acquire("x", 1)


def test_a_stopped_daemon_is_reported_within_ten_seconds_and_used_again_afterwards(daemon, rank):
    def attempt(me, call):
        def poll_at_once(poller, milliseconds, poll=Poll.poll):
            return poll(poller, 0) or clock.jump(milliseconds / 1000)

        with driven() as clock, mock.patch.object(Poll, "poll", poll_at_once):
            began = clock.now()
            try:
                call(me.client)
            except shmd.DaemonUnavailable as error:
                return clock.now() - began, str(error)

    calls = [lambda c: c.acquire("y", 1), lambda c: c.attach("z"), lambda c: c.list()]
    ranks = [rank().hold("x", 1) for _ in calls] + [rank()]
    for holder in ranks[:-1]:
        holder.run(lambda me: me.client.pools())
    daemon.signal_server(signal.SIGSTOP)
    try:
        started = [r.start(attempt, c) for r, c in zip(ranks, [*calls, calls[0]], strict=True)]
        outcomes = [r.result() for r in started]
    finally:
        daemon.signal_server(signal.SIGCONT)
    assert all(seconds < 10 and daemon.address in message for seconds, message in outcomes)
    assert ranks[0].run(lambda me: me.client.acquire("y", 1).item()) == 0


@pytest.mark.parametrize(
    ("name", "builtin"),
    {
        "InvalidRequest": "ValueError",
        "Mismatch": "ValueError",
        "NotFound": "LookupError",
        "Timeout": "TimeoutError",
        "OutOfMemory": "MemoryError",
        "PeerDied": "RuntimeError",
        "PermissionDenied": "PermissionError",
        "DeviceUnavailable": "RuntimeError",
        "DaemonUnavailable": "ConnectionError",
    }.items(),
)
def test_errors_derive_from_a_builtin_and_pickle(name, builtin):
    error = pickle.loads(pickle.dumps(getattr(shmd, name)("why")))
    assert (type(error).__name__, str(error)) == (name, "why")
    assert isinstance(error, shmd.ShmdError)
    assert isinstance(error, getattr(builtins, builtin))
