"""A damaged header, table or index is an error, and never a read outside the segment.

The pickles are left whole: they are Python's to parse, and trusted as any pickle must be.
"""

import pickle
import struct

import numpy as np
import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import shmd
from shmd_client.memory.mapping import PrivateMemory
from shmd_client.pickling import layout, spans
from shmd_client.pickling.pack import pack
from tests.harness.caps import capped
from tests.harness.mappings import mapping_of

HEADER, ROW = 32, 40
EDGES = [0, 1, 7, 4095, 4096, 4097, 1 << 31, 1 << 32, 1 << 40, (1 << 63) - 1, 1 << 63, 2**64 - 1]
NUMBERS = st.sampled_from(EDGES) | st.integers(0, 2000)


def damage(words):
    return st.lists(st.tuples(st.integers(0, words - 1), NUMBERS), min_size=1, max_size=3)


def damaged(block, changes):
    for word, number in changes:
        block.numpy()[8 * word : 8 * word + 8] = list(number.to_bytes(8, "little"))
    return block


@pytest.fixture(scope="module")
def stored():
    whole = torch.arange(12.0)
    obj = [whole, whole[3:], np.arange(5), torch.empty(0), pickle.PickleBuffer(bytearray(9))]
    arrangement = layout.arrange(pack(obj, "It"))
    block = torch.zeros(4096, dtype=torch.uint8)
    arrangement.write(PrivateMemory(block))
    assert layout.read(PrivateMemory(block), "It")[0][1].tolist() == whole[3:].tolist()
    return block


@pytest.fixture(scope="module")
def segment(module_daemon):
    return module_daemon.client().acquire("block", 4096, torch.uint8)


@pytest.fixture(scope="module")
def records(module_daemon):
    (_, (_, block)) = module_daemon.client().records("r", lambda: ["a", "b", "c"]).__reduce__()
    return torch.tensor(block)


@settings(max_examples=300)
@given(changes=damage((HEADER + 5 * ROW) // 8), shared=st.booleans())
@example(changes=[(15, 0)], shared=False)  # the size of the NumPy array's region
def test_an_object(stored, segment, changes, shared):
    block = damaged((segment if shared else torch.empty_like(stored)).copy_(stored), changes)
    memory = mapping_of(block) if shared else PrivateMemory(block)
    with capped():
        try:
            obj, _ = layout.read(memory, "It")
        except (shmd.InvalidRequest, shmd.Mismatch):
            return
    for part in obj:
        span = spans.of_array(np.asarray(part))
        assert not span or block.data_ptr() <= span.start < span.stop <= block.data_ptr() + 4096


@given(changes=damage(HEADER // 8), length=st.none() | st.integers(0, 100))
@example(changes=[], length=None)
@example(changes=[(0, 0)], length=None)
@example(changes=[(1, 3)], length=None)
@example(changes=[(2, 2)], length=None)
def test_the_header_of_records(records, changes, length):
    block = damaged(records.clone(), changes)[:length]
    if block.equal(records):
        assert list(shmd.Records("r", block)) == list("abc")
        return
    before, after = (each[:HEADER].numpy().tobytes() for each in (records, block))
    assume(after[8:12] != struct.pack("<I", 1))  # format 1 has the same header and index
    if after[:16] == before[:16] and len(after) == HEADER:
        # A count and an index that were both changed may happen to describe other records.
        count, index = struct.unpack("<QQ", after[16:])
        assume(index < HEADER or index + 8 * count != len(block))
    with capped(), pytest.raises((shmd.InvalidRequest, shmd.Mismatch)):
        shmd.Records("r", block)


@given(item=st.integers(0, 2), start=st.sampled_from(EDGES[3:]))
def test_an_index_that_points_outside_the_records(records, item, start):
    block = damaged(records.clone(), [(len(records) // 8 - 3 + item, start)])
    with capped(), pytest.raises(EOFError):
        shmd.Records("r", block)[item]
