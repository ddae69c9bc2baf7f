"""DistributedDataParallel over shared weights trains as it does over private ones."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shmd
from tests.harness.group import World
from tests.harness.needs import need_library


def base(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300)).requires_grad_(False)
    model.register_buffer("table", torch.arange(70_000) + seed)
    model.register_buffer("gap", torch.tensor(float("nan")))
    return model


def train(me, model, inputs=None):
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.SGD([p for p in ddp.parameters() if p.requires_grad], lr=0.1)
    for _ in range(2):
        output = ddp(torch.full((2, 300), me.rank + 1.0) if inputs is None else inputs)
        getattr(output, "logits", output).square().mean().backward()
        optimizer.step()
    return [tensor.numpy().tobytes() for tensor in model.state_dict().values()]


def with_head(me, frozen):
    torch.manual_seed(me.rank)
    return nn.Sequential(frozen, nn.Linear(300, 1))


@pytest.mark.parametrize("backend", ["gloo", "shmd"])
def test_a_frozen_base_stays_shared_and_training_is_as_without_shmd(daemon, backend):
    def compare(me, name, seeds, sharers, readonly=True):
        frozen = base(seed := seeds[me.rank])
        expected = train(me, with_head(me, copy.deepcopy(frozen)))
        if me.rank in sharers:
            frozen = me.client.load(f"{name} {seed}", lambda: base(seed), readonly=readonly)
        frozen.to("cpu:0").to(device=torch.device("cpu", 0))  # as Trainer and Accelerator do
        assert train(me, with_head(me, frozen)) == expected
        return shmd.private_bytes(frozen) > 0

    def in_small_buckets(me):
        """One rank has nothing shared, and so goes through torch's own code."""

        def tensors(fill):
            return [torch.full((n,), fill, dtype=d) for n in (9, 500, 1, 0, 99) for d in dtypes]

        dtypes = torch.float32, torch.int64
        mine = me.client.share(tensors(me.rank), readonly=True) if me.rank else tensors(7)
        torch.distributed._broadcast_coalesced(torch.distributed.group.WORLD, mine, 300, 0)
        return all(map(torch.equal, mine, tensors(7)))

    with World([daemon] * 2, backend) as world:
        assert world.run(compare, "same", (0, 0), {0, 1}) == [False, False]
        assert world.run(compare, "writable", (0, 0), {0, 1}, False) == [False, False]
        assert world.run(compare, "first", (0, 0), {0}) == [False, True]
        assert world.run(compare, "second", (0, 0), {1}) == [True, False]
        assert world.run(compare, "different", (0, 1), {0, 1}) == [False, True]
        assert world.run(in_small_buckets) == [True, True]


def test_ranks_that_would_train_the_same_memory_are_refused(daemon):
    def models():
        torch.manual_seed(0)
        return [nn.Linear(300, 1), nn.Linear(300, 1), nn.BatchNorm1d(300, affine=False)]

    def attempt(me, choose, readonly):
        me.models = me.client.load(f"{choose.__name__} {readonly}", models, readonly=readonly)
        expected = train(me, choose(me, models()))
        try:
            return train(me, choose(me, me.models)) == expected
        except shmd.InvalidRequest as error:
            return str(error).split('"')[1]

    def first(me, parts):
        return parts[0]

    def own(me, parts):
        return parts[me.rank]

    def statistics(me, parts):
        return with_head(me, parts[2])

    with World([daemon] * 2, "gloo") as world:
        assert world.run(attempt, first, False) == ["weight"] * 2
        assert world.run(attempt, statistics, False) == ["0.running_mean"] * 2
        assert world.run(attempt, first, True) == [True] * 2
        assert world.run(attempt, own, False) == [True] * 2


@pytest.mark.integration
def test_lora_costs_one_base(daemon):
    need_library("peft")

    def compare(me):
        import peft

        from tests.models import tiny

        def adapted(model):
            torch.manual_seed(me.rank)
            return peft.get_peft_model(model, peft.LoraConfig())

        loaded = me.client.load("base", lambda: tiny.build("llama"))
        weights, tokens = [*loaded.parameters(), *loaded.buffers()], tiny.TOKENS + me.rank
        expected = train(me, adapted(tiny.build("llama")), tokens)
        return train(me, adapted(loaded), tokens) == expected, shmd.private_bytes(weights)

    with World([daemon] * 2) as world:
        assert world.run(compare) == [(True, 0)] * 2
