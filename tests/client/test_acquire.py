import functools
import math
import os
import pickle
import signal
import time

import numpy as np
import pytest
import torch

import shmd
from shmd_client.memory import segments
from tests.harness.clock import driven
from tests.harness.waiting import wait_for


def test_ranks_see_each_others_writes(daemon, rank):
    mine = daemon.client().acquire("x", (2, 5))
    assert type(mine) is torch.Tensor
    assert mine.eq(0).all()
    other = rank().hold("x", (2, 5))
    other.run(lambda me: me.tensor[1].add_(3).sum().item())
    assert mine.tolist() == [[0] * 5, [3] * 5]
    del mine
    assert other.run(lambda me: me.tensor.sum().item()) == 15
    other.exit()
    daemon.wait_until_empty()


def test_of_sixteen_racers_one_runs_init_and_all_see_its_result(daemon, rank, tmp_path):
    def race(me):
        def init(tensor):
            (tmp_path / str(os.getpid())).touch()
            wait_for(lambda: me.client._link.status().waiters == 15)
            tensor.fill_(os.getpid())

        me.tensor = me.client.acquire("x", 1000, torch.int64, init=init)
        return set(me.tensor.tolist())

    ranks = [rank() for _ in range(16)]
    results = [r.result() for r in [r.start(race) for r in ranks]]
    (creator,) = tmp_path.iterdir()
    assert results == [{int(creator.name)}] * 16


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (3, (3,)),
        ((), ()),
        ([0], (0,)),
        ((2, 0, 3), (2, 0, 3)),
        (torch.Size([2, 3]), (2, 3)),
        (np.array([2, 3]), (2, 3)),
        (np.int64(4), (4,)),
        (range(1, 3), (1, 2)),
    ],
)
def test_shapes(client, shape, expected):
    tensor = client.acquire("x", shape)
    assert tensor.shape == client.attach("x").shape == expected
    assert tensor.is_contiguous()
    assert [info.shape for info in client.list("x")] == [expected]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        *((d, d) for d in (torch.bool, torch.uint16, torch.complex128, torch.float8_e4m3fn)),
        ("bfloat16", torch.bfloat16),
        ("torch.long", torch.int64),
        (np.float16, torch.float16),
        (np.dtype("int8"), torch.int8),
    ],
)
def test_dtypes(client, dtype, expected):
    tensor = client.acquire("x", 7, dtype)
    assert tensor.dtype == client.attach("x").dtype == expected
    assert client.list("x")[0].nbytes == 7 * expected.itemsize


def test_a_process_maps_a_segment_once(client):
    first = client.acquire("x", 4)
    assert client.acquire("x", 4).data_ptr() == client.attach("x").data_ptr() == first.data_ptr()


def test_a_name_let_go_of_is_new_at_once(client):
    for _ in range(200):
        tensor = client.acquire("x", 4)
        assert tensor.sum() == 0
        tensor += 1
        del tensor


@pytest.mark.parametrize(
    "derive", [lambda t: t[1:], lambda t: t.numpy(), lambda t: t * torch.ones(4).requires_grad_()]
)
def test_whatever_keeps_the_storage_keeps_the_segment(client, derive):
    derived = derive(client.acquire("x", 4, init=lambda t: t.fill_(2)))
    assert client.attach("x", timeout=0).sum() == 8
    del derived
    assert client.list("x") == []


def test_attach_waits_for_the_name_and_gets_it_from_a_creator_that_leaves_at_once(daemon, rank):
    waiter = rank().start(lambda me: me.client.attach("x").tolist())
    daemon.wait_for_waiters(1)
    waiter.signal(signal.SIGSTOP)
    daemon.client().acquire("x", 2, init=lambda t: t.fill_(7))
    waiter.signal(signal.SIGCONT)
    assert waiter.result() == [7, 7]
    daemon.wait_until_empty()


def test_an_init_that_raises_frees_the_name(client):
    def init(tensor):
        tensor.fill_(1)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        client.acquire("x", 3, init=init)
    assert client.acquire("x", 3, timeout=0).sum() == 0


def test_an_init_that_asks_for_its_own_name_is_told_so(client):
    with pytest.raises(shmd.InvalidRequest, match="its own init"):
        client.acquire("x", 3, init=lambda _: client.attach("x"))


def test_only_a_timeout_in_the_call_ends_a_wait_for_a_live_init(daemon, rank, tmp_path):
    go = tmp_path / "go"
    init = lambda t: (wait_for(go.exists), t.fill_(1))  # noqa: E731
    creator = rank().start(lambda me: setattr(me, "t", me.client.acquire("x", 1, init=init)))
    client = daemon.client()
    wait_for(client.list)
    with pytest.raises(shmd.Timeout, match=f"being filled by pid {creator.pid}"):
        client.acquire("x", 1, timeout=0.05)
    with pytest.raises(shmd.NotFound, match="being filled"):
        client.attach("x", timeout=0)

    def wait(me):
        lines = []
        segments.log.warning = lambda text, *args: (lines.append(text % args), go.touch())
        with driven() as clock:
            # Each time that the waiting call looks at the daemon, a minute has passed.
            me.client._link.acquire = functools.partial(late, clock, me.client._link.acquire)
            return shmd.Client(timeout=0.01).attach("x").item(), lines[0]

    def late(clock, acquire, *args, remind, **options):
        return acquire(*args, remind=lambda: (clock.jump(60), remind()), **options)

    value, line = rank().run(wait)
    assert value == 1
    assert f"pid {creator.pid} to fill it" in line


def test_a_readers_writes_stay_its_own(daemon, rank):
    tensor = daemon.client().acquire("x", 2048)

    def scribble(me):
        me.tensor = me.client.attach("x", readonly=True)
        me.tensor[0] = 9

    reader = rank()
    reader.run(scribble)
    tensor[-1] = 4
    assert tensor[0] == 0
    assert reader.run(lambda me: me.tensor[[0, -1]].tolist()) == [9, 4]


def test_a_readonly_creator_fills_the_shared_pages(client):
    reader = client.acquire("x", 2, init=lambda t: t.fill_(3), readonly=True)
    reader += 1
    assert client.attach("x").tolist() == [3, 3]


def test_keep_outlives_the_holder_and_the_longest_wins(client):
    client.acquire("x", 1, init=lambda t: t.fill_(5), keep=0.01 + 100)
    client.acquire("x", 1, keep=1)
    (info,) = client.list("x")
    assert (info.state, info.holders) == ("kept", [])
    assert 50 < info.expires <= 100.01
    assert client.acquire("x", 1, keep="forever").item() == 5
    assert client.list("x")[0].expires == math.inf
    client.remove("x")
    assert client.list("x") == []


def test_keep_runs_out(client):
    began = time.monotonic()
    client.acquire("x", 1, keep=0.3)
    wait_for(lambda: not client.list("x"))
    assert time.monotonic() - began >= 0.3
    with pytest.raises(shmd.NotFound, match="keep ran out"):
        client.attach("x", timeout=0)


def test_remove_frees_the_name_but_not_held_memory(client):
    old = client.acquire("x", 2, init=lambda t: t.fill_(1), keep="forever")
    client.remove("x")
    new = client.acquire("x", 3)
    assert (old.tolist(), new.tolist()) == ([1, 1], [0, 0, 0])
    assert sorted(info.removed for info in client.list("x")) == [False, True]
    del old, new
    assert client.list("x") == []
    with pytest.raises(shmd.NotFound):
        client.remove("x")
    client.remove("x", missing_ok=True)


def test_a_creator_whose_name_is_removed_while_it_fills_is_told(client):
    with pytest.raises(shmd.NotFound, match="while it was being filled"):
        client.acquire("x", 1, init=lambda _: client.remove("x"))


def test_namespaces_keep_jobs_apart_and_full_names_join_them(daemon):
    one, two = daemon.client(namespace="one"), daemon.client(namespace="two")
    held = one.acquire("a/b", 1, init=lambda t: t.fill_(1))
    with pytest.raises(shmd.NotFound, match='Another namespace has "/one/a/b"'):
        two.attach("a/b", timeout=0)
    assert two.acquire("a/b", 1).item() == 0
    assert two.attach("/one/a/b").item() == held.item()
    (info,) = two.list()
    assert (info.name, info.kind, info.dtype) == ("/one/a/b", "tensor", "float32")
    assert (info.device, info.state, info.holders) == ("cpu", "held", [os.getpid()])


def test_a_client_pickles_and_its_tensors_outlive_it(client):
    with pickle.loads(pickle.dumps(client)) as copy:
        tensor = copy.acquire("x", 1)
    del copy
    tensor += 1
    assert client.attach("x").item() == 1


@pytest.mark.parametrize(
    "form", ["{}", "{}/", "{}/shmd.sock", "unix:{}/shmd.sock", "unix://{}/shmd.sock"]
)
def test_address_forms(client, form):
    assert shmd.Client(form.format(client.address)).pools()[0].name == "cpu"
