"""Every pickler of shmd's, with what torch's own reduction does not load."""

import copyreg
import pickle

import pytest
import torch

from shmd_client.loader import batches
from shmd_client.loader.batches import Arena
from shmd_client.loader.dataset_transfer import Wrapped
from shmd_client.memory import segments
from shmd_client.spawn.child import Carried, Payload
from shmd_protos.v1 import shmd_pb2 as pb


class Tagged(torch.Tensor):
    pass


def carrier(client):
    return segments.allocate(client._link, pb.Spec(kind="loader", pool="cpu", nbytes=0))


def as_batch(client, value):
    message = batches.pack(0, value, held := carrier(client), None, Arena(held.link))
    _, received = batches.unpack(bytearray(message))
    return received.reraise() if hasattr(received, "reraise") else received


def as_dataset(client, value):
    wrapped = Wrapped(value, carrier(client))  # which keeps the tickets
    return pickle.loads(pickle.dumps(wrapped)).value


def as_argument(client, value):
    payload = Payload(Carried())  # which keeps the tickets
    return pickle.loads(payload.pack(value).structure())


def as_item(client, value):
    queue = client.queue("items")
    queue.put(value)
    return queue.get()


def as_object(client, value):
    return client.share(value)


SENDERS = [as_batch, as_dataset, as_argument, as_item]


@pytest.mark.parametrize("send", [*SENDERS, as_object])
@pytest.mark.parametrize("dtype", [torch.uint16, torch.float8_e4m3fn])
def test_a_dtype_that_has_no_typed_storage(client, send, dtype):
    ordinary, noted = torch.arange(4).to(dtype), torch.ones(2).to(dtype)
    noted.note = "a plain tensor with attributes is reduced as a subclass is"
    shared = client.share(ordinary, readonly=False)
    sent = [ordinary[:0], noted, ordinary.as_subclass(Tagged), shared, shared.as_subclass(Tagged)]
    got = send(client, sent)
    assert [(type(t), t.dtype, t.float().tolist()) for t in got] == [
        (type(t), dtype, t.float().tolist()) for t in sent
    ]
    if send is not as_object:
        assert got[-1].data_ptr() == got[-2].data_ptr() == shared.data_ptr()


@pytest.mark.parametrize("send", SENDERS)
def test_a_subclass_keeps_the_reducer_that_was_registered_for_it(client, send, monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, Tagged, lambda _: (str, ("its own",)))
    assert send(client, torch.ones(1).as_subclass(Tagged)) == "its own"
