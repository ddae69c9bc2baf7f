"""What a cache takes from its capacity, the pool and the cgroup, and what it does without."""

import json
import mmap
import os
import re
import resource
import warnings
from pathlib import Path

import pytest
import torch

import shmd
from tests.harness.cgroup import enter, memory_cgroup, oom_kills
from tests.harness.needs import need
from tests.harness.waiting import wait_for

MIB = 1 << 20


def never():
    raise AssertionError("it was built again")


def fill(cache, count, size):
    """Checks each value, stored or not, and returns the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for key in range(count):
            value = bytes([key % 251]) * size
            assert cache.get(key, lambda v=value: v) == value
    assert all(w.category is shmd.CacheFullWarning and w.filename == __file__ for w in caught)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("capacity", "size"), [(mmap.PAGESIZE, 10), (100_001, 100), (5 * MIB + 1, 0), (9 * MIB, 50_000)]
)
def test_it_fills_to_its_capacity_and_no_further_and_warns_once(client, capacity, size):
    cache = client.cache("c", capacity)
    count = capacity // (size + 40)
    (warning,) = fill(cache, count, size)
    assert "its capacity of" in warning
    stats = cache.stats()
    assert capacity - size - 300 - mmap.PAGESIZE < stats.used <= client.list("c")[0].nbytes
    assert client.list("c")[0].nbytes <= capacity
    assert (capacity - 20_000 - size) // (size + 100) < stats.items < count
    assert fill(cache, count, size) == []
    assert (cache.stats().hits, len(cache)) == (stats.items, stats.items)


def test_a_value_that_cannot_fit_takes_nothing_from_those_that_can(client):
    cache = client.cache("c", 8 * MIB)
    used = cache.stats().used
    assert len(fill(cache, 3, 8 * MIB)) == 1
    assert (cache.stats().used, fill(cache, 7, MIB), len(cache)) == (used, [], 7)


def test_only_what_is_filled_is_taken_and_shown(start_daemon):
    daemon = start_daemon("--capacity", "64MiB")
    cache = daemon.client().cache("/images", "40GiB", keep=60)
    assert daemon.used() == daemon.backed_bytes() <= 64 << 10
    assert fill(cache, 100, 150_000) == []
    assert daemon.used() == daemon.backed_bytes() == 16 * MIB
    assert daemon.metric("shmd_sample_cache_bytes", pool="cpu") == 16 * MIB
    for view in (daemon.run("ls"), daemon.run("top", "--once")):
        (line,) = (line for line in view.stdout.splitlines() if "/images" in line)
        assert "16.0 MiB of 40.0 GiB" in line
        assert view.stdout.count("GiB") == 1
    (listed,) = json.loads(daemon.run("ls", "--json").stdout)
    assert (listed["kind"], listed["nbytes"], listed["capacity"]) == ("cache", 16 * MIB, 40 << 30)
    daemon.client().remove("/images")
    cache.close()
    daemon.wait_until_empty()
    assert daemon.metric("shmd_sample_cache_bytes") == 0


def test_it_has_huge_pages_and_is_left_out_of_core_dumps(client):
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    need(release >= (6, 1) and setting.exists() and "[deny]" not in setting.read_text(), "THP")
    for name in "abc":  # the kernel may have no huge page at hand just then
        fill(cache := client.cache(name, "1GiB"), 60, 150_000)
        entry = Path("/proc/self/smaps").read_text().split(f"\n{cache.mapping.address:x}-")[1]
        if (huge := int(re.search(r"ShmemPmdMapped:\s+(\d+)", entry)[1]) << 10) == 10 * MIB:
            break
    assert huge == 10 * MIB
    assert "dd" in re.search(r"VmFlags:(.*)", entry)[1].split()


def test_with_a_full_pool_it_warns_once_and_grows_when_there_is_room(start_daemon):
    daemon = start_daemon("--capacity", "16MiB")
    client = daemon.client()
    other = client.acquire("other", 10 * MIB, torch.uint8)
    cache = client.cache("c", "1GiB")
    (warning,) = fill(cache, 2000, 100_000)
    assert 'pool "cpu" has' in warning
    assert (len(cache), daemon.used()) == (62, 16 * MIB)
    assert daemon.log().count("needs") < 20, "it asked again at every miss"
    del other
    wait_for(lambda: fill(cache, 100, 100_000) == [] and len(cache) == 100)


def test_a_refused_large_value_does_not_stop_small_ones_and_nothing_is_evicted(start_daemon):
    client = start_daemon("--capacity", "16MiB").client()
    client.acquire("old", 10 * MIB, torch.uint8, keep=600)
    cache = client.cache("c", "1GiB")
    assert len(fill(cache, 3, 20 * MIB)) == 1
    assert (fill(cache, 12, MIB), len(cache), len(client.list("old"))) == ([], 5, 1)


def test_in_a_full_cgroup_it_leaves_the_job_room_to_run(client, rank):
    def work(me):
        cache = me.client.cache("/in-cgroup", "4GiB")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            sizes = {len(cache.get(key, lambda: b"x" * MIB)) for key in range(400)}
        batch = b"y" * (20 * MIB)
        return sizes, len(batch), len(cache), [str(warning.message) for warning in caught]

    with memory_cgroup(300 * MIB) as cgroup:
        job = rank(client)
        try:
            enter(cgroup, job.pid)
            sizes, _, items, (warning,) = job.run(work)
        finally:
            job.kill()
        assert oom_kills(cgroup) == 0
    assert sizes == {MIB} and 100 < items < 270 and cgroup.name in warning


def test_with_no_descriptor_to_spare_a_miss_still_returns(client, rank):
    def work(me):
        cache = me.client.cache("/no-descriptors", "1GiB")
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        with pytest.warns(shmd.CacheFullWarning, match="Too many open files"):
            return len(cache.get(0, lambda: bytes(MIB)))

    assert rank(client).run(work) == MIB


def test_a_value_of_hundreds_of_megabytes(client):
    cache = client.cache("c", "1GiB")
    value = torch.arange(25_000_001)
    cache.get(0, lambda: value)
    assert torch.equal(cache.get(0, never), value)
    assert value.nbytes < client.list("c")[0].nbytes < value.nbytes + 3 * MIB
