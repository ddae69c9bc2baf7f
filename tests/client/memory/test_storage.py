import copy
import faulthandler
import io
import pickle
import resource
import signal

import pytest
import safetensors.torch
import torch

from shmd_client.torch_glue.tensors import find_dtype


def save_and_load(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


def test_torch_knows_that_it_is_shared_and_leaves_it_where_it_is(client):
    tensor = client.acquire("x", 4)
    address = tensor.data_ptr()
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(tensor[1:])
    module.share_memory()
    assert tensor.is_shared()
    assert module.weight.is_shared()
    assert tensor.share_memory_().data_ptr() == address == module.weight.data_ptr() - 4


@pytest.mark.parametrize("shape", [(2, 3), (0,), ()])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, torch.clone, save_and_load, lambda t: pickle.loads(pickle.dumps(t))],
)
def test_copies_are_private_and_ordinary(client, duplicate, shape):
    tensor = client.acquire("x", shape, init=lambda t: t.fill_(2))
    private = duplicate(tensor)
    assert torch.equal(private, tensor)
    assert not private.is_shared()
    private += 1
    assert tensor.eq(2).all()


def through_safetensors(tensor):
    return safetensors.torch.load(safetensors.torch.save({"x": tensor}))["x"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["acquire", "load"])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, save_and_load, through_safetensors, lambda t: pickle.loads(pickle.dumps(t))],
)
def test_every_dtype_is_copied_unless_an_ordinary_tensor_fails_alike(client, way, duplicate):
    def outcome(tensor):
        try:
            result = duplicate(tensor)
        except Exception as error:  # torch or safetensors cannot do this for the dtype at all
            return type(error)
        return result.dtype, result.is_shared(), result.view(torch.uint8).tolist()

    data, worked = torch.arange(32, dtype=torch.uint8) % 2, set()
    for dtype in {d for d in vars(torch).values() if isinstance(d, torch.dtype) and find_dtype(d)}:
        plain = data.clone().view(dtype)
        if way == "load":
            shared = client.load(str(dtype), lambda plain=plain: plain)
        else:
            shared = client.acquire(str(dtype), plain.shape, dtype)
            shared.view(torch.uint8).copy_(data)
        if outcome(shared) == (dtype, False, data.tolist()):
            worked.add(dtype)
        else:
            assert outcome(shared) == outcome(plain), dtype
    assert worked >= {torch.float32, torch.bfloat16, torch.bool, torch.float8_e4m3fn, torch.uint16}


def test_the_storages_own_copies_are_ordinary(client):
    storage = client.acquire("x", 2, torch.uint8, init=lambda t: t.fill_(7)).untyped_storage()
    assert type(storage.new()) is torch.UntypedStorage
    for duplicate in (copy.copy(storage), copy.deepcopy(storage), storage.clone()):
        assert type(duplicate) is torch.UntypedStorage
        assert duplicate.tolist() == [7, 7]


def test_an_exception_may_drop_the_last_reference_to_a_tensors_storage(rank):
    def fail(me):
        with pytest.raises(ZeroDivisionError):
            print(me.tensor.untyped_storage(), 1 / 0)
        return me.tensor.is_shared(), torch.ones(1).is_shared()

    assert rank().hold("x", 4).run(fail) == (True, False)


def test_a_tensor_cannot_grow_into_a_private_copy(client):
    tensor = client.acquire("x", 4)
    address = tensor.data_ptr()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(5)
    assert tensor.data_ptr() == address


def test_a_write_after_a_failed_resize_never_reaches_a_neighbour(daemon, rank):
    neighbours = [daemon.client().acquire(str(number), 1024) for number in range(64)]

    def overrun(me):
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        me.tensors = [me.client.attach(str(number)) for number in range(64)]
        with pytest.raises(RuntimeError):
            me.tensors[-1].resize_(2048)
        me.tensors[-1].fill_(1)

    victim = rank().start(overrun)
    try:
        victim.result()  # a torch that restores the shape
    except EOFError:
        victim.process.join(20)
        assert victim.process.exitcode == -signal.SIGBUS
    assert not any(neighbour.any() for neighbour in neighbours[:-1])


def test_a_default_device_does_not_move_it(client):
    with torch.device("meta"):
        assert client.acquire("x", 2).device.type == "cpu"
