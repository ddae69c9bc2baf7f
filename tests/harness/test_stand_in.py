"""The stand-in is strict. If it were not, the tests that run on it could not fail."""

import ctypes
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import torch.distributed as dist

from tests.harness.gpu import contexts, in_forked_child

pytestmark = [pytest.mark.cuda, pytest.mark.stand_in]


def test_the_host_cannot_read_a_gpus_memory(gpus):
    def read(me):
        tensors = torch.ones(1, device="cuda"), me.client.acquire("x", 1, device="cuda")
        addresses = [tensor.data_ptr() for tensor in tensors]
        return [in_forked_child(lambda at=at: ctypes.string_at(at, 1)) for at in addresses]

    assert gpus.rank().run(read) == [-signal.SIGSEGV] * 2


def test_work_is_pending_for_all_but_the_work_that_follows_it(gpus):
    def launch(me):
        me.host = torch.zeros(2, pin_memory=True)
        me.stream, other = torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(me.stream):
            me.host.copy_(me.tensor.add_(1).mul_(3), non_blocking=True)
        with torch.cuda.stream(other):
            unordered = me.tensor.tolist()
        return unordered, me.host.tolist()

    def follow(me):
        torch.cuda.current_stream().wait_stream(me.stream)
        return me.tensor.tolist(), me.host.tolist()

    writer, reader = (gpus.rank().hold("x", 2, device="cuda") for _ in range(2))
    assert writer.run(launch) == ([0, 0], [0, 0])
    assert reader.run(lambda me: me.tensor.tolist()) == [0, 0]
    assert writer.run(follow) == ([3, 3], [3, 3])
    assert reader.run(lambda me: me.tensor.tolist()) == [3, 3]


def test_a_receive_blocks_the_gpu_and_not_the_host(gpus, tmp_path):
    def join(me, index):
        gpu = torch.device("cuda", index)
        dist.init_process_group("nccl", f"file://{tmp_path}/s", None, 2, index, device_id=gpu)
        me.tensor = torch.full([2], index * 7.0, device=gpu)

    def post(me):
        dist.irecv(me.tensor, 1)
        me.waiting = ThreadPoolExecutor(1).submit(torch.cuda.synchronize)
        return bool(wait([me.waiting], timeout=0.2).done)

    receiver, sender = (gpus.rank().start(join, index) for index in range(2))
    receiver.result(), sender.result()
    assert not receiver.run(post)
    sender.run(lambda me: dist.send(me.tensor, 0))
    assert receiver.run(lambda me: me.waiting.result(20) or me.tensor.tolist()) == [7, 7]


def test_a_kernel_writes_only_its_own_elements(gpus):
    ranks = [gpus.rank().hold("x", 4, device="cuda") for _ in range(2)]
    for index, rank in enumerate(ranks):
        rank.run(lambda me, index: me.tensor[index::2].fill_(index + 1).shape, index)
    assert [rank.run(lambda me: me.tensor.tolist()) for rank in ranks][-1] == [1, 2, 1, 2]


def test_a_gpu_can_be_full_and_its_new_memory_is_dirty(gpus):
    def fill(me):
        held = torch.empty(200 << 20, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty_like(held)
        return held[0].item(), contexts()

    assert gpus.rank().run(fill) == (0xA5, [0])


def test_a_bad_access_ends_the_use_of_cuda(gpus):
    def write(me):
        for attempt in (me.tensor.zero_, torch.cuda.synchronize):
            with pytest.raises(RuntimeError, match="illegal memory access"):
                attempt()

    gpus.rank().hold("x", 1, device="cuda", readonly=True).run(write)


def test_a_kernel_that_nothing_serves_is_an_error(gpus):
    def launch(me):
        with pytest.raises(RuntimeError, match=r"CUDA error"):
            torch.quantize_per_tensor(torch.ones(4), 1, 0, torch.qint8).cuda().dequantize()

    gpus.rank().run(launch)
