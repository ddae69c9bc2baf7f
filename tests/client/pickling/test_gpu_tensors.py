"""Every kind of shared GPU tensor, by every way to another process."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from shmd_client.memory.mapping import containing
from shmd_client.spawn.child import Carried, Payload
from shmd_client.sync.items import Encoder
from tests.harness.gpu import contexts
from tests.harness.importable import ParameterSubclass, Subclass

pytestmark = pytest.mark.cuda


def dense_kinds():
    ones = torch.ones(4, device="cuda")
    module = torch.nn.Linear(2, 2).cuda()
    module.buffer = torch.nn.Buffer(ones.clone())
    subclasses = ones.clone().as_subclass(Subclass), ParameterSubclass(ones.clone())
    return [module.weight, module.buffer, *subclasses, ones.to(torch.uint16).as_subclass(Subclass)]


def composite_kinds():
    rows = [torch.ones(2), torch.ones(3)]
    nested = [torch.nested.nested_tensor(rows, layout=way) for way in (torch.strided, torch.jagged)]
    sparse = [torch.eye(3).to_sparse(layout=way) for way in (torch.sparse_coo, torch.sparse_csr)]
    return [tensor.cuda() for tensor in (*sparse, *nested)]


def send(me, make, way):
    me.sent = me.client.share(make())
    if way == "queue":
        return me.client.queue("q").put(me.sent)
    if way == "multiprocessing":
        return bytes(ForkingPickler.dumps(me.sent))
    me.shipment = Carried()
    return Payload(me.shipment).pack(me.sent).structure()


def receive(me, data):
    me.got = pickle.loads(data) if data else me.client.queue("q").get()
    return [type(tensor) for tensor in me.got], contexts()


WAYS = pytest.mark.parametrize("way", ["multiprocessing", "spawn", "queue"])


@WAYS
def test_a_buffer_or_subclass_arrives_shared_and_costs_no_context(gpus, way):
    sender, receiver = gpus.rank(), gpus.rank()
    kinds, touched = receiver.run(receive, sender.run(send, dense_kinds, way))
    names = ["Parameter", "Tensor", "Subclass", "Parameter", "Subclass"]  # as torch pickles them
    assert ([kind.__name__ for kind in kinds], touched) == (names, [])
    receiver.run(lambda me: [tensor.detach().fill_(5).tolist() for tensor in me.got] and None)
    assert sender.run(lambda me: {t.flatten()[0].item() for t in me.sent}) == {5}


@WAYS
def test_a_sparse_or_nested_tensor_arrives_shared(gpus, way):
    def double(me):
        assert all(tensor.is_cuda and containing(tensor.values().data_ptr()) for tensor in me.got)
        return [tensor.values().mul_(2).tolist() for tensor in me.got]

    sender, receiver = gpus.rank(), gpus.rank()
    receiver.run(receive, sender.run(send, composite_kinds, way))
    doubled = [[2] * 3, [2] * 3, [2] * 5, [2] * 5]
    assert receiver.run(double) == doubled
    assert sender.run(lambda me: [tensor.values().tolist() for tensor in me.sent]) == doubled


class Refills:
    def __init__(self, buffer, value):
        self._buffer, self._value = buffer, value

    def __reduce__(self):
        return list, ([self._buffer.fill_(self._value)[:]],)


def test_a_buffer_that_hooks_fill_again_and_again(gpus):
    def share(me):
        buffer = torch.zeros(4, device="cuda")
        shared = me.client.share([Refills(buffer, value) for value in (1, 2, 3)])
        return [(part.is_cuda, part.unique().tolist()) for (part,) in shared]

    assert gpus.rank().run(share) == [(True, [1]), (True, [2]), (True, [3])]


def test_a_message_has_no_second_copy_of_a_recurrent_layers_weights(gpus):
    def size(me):
        layer = torch.nn.LSTM(100, 100).cuda()
        weights = sum(weight.nbytes for weight in layer.parameters())
        parts = Encoder().encode(layer, me.client.queue("q").mapping, "It")
        return len(parts[0]) / weights

    assert gpus.rank().run(size) < 0.1
