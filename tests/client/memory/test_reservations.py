"""Under a real memory limit, a shortage is an error and never a kill."""

import contextlib
import os
import time
from unittest import mock

import pytest
import torch

import shmd
from shmd_client.link.link import Link
from shmd_client.memory import backing
from tests.harness.cgroup import enter, memory_cgroup, oom_kills
from tests.harness.clock import driven
from tests.harness.waiting import wait_for

MIB = 1 << 20


@pytest.fixture
def job(start_daemon, rank):
    """Starts ranks in one cgroup of 256 MiB, or each in an unlimited one of its own below that."""
    daemon = start_daemon("--capacity=4GiB")
    with contextlib.ExitStack() as stack:
        top = stack.enter_context(memory_cgroup(256 * MIB))

        def start(nested=False):
            cgroup = stack.enter_context(memory_cgroup(parent=top)) if nested else top
            started = stack.enter_context(contextlib.closing(rank(daemon)))
            # Only what it takes from here on is charged.
            started.run(warm_up)
            enter(cgroup, started.pid)
            return started

        start.daemon = daemon
        yield start
        assert oom_kills(top) == 0


def warm_up(me):
    torch.set_num_threads(1)
    me.source = torch.ones(90 * MIB, dtype=torch.uint8)
    me.name = str(os.getpid())
    me.client.share(torch.ones(1))


def acquire(me):
    return me.client.acquire(me.name, 90 * MIB, torch.uint8)


def load(me):
    return me.client.load(me.name, lambda: me.source)


def publish(me):
    return me.client.channel(me.name).publish(me.source)


def put(me):
    return me.client.queue(me.name).put(me.source)


def records(me):
    return me.client.records(me.name, lambda: (bytes(100_000) for _ in range(900)))


def small_tensors(me):
    me.small = []
    while True:
        me.small.append(me.client.acquire(f"{me.name}-{len(me.small)}", 3 * MIB, torch.uint8))


def attempt(me, create, parties):
    me.client.barrier("start", parties).wait()
    try:
        me.held = create(me)
    except shmd.OutOfMemory as error:
        assert "shmd-test" in str(error)
        return False
    return True


@pytest.mark.parametrize(
    ("create", "nested", "successes"),
    [
        (acquire, False, {2}),
        (acquire, True, {2}),
        (load, False, {2}),
        (publish, False, {2}),
        (put, False, {2}),
        # Streams of unknown length may all be under way when the room runs out.
        (records, False, {0, 1, 2}),
        (small_tensors, False, {0}),
    ],
)
def test_ranks_that_create_at_once_are_refused_and_not_killed(job, create, nested, successes):
    ranks = [job(nested) for _ in range(6)]
    for started in ranks:
        started.start(attempt, create, len(ranks))
    assert sum(started.result() for started in ranks) in successes


def test_ranks_that_all_fit_all_succeed(job):
    def create(me):
        return me.client.acquire(me.name, 50 * MIB, torch.uint8)

    ranks = [job() for _ in range(4)]
    for started in ranks:
        started.start(attempt, create, len(ranks))
    assert [started.result() for started in ranks] == [True] * 4


def stall_in_creation(me):
    """With a child, which must not inherit the reservation."""

    def stall(*_):
        if not os.fork():
            me.client.event("over").wait()
            os._exit(0)
        me.client.event("stalled").set()
        time.sleep(100)

    backing._back_chunk, backing._CHUNK = stall, 1 << 30
    me.client.acquire("first", 150 * MIB, torch.uint8)


def create(me):
    me.client.acquire("second", 150 * MIB, torch.uint8)


def create_impatiently(me):
    """Each pause for room, which begins with a Trim, takes a minute."""
    with driven() as clock, mock.patch.object(Link, "trim", lambda link: clock.jump(60)):
        create(me)


def test_a_creator_has_its_share_until_it_dies_and_only_in_its_own_cgroup(job, rank):
    client, first, second = job.daemon.client(), job(), job()
    stalled, over = client.event("stalled"), client.event("over")
    first.start(stall_in_creation)
    try:
        assert stalled.wait(30)
        with pytest.raises(shmd.OutOfMemory, match=r"150.0 MiB that others are taking"):
            second.run(create_impatiently)
        with memory_cgroup(256 * MIB) as other, contextlib.closing(rank(job.daemon)) as stranger:
            enter(other, stranger.pid)
            stranger.run(create)
        first.kill()
        second.run(create)
    finally:
        over.set()


@pytest.mark.parametrize("when", ["waiting for room", "backing"])
def test_a_creators_share_follows_it_to_a_new_daemon(job, tmp_path, when):
    began, replaced, stalled = (tmp_path / name for name in ("began", "replaced", "stalled"))

    def create_slowly(me):
        def back_chunk(descriptor, address, offset, length):
            if when == "backing" and not offset:
                began.touch()
                return wait_for(replaced.exists, timeout=60)
            stalled.touch()
            time.sleep(100)

        backing._back_chunk = back_chunk
        backing._CHUNK = backing._RECHECK_EVERY = 2 * MIB
        # So that it goes on waiting for room, and so that its one look finds the new daemon.
        with driven(speed=0.02):
            me.client.acquire("first", 152 * MIB, torch.uint8)

    def hold(me):
        me.held = me.client.acquire("held", 150 * MIB, torch.uint8)

    holder, first, second = job(), job(), job()
    if when == "waiting for room":
        holder.run(hold)
    first.start(create_slowly)
    wait_for(began.exists if when == "backing" else lambda: job.daemon.client().list("first"))
    job.daemon.kill_everything()
    job.daemon.start()
    replaced.touch()
    holder.kill()
    wait_for(stalled.exists)
    with pytest.raises(shmd.OutOfMemory, match=r"15\d.0 MiB that others are taking"):
        second.run(create_impatiently)


@pytest.mark.parametrize("piece", [512 * MIB, 100 * MIB, MIB // 2])
def test_past_the_cgroups_limit_is_an_error_and_not_a_kill(daemon, rank, piece):
    def fill_up(me):
        me.held = []
        with pytest.raises(shmd.OutOfMemory, match=r"cgroup .*shmd-test.* of 256.0 MiB free"):
            while True:
                me.held.append(me.client.acquire(str(len(me.held)), piece, torch.uint8))
        count = len(me.held)
        me.held.clear()
        me.client.acquire("again", 100 * MIB, torch.uint8)
        return count * piece

    with memory_cgroup(256 * MIB) as cgroup, contextlib.closing(rank()) as job:
        enter(cgroup, job.pid)
        assert 192 * MIB - piece < job.run(fill_up) < 256 * MIB
