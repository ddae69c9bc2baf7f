"""An object whose own pickling changes arrays is stored as plain pickle would store it."""

import pickle

import numpy as np
import pytest
import torch

from shmd_client.pickling.pack import Packer
from tests.client.pickling.test_borrowed_bytes import CALLS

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
