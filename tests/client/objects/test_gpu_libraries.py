"""Shared GPU memory under cuBLAS, cuDNN, CUDA graphs and NCCL, against the plain code."""

import datetime

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shmd
from tests.harness.gpu import own_gpu

pytestmark = pytest.mark.cuda


def convolutional():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3))
    return model.to(memory_format=torch.channels_last), torch.randn(2, 3, 16, 16)


def recurrent():
    return nn.LSTM(16, 32, 2, bidirectional=True), torch.randn(5, 2, 16)


def attention():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return layer, torch.randn(2, 8, 32)


@pytest.mark.parametrize("make", [convolutional, recurrent, attention])
def test_a_loaded_model_computes_what_its_build_does(gpus, make):
    def build():
        torch.manual_seed(0)
        model, inputs = make()
        return model.eval().cuda(), inputs.cuda()

    def compare(me):
        me.loaded = me.client.load("m", build, device="cuda")
        with torch.no_grad():
            ours, plain = (model(inputs) for model, inputs in (me.loaded, build()))
        torch.testing.assert_close(ours, plain, rtol=0, atol=0)

    if make is recurrent and not gpus.is_real:
        pytest.skip("the stand-in has no fused recurrent kernels")
    builder, other = gpus.rank(), gpus.rank()
    builder.run(compare)
    other.run(compare)
    assert len(gpus.daemon.client().list("m")[0].holders) == 2


def test_a_replayed_graph_reads_what_another_process_has_written(gpus):
    def capture(me):
        me.graph = torch.cuda.CUDAGraph()
        me.tensor @ me.tensor  # cuBLAS cannot start within a capture
        dropped = me.client.acquire("dropped", 1, device="cuda")
        with torch.cuda.graph(me.graph):
            me.product = me.tensor @ me.tensor
            del dropped

    def replay(me):
        me.graph.replay()
        return me.product.tolist()

    if not gpus.is_real:
        pytest.skip("the stand-in replays no graphs")
    writer, reader = (gpus.rank().hold("x", (2, 2), device="cuda") for _ in range(2))
    reader.run(capture)
    writer.run(lambda me: (me.tensor.fill_(3), torch.cuda.synchronize())[1])
    assert reader.run(replay) == [[18, 18]] * 2


def test_ddp_resumed_from_a_checkpoint_ends_as_one_process_does(gpus, tmp_path):
    def start():
        torch.manual_seed(0)
        model = nn.Linear(4, 2).cuda()
        return model, torch.optim.AdamW(model.parameters())

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        model(batch.cuda()).square().mean().backward()
        optimizer.step()

    def train(me, index):
        torch.cuda.set_device(own_gpu(index))
        limit = datetime.timedelta(seconds=100)
        dist.init_process_group("shmd", f"file://{tmp_path}/store", limit, 2, index)
        batches, checkpoints = (
            torch.arange(32.0).view(2, 2, 2, 4),
            shmd.Checkpoints(tmp_path / "run"),
        )
        for number, batch in enumerate(batches):
            model, optimizer = start()
            state = {"model": model, "optimizer": optimizer}
            assert checkpoints.load(state) == (number or None)
            step(nn.parallel.DistributedDataParallel(model), optimizer, batch[index])
            checkpoints.save(number + 1, state)
        checkpoints.wait()
        plain = start()
        for batch in batches:
            step(*plain, batch)
        torch.testing.assert_close(model.state_dict(), plain[0].state_dict())

    ranks = [gpus.rank(**gpus.nccl_env(index)).start(train, index) for index in range(2)]
    for rank in ranks:
        rank.result()
