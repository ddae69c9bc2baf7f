"""Which contexts spawn's ranks get, and the backend's hand-over to NCCL."""

import datetime
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shmd
from tests.harness.gpu import contexts, fill_slowly, occupy

pytestmark = pytest.mark.cuda


def own_gpus(gpus):
    return [rank % len(gpus.pools()) for rank in range(2)]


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


def join(me, folder, index, size, **options):
    options |= {"rank": index, "world_size": size, "timeout": datetime.timedelta(seconds=60)}
    dist.init_process_group("shmd", f"file://{folder}/store", **options)


def test_gpu_tensors_go_to_nccl_and_cpu_tensors_do_not(gpus, tmp_path):
    def reduce(me, index):
        join(me, tmp_path, index, 2, device_id=torch.device("cuda", index))
        tensors = [torch.full([2], index + 1.0, device=device) for device in ("cpu", index)]
        for tensor in tensors:
            dist.all_reduce(tensor)
        backend = dist.group.WORLD._get_backend(torch.device("cuda"))
        return [tensor.tolist() for tensor in tensors], backend.name(), contexts()

    gpus.need(2)
    ranks = [gpus.rank().start(reduce, index) for index in range(2)]
    assert [rank.result() for rank in ranks] == [([[3, 3]] * 2, "nccl", [i]) for i in range(2)]


@pytest.mark.parametrize("subgroup", [False, True])
def test_a_barrier_waits_for_the_gpu_that_the_group_was_given(gpus, tmp_path, subgroup):
    def write(me):
        join(me, tmp_path, 0, 1, device_id=torch.device("cuda:0"))
        group = dist.new_group([0]) if subgroup else None
        fill_slowly(me.tensor, 7)
        dist.barrier(group)

    reader, writer = (gpus.rank().hold("x", 4, torch.uint8, "cuda:0") for _ in range(2))
    writer.run(write)
    assert reader.run(lambda me: me.tensor.tolist()) == [7] * 4


@pytest.mark.stand_in
def test_where_only_nvml_sees_gpus_the_group_does_without_nccl(gpus, tmp_path):
    def reduce(me):
        assert (torch.cuda.device_count(), torch.cuda.is_available()) == (2, False)
        join(me, tmp_path, 0, 1)
        dist.all_reduce(torch.ones(1))
        return dist.group.WORLD._get_backend(torch.device("cuda")).name()

    Path(gpus.env["STAND_IN_FOLDER"], "no-fabric-manager").touch()
    assert gpus.rank().run(reduce) == "gloo"
