import threading

import numpy as np
import pytest

from shmd_client.memory import copying

MIB = 1 << 20


def copy(lengths):
    """Leaves a byte between the moves. Returns the threads that reported."""
    source = np.random.default_rng(0).integers(1, 256, sum(lengths) + len(lengths), np.uint8)
    target, expected = np.zeros_like(source), source.copy()
    moves, offset, reports = [], 0, []
    for length in lengths:
        moves.append((target.ctypes.data + offset, source.ctypes.data + offset, length))
        expected[offset + length] = 0
        offset += length + 1
    copying.copy(moves, lambda nbytes: reports.append((threading.get_ident(), nbytes)))
    assert np.array_equal(target, expected)
    assert sum(nbytes for _, nbytes in reports) == sum(lengths)
    return {thread for thread, _ in reports}


@pytest.mark.parametrize(
    "lengths", [[], [0, 1], [65535, 65536, 65537], [3, 4 * MIB, 7, 13 * MIB + 1, 0, 4097]]
)
def test_every_byte_is_copied_and_reported_and_no_other(lengths):
    copy(lengths)


def test_many_short_moves_start_no_thread(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", lambda thread: pytest.fail("started"))
    assert copy([3000] * 10_000) == {threading.get_ident()}
