"""What a tensor does whichever backend has its memory."""

import gc
import math
import os
import signal
import types
import warnings

import pytest
import torch

import shmd
from tests.harness.rank import context
from tests.harness.waiting import wait_for


@pytest.fixture(
    params=["cpu", pytest.param("cuda:0", marks=[pytest.mark.cuda, pytest.mark.core_path])]
)
def node(request, rank):
    if request.param == "cpu":
        daemon = request.getfixturevalue("daemon")
        return types.SimpleNamespace(device="cpu", daemon=daemon, rank=rank)
    gpus = request.getfixturevalue("gpus")
    return types.SimpleNamespace(device=request.param, daemon=gpus.daemon, rank=gpus.rank)


def values(me):
    return me.tensor.tolist()


def test_ranks_share_zeroed_memory_that_outlives_a_killed_creator(node):
    creator = node.rank().hold("x", (2, 3), device=node.device)
    other = node.rank().hold("x", (2, 3), device=node.device)
    assert other.run(lambda me: (type(me.tensor), str(me.tensor.device))) == (
        torch.Tensor,
        node.device,
    )
    creator.run(lambda me: me.tensor[1].add_(3).sum().item())
    creator.kill()
    assert other.run(values) == [[0] * 3, [3] * 3]
    other.kill()
    node.daemon.wait_until_empty()


def test_shapes_dtypes_views_and_copies(node):
    def check(me, device):
        dtypes = (torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.complex128)
        for shape, dtype in zip(((), (2, 0, 3), (3, 1, 5), (1 << 18,)), dtypes, strict=True):
            tensor = me.client.acquire("x", shape, dtype, device)
            again = me.client.attach("x")
            assert (again.shape, again.dtype, str(again.device)) == (shape, dtype, device)
            assert again.data_ptr() == tensor.data_ptr()
            assert again.stride() == torch.empty(shape).stride()
            assert not again.reshape(-1).view(torch.uint8).any()
            assert [info.device for info in me.client.list()] == [device]
            del tensor, again
        tensor = me.client.acquire("x", 4, device=device, init=lambda t: t.fill_(2))
        address = tensor.data_ptr()
        assert tensor.share_memory_().data_ptr() == address
        tensor.clone().add_(1)
        cycle = [tensor.untyped_storage()]
        cycle.append(cycle)
        view = tensor[1:]
        del tensor, cycle
        gc.collect()
        assert view.sum() == me.client.attach("x", timeout=0).sum() - 2 == 6
        del view
        assert me.client.list() == []

    node.rank().run(check, node.device)


def test_a_name_let_go_of_is_new_at_once_and_a_failed_init_frees_it(node):
    def check(me, device):
        for _ in range(20):
            assert me.client.acquire("x", 4, device=device).add_(1).sum() == 4
        with pytest.raises(ZeroDivisionError):
            me.client.acquire("x", 4, device=device, init=lambda t: (t.fill_(1), 1 / 0))
        held = me.client.acquire("x", 4, device=device, timeout=0)
        with pytest.raises(shmd.Mismatch, match=f"pid {os.getpid()}"):
            me.client.acquire("x", 5, device=device)
        return held.tolist()

    assert node.rank().run(check, node.device) == [0] * 4


def test_one_waiter_takes_over_from_a_creator_killed_in_init(node, tmp_path):
    def create(me, device, die):
        def init(tensor):
            tensor.add_(os.getpid()).sum().item()
            (tmp_path / str(os.getpid())).touch()
            if die:
                signal.pause()

        me.tensor = me.client.acquire("x", 2, torch.int64, device, init=init)
        return me.tensor.tolist()

    creator = node.rank().start(create, node.device, True)
    marker = wait_for(lambda: list(tmp_path.iterdir()), timeout=60)[0]
    marker.unlink()
    waiters = [node.rank().start(create, node.device, False) for _ in range(3)]
    node.daemon.wait_for_waiters(3)
    creator.kill()
    results = [waiter.result() for waiter in waiters]
    (successor,) = tmp_path.iterdir()
    assert results == [[int(successor.name)] * 2] * 3


@pytest.mark.parametrize("how", ["kill", "reload"])
def test_held_and_kept_tensors_survive_the_server(node, how):
    device = node.device
    maker = node.rank()
    maker.hold("kept", 2, device=device, init=lambda t: t.fill_(5), keep="forever").exit()
    holder = node.rank().hold("held", 2, device=device, init=lambda t: t.fill_(7))
    used = node.daemon.used()
    node.daemon.replace_server(how)
    assert node.daemon.used() == used

    def look(me):
        with warnings.catch_warnings(record=True) as caught:
            found = [me.client.acquire(name, 2, device=device) for name in ("kept", "held", "new")]
        assert me.client.list("kept")[0].keep == math.inf
        me.client.remove("kept")
        return [tensor[0].item() for tensor in found], len(caught)

    assert holder.run(look) == ([5, 7, 0], 0)
    holder.kill()
    node.daemon.wait_until_empty()


def test_a_reader_cannot_change_what_others_see(node):
    device = node.device
    reader = node.rank().hold("x", 2, device=device, init=lambda t: t.fill_(3), readonly=True)
    writer = node.rank().hold("x", 2, device=device)
    writer.run(lambda me: me.tensor.add_(1).sum().item())
    assert reader.run(values) == [4, 4]
    reader.start(lambda me: me.tensor.fill_(9).tolist())
    if device == "cpu":
        assert reader.result() == [9, 9]
    else:
        with pytest.raises(RuntimeError, match="illegal memory access"):
            reader.result()
    assert writer.run(values) == [4, 4]


def test_a_tensor_is_sent_on_by_reference_after_its_producer_has_gone(node):
    pickler = context.reducer.ForkingPickler

    def produce(me, device):
        tensor = me.client.acquire("x", (3, 4), device=device, init=lambda t: t.fill_(1))
        return bytes(pickler.dumps([tensor, torch.nn.Parameter(tensor[1:, ::2])]))

    def relay(me, data):
        whole, part = pickler.loads(data)
        part.detach().add_(1)
        return bytes(pickler.dumps([whole, part]))

    def consume(me, data):
        whole, part = pickler.loads(data)
        assert whole.data_ptr() == me.client.attach("x").data_ptr() == part.data_ptr() - 16
        return whole.sum().item(), type(part), part.stride(), str(part.device)

    result = node.device
    for step in (produce, relay, consume):
        rank = node.rank()
        result = rank.run(step, result)
        rank.exit()
    assert result == (16, torch.nn.Parameter, (4, 2), node.device)
    node.daemon.wait_until_empty()
