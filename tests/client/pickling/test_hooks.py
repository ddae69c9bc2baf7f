"""An object whose own pickling changes arrays is stored as plain pickle would store it."""

import pickle

import numpy as np
import pytest
import torch

import shmd
from shmd_client.pickling.pack import Packer
from tests.client.pickling.test_borrowed_bytes import CALLS
from tests.client.pickling.test_policies import as_batch, as_dataset
from tests.harness.borrowers import Scratch, values_in

pytestmark = pytest.mark.filterwarnings("ignore")


class Overwrites:
    """Changes an array that pickle has passed already, and gives none itself."""

    times = 0

    def __init__(self, array):
        self._array = array

    def __reduce__(self):
        Overwrites.times += 1
        self._array[:] = np.full(len(self._array), 9, np.uint8).data if self.is_raw else 9
        return int, ()

    @property
    def is_raw(self):
        return isinstance(self._array, bytearray)


class Refills:
    def __init__(self, buffer, value):
        self._buffer, self._value = buffer, value

    def __reduce__(self):
        self._buffer[:] = self._value
        return np.asarray, (self._buffer[:],)


@pytest.mark.parametrize("make", [torch.ones, np.ones, lambda n: bytearray(b"\1" * n)])
@pytest.mark.parametrize("call", CALLS)
def test_a_later_hook_that_overwrites_an_array_runs_once_and_changes_nothing(client, call, make):
    def build():
        Overwrites.times = 0
        return [array := make(100_000), Overwrites(array)]

    assert set(np.asarray(pickle.loads(pickle.dumps(build()))[0])) == {1}
    assert set(np.asarray(call(client, build)[0])) == {1}
    assert Overwrites.times == 1


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
@pytest.mark.parametrize("call", CALLS)
def test_a_reused_buffer_that_is_too_large_to_copy_on_a_guess(client, monkeypatch, call, make):
    monkeypatch.setattr(Packer, "snapshot_bytes", 100)

    def build():
        buffer = make(1000)
        return [Refills(buffer, value) for value in (1, 2, 3)]

    assert [set(part) for part in call(client, build)] == [{1}, {2}, {3}]


@pytest.mark.parametrize("make", [torch.ones, np.ones])
@pytest.mark.parametrize("call", CALLS)
def test_one_too_large_to_copy_that_is_lost_for_good_is_an_error(client, monkeypatch, call, make):
    monkeypatch.setattr(Packer, "snapshot_bytes", 100)
    try:
        got, _ = call(client, lambda: [array := make(100_000), Overwrites(array)])
    except shmd.InvalidRequest as error:
        assert "overwrote an array" in str(error)
    else:
        assert "queue" in call.__name__ and set(np.asarray(got)) == {1}  # which copies them all


@pytest.mark.parametrize("call", CALLS)
def test_a_storage_that_a_later_hook_overwrites(client, call):
    def build():
        return [(tensor := torch.ones(4, dtype=torch.uint8)).untyped_storage(), Overwrites(tensor)]

    assert call(client, build)[0].tolist() == [1] * 4


class Regrows:
    """Frees the bytes of an array that pickle has passed already."""

    def __init__(self, array):
        self._array = array

    def __reduce__(self):
        self._array.resize(1, refcheck=False)
        return int, ()


@pytest.mark.parametrize("call", CALLS)
def test_an_array_that_a_later_hook_resizes(client, monkeypatch, call):
    # So large that freeing it unmaps it, and a late read would crash.
    monkeypatch.setattr(Packer, "snapshot_bytes", 40 << 20)
    size = 5 << 20 if call.__name__ == "by_cache" else 33 << 20
    got, _ = call(client, lambda: [array := np.ones(size, np.uint8), Regrows(array)])
    assert got.sum() == size


@pytest.mark.parametrize("send", [as_batch, as_dataset])
def test_a_message_that_is_pickled_again_keeps_its_references(client, monkeypatch, send):
    monkeypatch.setattr(Packer, "snapshot_bytes", 100)
    shared = client.acquire("x", 1)
    parts = [Scratch(value, "tensor") for value in (1, 2, 3)]
    got, *parts = send(client, [shared, *parts])
    assert (got.data_ptr(), values_in(parts)) == (shared.data_ptr(), [[1], [2], [3]])
