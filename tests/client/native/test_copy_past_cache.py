import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shmd_client import native


@given(st.integers(0, 130) | st.integers(16_000, 50_000), st.integers(0, 3), st.integers(0, 64))
def test_any_size_and_alignment_is_copied_and_nothing_else_is_touched(nbytes, count, skew):
    random = np.random.default_rng(nbytes)
    samples = [random.integers(1, 256, nbytes + i, np.uint8)[i:] for i in range(count)]
    target = np.zeros(skew + count * nbytes + 64, np.uint8)
    for row, sample in enumerate(samples):
        to = target.ctypes.data + skew + row * nbytes
        native.core.copy_past_cache(to, sample.ctypes.data, nbytes)
    assert np.array_equal(target, np.concatenate([np.zeros(skew), *samples, np.zeros(64)]))
