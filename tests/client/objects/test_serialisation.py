"""Whatever torch or NumPy can pickle comes back equal, by each of the four ways in."""

import collections
import dataclasses
import functools
import gc
import itertools
import pickle
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import shmd
from shmd_client.memory.mapping import containing

_names = map(str, itertools.count())


def through_channel(client, obj):
    with client.channel(next(_names)) as channel:
        return channel.get(channel.publish(obj))


WAYS = {
    "share": lambda client, obj: client.share(obj),
    "load": lambda client, obj: client.load(next(_names), lambda: obj),
    "channel": through_channel,
    "records": lambda client, obj: client.records(next(_names), lambda: [obj])[0],
}


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


@pytest.fixture
def copy(way, client):
    return functools.partial(WAYS[way], client)


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Blob:
    """Pickles its bytes out of band, as Arrow does."""

    def __init__(self, data):
        self.data = data

    def __reduce_ex__(self, protocol):
        return Blob, (pickle.PickleBuffer(self.data),)


def with_note(tensor):
    tensor.note = "kept"
    return tensor


def grid():
    return torch.arange(24.0).reshape(4, 6)


def tensors():
    scales, points = torch.rand(4) + 0.1, torch.zeros(4, dtype=torch.int64)
    rows = [torch.ones(2, 3), torch.zeros(1, 3)]
    return {
        "scalar": torch.tensor(3.5),
        "empty": torch.empty(2, 0, 3),
        "transposed": grid().t(),
        "column": grid()[:, 2],
        "expanded": torch.arange(3).expand(5, 3),
        "windows": torch.arange(9).unfold(0, 3, 1),
        "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "negative": torch.randn(3, dtype=torch.complex64).conj().imag,
        "requires grad": grid().requires_grad_(),
        "in a graph": grid().requires_grad_() * 2,
        "parameter": with_note(torch.nn.Parameter(grid())),
        "frozen": torch.nn.Parameter(grid(), requires_grad=False),
        "attributes": with_note(grid()),
        "subclass": with_note(grid()[1].as_subclass(Tagged)),
        "coo": grid().to_sparse().requires_grad_(),
        "coo with attributes": with_note(grid().to_sparse()),
        "uncoalesced": torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,)),
        "csr": grid().to_sparse_csr().requires_grad_(),
        "bsc": grid().to_sparse_bsc((2, 2)),
        "quantised": torch.quantize_per_tensor(grid(), 0.5, 3, torch.qint8),
        "per channel": torch.quantize_per_channel(grid(), scales, points, 0, torch.quint8),
        "nested": torch.nested.nested_tensor(rows),
        "jagged": torch.nested.nested_tensor(rows, layout=torch.jagged),
        "meta": torch.empty(3, 4, device="meta"),
    }


def values(tensor):
    if tensor.is_nested:
        return [row.tolist() for row in tensor.unbind()]
    if tensor.is_meta:
        return tensor.shape
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return tensor.shape, tensor.resolve_conj().resolve_neg().tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_kind_of_tensor(copy, way):
    for name, original in tensors().items():
        result = copy(original)
        assert values(result) == values(original), name
        for quality in ("__class__", "dtype", "layout", "device", "requires_grad"):
            assert getattr(result, quality) == getattr(original, quality), (name, quality)
        assert getattr(result, "note", None) == getattr(original, "note", None), name
        if way != "records":
            assert shmd.private_bytes(result) == 0, name
            if original.layout == torch.strided and not original.is_nested:
                assert result.stride() == original.stride(), name


def test_every_dtype(copy):
    dtypes = {d for d in vars(torch).values() if isinstance(d, torch.dtype)}
    data = torch.arange(64, dtype=torch.uint8) % 2
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        originals = [data.clone().view(d) for d in dtypes if not str(d).startswith("torch.q")]
        for original, result in zip(originals, copy(originals), strict=True):
            assert result.dtype == original.dtype
            assert result.view(torch.uint8).equal(data)


def test_every_kind_of_array(copy, way, tmp_path):
    base = np.arange(24.0).reshape(4, 6)
    np.save(tmp_path / "file.npy", base)
    arrays = {
        "scalar": np.array(2),
        "empty": np.empty((0, 3), np.int16),
        "fortran": np.asfortranarray(base),
        "reversed": base[::-1, ::-2],
        "broadcast": np.broadcast_to(np.arange(3), (4, 3)),
        "big-endian": base.astype(">i4"),
        "text": np.array(["a", "bcd"]),
        "dates": np.array(["2020-01-02"], "datetime64[D]"),
        "structured": np.array([(1, 2.5)], [("a", "u1"), ("b", "f8")]),
        "field": np.array([(1, 2.5), (3, 4.5)], [("a", "u1"), ("b", "f8")])["b"],
        "recarray": np.rec.array([(1, 2.5)], names="a,b"),
        "masked": np.ma.array(base, mask=base > 20, fill_value=-1),
        "unmasked": np.ma.array(base),
        "memmap": np.load(tmp_path / "file.npy", mmap_mode="r"),
        "objects": np.array([{"a": 1}, None]),
    }
    for name, original in arrays.items():
        result = copy(original)
        assert type(result) is type(original), name
        assert result.dtype == original.dtype, name
        assert (result.shape, result.tolist()) == (original.shape, original.tolist()), name
        if way != "records" and name not in ("objects", "empty"):
            assert containing(result.ctypes.data), name
            assert result.strides == original.strides, name
            assert result.flags.writeable == original.flags.writeable, name
    assert copy(arrays["masked"]).fill_value == -1


def test_structures_keep_their_types_identities_and_cycles(copy):
    tensor = grid()
    original = collections.OrderedDict(a=Slotted(tensor), b=(tensor, {1, 2}, b"x" * 100_000))
    original["self"] = original
    result = copy(original)
    assert type(result) is collections.OrderedDict
    assert result["self"] is result
    assert result["a"].value is result["b"][0]
    assert result["b"][0].equal(tensor)
    assert result["b"][1:] == original["b"][1:]
    assert copy(None) is None


def test_storages_and_out_of_band_buffers(copy, way):
    tensor = torch.arange(8, dtype=torch.uint8)
    blobs = [Blob(bytearray(b"abc")), Blob(b""), Blob(b"read-only")]
    storage, part, blobs = copy((tensor.untyped_storage(), tensor[2:4], blobs))
    assert shmd.private_bytes(blobs) == (12 if way == "records" else 0)
    part += 10
    assert storage.tolist() == [0, 1, 12, 13, 4, 5, 6, 7]
    assert [bytes(blob.data) for blob in blobs] == [b"abc", b"", b"read-only"]
    address = np.frombuffer(blobs[0].data, np.uint8).ctypes.data
    assert bool(containing(address)) == (way != "records")


def test_tied_weights_stay_tied_and_the_model_trains(copy):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
    model[1].weight = model[0].weight
    result, state = copy(model), copy(model.state_dict())
    assert result[1].weight is result[0].weight
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    for each in (model, result):
        each(torch.tensor([1, 2])).sum().backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert result[0].weight.equal(model[0].weight)


def test_a_tensor_and_an_array_over_the_same_bytes_stay_aliased(copy):
    tensor = grid()
    result, array = copy((tensor, tensor.numpy()[1]))
    array += 100
    assert result[1].equal(tensor[1] + 100)


VIEWS = st.tuples(
    st.sampled_from(["uint8", "int16", "int64"]),
    st.integers(0, 40),
    st.integers(1, 5),
    st.integers(0, 2),
    st.booleans(),
)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(VIEWS, min_size=1, max_size=6))
def test_any_views_of_one_buffer_alias_as_they_did(client, views):
    buffer, originals = bytearray(range(200)), []
    for dtype, offset, length, step, as_array in views:
        # At any byte, so some are not aligned.
        flat = torch.frombuffer(buffer, dtype=getattr(torch, dtype), offset=offset, count=12)
        view = flat.as_strided((length,), (step,))
        originals.append(view.numpy() if as_array else view)
    results = client.share(originals)
    for index in range(len(views)):
        assert [r.tolist() for r in results] == [o.tolist() for o in originals]
        results[index][-1] = originals[index][-1] = 77 + index
    assert [r.tolist() for r in results] == [o.tolist() for o in originals]


def test_a_large_object_is_copied_exactly_whatever_its_sizes_and_alignments(client):
    data = np.random.default_rng(0).integers(0, 256, 40 << 20, np.uint8)
    sizes = [1, 63, 64, 16383, 16384, 16385, 16447, 100_001, (21 << 20) + 7]
    starts = itertools.accumulate((size + 3 for size in sizes), initial=1)
    arrays = [data[start : start + size] for start, size in zip(starts, sizes, strict=False)]
    # Overlapping a wider view makes the copy start off a cache line.
    arrays += [data[-100_003:], data[-64:].view(np.int64)]
    for original, result in zip(arrays, client.share(arrays), strict=True):
        assert np.array_equal(original, result)


def test_a_view_takes_only_its_part_and_saves_only_its_part(copy, tmp_path):
    big = torch.zeros(1000, 1000)
    rows = copy([big[3], big[5].as_subclass(Tagged), torch.zeros(100_000)])
    assert [row.untyped_storage().nbytes() for row in rows[:2]] == [4000, 4000]
    torch.save(rows[0], tmp_path / "row")
    assert (tmp_path / "row").stat().st_size < 10_000


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_sparse_tensor_lets_go_of_its_segment(daemon):
    shared = daemon.client().share(grid().to_sparse())
    assert daemon.used()
    del shared
    gc.collect()
    daemon.wait_until_empty()


def hooked():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model[0].register_forward_hook(functools.partial(print, threading.Lock()))
    return {"model": model}


def freed():
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    return {"w": tensor}


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda: {"a": [grid(), Slotted(threading.Lock())]}, "obj['a'][1].value, of type lock"),
        (hooked, "obj['model'][0]._forward_hooks["),
        (lambda: [1, sys.__stdin__], "obj[1], of type TextIOWrapper"),
        (freed, "obj['w'], of type Tensor"),
        (lambda: (n for n in "ab"), "obj, of type generator"),
        (lambda: functools.reduce(lambda a, _: [a], range(100_000), []), "RecursionError"),
    ],
)
def test_what_cannot_be_pickled_is_named(copy, make, path):
    with pytest.raises(shmd.InvalidRequest) as raised:
        copy(make())
    assert path in str(raised.value)
