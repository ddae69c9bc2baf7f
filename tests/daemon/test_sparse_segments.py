import pytest

import shmd
from shmd_client.memory import segments
from shmd_protos.v1 import shmd_pb2 as pb

MIB = 1 << 20


def test_a_charge_rises_and_stays_within_the_segment_and_the_quota(start_daemon):
    daemon = start_daemon(config='[pools.cpu]\ncapacity = "64MiB"\nquota = "8MiB"\n')
    link = daemon.client()._link

    def allocate(recycle=False, **fields):
        return segments.allocate(link, pb.Spec(kind="x", pool="cpu", **fields), recycle=recycle)

    def grow(mapping, charged):
        link.grow(mapping.segment.id, charged)
        return daemon.used() // MIB

    sparse, plain = allocate(nbytes=1 << 40, sparse=MIB), allocate(nbytes=MIB)
    assert (sparse.segment.size, sparse.segment.charged) == (1 << 40, MIB)
    assert [grow(sparse, size) for size in (0, 3 * MIB - 1, 3 * MIB, MIB)] == [2, 4, 4, 4]
    with pytest.raises(shmd.OutOfMemory, match="your quota"):
        grow(sparse, 7 * MIB + 1)
    for mapping, charged in ((sparse, 2**64 - 1), (plain, MIB + 1)):
        with pytest.raises(shmd.InvalidRequest, match="cannot grow past"):
            grow(mapping, charged)
    for bad in ({"nbytes": 2**63}, {"nbytes": 0}, {"nbytes": MIB, "recycle": True}):
        with pytest.raises(shmd.InvalidRequest, match="a sparse segment"):
            allocate(sparse=1, **bad)
    for offset in (4, MIB - 8):
        with pytest.raises(shmd.InvalidRequest, match="bounds_at"):
            allocate(nbytes=MIB, sparse=MIB, bounds_at=offset)
    assert grow(sparse, 7 * MIB) == 8
    del sparse, plain, mapping
    daemon.wait_until_empty()
