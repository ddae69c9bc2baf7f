import collections
import copy
import pickle
import struct
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler
from multiprocessing.shared_memory import ShareableList

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import shmd
from tests.compatibility.samples import arrays, assert_same, assert_whole
from tests.harness.needs import need_library

MIB = 1 << 20
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def never():
    raise AssertionError("it was built again")


@pytest.fixture
def cache(client):
    return client.cache("c", "1GiB")


def through(cache, value):
    key = len(cache)
    missed, hit = cache.get(key, lambda: value), cache.get(key, never)
    assert type(missed) is type(hit)
    return hit


def test_a_value_is_built_once_and_counted(cache):
    assert (len(cache), 7 in cache) == (0, False)
    assert cache.get(7, lambda: "seven") == cache.get(key=7, build=never) == "seven"
    assert (len(cache), 7 in cache, 8 in cache) == (1, True, False)
    stats = cache.stats()
    assert dict(stats) == {**vars(stats), "hits": 1, "misses": 1, "items": 1, "capacity": 1 << 30}
    assert 0 < stats.used < 64 << 10


def test_keys_that_look_alike_are_distinct(cache):
    keys = [1, "1", b"1", (1,), ("1",), (b"1",), (1, 1), (), "", b"", ("",), ("", ""), 0, -1]
    keys += [2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 2**64 + 1, 10**5000, hex(2**63)]
    keys += [("ab", "c"), ("a", "bc"), "a\0", "a", "\udcff", "\ud83d\ude00", "\U0001f600"]
    keys += ["x" * size for size in range(495, 515)] + ["x" * MIB, ("x" * 200, b"x" * 200, 5)]
    for number, key in enumerate(keys):
        assert cache.get(key, lambda n=number: n) == number
    assert [cache.get(key, never) for key in keys] == list(range(len(keys)))


def test_other_integers_strings_and_tuples_equal_the_plain_ones(cache):
    for key in (5, 2**63, "a", b"a", (5, "a")):
        cache.get(key, lambda k=key: k)
    for five in (np.int64(5), np.uint8(5), np.array(5), torch.tensor(5)):
        assert (cache.get(five, never), cache.get((five, np.str_("a")), never)) == (5, (5, "a"))
    assert cache.get(np.uint64(2**63), never) == 2**63
    assert cache.get(np.bytes_(b"a"), never) == b"a"
    assert cache.get(collections.namedtuple("Key", "x y")(5, "a"), never) == (5, "a")


def test_c_and_python_encode_a_key_alike(cache):
    # Only a plain int or a short, plain str is encoded in C.
    texts = ["", "a", "\U0001f600", *("é" * size for size in range(248, 256))]
    pairs = [(text, np.str_(text)) for text in texts]
    pairs += [(number, np.int64(number)) for number in (0, -1, 2**63 - 1, -(2**63))]
    for plain, other in pairs:
        assert cache.get(plain, lambda v=plain: v) == cache.get(other, never)


def open_as_0_3_0_made_it(client, capacity):
    spec = shmd.Cache.spec_for(capacity)
    spec.parameters, spec.bounds_at = "layout=1", 0
    with shmd.Cache.open(client._link, client._request("old", spec, None), 30):
        return client.cache("old", capacity)


@pytest.mark.parametrize("layout", [1, 2])
def test_keys_with_one_hash_are_told_apart(client, cache, layout):
    cache = cache if layout == 2 else open_as_0_3_0_made_it(client, "1GiB")

    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    # Encoded, each is four words. The last undoes whatever the others have done to the hash.
    start = struct.unpack("<2Q", struct.pack("<IcI7x", 32, b"b" if layout == 2 else b"\xe2", 23))
    state = mix(mix(start[0]) ^ start[1])
    keys = [bytes(7) + struct.pack("<2Q", n, mix(state ^ n)) for n in range(300)]
    cache.get(keys[0], lambda: 0)
    before = cache.stats().used
    cache.get(keys[1], lambda: 1)
    assert layout == 2 or cache.stats().used - before > 16 * 128, "they did not collide"
    assert [cache.get(key, lambda n=n: n) for n, key in enumerate(keys[:200])] == list(range(200))
    assert [cache.get(key, never) for key in keys[:200]] == list(range(200))
    assert not any(key in cache for key in keys[200:])


PART = st.integers() | st.text(max_size=3) | st.binary(max_size=3)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(PART | st.lists(PART, max_size=3).map(tuple), st.binary(max_size=900))))
def test_it_behaves_as_a_dicts_setdefault(client, steps):
    model = {}
    with client.cache("model", MIB) as cache:
        client.remove("model")
        for key, value in steps + steps:
            assert (key in cache) == (key in model)
            assert cache.get(key, lambda v=value: v) == model.setdefault(key, value)
        assert len(cache) == len(model)


BAD_KEYS = [None, 1.0, True, [1], (1, None), ((1,),), bytearray(1), np.arange(2), {1}]
if not hasattr(np.True_, "__index__"):  # earlier releases of NumPy offer it as an integer
    BAD_KEYS.append(np.True_)


def test_a_bad_key_or_build_is_refused(cache):
    for key in [*BAD_KEYS, torch.tensor(1.5), bytes(16 * MIB), ("x" * 300, 1.5)]:
        for use in (cache.__contains__, lambda key: cache.get(key, never)):
            with pytest.raises(shmd.InvalidRequest, match="an int, str or bytes, or a tuple"):
                use(key)
    assert cache.stats().misses == 0
    with pytest.raises(shmd.InvalidRequest, match="build is a function"):
        cache.get(1, "a value")


def test_capacities(client):
    for bad in (0, -1, 100, True, None, 5000.5, float("inf"), "", "lots", "50%", "1,5g", 1 << 60):
        with pytest.raises(shmd.InvalidRequest, match='text such as "40GiB"'):
            client.cache("c", bad)
    for same in (2 * 10**9, 2e9, np.int64(2 * 10**9), "2GB", " 2 gb\n", "2000000000"):
        assert client.cache("c", same).stats().capacity == 2 * 10**9
    with pytest.raises(shmd.Mismatch, match="2,000,000,000 bytes"):
        client.cache("c", "2GiB")
    with pytest.raises(shmd.Mismatch, match="exists as cache"):
        client.counter("c")
    assert client.cache("c", "16TiB", version=2).get(1, lambda: 2) == 2


def test_whatever_a_record_can_be_comes_back_the_same(cache):
    for expected in arrays().values():
        assert_same(through(cache, expected), expected)
    assert_whole(through(cache, arrays()))
    grid = torch.arange(24).reshape(2, 3, 4)
    tensors = [grid.permute(2, 0, 1), grid[1], grid[0, 0, 1], torch.ones(1).expand(3, 2), grid > 5]
    plain = [
        np.arange(6.0)[::-2],
        np.array(3),
        np.array(["ab"]),
        np.ones(2, ">i4"),
        np.ones(9, "?"),
    ]
    plain += [np.zeros(2, "i1,f8"), np.array([{}, 1]), np.arange(3).astype("M8[s]")]
    others = [None, b"", bytes(3 * MIB), bytearray(MIB), "x" * MIB, [bytes(MIB)], NotImplemented]
    for expected in (*tensors, torch.ones(2, requires_grad=True), *plain, *others):
        assert_same(through(cache, expected), expected)
    assert through(cache, grid[:, :, 1]).tolist() == grid[:, :, 1].tolist()
    assert through(cache, lambda: 5)() == 5


def test_many_arrays_in_one_value_keep_their_places(cache):
    made = [kind(range(size)) for size in (1, 3, 70_000) for kind in (torch.tensor, np.array)]
    buffer = pickle.PickleBuffer(bytearray(b"in between"))
    value = [made[0], buffer, *made, bytes(100_000), np.arange(7, dtype="u1"), torch.rand(3)]
    found = through(cache, value)
    for part, expected in zip(found, value, strict=True):
        assert_same(part, expected)
    assert found[0] is found[2]


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "I;16"])
def test_an_image(cache, mode):
    image = PIL.Image.effect_noise((64, 48), 50).convert(mode)
    assert through(cache, image) == image


def test_an_image_keeps_the_alpha_of_its_palette(client, cache):
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 4), dtype=np.uint8)
    image = PIL.Image.fromarray(pixels).quantize(16)
    image.info["note"] = "kept"
    beside_overlaps = through(cache, (image, pixels, pixels[1:]))[0]
    for found in (through(cache, image), beside_overlaps, client.records("r", lambda: [image])[0]):
        assert found.convert("RGBA") == image.convert("RGBA") and found == image


def test_each_hit_is_a_private_and_ordinary_copy(cache):
    source = np.arange(4)
    source.flags.writeable = False
    built = cache.get(0, lambda: (torch.zeros(4), source, bytearray(MIB)))
    built[0].add_(1)
    for _ in range(2):
        with torch.device("meta"):
            tensor, array, buffer = cache.get(0, never)
        assert (tensor.tolist(), array.tolist(), buffer[0]) == ([0] * 4, [0, 1, 2, 3], 0)
        assert tensor.data_ptr() % 64 == 0 and not tensor.is_shared() and array.flags.owndata
        tensor.resize_(100).fill_(9)
        array[:] = buffer[0] = 9


class Tagged(torch.Tensor):
    """Its own pickle holds its values, wherever they are."""

    def __reduce_ex__(self, protocol):
        return torch.Tensor.as_subclass, (torch.tensor(self.tolist()), Tagged)


class ByPath(np.memmap):
    def __reduce__(self):
        return ByPath, (self.filename, self.dtype)


def test_values_in_files_and_shared_memory_are_copied(client, cache, tmp_path):
    need_library("tensordict")
    import pyarrow as pa
    from tensordict import MemoryMappedTensor, TensorDict

    def mapped(name, kind=np.memmap):
        np.ones(4, "f4").tofile(tmp_path / name)
        return kind(tmp_path / name, "f4")

    def rows():
        return TensorDict({"x": torch.ones(3, 4), "deep": {"y": torch.ones(3)}}, [3])

    def numbers(value):
        """An array over the value's own memory."""
        if isinstance(value, pa.Array):
            return np.frombuffer(value.buffers()[1], "f4")
        value = value["x"] if isinstance(value, TensorDict) else value
        return value.as_subclass(torch.Tensor).numpy() if torch.is_tensor(value) else value

    sources = [
        mapped("a"),
        mapped("b", ByPath),
        torch.from_numpy(mapped("c")).as_subclass(Tagged),
        pa.Array.from_buffers(pa.float32(), 4, [None, pa.py_buffer(mapped("d"))]),
        MemoryMappedTensor.from_tensor(torch.ones(3, 4), filename=tmp_path / "e")[1],
        MemoryMappedTensor.from_tensor(torch.ones(4)),
        rows().memmap_(tmp_path / "f")[1],
        rows().memmap_(tmp_path / "g"),
        rows().consolidate(tmp_path / "h"),
        rows().share_memory_()[1],
        torch.ones(4).share_memory_(),
        client.acquire("ones", (3, 4), init=lambda tensor: tensor.fill_(1))[1],
    ]
    records = client.records("r", lambda: sources)
    assert type(cache.get("tagged", lambda: sources[2])) is Tagged
    for key, source in enumerate(sources):
        for value in (cache.get(key, lambda s=source: s), cache.get(key, never), records[key]):
            numbers(value)[:] = 2
        assert (numbers(source) == 1).all(), key
        numbers(source)[:] = 3
        assert (numbers(cache.get(key, never)) == 1).all() and (numbers(records[key]) == 1).all()


def test_a_value_that_is_only_the_name_of_shared_memory_is_refused(cache):
    shared = ShareableList([1])
    try:
        with pytest.raises(shmd.InvalidRequest, match="only the name of its memory"):
            cache.get(0, lambda: shared)
    finally:
        shared.shm.unlink()


def test_a_note_comes_and_goes_with_its_value(cache):
    for round, value in enumerate([b"raw", "text", torch.ones(2), torch.ones(2).to_sparse()]):
        for key in range(50):
            assert cache.note_of(key) is None
            assert_same(cache.get_noted(key, lambda v=value, k=key: (v, b"n" * k)), value)
        for key in range(50):
            assert cache.note_of(key) == b"n" * key
            assert_same(cache.get_noted(key, never), value)
            assert len(cache) == 50 - key
            cache.discard(key)
            cache.discard(key)
        assert cache.stats().hits == cache.stats().misses == 50 * (round + 1)


def test_a_failure_stores_nothing(cache):
    used = cache.stats().used
    with pytest.raises(ZeroDivisionError):
        cache.get(0, lambda: 1 / 0)
    with pytest.raises(shmd.InvalidRequest, match=r'A value for cache ".*/c"'):
        cache.get(0, lambda: {"lock": threading.Lock()})
    assert (len(cache), cache.stats().used, cache.get(0, lambda: 1)) == (0, used, 1)


def test_a_build_may_use_the_cache(cache):
    def fibonacci(n):
        return n if n < 2 else cache.get(n, lambda: fibonacci(n - 1) + fibonacci(n - 2))

    assert (fibonacci(90), len(cache)) == (2880067194370816120, 89)


def test_each_version_is_held_until_it_is_closed_or_removed(client):
    for version in ("", 1, "b"):
        client.cache("c", MIB, version=version).get(0, lambda v=version: v)
    assert [client.cache("c", MIB, version=v).get(0, never) for v in ("", 1, "b")] == ["", 1, "b"]
    (closed := client.cache("c", MIB, version=1)).close()
    assert sorted(info.version for info in client.list("c")) == ["", "b"]
    for use in (len, shmd.Cache.stats, pickle.dumps, lambda c: 0 in c, lambda c: c.get(0, never)):
        with pytest.raises(shmd.InvalidRequest, match="is closed"):
            use(closed)
    closed.close()
    client.remove("c")
    assert client.list("c") == []


def test_a_copy_of_the_handle_is_the_same_cache(cache):
    copies = [pickle.loads(ForkingPickler.dumps(cache)), copy.deepcopy(cache)]
    for number, other in enumerate(copies):
        other.get(number, lambda: "stored")
    assert [cache.get(number, never) for number in range(2)] == ["stored"] * 2


def test_it_needs_no_torch(client):
    program = f"""if True:
        import sys, numpy, shmd
        cache = shmd.Client({client.address!r}).cache("/no-torch", "4MiB")
        for _ in range(2):
            assert cache.get(0, lambda: (numpy.arange(3), 1))[0].tolist() == [0, 1, 2]
        # In NumPy 2 its class says that it is from numpy.rec, which nothing has imported.
        cache.get(1, lambda: numpy.arange(3).view(numpy.recarray))
        assert numpy.recarray.__module__ in sys.modules
        assert type(cache.get(1, None)) is numpy.recarray
        assert cache.stats().hits == 2 and "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
