"""What is shared arrives shared, through every library's pool."""

import copyreg
import importlib
import mmap
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas
import pyarrow
import pytest
import torch

import shmd
from shmd_client.memory import cpu
from shmd_client.spawn.child import Carried, Payload
from tests.harness.programs import run

# In a module of its own, because dill cannot pickle a function by value under Python 3.15.
WORK = """
def bump(things):
    for thing in things:
        thing += 1
    return things[0]
"""
JOB = """
import importlib, sys
LIBRARIES = "billiard", "joblib", "loky", "multiprocess", "pathos.pools"
if sys.argv[1] == "libraries first":
    list(map(importlib.import_module, LIBRARIES))
import shmd
client = shmd.Client()
imported = {name.partition(".")[0] for name in LIBRARIES} & sys.modules.keys()
assert bool(imported) == (sys.argv[1] == "libraries first")
import billiard, joblib, loky, multiprocess, pathos.pools, numpy as np
from work import bump

def by_joblib(things, backend="loky"):
    return joblib.Parallel(2, backend=backend)([joblib.delayed(bump)(things)])[0]

def by_loky(things):
    with loky.ProcessPoolExecutor(1) as pool:
        return pool.submit(bump, things).result()

def by_pool(pool, things):
    # pathos's `map` would wrap the function in a lambda.
    result = pool.pipe(bump, things) if hasattr(pool, "pipe") else pool.map(bump, [things])[0]
    pool.close()
    pool.join()
    return result

WAYS = {
    "joblib": by_joblib,
    "joblib with multiprocessing": lambda things: by_joblib(things, "multiprocessing"),
    "loky": by_loky,
    "pathos": lambda things: by_pool(pathos.pools.ProcessPool(1), things),
    "multiprocess": lambda things: by_pool(multiprocess.Pool(1), things),
    "billiard": lambda things: by_pool(billiard.Pool(1), things),
}

if __name__ == "__main__":
    for name, way in WAYS.items():
        # Over 1 MB, joblib would put an array in a file of its own.
        acquire = client.acquire_array if sys.argv[2] == "array" else client.acquire
        first = acquire(name, 1 << 19)
        things = [first, client.acquire_array(f"{name} 2", (1, 2)).view(np.matrix), np.zeros(1)]
        way(things)[0] += 10
        print(name, [int(thing.max()) for thing in things])
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    ("order", "kind"), [("libraries first", "array"), ("shmd first", "tensor")]
)
def test_a_workers_writes_are_seen_and_its_result_is_shared(daemon, tmp_path, order, kind):
    (tmp_path / "work.py").write_text(WORK)
    (tmp_path / "job.py").write_text(JOB)
    lines = run([sys.executable, tmp_path / "job.py", order, kind], daemon.env, 280).splitlines()
    assert len(lines) == 6
    assert [line for line in lines if not line.endswith(" [11, 1, 0]")] == []


def by_multiprocessing(client, value):
    return pickle.loads(ForkingPickler.dumps(value))


def by_joblib(client, value):
    from joblib.externals.loky.backend import reduction

    return pickle.loads(reduction.dumps(value))


def by_multiprocess(client, value):
    from multiprocess import reduction

    return pickle.loads(reduction.ForkingPickler.dumps(value))


def by_spawn(client, value):
    payload = Payload(Carried())  # which keeps the tickets
    return pickle.loads(payload.pack(value).structure())


def by_queue(client, value):
    client.queue("q").put(value)
    return client.queue("q").get()


@pytest.fixture(params=[by_multiprocessing, by_joblib, by_multiprocess, by_spawn, by_queue])
def send(request, client):
    return lambda value: request.param(client, value)


class WithUnit(np.ndarray):
    """Keeps an attribute through pickling, in the way that NumPy's guide shows."""

    def __reduce__(self):
        make, arguments, state = super().__reduce__()
        return make, arguments, (state, self.unit)

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.unit = state[1]


def with_unit(array):
    array = array.view(WithUnit)
    array.unit = "m"
    return array


ARRAYS = {
    "record": lambda array: array.view([("x", "i8")]).view(np.recarray),
    "matrix": lambda array: array.view(np.matrix),
    "masked": lambda array: np.ma.array(array, mask=[0, 0, 1, 0], fill_value=-1),
    "own pickling": with_unit,
}


@pytest.mark.parametrize("wrap", ARRAYS.values(), ids=ARRAYS)
def test_a_subclass_of_ndarray_travels_shared_only_if_it_is(client, send, wrap):
    for raw, written in ((client.acquire_array("x", 4, "int64"), 7), (np.zeros(4, "int64"), 0)):
        got = send(sent := wrap(raw))
        assert (type(got), got.tolist()) == (type(sent), sent.tolist())
        for attribute in ("unit", "fill_value"):
            assert getattr(got, attribute, None) == getattr(sent, attribute, None)
        got[0] = 7
        assert raw[0] == written


def frame():
    rows = range(100_000)
    columns = {"n": rows, "s": pandas.array([f"row {n}" for n in rows], "string[pyarrow]")}
    return pandas.DataFrame({**columns, "kind": pandas.Categorical([n % 3 for n in rows])})


def table():
    part = pyarrow.table({"n": range(200_000), "lists": [[1, None]] * 200_000})
    return pyarrow.concat_tables([part, part.slice(5)])


@pytest.mark.parametrize("build", [frame, table])
def test_a_table_travels_uncopied_and_so_does_a_slice_of_it(client, send, build):
    loaded = client.load("x", build)
    for sent in (loaded, loaded[1000:], build()[:10]):
        got = send(sent)
        assert got.equals(sent)
        assert shmd.private_bytes(got) == 0 or len(sent) == 10
    assert shmd.private_bytes(send(build())) > 1 << 20


def test_a_loaded_model_travels_with_its_hooks_and_parametrisations(client, send):
    def build():
        layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(3, 3))
        layer.register_forward_hook(lambda module, given, result: result * 2)
        return torch.nn.Sequential(layer)

    model = client.load("x", build)
    got = send(model)
    assert got(torch.ones(3)).equal(model(torch.ones(3)))
    assert shmd.private_bytes(got) == 0


class WithSlot(np.ndarray):
    __slots__ = ("unit", "unset")

    def __reduce__(self):
        raise AssertionError("this would copy it")


def test_a_shared_subclass_keeps_its_slots(client, send):
    array = client.acquire_array("x", 2).view(WithSlot)
    array.unit = "m"
    assert send(array).unit == "m"


def test_an_ordinary_masked_array_goes_as_pickle_sends_it(client, send):
    got = send(np.ma.array([1, 2], "u1"))
    assert (got.mask.shape, got.astype("f4").fill_value) == ((2,), 999999)


WRITES = {
    "in place": lambda tensor: tensor.add_(1),
    "through data": lambda tensor: tensor.data.add_(1),
    "through NumPy": lambda tensor: np.add(tensor.numpy(), 1, out=tensor.numpy()),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_what_this_process_changed_arrives_changed_and_the_rest_shared(client, send, write):
    def build():
        tied = torch.ones(9)
        return [
            torch.ones(70_000),
            tied,
            tied[:],
            np.ones(70_000),
            torch.ones(70_001),
            np.ones(40_000),
        ]

    large, tied, alias, array, *rest = loaded = client.load("x", build)
    for tensor in (large[-5:], tied, torch.from_numpy(array)[:5]):
        write(tensor)
    got = send([*loaded, large[-9:], large[:9]])
    assert [float(part.sum()) for part in got] == [70_005, 18, 18, 70_005, 70_001, 40_000, 14, 9]
    assert shmd.private_bytes([*got[4:6], got[7]]) == 0
    # Nothing of the sender's has moved, and the receiver's writes are its own.
    got[0] += 1
    assert (large.sum(), alias.sum(), shmd.private_bytes(rest)) == (70_005, 18, 0)
    assert shmd.private_bytes(large) <= 2 * mmap.PAGESIZE


def test_a_changed_model_keeps_its_ties_and_its_other_weights_shared(client, send):
    def build():
        model = torch.nn.Sequential(*(torch.nn.Linear(300, 300, bias=False) for _ in range(3)))
        model[2].weight = model[0].weight
        return model

    model = client.load("x", build)
    model[0].weight.data.zero_()
    got = send(model)
    assert got[2].weight is got[0].weight and not got[0].weight.any()
    assert shmd.private_bytes(got[1]) == 0


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_a_receivers_writes_to_one_arrival_are_not_in_the_next(client, send, ones):
    loaded, arrivals = client.load("x", lambda: ones((8, 9000))), []
    for sent in (loaded, loaded, loaded[0], loaded[0], loaded):
        arrivals.append(got := send(sent))
        assert (got == 1).all() and shmd.private_bytes(got) == 0
        got += 1
    assert (loaded == 1).all()


def test_a_process_that_cannot_see_its_writes_sends_a_copy(client, send, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError(13, "Permission denied")

    loaded = client.load("x", lambda: torch.ones(4)).add_(1)
    monkeypatch.setattr(cpu, "open", refuse, raising=False)
    assert send(loaded).sum() == 8


def test_views_of_one_load_arrive_over_one_mapping_and_another_load_does_not(client, send):
    first, second = (client.load("x", lambda: torch.ones(4, 4)) for _ in range(2))
    rows, other = [send(row) for row in first], send(second)
    assert [row.data_ptr() - rows[0].data_ptr() for row in rows] == [0, 16, 32, 48]
    rows[0] += 1
    assert other.sum() == first.sum() == 16


class Listing(torch.nn.Linear):
    def parameters(self):
        return list(super().parameters())


@pytest.mark.parametrize("send", [by_multiprocessing, by_joblib], indirect=True)
def test_unusual_ordinary_models_cross_a_pool(client, send):
    _, lazy, listing = send([client.acquire("x", 1), torch.nn.LazyLinear(3), Listing(2, 2)])
    assert (lazy(torch.ones(2)).shape, len(listing.parameters())) == ((3,), 2)


def test_multiprocessing_is_otherwise_as_it_was(client, monkeypatch):
    held = client.acquire("x", 1)
    with pytest.raises((AttributeError, pickle.PicklingError), match="local object"):
        ForkingPickler.dumps([held, lambda: None])
    monkeypatch.setitem(copyreg.dispatch_table, WithUnit, lambda _: (str, ("its own",)))
    assert by_multiprocessing(client, with_unit(held.numpy())) == "its own"
    assert not pickle.loads(pickle.dumps(held)).is_shared()


@pytest.mark.parametrize("library", ["multiprocessing", "multiprocess", "billiard"])
def test_a_send_that_fails_leaves_no_ticket(client, library):
    reader, writer = importlib.import_module(library).Pipe(duplex=False)
    tensor = client.acquire("t", 4)
    writer.send(tensor)
    with pytest.raises(TypeError, match="generator"):
        writer.send([tensor, (n for n in ())])
    assert [segment.tickets for segment in client.list("t")] == [1]
    assert reader.recv().data_ptr() == tensor.data_ptr()
    reader.close()
    with pytest.raises(BrokenPipeError):
        writer.send(tensor)
    assert [segment.tickets for segment in client.list("t")] == [0]
