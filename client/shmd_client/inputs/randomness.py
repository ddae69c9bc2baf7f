"""Tells whether reading a sample draws random numbers that the dataset has not seeded itself."""

import pickle
import random
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from shmd_client import native

T = TypeVar("T")

# 624 words, and the place in them.
_MT19937_BYTES = 4 * 625
# Python's global generator has them right after its header. `getstate` makes an int of each.
_PYTHONS: Any = random.random.__self__  # type: ignore[attr-defined]
_PYTHONS_STATE = native.core.view_bytes(id(_PYTHONS) + object.__basicsize__, _MT19937_BYTES)


class Generators:
    """The global ones, and those in `own`, by their labels."""

    def __init__(self, own: Mapping[str, Any]) -> None:
        self._all: dict[str, Any] = {"Python's global generator": random}
        self._all["NumPy's global generator"] = np.random
        self._all["torch's global generator"] = torch.default_generator
        self._all |= {f"the generator `{label}`": one for label, one in own.items()}

    def states(self) -> list[Any]:
        return list(map(_state, self._all.values()))

    def restore(self, states: list[Any]) -> None:
        for generator, state in zip(self._all.values(), states, strict=True):
            _set_state(generator, state)

    def read_twice(self, read: Callable[[], T]) -> tuple[T, T, str]:
        """Both results, and the name of a generator that they drew from, or "".

        The two start from different states. A generator that is seeded ends in the same one.
        """
        starts, ends, results = [], [], []
        for _ in range(2):
            for generator in self._all.values():
                _advance(generator)
            starts.append(self.states())
            results.append(read())
            ends.append(self.states())
        for name, *states in zip(self._all, *starts, *ends, strict=True):
            first_start, second_start, first_end, second_end = states
            if first_end not in (first_start, second_end) and second_end != second_start:
                return results[0], results[1], name
        return results[0], results[1], ""


def quick_states(own: Mapping[str, Any]) -> object:
    """As `Generators(own).states()`, but only for comparing, and quick enough for every sample."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937:
        numpy = native.core.view_bytes(bits.ctypes.state_address, _MT19937_BYTES).tobytes()
    else:
        numpy = _state(np.random)
    python = _PYTHONS_STATE.tobytes(), _PYTHONS.gauss_next
    return python, numpy, _state(torch.default_generator), *map(_state, own.values())


def _state(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator.get_state(legacy=False))


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "getstate"):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    else:
        generator.set_state(pickle.loads(state))


def _advance(generator: Any) -> None:
    if isinstance(generator, torch.Generator):
        torch.rand((), generator=generator, device=generator.device)
    else:
        generator.random()
