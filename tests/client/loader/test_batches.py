"""Whatever a worker sends arrives equal."""

import copyreg
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shmd_client.loader import batches
from shmd_client.loader.batches import SMALL, Arena
from shmd_client.memory import segments
from shmd_protos.v1 import shmd_pb2 as pb
from tests.harness.mappings import mapping_of
from tests.harness.waiting import wait_for


class Tagged(torch.Tensor):
    pass


@pytest.fixture(scope="module")
def send(_shared_daemon):
    link = _shared_daemon.client()._link
    carrier = segments.allocate(link, pb.Spec(kind="loader", pool="cpu", nbytes=0))
    arena = Arena(link)

    def send(value):
        _, received = batches.unpack(bytearray(batches.pack(0, value, carrier, None, arena)))
        return received.reraise() if hasattr(received, "reraise") else received

    return send


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rows", [0, 2, 400])
@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda x, dtype=dtype: x.to(dtype)
            for dtype in (torch.bool, torch.bfloat16, torch.uint16, torch.complex128)
        ),
        torch.sum,
        torch.t,
        torch.nn.Parameter,
        torch.Tensor.requires_grad_,
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda x: x.expand(3, *x.shape),
        lambda x: x[None, None].to(memory_format=torch.channels_last),
        lambda x: torch.complex(x, x).conj(),
        lambda x: torch.complex(x, x).conj().imag,
        lambda x: x.as_subclass(Tagged),
        lambda x: torch.quantize_per_tensor(x, 0.1, 3, torch.quint8),
    ],
)
def test_every_kind_of_tensor(send, make, rows):
    sent = make(torch.rand(rows, 1500))
    got = send(sent)
    assert (type(got), got.requires_grad) == (type(sent), sent.requires_grad)
    torch.testing.assert_close(got, sent, rtol=0, atol=0, check_stride=True)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_ends_with_its_last_reference(send, layout):
    got = send(torch.rand(400, 1500).to_sparse(layout=layout).requires_grad_())
    assert got.requires_grad and got.is_leaf
    reference = weakref.ref(got)
    del got
    assert reference() is None


def test_a_parameter_and_a_shared_tensor_keep_their_attributes(send, client):
    sent = [torch.nn.Parameter(torch.ones(1)), client.acquire("x", 1)]
    for tensor in sent:
        tensor.note = "kept"
    assert [tensor.note for tensor in send(sent)] == ["kept"] * 2


def test_a_nested_tensor(send):
    parts = [torch.rand(3), torch.rand(SMALL)]
    got = send(torch.nested.nested_tensor(parts, layout=torch.jagged))
    torch.testing.assert_close(list(got.unbind()), parts)


@pytest.mark.parametrize("rows", [0, 2, 400])
@pytest.mark.parametrize(
    "make",
    [
        np.asfortranarray,
        lambda x: x[::-2, ::3],
        lambda x: np.broadcast_to(x, (2, *x.shape)),
        lambda x: np.frombuffer(x.tobytes(), ">u4"),
        lambda x: x.astype("datetime64[s]"),
        lambda x: x.astype([("a", "i1"), ("b", "f8")]),
        lambda x: x[:, :20].astype(object),
    ],
)
def test_every_kind_of_array_arrives_writable(send, make, rows):
    sent = make(np.arange(rows * 500).reshape(rows, 500))
    got = send(sent)
    np.testing.assert_array_equal(got, pickle.loads(pickle.dumps(sent, 4)), strict=True)
    assert got.flags.writeable and not np.shares_memory(got, sent)


@settings(max_examples=60)
@given(st.data())
def test_any_views_of_one_storage(send, choices):
    base = torch.randint(
        0, 256, (choices.draw(st.sampled_from([64, 4 * SMALL])),), dtype=torch.uint8
    )
    views = []
    for dtype in choices.draw(st.lists(st.sampled_from([torch.uint8, torch.int16, torch.int64]))):
        whole = base.view(dtype)
        start, stop = sorted(choices.draw(st.integers(0, len(whole))) for _ in range(2))
        views.append(whole[start : stop : choices.draw(st.integers(1, 9))])
    got = send(views)
    assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(got, views, strict=True))


@pytest.mark.parametrize("length", [10, SMALL])
def test_overlapping_views_still_overlap(send, length):
    tokens = torch.arange(length)
    inputs, targets, again = send((tokens[:-1], tokens[1:], tokens))
    inputs[1] = -1
    assert (targets[0], again[1], tokens[1]) == (-1, -1, 1)


@pytest.mark.parametrize("length", [10, 10_000, SMALL])
def test_separate_storages_over_the_same_bytes_arrive_separate(send, length):
    tokens = np.arange(length)
    parts = send((torch.from_numpy(tokens), torch.from_numpy(tokens), tokens, tokens[:-1]))
    for number, part in enumerate(parts):
        part[0] = number
    assert [part[0] for part in parts] == [0, 1, 2, 3]


def test_a_reducer_that_is_registered_after_the_first_batch_is_used(send, monkeypatch):
    send(0)
    monkeypatch.setitem(copyreg.dispatch_table, type(threading.Lock()), lambda _: (str, ("lock",)))
    assert send(threading.Lock()) == "lock"


def test_a_view_travels_without_the_rest_of_its_storage(send):
    table = torch.rand(1000, 1000)
    row, column = send(table[5]), send(table[:, 5])
    assert row.untyped_storage().nbytes() == column.untyped_storage().nbytes() == 4000


def test_large_arrays_share_one_segment_that_small_ones_do_not_keep(send):
    left, right, array, labels = send(
        (torch.rand(SMALL), torch.rand(SMALL), np.ones(SMALL), torch.arange(64))
    )
    assert mapping_of(left) is mapping_of(right) is mapping_of(torch.from_numpy(array)) is not None
    assert mapping_of(labels) is None


def test_a_batch_that_cannot_be_pickled_leaves_no_ticket(send, client):
    with pytest.raises(TypeError, match="cannot pickle"):
        send((client.acquire("x", 4), threading.Lock()))
    gc.collect()
    wait_for(lambda: not client.list("x"))


def test_a_writable_shared_tensor_stays_shared_and_a_read_only_one_shows_private_writes(
    send, client
):
    writable = client.acquire("x", 4)
    readonly = client.attach("x", readonly=True).add_(5)
    shared, copied = send((writable[2:], readonly))
    shared += 1
    assert (writable.tolist(), copied.tolist()) == ([0, 0, 1, 1], [5] * 4)
    assert mapping_of(copied) is None
