import numpy as np
import pytest
import torch

import shmd
from tests.harness import stand_in
from tests.harness.gpu import contexts, fill_slowly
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


@pytest.mark.stand_in
@pytest.mark.parametrize("no_peers", ["0", "1"])
def test_a_copy_between_gpus_avoids_pageable_memory(gpus, no_peers):
    def load(me):
        loaded = me.client.load("x", lambda: torch.ones(3 << 20, device="cuda:0"), device="cuda:1")
        return loaded.sum().item(), stand_in.library().stand_in_pageable_bytes()

    total, pageable = gpus.rank(STAND_IN_NO_PEERS=no_peers).run(load)
    assert (total, pageable < 4096) == (3 << 20, True)  # the pickle is in ordinary memory


def test_what_torch_needs_on_the_cpu_stays_there(gpus):
    def build():
        torch.manual_seed(0)
        rows = [torch.ones(3), torch.ones(2)]
        layers = torch.nn.ModuleList([torch.nn.Linear(4, 4), torch.nn.LSTM(4, 4)])
        return {
            "generators": [torch.Generator(device).manual_seed(7) for device in ("cpu", "cuda")],
            "packed": torch.nn.utils.rnn.pack_sequence(rows),
            "nested": torch.nested.nested_tensor(rows),
            "jagged": torch.nested.nested_tensor(rows, layout=torch.jagged),
            "dynamic": torch.ao.quantization.quantize_dynamic(layers),
            "static": torch.ao.nn.quantized.Conv2d(1, 1, 1),
        }

    def load(me):
        loaded, plain = me.client.load("x", build, device="cuda:0"), build()
        for ours, theirs in zip(loaded["generators"], plain["generators"], strict=True):
            assert (ours.device, ours.get_state().tolist()) == (
                theirs.device,
                theirs.get_state().tolist(),
            )
        assert loaded["packed"].data.is_cuda
        assert loaded["packed"].batch_sizes.numpy().tolist() == [2, 2, 1]
        for kind in ("nested", "jagged"):
            rows = [(row.is_cuda, row.tolist()) for row in loaded[kind].unbind()]
            assert rows == [(True, [1] * 3), (True, [1] * 2)]
        for ours, theirs in zip(loaded["dynamic"], plain["dynamic"], strict=True):
            torch.testing.assert_close(ours(torch.ones(1, 1, 4)), theirs(torch.ones(1, 1, 4)))
        assert loaded["static"].weight().shape == (1, 1, 1, 1)
        me.loaded = loaded
        return contexts()

    assert [rank.run(load) for rank in (gpus.rank(), gpus.rank())] == [[0], [0]]


def test_copying_from_a_gpu_makes_no_context_on_another(gpus):
    def copy(me):
        source = torch.empty(1000, device="cuda:1")
        me.client.channel("c").publish(source)
        me.client.queue("q").put(source)
        me.client.share(source)
        me.client.load("x", lambda: source, device="cuda:1")
        me.client.load("x", lambda: source, pin=True)
        return contexts()

    gpus.need(2)
    assert gpus.rank().run(copy) == [1]
