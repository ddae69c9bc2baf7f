"""Who gives way to a request, and that nobody does to one that is refused."""

import contextlib
import os
import resource
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import shmd
from shmd_client.memory import segments
from shmd_protos.v1 import shmd_pb2 as pb
from tests.harness.cgroup import enter, memory_cgroup
from tests.harness.needs import need_root
from tests.harness.waiting import wait_for

MIB = 1 << 20
ALICE, BOB = 54321, 54322


def keep(me, name, mib, count=None):
    for each in [f"{name}{number}" for number in range(count)] if count else [name]:
        me.client.acquire_array(each, mib * MIB, "uint8", keep=600)


def names(daemon):
    return [info.name.removeprefix("/default/") for info in daemon.client().list()]


def protect(client, segment_id, unevictable):
    client._link.protect(segment_id, unevictable)


def test_what_the_jobs_own_limit_refuses_evicts_nothing(start_daemon, rank):
    daemon = start_daemon("--capacity", "256MiB")
    rank(daemon).run(keep, "theirs", 100)

    def ask(me):
        # Never touched, so it costs the job nothing.
        zeros = np.zeros(200 * MIB, np.uint8)
        for call in (
            lambda: keep(me, "big", 200),
            lambda: me.client.load("big", lambda: zeros),
            lambda: me.client.channel("channel").publish(zeros),
        ):
            with pytest.raises(shmd.OutOfMemory, match="cgroup"):
                call()

    with memory_cgroup(192 * MIB) as cgroup, contextlib.closing(rank(daemon)) as job:
        enter(cgroup, job.pid)
        job.run(ask)
        assert "theirs" in names(daemon)
        # Within the limit, but not beside what the job holds. Others' pages would not help.
        job.run(lambda me: setattr(me, "private", np.ones(64 * MIB, np.uint8)))
        with pytest.raises(shmd.OutOfMemory, match="cgroup"):
            job.run(keep, "big", 160)
    assert daemon.metric("shmd_freed_bytes_total", reason="evicted") == 0


def test_a_job_gets_the_room_that_its_own_victims_leave_in_its_cgroup(start_daemon, rank):
    daemon = start_daemon("--capacity", "128MiB")
    with memory_cgroup(192 * MIB) as cgroup, contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(contextlib.closing(rank(daemon))) for _ in range(3)]
        for each in ranks:
            enter(cgroup, each.pid)
        ranks[0].run(keep, "old", 100)
        daemon.replace_server()
        # All ask for one name, for which the job has room only once.
        for each in ranks:
            each.start(keep, "new", 100)
        for each in ranks:
            each.result()
        assert names(daemon) == ["new"]


def test_other_refusals_evict_nothing(start_daemon, rank):
    daemon = start_daemon("--capacity", "64MiB")

    def ask(me):
        channel, data = me.client.channel("channel"), np.zeros(48 * MIB, np.uint8)
        channel.publish(0, 5)
        keep(me, "kept", 32)
        with pytest.raises(shmd.InvalidRequest, match="is at version 5"):
            channel.publish(data, 5)
        me.client.remove("channel")
        with pytest.raises(shmd.NotFound, match="was removed"):
            channel.publish(data)
        with open("/proc/self/statm") as statm:
            mapped = int(statm.read().split()[0]) * os.sysconf("SC_PAGESIZE")
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 24 * MIB, resource.RLIM_INFINITY))
        with pytest.raises(shmd.OutOfMemory, match="ulimit -v"):
            keep(me, "big", 48)

    rank(daemon).run(ask)
    assert "kept" in names(daemon)


def test_a_user_loses_only_what_is_above_a_fair_share(start_daemon, rank):
    need_root()
    daemon = start_daemon("--capacity", "16MiB")
    alice, bob = rank(daemon, uid=ALICE), rank(daemon, uid=BOB)
    bob.run(keep, "bob", 2, 7)
    with pytest.raises(shmd.OutOfMemory, match=r"fair share of 8\.0 MiB"):
        alice.run(keep, "greedy", 9)
    assert len(names(daemon)) == 7
    alice.run(keep, "alice", 2, 9)
    assert names(daemon) == [*(f"alice{n}" for n in range(5, 9)), *(f"bob{n}" for n in range(3, 7))]


def test_a_trim_leaves_another_users_cache_within_their_share(start_daemon, rank):
    need_root()
    daemon = start_daemon("--capacity", "16MiB")

    def cache(me, *sizes):
        specs = [pb.Spec(kind="batch", pool="cpu", nbytes=size * MIB) for size in sizes]
        assert [segments.allocate(me.client._link, spec, recycle=True) for spec in specs]

    def trim(me):
        me.client._link.trim()
        return me.client.pools()[0].cached

    alice, bob = rank(daemon, uid=ALICE), rank(daemon, uid=BOB)
    bob.run(cache, 5, 5)
    alice.run(cache, 1)
    assert alice.run(trim) == 5 * MIB
    assert bob.run(trim) == 0


def test_kept_segments_give_way_at_a_users_limit_and_held_ones_do_not(start_daemon):
    daemon = start_daemon(config="[limits]\nsegments = 3")
    client = daemon.client()
    for name in "abcde":
        client.acquire_array(name, 1, keep=600)
    assert names(daemon) == list("cde")
    with pytest.raises(shmd.OutOfMemory):
        client.acquire_array("huge", 1 << 50, "uint8")
    held = [client.attach_array(name) for name in "cde"]
    with pytest.raises(shmd.LimitReached, match="allows one user 3"):
        client.acquire_array("f", 1)
    assert len(held) == len(names(daemon))


def test_they_give_way_at_the_daemons_limit_down_to_a_fair_share(start_daemon, rank):
    need_root()
    confine = ["setpriv", "--bounding-set=-sys_resource", "prlimit", "--nofile=400"]
    daemon = start_daemon(prefix=confine)
    rank(daemon, uid=BOB).run(keep, "bob", 0, 200)
    rank(daemon, uid=ALICE).run(keep, "alice", 0, 200)
    assert sorted(info.uid for info in daemon.client().list()) == [ALICE] * 150 + [BOB] * 150


def test_a_dead_senders_tickets_give_way_at_the_limit_on_tickets(start_daemon, rank):
    daemon = start_daemon(config="[limits]\ntickets = 3")

    def send(me, name):
        tensor = me.client.acquire(name, 1)
        for _ in range(3):
            ForkingPickler.dumps(tensor)

    dead = rank(daemon)
    dead.run(send, "lost")
    dead.kill()
    wait_for(lambda: daemon.status().clients == 0)
    rank(daemon).run(send, "next")
    assert names(daemon) == ["next"]


def test_a_marked_segment_outlasts_its_process_and_the_server_until_it_is_unmarked(
    start_daemon, rank
):
    daemon = start_daemon("--capacity", "8MiB")

    def save(me):
        keep(me, "step", 2)
        me.client.channel("run", keep=600).publish(np.ones(2 * MIB, np.uint8))
        marked = [info.id for info in me.client.list() if info.kind != "channel"]
        for segment_id in marked:
            protect(me.client, segment_id, True)
        return marked

    trainer, other = rank(daemon), rank(daemon)
    marked = trainer.run(save)
    trainer.kill()
    daemon.replace_server()
    with pytest.raises(shmd.OutOfMemory, match="unevictable"):
        other.run(keep, "big", 5)
    assert [info.id for info in daemon.client().list() if info.unevictable] == marked
    for segment_id in marked:
        protect(daemon.client(), segment_id, False)
    other.run(keep, "big", 7)
    assert names(daemon) == ["big"]
    with pytest.raises(shmd.NotFound):
        protect(daemon.client(), marked[0], True)
