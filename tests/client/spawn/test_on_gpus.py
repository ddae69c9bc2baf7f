"""Which contexts spawn's ranks get."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import shmd
from tests.harness.gpu import contexts, occupy
from tests.harness.programs import ROOT, run

pytestmark = pytest.mark.cuda


def own_gpus(gpus):
    return [rank % len(gpus.pools()) for rank in range(2)]


@pytest.mark.core_path
def test_the_readmes_first_example_runs_with_fewer_gpus_than_ranks(gpus, tmp_path):
    readme = (ROOT / "README.md").read_text()
    code, printed = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", readme, re.S).groups()
    (tmp_path / "example.py").write_text(code)
    env = {**gpus.program_env, "CUDA_VISIBLE_DEVICES": gpus.pool().name}
    assert run([sys.executable, tmp_path / "example.py"], env) == printed


FIRST_USES = {
    "a tensor": lambda: None,
    "another thread": lambda: ThreadPoolExecutor(1).submit(torch.cuda.init).result(),
    "a stream": lambda: torch.cuda.set_stream(torch.cuda.Stream()),
    "pinning": lambda: torch.ones(1).pin_memory(),
}


@pytest.mark.parametrize("first_use", FIRST_USES.values(), ids=FIRST_USES)
def test_a_rank_gets_a_context_only_by_using_its_gpu(gpus, first_use):
    def work(rank):
        dist.all_reduce(torch.ones(1))
        dist.barrier()
        before = contexts()
        first_use()
        made = torch.ones(1, device="cuda"), shmd.Client().acquire(str(rank), 1, device="cuda")
        return before, [tensor.device.index for tensor in made], contexts()

    results = gpus.rank().start(lambda me: shmd.spawn(work, nprocs=2)).result(200)
    assert results == [([], [own, own], [own]) for own in own_gpus(gpus)]


def test_a_shared_module_costs_a_rank_no_context_on_the_senders_gpu(gpus):
    def launch(me):
        module = torch.nn.Module()
        module.buffer = torch.nn.Buffer(torch.ones(2, device="cuda:0"))
        return shmd.spawn(lambda rank, module: contexts(), (me.client.share(module),), nprocs=2)

    assert gpus.rank().start(launch).result(200) == [[own] for own in own_gpus(gpus)]


@pytest.mark.stand_in
def test_work_on_the_cpu_runs_beside_a_full_gpu(gpus):
    def launch(me):
        occupy(256 << 20)
        return shmd.spawn(lambda rank: torch.ones(2).sum().item())

    assert gpus.rank().start(launch).result(200) == [2]
