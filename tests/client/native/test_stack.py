import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shmd_client import native


@given(st.integers(0, 130) | st.integers(16_000, 50_000), st.integers(0, 3), st.integers(0, 64))
def test_any_size_and_alignment_is_copied_and_nothing_else_is_touched(nbytes, count, skew):
    random = np.random.default_rng(nbytes)
    samples = [random.integers(1, 256, nbytes + i, np.uint8)[i:] for i in range(count)]
    target = np.zeros(skew + count * nbytes + 64, np.uint8)
    native.core.stack(target.ctypes.data + skew, tuple(s.ctypes.data for s in samples), nbytes)
    assert np.array_equal(target, np.concatenate([np.zeros(skew), *samples, np.zeros(64)]))


def test_an_address_that_is_no_number_is_refused():
    with pytest.raises(TypeError):
        native.core.stack(0, ("x",), 1)
