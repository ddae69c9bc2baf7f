"""The cache of freed pages, through a real daemon."""

import ctypes
import mmap

import pytest

from shmd_client.memory import segments
from shmd_protos.v1 import shmd_pb2 as pb
from tests.harness.waiting import wait_for

MIB = 1 << 20


def allocate(client, nbytes=4 * MIB, recycle=True):
    spec = pb.Spec(kind="batch", pool="cpu", nbytes=nbytes)
    return segments.allocate(client._link, spec, recycle=recycle)


def use_once(client, **options):
    """Returns the segment's id, and whether it held old data."""
    mapping = allocate(client, **options)
    dirty = bool(mapping.whole().any())
    mapping.whole()[:] = 7
    return mapping.segment.id, dirty


def wait_for_books(daemon, used, cached):
    def books():
        pool = next(pool for pool in daemon.status().pools if pool.name == "cpu")
        return pool.used, pool.cached

    wait_for(lambda: books() == (used, cached), f"{used} used and {cached} cached", timeout=4)


def test_pages_return_under_a_new_id_and_are_counted_apart(daemon):
    client = daemon.client()
    first, dirty = use_once(client)
    assert not dirty
    wait_for_books(daemon, 0, 4 * MIB)
    assert daemon.metric("shmd_pool_cached_bytes") == client.pools()[0].cached == 4 * MIB
    assert client.list() == []

    again = allocate(client)
    assert again.segment.id != first and (again.whole() == 7).all()
    wait_for_books(daemon, 4 * MIB, 0)
    with pytest.raises(LookupError):
        segments.redeem(client._link, first, "", readonly=False)


def test_only_the_same_process_asking_for_the_same_size_gets_them(daemon, rank):
    client, other = daemon.client(), rank()
    other.run(lambda me: me.client.list())
    use_once(client)
    assert not other.run(lambda me: use_once(me.client)[1])
    assert not use_once(client, nbytes=2 * MIB)[1]
    assert not use_once(client, recycle=False)[1]
    assert not client.acquire("visible", MIB).any()
    assert use_once(client)[1]


def test_pages_that_another_process_holds_are_not_reused(daemon, rank):
    client, reader = daemon.client(), rank()
    mapping = allocate(client)
    mapping.whole()[:] = 1

    def hold(me, segment):
        me.mapping = segments.redeem(me.client._link, segment, "", readonly=False)

    reader.run(hold, mapping.segment.id)
    del mapping
    assert not use_once(client)[1]
    assert reader.run(lambda me: (me.mapping.whole() == 1).all())
    reader.kill()
    wait_for_books(daemon, 0, 8 * MIB)


@pytest.mark.parametrize("how", ["exit", "kill"])
def test_they_do_not_outlast_their_process(daemon, rank, how):
    owner = rank()
    owner.run(lambda me: use_once(me.client))
    wait_for_books(daemon, 0, 4 * MIB)
    getattr(owner, how)()
    wait_for_books(daemon, 0, 0)
    daemon.wait_until_empty()


@pytest.mark.parametrize("config", ['capacity = "10MiB"', 'quota = "10MiB"'])
def test_they_make_way_before_a_kept_segment_does(start_daemon, config):
    daemon = start_daemon(config=f"[pools.cpu]\n{config}\n")
    client = daemon.client()
    client.acquire("kept", MIB // 2, keep=100).fill_(3)
    use_once(client)
    wait_for_books(daemon, 2 * MIB, 4 * MIB)
    large = client.acquire("large", 2 * MIB)
    wait_for_books(daemon, 10 * MIB, 0)
    assert not large.any() and client.attach("kept", timeout=0)[0] == 3


def test_a_segment_whose_backing_failed_is_backed_before_it_is_reused(daemon):
    def refuse(mapping, descriptor):
        mapping.whole()[0] = 7
        raise MemoryError

    client = daemon.client()
    spec = pb.Spec(kind="batch", pool="cpu", nbytes=4 * MIB)
    with pytest.raises(MemoryError):
        segments.allocate(client._link, spec, recycle=True, prepare=refuse)
    wait_for_books(daemon, 0, 4 * MIB)
    mapping, resident = allocate(client), (ctypes.c_ubyte * (4 * MIB // mmap.PAGESIZE))()
    ctypes.CDLL(None).mincore(ctypes.c_void_p(mapping.address), ctypes.c_size_t(4 * MIB), resident)
    assert mapping.whole()[0] == 7 and all(resident)


@pytest.mark.parametrize("how", ["kill", "reload"])
def test_a_new_server_starts_with_none_and_keeps_reused_pages(daemon, how):
    client = daemon.client()
    use_once(client)
    wait_for_books(daemon, 0, 4 * MIB)
    held = allocate(client)
    use_once(client, nbytes=MIB)
    wait_for_books(daemon, 4 * MIB, MIB)
    daemon.replace_server(how)
    wait_for_books(daemon, 4 * MIB, 0)
    assert (segments.redeem(client._link, held.segment.id, "", readonly=True).whole() == 7).all()
    del held
    daemon.wait_until_empty()
