"""Objects whose arrays do not own their bytes. A rank can import this module."""

import ctypes
import pickle

import numpy as np
import torch

# Large enough that pickle passes a buffer on uncopied, and that a loader treats it as a tensor.
LENGTH = 100_000

_scratch = np.zeros(LENGTH, np.uint8)
# The Owners' memory stays, so that a late read gives wrong values and not a crash.
_blocks = []


class Owner:
    """Lends pickle its bytes by address, and spoils them as it ends, as a freed block may be."""

    def __init__(self, value, form):
        self._block, self._form = np.full(LENGTH, value, np.uint8), form
        _blocks.append(self._block)

    def __del__(self):
        self._block[:] = 255

    def __reduce__(self):
        memory = (ctypes.c_uint8 * LENGTH).from_address(self._block.ctypes.data)
        return _arrived, (_in_form(np.frombuffer(memory, np.uint8), self._form),)


class Temporary:
    """Its Owner is made while it is pickled, so only the pickler ever refers to that."""

    def __init__(self, value, form):
        self._arguments = value, form

    def __reduce__(self):
        return _arrived, (Owner(*self._arguments),)


class Scratch:
    """All of them pickle through one buffer."""

    def __init__(self, value, form):
        self._value, self._form = value, form

    def __reduce__(self):
        _scratch[:] = self._value
        return _arrived, (_in_form(_scratch[:], self._form),)


class Growing:
    """All of them pickle through one tensor, which each resizes. That frees the bytes before."""

    buffer = torch.empty(0)

    def __init__(self, value):
        self._value = value

    def __reduce__(self):
        return _arrived, (self.buffer.resize_(LENGTH * self._value).fill_(self._value)[:],)


class Window:
    """Its state is a new view of memory that others have too, and that does not change."""

    def __init__(self, array):
        self.array = array

    def __getstate__(self):
        return {"array": self.array[:]}


class Dataset(torch.utils.data.Dataset):
    """Its one sample is the values in its parts, as they are in a worker."""

    def __init__(self, parts):
        self.parts = parts

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return values_in(self.parts)


def values_in(parts):
    return [np.unique(np.asarray(part)).tolist() for part in parts]


def _in_form(array, form):
    forms = {"array": np.asarray, "tensor": torch.from_numpy, "buffer": pickle.PickleBuffer}
    return forms[form](array)


def _arrived(data):
    return data if isinstance(data, (np.ndarray, torch.Tensor)) else np.frombuffer(data, np.uint8)
