"""Models that fill most of a GPU, or that write to themselves as they run."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import shmd
from shmd_client.memory.mapping import containing
from tests.harness.gpu import contexts
from tests.harness.importable import SelfWriting
from tests.harness.waiting import wait_for

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(600)]

MIB = 1 << 20


def filling(share):
    """A model that takes that share of cuda:0, with a cycle and with tied weights."""
    count = int(share * torch.cuda.get_device_properties(0).total_memory) // (12 * MIB)
    model = torch.nn.Module()
    model.weights = torch.nn.ParameterList(
        torch.full((3 * MIB,), float(number), device="cuda") for number in range(count)
    )
    model.tied, model.part, model.cycle = model.weights[1], model.weights[2].data[5:], [model]
    return model


def load_filling(me, share):
    me.model = model = me.client.load("m", lambda: filling(share), device="cuda")
    assert model.tied is model.weights[1]
    assert model.part.data_ptr() == model.weights[2].data_ptr() + 20
    ends = [(weight[0].item(), weight[-1].item()) for weight in model.weights]
    assert ends == [(number, number) for number in range(len(ends))]
    return shmd.private_bytes(model), torch.cuda.memory_reserved(), contexts()


def with_context(gpus):
    """A rank, and how much of the GPU is in use with it."""
    rank = gpus.rank()
    rank.run(lambda me: (torch.ones(1, device="cuda").item(), torch.cuda.empty_cache()))
    return rank, gpus.measured().device_used


@pytest.mark.whole_gpu
@pytest.mark.parametrize("share", [0.2, 0.55, 0.85])
def test_a_model_that_is_built_on_the_gpu_ends_there_once(gpus, share):
    builder, idle = with_context(gpus)
    assert builder.start(load_filling, share).result(500) == (0, 0, [0])
    pool = gpus.measured()
    assert pool.used > (share - 0.05) * pool.capacity / 0.9
    assert pool.device_used - idle == pytest.approx(pool.used, abs=gpus.is_real * 256 * MIB)
    assert gpus.rank().run(load_filling, share) == (0, 0, [0])


@pytest.mark.stand_in
def test_a_model_that_fits_once_evicts_nothing_to_be_there_twice(gpus):
    rank = gpus.rank().hold("kept", 60 * MIB, torch.uint8, "cuda", keep=600).hold("cpu", 1)
    rank.run(load_filling, 0.45)
    assert rank.run(lambda me: len(me.client.list("kept"))) == 1


@pytest.mark.stand_in
def test_a_build_that_ends_on_the_cpu_leaves_the_gpu_its_room(gpus):
    def load(me):
        model = me.client.load("m", lambda: filling(0.85).cpu().weights, device="cuda")
        return model[3][-1].item()

    assert gpus.rank().run(load) == 3


def test_a_failed_load_spares_the_frames_of_an_error_that_was_being_handled(gpus):
    def errors():
        while True:
            try:
                raise KeyError
            except KeyError as error:
                yield error

    def fail(me):
        source = errors()
        try:
            raise next(source)
        except KeyError:
            with pytest.raises(ZeroDivisionError):
                me.client.load("m", lambda: 1 / 0, device="cuda")
        return type(next(source))

    assert gpus.rank().run(fail) is KeyError


def test_many_small_buffers_are_weights_and_stay_shared(gpus):
    def experts():
        layers = torch.nn.ModuleList(torch.nn.BatchNorm1d(128) for _ in range(64))
        for layer in layers:
            layer.register_buffer("packed", torch.ones(256, 768, dtype=torch.int32))
        return layers

    def load(me):
        model = me.client.load("m", experts, device="cuda")
        model[5](torch.eye(128, device="cuda"))
        return shmd.private_bytes(model)

    assert gpus.rank().run(load) == 64 * (2 * 128 * 4 + 8)  # BatchNorm's statistics


def test_a_recurrent_layers_weights_stay_side_by_side_as_cudnn_wants(gpus):
    def flattened():
        layer = torch.nn.LSTM(5, 5)
        flat = torch.nn.utils.parameters_to_vector(layer.parameters()).detach().cuda()
        torch.nn.utils.vector_to_parameters(flat, layer.parameters())
        return layer

    def load(me):
        weights = list(me.client.load("m", flattened, device="cuda").parameters())
        return len({w.untyped_storage() for w in weights}), [w.storage_offset() for w in weights]

    assert gpus.rank().run(load) == (1, [0, 100, 200, 220])


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def raises_midway():
    model = filling(0.6)
    raise KeyError(f"no weights for layer {len(model.weights)}")


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (raises_midway, KeyError, "no weights for layer"),
        (lambda: filling(0.6).misspelt, AttributeError, "misspelt"),
        (lambda: filling(1.1), torch.OutOfMemoryError, "out of memory"),
        (lambda: filling(0.95), shmd.OutOfMemory, r'"/default/m" needs 24.*MiB'),
        (lambda: [filling(0.85), iter(x for x in "")], shmd.InvalidRequest, "cannot be pickled"),
        (lambda: [filling(0.85), Unreadable()], shmd.InvalidRequest, "cannot be unpickled"),
    ],
    ids=["build", "attribute", "gpu", "pool", "pickling", "unpickling"],
)
def test_a_load_that_fails_leaves_the_gpu_as_it_was(gpus, build, error, words):
    def fail(me):
        with pytest.raises(error, match=words) as me.kept:  # as a notebook keeps the traceback
            me.client.load("m", build, device="cuda")
        return me.client.list(), torch.cuda.memory_reserved()

    rank, idle = with_context(gpus)
    assert rank.run(fail) == ([], 0)
    wait_for(lambda: gpus.measured().device_used == idle)
    assert gpus.rank().run(load_filling, 0.85) == (0, 0, [0])


@pytest.mark.stand_in
def test_a_model_that_its_caller_keeps_on_the_gpu_is_explained_and_unharmed(gpus):
    def fail(me):
        model = filling(0.6)
        with pytest.raises(shmd.OutOfMemory, match="something else refers to it"):
            me.client.load("m", lambda: model, device="cuda")
        return model.weights[3][-1].item(), me.client.list()

    assert gpus.rank().run(fail) == (3, [])


def train_steps(me, count):
    model = me.model
    for _ in range(count):
        model(torch.eye(4, device="cuda"))
    written = model.norm.num_batches_tracked, model.calls[0].count, model.first_rows[0]
    return [tensor.item() for tensor in written]


def load_self_writing(me, readonly=True):
    me.model = me.client.load("m", SelfWriting, device="cuda", readonly=readonly)


def test_each_process_has_its_own_small_buffers_and_shares_protected_weights(gpus):
    def write_weight(me):
        shared = {name for name, t in me.model.state_dict().items() if containing(t.data_ptr())}
        assert shared == {*dict(me.model.named_parameters()), "packed_weight", "bias_again"}
        with pytest.raises(RuntimeError, match="illegal memory access"):
            me.model.linear.weight.detach().zero_().tolist()

    ranks = gpus.rank(), gpus.rank()
    for count, rank in enumerate(ranks, 2):
        rank.run(load_self_writing)
        assert rank.run(train_steps, count) == [count] * 3
    ranks[0].run(write_weight)
    assert ranks[1].run(lambda me: me.model.linear.weight.any().item())
    ranks[1].run(load_self_writing)
    assert ranks[1].run(train_steps, 1) == [1] * 3


def test_a_writable_load_shares_its_buffers_too(gpus):
    for count, rank in enumerate((gpus.rank(), gpus.rank()), 1):
        rank.run(load_self_writing, False)
        assert rank.run(train_steps, 1) == [count] * 3


@pytest.mark.parametrize("how", ["load", "share"])
def test_a_receiver_gets_buffers_of_its_own_that_outlive_the_sender(gpus, how):
    def send(me):
        norm = torch.nn.BatchNorm1d(4).cuda()
        if how == "load":
            norm = me.client.load("m", lambda: norm, device="cuda")
        else:
            norm = me.client.share(norm, readonly=True)
        norm(torch.eye(4, device="cuda"))
        return bytes(ForkingPickler.dumps(norm))

    def receive(me, data):
        norm = pickle.loads(data)
        norm(torch.eye(4, device="cuda"))
        return norm.num_batches_tracked.item(), bool(containing(norm.weight.data_ptr()))

    sender = gpus.rank()
    data = sender.run(send)
    sender.exit()
    assert gpus.rank().run(receive, data) == (2, True)
