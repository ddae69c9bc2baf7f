"""A posted NCCL receive occupies the GPU until its send comes, which here is only afterwards."""

import datetime
import gc
import os
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist

from shmd_client.memory.cuda import pending
from tests.harness.gpu import own_gpu
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.cuda


@pytest.fixture
def pair(gpus, tmp_path):
    """A receiver and a sender, which NCCL has connected."""

    def join(me, index):
        torch.cuda.set_device(own_gpu(index))
        limit = datetime.timedelta(seconds=100)
        dist.init_process_group("shmd", f"file://{tmp_path}/store", limit, 2, index)
        me.message = torch.zeros(4, device="cuda")
        dist.send(me.message, 0) if index else dist.recv(me.message, 1)
        torch.cuda.synchronize()

    ranks = [gpus.rank(**gpus.nccl_env(index)).start(join, index) for index in range(2)]
    for rank in ranks:
        rank.result()
    return ranks


def send(me):
    dist.send(me.message.fill_(7), 0)
    torch.cuda.synchronize()


def names(me):
    return [info.name.removeprefix("/default/") for info in me.client.list("/default/")]


def test_dropped_tensors_do_not_wait_for_it_and_are_freed_after_it(gpus, pair):
    def post_and_drop(me):
        target = me.client.acquire("target", 4, device="cuda", keep=60)
        cycle = [me.client.acquire("collected", 4, device="cuda")]
        cycle.append(cycle)
        pinned = me.client.acquire("pinned", 4, pin=True)
        me.work = dist.irecv(target, 1)
        del cycle
        gc.collect()
        del pinned
        return names(me), me.work.is_completed()

    receiver, sender = pair
    assert receiver.start(post_and_drop).result(40) == (["collected", "pinned", "target"], False)
    sender.run(send)
    # With the receiver's main thread blocked, and then with it running.
    wait_for(lambda: not gpus.daemon.client().list("collected"))
    wait_for(lambda: receiver.run(names) == ["target"])
    assert sender.run(lambda me: me.client.attach("target").tolist()) == [7] * 4


def test_unpinning_does_not_wait_for_one_that_was_posted_later(gpus, pair):
    def post_twice(me):
        pinned = me.client.acquire("pinned", 4, pin=True)
        me.works = [dist.irecv(me.message, 1)]
        del pinned
        me.works.append(dist.irecv(me.message, 1))

    def carry_on(me):
        wait_for(me.works[0].is_completed)
        me.client.acquire("dropped", 1, device="cuda")
        return "pinned" in names(me)

    receiver, sender = pair
    receiver.run(post_twice)
    sender.run(send)
    assert receiver.start(carry_on).result(40)
    sender.run(send)
    wait_for(lambda: receiver.run(names) == [])


def test_creating_goes_on_while_another_thread_waits_for_it(pair):
    def create(me):
        me.tensor = me.client.acquire("sent", 4, device="cuda")
        me.work = dist.irecv(me.message, 1)
        me.sending = ThreadPoolExecutor(1).submit(ForkingPickler.dumps, me.tensor)
        me.new = me.client.acquire("new", 4, device="cuda")
        return me.new.tolist(), me.sending.done()

    receiver, sender = pair
    assert receiver.start(create).result(40) == ([0] * 4, False)
    sender.run(send)
    assert receiver.run(lambda me: bool(me.sending.result(40)))


def test_an_exit_gives_up_on_one_whose_send_never_comes(gpus, pair):
    def post(me):
        pending._EXIT_SECONDS_IN_GROUP = 0.2
        os.held_to_the_end = me.client.acquire("x", 4, device="cuda"), dist.irecv(me.message, 1)

    pair[0].run(post)
    pair[0].exit()
    wait_for(lambda: gpus.pool().used == 0)
