"""The backend's hand-over to NCCL, and when that starts the driver."""

import datetime
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from shmd_client.spread import routes
from tests.harness.gpu import contexts, fill_slowly, in_forked_child, own_gpu

pytestmark = pytest.mark.cuda


def join(folder, index, size, **options):
    options |= {"rank": index, "world_size": size, "timeout": datetime.timedelta(seconds=60)}
    dist.init_process_group("shmd", f"file://{folder}/store", **options)


def run_ranks(gpus, count, function):
    gpus.env["STAND_IN_GPUS"] = "3"
    ranks = [gpus.rank(**gpus.nccl_env(index)).start(function, index) for index in range(count)]
    return [rank.result() for rank in ranks]


def gpu_backend():
    return dist.group.WORLD._get_backend(torch.device("cuda")).name()[:4]


@pytest.mark.parametrize("given", ["device_id", "set_device before", "set_device after", "nothing"])
def test_gpu_tensors_go_to_nccl_and_cpu_tensors_do_not(gpus, tmp_path, given):
    def reduce(me, index):
        gpu = own_gpu(1 - index)  # not the one that torch would guess
        if given == "set_device before":
            torch.cuda.set_device(gpu)
        join(tmp_path, index, 2, **({"device_id": gpu} if given == "device_id" else {}))
        groups = [dist.group.WORLD, dist.new_group([0, 1])]
        if given == "set_device after":
            torch.cuda.set_device(gpu)
        tensors = [torch.full([2], index + 1.0, device=device) for device in ("cpu", gpu)]
        for group in groups:
            for tensor in tensors:
                dist.all_reduce(tensor, group=group)
        result = [tensor.tolist() for tensor in tensors], gpu_backend(), contexts() == [gpu.index]
        dist.destroy_process_group()
        return result

    assert run_ranks(gpus, 2, reduce) == [([[6, 6]] * 2, "nccl", True)] * 2


def test_two_ranks_exchange_gpu_tensors_without_the_third(gpus, tmp_path):
    def exchange(me, index):
        join(tmp_path, index, 3)
        if index:
            tensor = torch.full([2], float(index), device=own_gpu(3 - index))
            dist.send(tensor, 1) if index == 2 else dist.recv(tensor, 2)
            assert (tensor.tolist(), gpu_backend()) == ([2, 2], "nccl")
        dist.barrier()
        return contexts() == ([tensor.device.index] if index else [])

    assert run_ranks(gpus, 3, exchange) == [True] * 3


def test_a_batch_of_messages_may_be_a_groups_first_call(gpus, tmp_path):
    def swap(me, index):
        torch.cuda.set_device(gpu := own_gpu(1 - index))
        join(tmp_path, index, 2)
        # Too large for NCCL's buffers, so that a send waits for its receive.
        own = torch.full([8 << 20], index + 1.0, device=gpu)
        other = torch.zeros_like(own)
        batch = [dist.P2POp(dist.isend, own, 1 - index), dist.P2POp(dist.irecv, other, 1 - index)]
        for _ in range(2):
            (as_one,) = dist.batch_isend_irecv(batch)
            as_one.wait()
        return other[-2:].tolist(), contexts() == [gpu.index]

    assert run_ranks(gpus, 2, swap) == [([2, 2], True), ([1, 1], True)]


def test_a_barrier_on_gpus_joins_ranks_that_have_and_have_not_started_cuda(gpus, tmp_path):
    def meet(me, index):
        join(tmp_path, index, 2)
        if index:
            torch.cuda.set_device(own_gpu(index))
        dist.barrier(device_ids=[own_gpu(index).index])
        return gpu_backend()

    assert run_ranks(gpus, 2, meet) == ["nccl"] * 2


def test_work_on_the_cpu_leaves_the_driver_alone(gpus, tmp_path):
    def work(me):
        join(tmp_path, 0, 1)
        dist.all_reduce(torch.ones(1), group=dist.new_group([0]))
        dist.all_gather_object([None], "x")
        dist.destroy_process_group()
        child = in_forked_child(lambda: torch.ones(1, device="cuda").item())
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return child, torch.cuda.is_available()

    assert gpus.rank().run(work) == (0, False)


def test_after_work_on_the_cpu_alone_a_gpus_copy_still_finds_nccl(gpus, tmp_path):
    def work(me):
        join(tmp_path, 0, 1)
        dist.all_reduce(torch.ones(1))
        before = contexts()
        backend, _ = routes.for_bytes(dist.group.WORLD, torch.device("cuda", 0), ["GPU-a"])
        return before, backend.name()[:4]

    assert gpus.rank(**gpus.nccl_env(0)).run(work) == ([], "nccl")


@pytest.mark.parametrize("subgroup", [False, True])
def test_a_barrier_waits_for_the_gpu_that_the_group_was_given(gpus, tmp_path, subgroup):
    def write(me):
        join(tmp_path, 0, 1, device_id=torch.device("cuda:0"))
        group = dist.new_group([0]) if subgroup else None
        fill_slowly(me.tensor, 7)
        dist.barrier(group)

    reader = gpus.rank().hold("x", 4, torch.uint8, "cuda:0")
    gpus.rank(**gpus.nccl_env(0)).hold("x", 4, torch.uint8, "cuda:0").run(write)
    assert reader.run(lambda me: me.tensor.tolist()) == [7] * 4


@pytest.mark.stand_in
def test_where_only_nvml_sees_gpus_the_group_does_without_nccl(gpus, tmp_path):
    def reduce(me):
        assert (torch.cuda.device_count(), torch.cuda.is_available()) == (2, False)
        join(tmp_path, 0, 1)
        dist.all_reduce(torch.ones(1))
        return gpu_backend()

    Path(gpus.env["STAND_IN_FOLDER"], "no-fabric-manager").touch()
    assert gpus.rank().run(reduce) == "gloo"
