import pickle
import platform
import queue as stdlib
import resource
import threading
import types

import numpy as np
import pytest
import torch

import shmd
from shmd_client.sync import items
from tests.harness import gpu
from tests.harness.mappings import mapping_of
from tests.harness.waiting import wait_for


class Tagged(torch.Tensor):
    pass


def grid():
    return torch.arange(24.0).view(2, 3, 2, 2)


TENSORS = {
    "scalar": lambda: torch.tensor(3),
    "empty": lambda: torch.empty(0, 3),
    "row of a large one": lambda: torch.arange(1 << 21).view(-1, 4)[77],
    "strided": lambda: grid()[:, ::2],
    "expanded": lambda: torch.arange(3).expand(4, 3),
    "channels last": lambda: grid().contiguous(memory_format=torch.channels_last),
    "bfloat16": lambda: grid().bfloat16(),
    "bool": lambda: grid() > 4,
    "conjugated": lambda: (grid() * 1j).conj(),
    "negated": lambda: (grid() * 1j).conj().imag,
    "with a gradient": lambda: grid().requires_grad_(),
    "parameter": lambda: torch.nn.Parameter(grid(), requires_grad=False),
    "sparse": lambda: grid().to_sparse(),
    "sparse with a gradient": lambda: grid().to_sparse().requires_grad_(),
    "sparse parameter": lambda: torch.nn.Parameter(grid().to_sparse()),
    "uncoalesced": lambda: torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,)),
    "compressed": lambda: grid().to_sparse_csr(dense_dim=2).requires_grad_(),
    "subclass": lambda: grid().as_subclass(Tagged),
    "in /dev/shm": lambda: grid().share_memory_(),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("padding", [0, 5 << 20])
@pytest.mark.parametrize("name", TENSORS)
def test_an_ordinary_tensor_arrives_as_it_was(client, name, padding):
    queue, sent = client.queue("q"), TENSORS[name]()
    queue.put((sent, bytes(padding), sent))
    got, padded, again = queue.get()
    torch.testing.assert_close(got, sent, rtol=0, atol=0, check_stride=name == "channels last")
    assert (type(got), got.requires_grad) == (type(sent), sent.requires_grad)
    assert again is got and len(padded) == padding
    assert got.is_leaf
    del got, again
    wait_for(lambda: all(info.kind != "message" for info in client.list()), "its memory is freed")


@pytest.mark.parametrize("note", [None, "an attribute"])
def test_a_sparse_tensor_shares_its_values_and_then_lets_go(client, note):
    queue, values = client.queue("q"), client.acquire("t", 2)
    sent = torch.sparse_coo_tensor([[0, 3]], values, (4,), check_invariants=False)
    if note:
        sent.note = note
    queue.put(sent)
    got = queue.get()
    values += 1
    assert (got.to_dense().tolist(), getattr(got, "note", None)) == ([1, 0, 0, 1], note)
    del values, sent, got
    wait_for(lambda: not client.list("t"))


@pytest.mark.parametrize("elements", [4, 1 << 21])
def test_put_takes_a_snapshot_and_leaves_the_original_alone(client, elements):
    queue, tensor, array = client.queue("q"), torch.ones(elements), np.ones(elements)
    queue.put({"tensor": tensor, "array": array})
    tensor += 1
    array += 1
    got = queue.get()
    got["array"] += 4
    assert (got["tensor"].max(), got["array"].max()) == (1, 5)
    assert not tensor.is_shared()
    assert (mapping_of(got["tensor"]) is not None) == (elements > 4)


def test_shared_things_go_by_reference(client, peer):
    def serve(me):
        row, array, replies = me.client.queue("q").get()
        row += 1
        array += 2
        replies.put("done")

    tensor, replies = client.acquire("t", (3, 2)), client.queue("replies")
    client.queue("q").put((tensor[0], tensor[1].numpy(), replies))
    peer().run(serve)
    assert replies.get() == "done"
    assert tensor.tolist() == [[1, 1], [2, 2], [0, 0]]


def test_a_subclass_over_shared_memory_stays_shared(client):
    queue, tensor = client.queue("q"), client.acquire("t", 2)
    queue.put(tensor.as_subclass(Tagged))
    assert type(queue.get().add_(1)) is Tagged
    assert tensor.tolist() == [1, 1]


def test_an_item_that_is_not_sent_leaves_no_ticket(client):
    queue = client.queue("q", 1)
    with pytest.raises(shmd.InvalidRequest, match=r"obj\[1\], of type lock"):
        queue.put([client.acquire("t", 1), threading.Lock()])
    queue.put("first")
    with pytest.raises(stdlib.Full):
        queue.put_nowait([client.acquire("t", 1), torch.ones(1 << 21)])
    assert sum(segment.tickets for segment in client.list()) == 0
    wait_for(lambda: not client.list("t"))
    assert queue.get() == "first" and queue.empty()


def test_the_error_gives_the_path_to_what_cannot_be_pickled(client):
    item = {"logits": torch.ones(2), "jobs": [types.SimpleNamespace(done=threading.Lock())]}
    with pytest.raises(shmd.InvalidRequest, match=r"""/q".*obj\['jobs'\]\[0\]\.done, of"""):
        client.queue("q").put(item)


def test_an_interrupted_put_leaves_the_tickets_of_the_one_before(client, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    queue = client.queue("q")
    queue.put(client.acquire("t", 4).fill_(7))
    monkeypatch.setattr(items.Encoder, "encode", interrupt)
    with pytest.raises(KeyboardInterrupt):
        queue.put(None)
    assert client.list("t")[0].tickets == 1
    assert queue.get().tolist() == [7] * 4


@pytest.mark.cuda
def test_put_finishes_gpu_work_first(gpus):
    def produce(me):
        me.tensor = me.client.acquire("t", 64, torch.uint8, "cuda:0")
        gpu.fill_slowly(me.tensor, 9)
        me.client.queue("q").put(me.tensor)

    def consume(me):
        tensor = me.client.queue("q").get()
        return str(tensor.device), tensor.unique().tolist()

    consumer = gpus.rank().start(consume)
    gpus.rank().run(produce)
    assert consumer.result() == ("cuda:0", [9])


@pytest.mark.cuda
def test_an_ordinary_gpu_tensor_outlives_its_producer(gpus):
    consumer, producer = gpus.rank(), gpus.rank()
    consumer.run(lambda me: me.client.queue("q").qsize())
    producer.run(lambda me: me.client.queue("q").put(torch.arange(6, device="cuda")[::2]))
    producer.exit()
    got = consumer.run(lambda me: (str((t := me.client.queue("q").get()).device), t.tolist()))
    assert got == ("cuda:0", [0, 2, 4])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's malloc")
def test_a_getter_does_not_fault_in_each_items_memory_afresh(peer):
    def faults_in_the_last_rounds(me):
        queue, item, counts = me.client.queue("q"), torch.ones(1 << 18), []
        for _ in range(30):
            for _ in range(6):
                queue.put(item)
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
            assert all(got[-1] == 1 for got in [queue.get() for _ in range(6)])
            counts.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
        return sum(counts[-10:]), item.nbytes // resource.getpagesize()

    # Whether malloc gives the pages back also depends on what else lies in a process's heap.
    for _ in range(4):
        faults, pages_in_an_item = peer().run(faults_in_the_last_rounds)
        assert faults < 10 * pages_in_an_item


class Enclosing:
    """Pickles what it holds by itself, as a wrapper around cloudpickle does."""

    def __init__(self, inner):
        self._inner = inner

    def __reduce__(self):
        return pickle.loads, (pickle.dumps(self._inner),)


def test_a_handle_in_a_pickle_of_the_items_own_is_carried_like_any_other(client):
    queue, counter = client.queue("q", 1), client.counter("n")
    queue.put(Enclosing(counter))
    with pytest.raises(stdlib.Full):
        queue.put_nowait(Enclosing(counter))
    assert client.list("n")[0].tickets == 1
    assert queue.get().add() == counter.value == 1
