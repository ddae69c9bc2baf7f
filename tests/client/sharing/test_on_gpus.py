import numpy as np
import pytest
import torch

import shmd
from tests.harness.gpu import fill_slowly
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.cuda


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
    model[1].weight = model[0].weight
    model.table = np.arange(5)
    return model


def test_load_puts_one_copy_on_each_device_asked_for(gpus):
    def load(me, device):
        model = me.client.load("m", build, device=device)
        me.models = [*getattr(me, "models", []), model]
        assert model[1].weight is model[0].weight
        assert {str(p.device) for p in model.parameters()} == {device}
        assert model.table.tolist() == [0, 1, 2, 3, 4]
        return model(torch.tensor([3], device=model[0].weight.device)).tolist()

    first, second = gpus.rank(), gpus.rank()
    expected = build()(torch.tensor([3]))
    for process, device in ((first, "cuda:0"), (second, "cuda:0"), (second, "cpu")):
        torch.testing.assert_close(torch.tensor(process.run(load, device)), expected)
    holders = {info.device == "cpu": info.holders for info in gpus.daemon.client().list("m")}
    assert holders == {False: sorted([first.pid, second.pid]), True: [second.pid]}
    first.kill()
    second.exit()
    wait_for(lambda: gpus.daemon.used() == 0)


def test_load_takes_what_was_built_on_another_gpu(gpus):
    def load(me):
        built = me.client.acquire("built", 3, device="cuda:0", init=lambda t: t.fill_(2))
        loaded = me.client.load("x", lambda: [built, built.clone()], device="cuda:1")
        return [(str(tensor.device), tensor.tolist()) for tensor in loaded]

    gpus.need(2)
    assert gpus.rank().run(load) == [("cuda:1", [2] * 3)] * 2


def test_a_writable_load_is_shared_and_one_too_large_leaves_nothing(gpus):
    def add(me):
        me.tensor = me.client.load("t", lambda: torch.zeros(3), device=0, readonly=False)
        return me.tensor.add_(1).tolist()

    gpus.start_daemon(config='[pools.gpu]\ncapacity = "8MiB"\n')
    first = gpus.rank()
    with pytest.raises(shmd.OutOfMemory, match='"/default/big" needs'):
        first.run(lambda me: me.client.load("big", lambda: torch.zeros(3 << 20), device=0))
    assert gpus.daemon.client().list() == []
    assert (first.run(add), gpus.rank().run(add)) == ([1] * 3, [2] * 3)


@pytest.mark.parametrize("way", ["share", "load", "records", "publish"])
def test_pending_gpu_work_is_finished_before_the_copy(gpus, way):
    def copy(me):
        source = me.client.acquire("source", 1000, torch.uint8, "cuda:0")
        fill_slowly(source, 7)
        channel = me.client.channel("c")
        result = {
            "share": lambda: me.client.share(source),
            "load": lambda: me.client.load("x", lambda: source),
            "records": lambda: me.client.records("x", lambda: [source])[0],
            "publish": lambda: channel.get(channel.publish(source)),
        }[way]()
        assert result.device == (source.device if way == "share" else torch.device("cpu"))
        return set(result.tolist())

    assert gpus.rank().run(copy) == {7}
