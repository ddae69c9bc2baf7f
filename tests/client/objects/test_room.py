"""A new version waits for the room that an older one is about to give up."""

import contextlib
import gc
import itertools
import os
import warnings

import numpy as np
import pytest
import safetensors.numpy
import torch

import shmd
from shmd_client.link.link import Link
from shmd_client.memory import backing
from shmd_protos.errors import out_of_memory
from tests.harness import cgroup
from tests.harness.daemon import Daemon
from tests.harness.group import World
from tests.harness.needs import need_root
from tests.harness.waiting import wait_for

MIB = 1 << 20


@pytest.fixture(scope="module")
def small_daemon():
    with Daemon("--capacity", "12MiB") as daemon:
        yield daemon


@pytest.fixture
def daemon(small_daemon):
    yield small_daemon
    gc.collect()
    for name in {info.name for info in small_daemon.client().list()} - {""}:
        small_daemon.client().remove(name, missing_ok=True)
    small_daemon.wait_until_empty()


def get(client, version, way="load", mib=8, log=os.devnull, name="m", **options):
    def build():
        with open(log, "a") as file:
            file.write("built\n")
        return [np.full(mib * MIB, version, np.uint8)]

    return getattr(client, way)(name, build, version=version, **options)


def hold(me, *arguments, **options):
    me.held = get(me.client, *arguments, **options)


def refusals(daemon):
    return daemon.metric("shmd_acquires_total", result="out_of_memory")


@pytest.mark.parametrize(
    ("way", "keep", "removed"),
    [("load", None, False), ("load", "forever", True), ("records", 600, False)],
)
def test_it_builds_once_and_evicts_only_when_the_old_copy_has_gone(
    daemon, rank, tmp_path, way, keep, removed
):
    client, old, before = daemon.client(), rank(), refusals(daemon)
    old.run(lambda me: hold(me, 1, way, keep=keep))
    if removed:
        client.remove("m")
    # The new copy needs this one's room too.
    client.acquire_array("bystander", 3 * MIB, "uint8", keep=600)
    log = tmp_path / "log"
    workers = [
        rank().start(lambda me: hold(me, 2, way, mib=10, log=log, timeout=60)) for _ in range(2)
    ]
    daemon.wait_for_waiters(1)
    wait_for(lambda: refusals(daemon) >= before + 2)
    assert client.list("bystander")
    old.kill()
    for worker in workers:
        worker.result()
        assert worker.run(lambda me: np.unique(me.held[0][::999]).tolist()) == [2]
        worker.exit()
    assert log.read_text() == "built\n"


def test_it_waits_for_a_copy_of_a_file_that_has_changed(daemon, rank, tmp_path):
    def load(me):
        def build():
            return np.full(8 * MIB, len(path.read_text()), np.uint8)

        warnings.simplefilter("ignore", shmd.StaleWarning)
        me.held = me.client.load("m", build, keep="forever", timeout=60)
        return me.held[-1]

    path, old, before = tmp_path / "file", rank(), refusals(daemon)
    path.write_text("a")
    assert old.run(load) == 1
    path.write_text("bb")
    new = rank().start(load)
    wait_for(lambda: refusals(daemon) >= before + 2)
    old.exit()
    assert new.result() == 2
    new.exit()


def test_weights_wait_for_those_of_other_files(daemon, rank, tmp_path):
    def read(me, version):
        me.weights = me.client.weights(tmp_path / f"{version}.safetensors", timeout=60)
        return me.weights["w"].unique().tolist()

    for version in (1, 2):
        tensors = {"w": np.full(8 * MIB, version, np.uint8)}
        safetensors.numpy.save_file(tensors, tmp_path / f"{version}.safetensors")
    old, before = rank(), refusals(daemon)
    old.run(read, 1)
    new = rank().start(read, 2)
    wait_for(lambda: refusals(daemon) >= before + 2)
    old.exit()
    assert new.result() == [2]
    new.exit()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {}),
        ({}, {"timeout": 0}),
        ({"keep": "forever"}, {"timeout": 600}),
        ({"name": "m2"}, {"timeout": 600}),
        ({}, {"timeout": 600, "mib": 11}),
    ],
)
def test_it_fails_at_once_with_no_timeout_or_if_no_such_room_can_come(daemon, old, new):
    client = daemon.client()
    held = get(client, 1, **old), client.acquire_array("bystander", 2 * MIB, "uint8")
    with pytest.raises(shmd.OutOfMemory, match=r'^"/default/m" needs'):
        get(client, 2, **new)
    del held


def test_the_clients_own_timeout_waits_for_other_processes_only(daemon, rank):
    old, new, before = rank(), rank(), refusals(daemon)
    old.run(hold, 1)
    with pytest.raises(shmd.OutOfMemory, match=r'^"/default/m" needs'):
        get(daemon.client(), 2)
    client = daemon.client(timeout=600)
    new.start(lambda me: vars(me).update(held=get(client, 2)))
    wait_for(lambda: refusals(daemon) >= before + 3)
    old.exit()
    new.result()
    with pytest.raises(shmd.OutOfMemory, match=r'^"/default/m" needs'):
        new.run(lambda me: get(client, 3))
    new.exit()


def test_it_counts_what_another_user_would_lose(start_daemon, rank):
    need_root()
    daemon = start_daemon("--capacity", "24MiB")
    other = rank(daemon, uid=54321)
    other.run(lambda me: me.client.acquire_array("idle", 14 * MIB, "uint8", keep=600).size)
    held, new = get(daemon.client(), 1), rank(daemon)
    # Only without the old copy is the asker within its share, and so entitled to that room.
    new.start(lambda me: hold(me, 2, mib=11, timeout=60))
    wait_for(lambda: refusals(daemon) >= 2)
    assert other.run(lambda me: len(me.client.list("idle"))) == 1
    del held
    new.result()


def test_the_way_out_for_a_version_that_is_kept_forever_spares_the_others(daemon):
    client = daemon.client()
    get(client, 1, keep="forever")
    get(client, 2, keep="forever", mib=1)
    with pytest.raises(shmd.OutOfMemory, match=r"version='1'\) or `shmd rm") as caught:
        get(client, 3, timeout=600)
    daemon.run(*str(caught.value).partition("`shmd ")[2].partition("`")[0].split())
    assert [info.version for info in client.list("m")] == ["2"]


def test_it_says_what_it_waited_for(daemon):
    held = get(daemon.client(), 1)
    words = (
        rf'Waited .* for version 1 of "/default/m" \(8.0 MiB, held by pid {os.getpid()}\).* needs'
    )
    with pytest.raises(shmd.OutOfMemory, match=words) as caught:
        get(daemon.client(), 2, timeout=0.3)
    assert caught.value.needed > 8 * MIB > caught.value.free
    del held


def test_it_does_not_wait_for_its_own_garbage(daemon):
    gc.disable()
    try:
        cycle = [get(daemon.client(), 1)]
        cycle.append(cycle)
        del cycle
        assert get(daemon.client(), 2, timeout=20)[0][0] == 2
    finally:
        gc.enable()


@pytest.mark.parametrize("way", ["load", "records"])
def test_what_is_half_moved_waits_where_it_is_and_is_never_moved_again(
    start_daemon, monkeypatch, way
):
    def in_stages(*arguments, real=backing.in_stages):
        if next(steps) in failing:
            raise out_of_memory("", 99 * MIB, MIB, "the cgroup is full", lacking)
        return real(*arguments)

    client = start_daemon().client()
    held = get(client, 1, way, mib=2)
    monkeypatch.setattr(backing, "in_stages", in_stages)
    steps, failing, lacking = itertools.count(), (1, 2), MIB
    assert (get(client, 2, way, mib=40, timeout=20)[0] == 2).all() and next(steps) > 3
    gc.collect()
    steps, lacking = itertools.count(), 90 * MIB
    with pytest.raises(shmd.OutOfMemory, match="the cgroup is full"):
        get(client, 3, way, mib=40, timeout=20)
    del held


def test_a_node_that_gets_its_copy_from_another_waits_too(daemon, start_daemon):
    def load(me):
        hold(me, 2, group=torch.distributed.group.WORLD, timeout=60)
        return me.held[0][-1]

    held, before = get(daemon.client(), 1), refusals(daemon)
    with World([start_daemon(), daemon], "gloo") as world:
        ranks = [world[index].start(load) for index in (0, 1)]
        wait_for(lambda: refusals(daemon) >= before + 2)
        del held
        assert [rank.result() for rank in ranks] == [2, 2]


def test_it_waits_for_room_in_its_cgroup(start_daemon, rank):
    def publish(me):
        me.channel = me.client.channel("c")
        return me.channel.publish(np.zeros(48 * MIB, np.uint8), timeout=60)

    daemon = start_daemon()
    channel = daemon.client().channel("c")
    with cgroup.memory_cgroup(144 * MIB) as limited, contextlib.closing(rank(daemon)) as publisher:
        cgroup.enter(limited, publisher.pid)
        held = channel.get(publisher.run(publish))
        publisher.run(publish)
        before = daemon.metric("shmd_acquires_total", result="allocated")
        publisher.start(publish)
        wait_for(lambda: daemon.metric("shmd_acquires_total", result="allocated") > before + 2)
        del held
        assert publisher.result() == 3 and not cgroup.oom_kills(limited)
        channel.close()


# The last outgrows the old copy, and so runs short only in the middle of its stream.
@pytest.mark.parametrize(
    ("way", "scratch", "old_mib"), [("load", 0, 160), ("records", 1, 160), ("records", 0, 90)]
)
def test_a_build_waits_in_a_cgroup_with_room_for_one_version(
    start_daemon, rank, way, scratch, old_mib
):
    def load(me, version, mib=160, timeout=60):
        def build():
            np.ones(scratch * mib * MIB, np.uint8)
            rows = (np.full(MIB, version, np.uint8) for _ in range(mib))
            return list(rows) if way == "load" else rows

        me.held = getattr(me.client, way)("m", build, version=version, timeout=timeout)
        return me.held[-1][-1]

    def list_calls(me):
        real = Link.entries
        Link.entries = lambda *given: (me.client.counter("lists").add(), real(*given))[1]

    daemon = start_daemon()
    lists = daemon.client().counter("lists")
    with (
        cgroup.memory_cgroup(300 * MIB) as limited,
        contextlib.closing(rank(daemon)) as old,
        contextlib.closing(rank(daemon)) as new,
    ):
        for worker in (old, new):
            cgroup.enter(limited, worker.pid)
        old.run(load, 1, old_mib)
        # One that is small enough is not refused for the old one's size.
        assert new.run(load, 2, 1, 0.1) == 2
        new.run(list_calls)
        new.start(load, 3)
        wait_for(lambda: lists.value > 4)
        old.exit()
        assert new.result() == 3 and not cgroup.oom_kills(limited)
