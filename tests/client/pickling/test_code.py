"""Code that plain pickle refuses."""

import copyreg
import functools
import sys
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import shmd
from tests.harness import importable
from tests.harness.needs import torchscript


def hooked():
    layer, scale = nn.Linear(4, 4), torch.full([4], 2.0)
    layer.register_forward_hook(lambda module, given, result: result * scale)
    return layer


def of_a_local_class():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    return Doubling(4, 4)


def with_a_method_of_its_own():
    def forward(self, x):
        return -nn.Linear.forward(self, x)

    layer = nn.Linear(4, 4)
    layer.forward = types.MethodType(forward, layer)
    return layer


MODELS = {
    "hook": hooked,
    "local class": of_a_local_class,
    "method on the instance": with_a_method_of_its_own,
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)).eval(),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_it_loads_shared_and_computes_the_same_in_another_process(client, rank, make):
    def use(me, namespace):
        model = shmd.Client(namespace=namespace).load("x")
        return shmd.private_bytes(model), model(torch.ones(1, 4))[0].tolist()

    original = make()
    expected = original(torch.ones(1, 4))[0].tolist()
    for model in (client.share(original), client.load("x", lambda: original)):
        assert (shmd.private_bytes(model), model(torch.ones(1, 4))[0].tolist()) == (0, expected)
    assert rank(client).run(use, client.namespace) == (0, expected)


def test_a_parametrisation_still_caches_and_can_be_removed(client):
    layer = client.load("x", MODELS["weight norm"])
    with parametrize.cached():
        assert layer.weight is layer.weight
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Linear


def test_a_local_function_goes_on_using_its_modules_variables(client, monkeypatch):
    read = client.load("x", importable.reader_of_setting)
    monkeypatch.setattr(importable, "SETTING", "changed")
    assert read() == "changed"


def test_a_shared_models_hook_still_reports_to_its_caller(client):
    layer, seen = nn.Linear(4, 4), []
    layer.register_forward_hook(lambda module, given, result: seen.append(result))
    assert client.share(layer)(torch.ones(4)) is seen[0]


def test_a_shared_models_patched_method_uses_the_shared_weights(client):
    layer = nn.Linear(4, 4, bias=False)
    forward = layer.forward
    layer.forward = lambda x: forward(x)
    shared = client.share(layer)
    shared.weight.detach().zero_()
    assert not shared(torch.ones(4)).any()


@pytest.mark.filterwarnings("ignore")
def test_a_reducer_that_the_user_registers_for_a_type_of_torchs_is_used(client, monkeypatch):
    script = scripted(nn.ReLU())
    monkeypatch.setitem(copyreg.dispatch_table, type(script), lambda _: (str, ("its own",)))
    assert client.share(script) == "its own"


def test_a_local_class_stays_itself_in_the_process_that_has_it(client):
    original = of_a_local_class()
    forward = type(original).forward
    assert type(client.share(original)) is type(original)
    assert type(original).forward is forward


def test_another_pythons_code_is_refused_rather_than_run(client, monkeypatch):
    held = client.load("x", hooked)
    monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399")
    with pytest.raises(shmd.Mismatch, match="would crash cpython-399"):
        client.load("x", hooked)
    assert held.weight.is_shared()


def test_a_parametrised_layer_that_has_its_own_pickling(client):
    original = parametrizations.weight_norm(nn.GRU(4, 4), "weight_hh_l0")
    layer = client.load("x", lambda: original)
    assert layer(torch.ones(1, 4))[0].equal(original(torch.ones(1, 4))[0])
    assert shmd.private_bytes(list(layer.parameters())) == 0


def scripted(model):
    return torchscript().script(model)


def exported(model, width=4):
    torch.compiler.reset()  # or torch 2.6 refuses a process's ninth export
    return torch.export.export(model, (torch.ones(1, width),))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("convert", [scripted, exported, lambda m: exported(m).module()])
def test_torchscript_and_exported_programs_are_refused_with_advice_that_works(client, convert):
    def build():
        torch.manual_seed(0)
        return convert(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval())

    def build_module():
        return build().module() if convert is exported else build()

    with pytest.raises(shmd.InvalidRequest, match=r"TorchScript.*state_dict\(keep_vars=True\)"):
        client.load("x", build)
    shared, module = client.load("x", lambda: build_module().state_dict()), build_module()
    for name, tensor in module.state_dict(keep_vars=True).items():
        tensor.data = shared[name]
    assert module(torch.ones(1, 4)).equal(build_module()(torch.ones(1, 4)))
    assert shmd.private_bytes(module.state_dict()) == 0


class WithATable(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, x):
        return x @ self.table


def generator_over(weight):
    yield weight


def in_a_cache(weight):
    cached = functools.lru_cache(lambda key: torch.ones(500, 500))
    cached(0)
    return cached


def frozen_and_quantised(weight):
    layers = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(1000, 1000)))
    return torchscript().freeze(scripted(layers.eval()))


HIDING = {
    "mkldnn": torch.Tensor.to_mkldnn,
    "cache": in_a_cache,
    "frozen and quantised": frozen_and_quantised,
    "traced module": lambda w: torchscript().trace(nn.Linear(500, 500, bias=False), w[0]),
    "traced function": lambda w: torchscript().trace(lambda x: x @ w, w[0]),
    "frozen": lambda w: torchscript().freeze(scripted(nn.Linear(500, 500, bias=False).eval())),
    "script attribute": lambda w: scripted(WithATable(w)),
    "exported": lambda w: exported(nn.Linear(500, 500, bias=False), 500),
    "closure": lambda w: lambda x: x @ w,
    "default": lambda w: lambda x, w=w: x @ w,
    "method": lambda w: w.matmul,
    "generator": generator_over,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("hide", HIDING.values(), ids=HIDING)
def test_private_bytes_sees_weights_wherever_they_are(hide):
    assert 1_000_000 <= shmd.private_bytes(hide(torch.ones(500, 500))) < 1_100_000
