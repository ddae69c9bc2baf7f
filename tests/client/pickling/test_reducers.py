import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import shmd
from tests.harness.programs import run


def dumps(thing):
    return bytes(ForkingPickler.dumps(thing))


class Tagged(torch.Tensor):
    pass


VIEWS = {
    "whole": lambda t: t,
    "strided": lambda t: t.t()[1:, ::2],
    "expanded": lambda t: t[0].expand(5, 4),
    "another dtype": lambda t: t.view(torch.float32),
    "conjugate": lambda t: t.conj(),
    "negated": lambda t: t.conj().imag,
    "empty": lambda t: t[:0],
    "parameter": lambda t: torch.nn.Parameter(t),
    "leaf": lambda t: t.detach().requires_grad_(),
    "through numpy": lambda t: torch.from_numpy(t.numpy()[1:]),
    "through dlpack": lambda t: torch.from_dlpack(t[1:]),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_arrives_as_it_was_and_over_the_same_memory(client, rank, view):
    tensor = client.acquire("x", (3, 4), torch.complex64, init=lambda t: t.normal_())
    sent = view(tensor)
    address = sent.data_ptr()

    def describe(t):
        return type(t), t.dtype, t.shape, t.stride(), t.requires_grad

    receiver = rank(client)
    receiver.run(lambda me, data: setattr(me, "t", pickle.loads(data)), dumps(sent))
    tensor += 1 + 2j
    assert receiver.run(lambda me: (describe(me.t), me.t.tolist())) == (
        describe(sent),
        sent.tolist(),
    )
    assert sent.data_ptr() == address


def test_a_tensor_outlives_its_sender_and_can_be_sent_on(daemon, rank):
    first, second, third = rank(), rank(), rank()
    data = first.run(lambda me: dumps(me.client.acquire("x", 2, init=lambda t: t.fill_(1))))
    first.kill()
    data = second.run(lambda me: dumps(pickle.loads(data).add_(1)))
    second.exit()
    assert third.run(lambda me: pickle.loads(data).tolist()) == [2, 2]
    daemon.wait_until_empty()
    with pytest.raises(shmd.NotFound, match="until it is first received"):
        pickle.loads(data)


def test_an_unredeemed_ticket_becomes_a_timer_when_its_sender_ends(daemon, rank):
    sender = rank()
    sender.run(lambda me: dumps(me.client.acquire("x", 1)))
    assert daemon.client().list()[0].expires is None
    sender.exit()
    assert 590 < daemon.client().list()[0].expires <= 600


def test_tensors_over_one_segment_share_a_ticket_and_keep_their_aliasing(client):
    tensor = client.acquire("x", 100)
    data = dumps(list(tensor))
    assert client.list("x")[0].tickets == 1
    rows = pickle.loads(data)
    assert len({row.untyped_storage()._cdata for row in rows}) == 1
    assert client.list("x")[0].tickets == 0


def test_a_readonly_tensor_arrives_readonly(client, rank):
    tensor = client.acquire("x", 1)
    rank(client).run(
        lambda me, data: pickle.loads(data).add_(1), dumps(client.attach("x", readonly=True))
    )
    assert tensor.item() == 0


def test_sparse_tensors_and_subclasses_keep_their_values_shared(client):
    values = client.acquire("x", 2)
    sparse = torch.sparse_coo_tensor([[0, 3]], values, (4,), check_invariants=False)
    received = pickle.loads(dumps((sparse, values.as_subclass(Tagged))))
    values += 1
    assert received[0].to_dense().tolist() == [1, 0, 0, 1]
    assert received[1].tolist() == [1, 1]


def test_other_tensors_are_left_to_torch(client):
    held = client.acquire("x", 2)
    plain, empty, meta = pickle.loads(
        dumps((torch.ones(2), torch.ones(0), torch.ones(2, device="meta")))
    )
    assert (plain.tolist(), empty.shape, meta.is_meta) == ([1, 1], (0,), True)
    assert client.list("x")[0].tickets == 0
    with pytest.raises(RuntimeError, match="non-leaf"):
        dumps(held.requires_grad_()[1:])


JOB = """
import multiprocessing, shmd

def produce(client, queue):
    queue.put(client.acquire("made", 1).add_(1))

def add(tensor):
    return tensor.add_(1)

if __name__ == "__main__":
    client = shmd.Client()
    multiprocessing.set_forkserver_preload(["torch"])
    for method in ("fork", "spawn", "forkserver"):
        context = multiprocessing.get_context(method)
        queue = context.Queue()
        producer = context.Process(target=produce, args=(client, queue))
        producer.start()
        producer.join()
        tensor = queue.get()
        pool = context.Pool(1)
        returned = pool.apply(add, (tensor,))
        pool.close()
        pool.join()
        print(tensor.item(), returned.data_ptr() == tensor.data_ptr())
        client.remove("made")
"""


def test_queues_and_pools_under_every_start_method(daemon, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    assert run([sys.executable, tmp_path / "job.py"], daemon.env).splitlines() == ["2.0 True"] * 3
    daemon.wait_until_empty()
    assert daemon.metric("shmd_client_crashes_total") == 0
