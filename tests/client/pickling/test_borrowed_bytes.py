"""Every call that copies gets an array's bytes while they are still valid."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import shmd
from shmd_client.checkpoints.files import Files
from tests.harness import borrowers
from tests.harness.borrowers import Owner, Scratch, Temporary, values_in

pytestmark = pytest.mark.filterwarnings("ignore")
VALUES = [[1], [2], [3]]


def by_share(client, build):
    return client.share(build())


def by_load(client, build):
    return client.load("x", build)


def by_records(client, build):
    return client.records("x", lambda: (build() for _ in range(2)))[0]


def by_channel(client, build):
    with client.channel("x") as channel:
        return channel.get(channel.publish(build()))


def by_cache(client, build):
    with client.cache("x", capacity=8 << 20) as cache:
        cache.get("key", build)
        return cache.get("key", list)


def by_queue(client, build):
    queue = client.queue("x")
    queue.put(build())
    return queue.get()


CALLS = [by_share, by_load, by_records, by_channel, by_cache, by_queue]


def three(kind, form):
    return [kind(value, form) for value in (1, 2, 3)]


@pytest.mark.parametrize("form", ["array", "tensor", "buffer"])
@pytest.mark.parametrize("kind", [Owner, Temporary, Scratch])
@pytest.mark.parametrize("call", CALLS)
def test_bytes_that_an_array_only_borrows(client, call, kind, form):
    assert values_in(call(client, lambda: three(kind, form))) == VALUES


@pytest.mark.parametrize("call", CALLS)
def test_bytes_that_a_later_resize_frees(client, monkeypatch, call):
    def build():
        monkeypatch.setattr(borrowers.Growing, "buffer", torch.empty(0))
        return [borrowers.Growing(value) for value in (1, 2, 3)]

    assert values_in(call(client, build)) == VALUES


@pytest.mark.parametrize("call", CALLS)
def test_the_callers_tensor_can_still_be_resized(client, call):
    own = torch.ones(4)
    assert values_in(call(client, lambda: [own])) == [[1]]
    assert len(own.resize_(100)) == 100


@pytest.mark.parametrize("call", CALLS)
def test_a_quantised_embedding(client, call):
    quantization = pytest.importorskip("torch.ao.quantization")

    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(1000, 8))
        config = quantization.float_qparams_weight_only_qconfig
        return quantization.quantize_dynamic(model, {torch.nn.Embedding: config})

    tokens = torch.arange(1000)
    assert torch.equal(call(client, build)(tokens), build()(tokens))


def test_views_that_hooks_give_stay_aliases(client):
    array = np.zeros(10)
    first, second = client.share([borrowers.Window(array), borrowers.Window(array)])
    first.array[0] = 7
    assert second.array[0] == 7


@pytest.mark.parametrize("form", ["array", "tensor"])
@pytest.mark.parametrize("kind", [Temporary, Scratch])
def test_a_batch(client, monkeypatch, kind, form):
    monkeypatch.setenv("SHMD_ADDRESS", client.address)
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    (batch,) = shmd.DataLoader([0], collate_fn=lambda _: three(kind, form), **options)
    assert values_in(batch) == VALUES


def test_a_dataset_for_a_worker_that_is_not_forked(client, monkeypatch):
    monkeypatch.setenv("SHMD_ADDRESS", client.address)
    dataset = borrowers.Dataset(three(Temporary, "tensor") + three(Scratch, "tensor"))
    options = {"num_workers": 1, "multiprocessing_context": "forkserver"}
    assert list(shmd.DataLoader(dataset, batch_size=None, **options)) == [VALUES * 2]


@pytest.mark.parametrize("kind", [Temporary, Scratch])
def test_a_checkpoint_that_is_one_file(client, tmp_path, kind):
    files = Files(client._link, history=1, keep=0, timeout=60)
    files.save(three(kind, "tensor"), str(tmp_path / "last.ckpt"))
    files.close()
    assert values_in(torch.load(tmp_path / "last.ckpt", weights_only=False)) == VALUES


def test_a_planner_that_resolves_every_tensor_into_one_buffer(client, tmp_path):
    class Staging(dcp.DefaultSavePlanner):
        buffer = torch.empty(4)

        def resolve_data(self, item):
            return self.buffer.copy_(super().resolve_data(item))

    checkpoints = shmd.Checkpoints(tmp_path, client=client, keep=0)
    state = {str(value): torch.full((4,), float(value)) for value in (1, 2, 3)}
    dcp.save(state, storage_writer=checkpoints.writer(1, persist=False), planner=Staging())
    loaded = {name: torch.zeros(4) for name in state}
    dcp.load(loaded, storage_reader=checkpoints.reader(1))
    assert values_in(loaded.values()) == VALUES
