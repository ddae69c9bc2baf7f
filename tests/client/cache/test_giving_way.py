"""A cache gives its memory to whatever else needs it, and stays right meanwhile."""

import contextlib
import itertools
import os
import pickle
import random
import signal
import time

import numpy as np
import pytest
import torch

import shmd
from shmd_client import native
from shmd_client.cache import layout
from shmd_client.memory import backing
from shmd_client.pickling.slots import InOrder
from tests.client.cache.test_keys_and_values import open_as_0_3_0_made_it
from tests.harness.cgroup import enter, memory_cgroup, oom_kills
from tests.harness.daemon import paused
from tests.harness.waiting import wait_for

MIB = 1 << 20
pytestmark = pytest.mark.filterwarnings("ignore::shmd.CacheFullWarning")


def value_of(key, size=100_000):
    return key.to_bytes(8, "big") * (size // 8)


def epoch(cache, count, size=100_000):
    """Checks every value, and returns how many the cache then has."""
    for key in range(count):
        assert cache.get(key, lambda k=key: value_of(k, size)) == value_of(key, size)
    return len(cache)


def cut(client, nbytes):
    assert client._link.shrink(0, nbytes, 0)


def backed_bytes(cache):
    with contextlib.closing(cache.mapping.link.file_of(cache.mapping.segment.id)) as file:
        return os.fstat(file.number).st_blocks * 512


def sizes(client):
    return {info.name.rpartition("/")[2]: info.nbytes // MIB for info in client.list()}


@pytest.mark.parametrize(("limit", "size"), [("capacity", 100_000), ("quota", 200)])
def test_it_gives_what_is_needed_serves_the_rest_and_fills_again(start_daemon, limit, size):
    daemon = start_daemon(config=f'[pools.cpu]\n{limit} = "16MiB"\n')
    client = daemon.client()
    client.acquire("kept", 2 * MIB, torch.uint8, keep=600)
    cache, count = client.cache("c", "40GiB"), 16 * MIB // (size + 70)
    full = epoch(cache, count, size)
    with pytest.raises(shmd.OutOfMemory, match=r"has 1[34]\.\d MiB of 16.0 MiB free"):
        client.acquire("too large", 17 * MIB, torch.uint8)
    assert len(cache) == full
    tensor = client.acquire("new", 5 * MIB, torch.uint8)
    assert sizes(client) == {"kept": 2, "c": 8, "new": 5}
    assert backed_bytes(cache) == 8 * MIB
    left = len(cache)
    assert left == pytest.approx(full * 8 / 14, rel=0.02)
    assert [key for key in range(count) if key in cache] == list(range(left))
    hits = cache.stats().hits
    assert epoch(cache, count, size) == left == cache.stats().hits - hits

    daemon.replace_server()
    del tensor
    wait_for(lambda: epoch(cache, count, size) == full)
    client.acquire("nearly all", 16 * MIB - 70_000, torch.uint8)
    assert len(cache) < 20 and sizes(client) == {"c": 0}
    wait_for(lambda: epoch(cache, count, size) > full)


def test_caches_take_nothing_from_each_other_and_one_of_0_3_0_is_never_cut(start_daemon):
    client = start_daemon("--capacity", "16MiB").client()
    old = open_as_0_3_0_made_it(client, "1GiB")
    held, second = client.cache("held", "1GiB"), client.cache("second", "1GiB")
    with client.cache("idle", "1GiB", keep="forever") as idle:
        assert (epoch(old, 40), epoch(held, 60), epoch(idle, 55)) == (40, 60, 41)
    assert epoch(second, 40) == 20
    first = client.acquire("first", 3 * MIB, torch.uint8)
    assert sizes(client) == {"old": 4, "held": 6, "idle": 0, "second": 2, "first": 3}
    del first
    with pytest.raises(shmd.OutOfMemory):
        client.acquire("more", 13 * MIB, torch.uint8)
    assert (len(old), len(held)) == (40, 60)


def test_a_loader_and_saves_go_on_beside_a_cache_that_outgrows_the_pool(
    start_daemon, monkeypatch, tmp_path
):
    class Images:
        def __len__(self):
            return 640

        def __getitem__(self, index):
            return torch.full((150_000,), index % 256, dtype=torch.uint8), index

    daemon = start_daemon("--capacity", "64MiB")
    monkeypatch.setenv("SHMD_ADDRESS", daemon.address)
    dataset = shmd.CachedDataset(Images(), "images", "40GiB")
    options = {"multiprocessing_context": "fork", "persistent_workers": True}
    loader = shmd.DataLoader(dataset, 16, shuffle=True, num_workers=2, **options)
    checkpoints = shmd.Checkpoints(tmp_path)
    for step in range(3):
        for images, labels in loader:
            assert torch.equal(images[:, ::9973], labels.byte()[:, None].expand(-1, 16))
        checkpoints.save(step, {"w": torch.zeros(MIB)}, persist=False)
    assert len(dataset.cache) > 50 and 0 < daemon.log().count("gave up") < 20, "of 120 batches"


def test_it_gives_way_in_its_cgroup_while_its_holder_is_stopped(daemon, rank):
    def fill(me):
        me.cache = me.client.cache("/inside", "4GiB")
        return epoch(me.cache, 250, MIB)

    def take(me, size):
        me.client.acquire("x", size, torch.uint8)

    outside = daemon.client().cache("/outside", "4GiB")
    outside.get(0, lambda: np.zeros(250 * MIB, "u1"))
    with memory_cgroup(300 * MIB) as cgroup:
        holder, taker = rank(), rank()
        try:
            for process in (holder, taker):
                enter(cgroup, process.pid)
            full = holder.run(fill)
            daemon.replace_server()
            with paused(holder.pid):
                with pytest.raises(shmd.OutOfMemory):
                    taker.run(take, 299 * MIB)
                assert len(inside := daemon.client().cache("/inside", "4GiB")) == full
                taker.run(take, 100 * MIB)
            assert full - 140 < len(inside) < full - 70
            wait_for(lambda: holder.run(fill) > full - 30)
        finally:
            holder.kill(), taker.kill()
        assert (oom_kills(cgroup), len(outside)) == (0, 1)


@pytest.mark.parametrize("refilled", [False, True])
def test_a_reader_whose_value_goes_in_mid_copy_misses(daemon, monkeypatch, refilled):
    def interrupted(*arguments):
        monkeypatch.undo()
        cut(client, 64 * MIB)
        if refilled:
            cache.get("other", lambda: np.full(8 * MIB, 9, "u1"))
        return InOrder.array(*arguments)

    client = daemon.client()
    cache = client.cache("c", "1GiB")
    cache.get(0, lambda: np.ones(8 * MIB, "u1"))
    monkeypatch.setattr(InOrder, "array", interrupted)
    assert cache.get_stored([0]) == [None]
    wait_for(lambda: daemon.backed_bytes() == daemon.used())


def test_a_cut_between_a_grant_and_its_pages_does_not_extend_the_cache(daemon, monkeypatch):
    def interrupted(*arguments):
        monkeypatch.undo()
        cut(client, 64 * MIB)
        backing.back(*arguments)

    client = daemon.client()
    cache = client.cache("c", "1GiB")
    monkeypatch.setattr(backing, "back", interrupted)
    assert epoch(cache, 1, 5 * MIB) == 1
    assert daemon.backed_bytes() == daemon.used() == 6 * MIB


@pytest.mark.parametrize(
    ("end", "is_known"), [(signal.SIGCONT, True), (signal.SIGKILL, True), (signal.SIGKILL, False)]
)
def test_room_is_not_handed_out_again_while_a_writer_is_stopped_in_a_put(
    daemon, rank, end, is_known
):
    def write(me):
        cache, value = me.client.cache("/c", "4GiB"), b"\xff" * (16 * MIB)
        if not is_known:  # as in a forked worker, while the daemon does not answer
            type(cache.mapping.link).presence_if_prompt = lambda link: None
        while True:
            cache.get("large", lambda: value)
            cache.discard("large")

    def is_writing():
        words = layout.writer_words(cache.capacity)
        return any(native.core.load(cache.mapping.address + word) for word in words)

    client = daemon.client()
    cache = client.cache("/c", "4GiB")
    epoch(cache, 10)
    writer = rank().start(write)
    with contextlib.ExitStack() as stopped:
        while not (stopped.enter_context(paused(writer.pid)), is_writing())[1]:
            stopped.close()
            time.sleep(0.002)
        cut(client, daemon.used() - 2 * MIB)
        assert (epoch(cache, 100), daemon.backed_bytes()) == (10, 2 * MIB)
        writer.signal(end)
    if not is_known:
        writer.kill()  # its pid is taken until it has been waited for
    wait_for(lambda: epoch(cache, 100) and all(key in cache for key in range(100)))
    writer.kill()
    assert epoch(cache, 100) <= 101
    wait_for(lambda: daemon.backed_bytes() <= daemon.used())


def test_values_stay_right_through_cuts_stops_and_kills_at_any_instant(daemon):
    def sample(key):
        pixels = np.full((1, 300, 50_000, 300_000)[key // 4 % 4], key, "i4")
        return (pixels.tobytes(), [pixels.tobytes()], (pixels, key), {(): pixels})[key % 4]

    def check(key):
        assert pickle.dumps(cache.get(key, lambda: sample(key))) == pickle.dumps(sample(key))

    def work():
        chooser = random.Random()
        try:
            for key in (chooser.randrange(64) for _ in itertools.count()):
                check(key)
        finally:
            os._exit(1)

    def kill(worker):
        os.kill(worker, signal.SIGKILL)
        return os.waitpid(worker, 0)[1]

    client, chooser = daemon.client(), random.Random(0)
    for version in range(6):  # since one that is cut again and again soon stops growing
        with client.cache("c", "1GiB", version=version) as cache:
            workers = [os.fork() or work() for _ in range(3)]
            try:
                for _ in range(2):
                    wait_for(lambda: cache.stats().used > 8 * MIB)
                    with paused(chooser.choice(workers)):
                        cut(client, chooser.randrange(1, 8 * MIB))
                    assert kill(workers.pop(0)) == signal.SIGKILL
            finally:
                assert {kill(worker) for worker in workers} == {signal.SIGKILL}
            assert len(cache) == sum(key in cache for key in range(64))
            for key in range(64):
                check(key)
    daemon.wait_until_empty()
