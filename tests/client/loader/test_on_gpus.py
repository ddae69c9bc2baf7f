import sys

import pytest
import torch

import shmd
from tests.harness.gpu import contexts
from tests.harness.programs import run

pytestmark = pytest.mark.cuda


def test_batches_are_pinned_and_the_workers_get_no_context(gpus):
    def epoch(me):
        data = torch.arange(4.0).repeat_interleave(1 << 16).view(4, -1)
        batches = iter(shmd.DataLoader(data, 2, num_workers=1, pin_memory=True))
        first = next(batches)
        return first.is_pinned(), first.cuda(non_blocking=True)[:, 0].tolist(), contexts()

    assert gpus.rank().run(epoch) == (True, [0, 1], [0])


def test_a_worker_makes_batches_from_a_shared_dataset_on_a_gpu(gpus):
    script = """
import shmd, torch
data = shmd.Client().share(torch.arange(4, device="cuda"))
for batch in shmd.DataLoader(data, 2, num_workers=1, multiprocessing_context="spawn"):
    print(batch.device, batch.tolist())
    del batch
"""
    # torch's sharing of the batches warns at some workers' exits, under its own loader too.
    env = {**gpus.program_env, "TORCH_CPP_LOG_LEVEL": "ERROR"}
    assert run([sys.executable, "-c", script], env) == "cuda:0 [0, 1]\ncuda:0 [2, 3]\n"
