import os

import pytest
import torch

import shmd
from shmd_protos.system import headroom
from tests.harness.waiting import wait_for

MIB = 1 << 20


def take(client, name, mib, **options):
    return client.acquire(name, mib * MIB, torch.uint8, **options)


def names(client):
    return [info.name.removeprefix("/default/") for info in client.list()]


def test_the_default_capacity_is_half_of_what_is_allowed(client):
    allowed = min(level.limit for level in headroom.measure())
    assert client.pools()[0].capacity == allowed // 2


def test_timed_segments_are_evicted_oldest_first_and_only_if_that_helps(start_daemon):
    daemon = start_daemon("--capacity", "10MiB")
    client = daemon.client()
    held = take(client, "held", 2)
    take(client, "forever", 3, keep="forever")
    take(client, "old", 2, keep=1000)
    take(client, "young", 2, keep=100)

    with pytest.raises(shmd.OutOfMemory) as raised:
        take(client, "big", 6)
    for part in (
        '"/default/big" needs 6.0 MiB, and pool "cpu" has 1.0 MiB of 10.0 MiB free',
        '"/default/forever" 3.0 MiB (kept forever)',
        f'"/default/held" 2.0 MiB (held by pid {os.getpid()})',
    ):
        assert part in str(raised.value)
    assert names(client) == ["forever", "held", "old", "young"]

    fits = take(client, "fits", 3)
    assert names(client) == ["fits", "forever", "held", "young"]
    assert client.pools()[0].used == 10 * MIB
    with pytest.raises(shmd.NotFound, match="to make room"):
        client.attach("old", timeout=0)
    assert daemon.metric("shmd_freed_bytes_total", reason="evicted") == 2 * MIB
    assert daemon.metric("shmd_acquires_total", result="out_of_memory") == 1
    del held, fits


def test_memory_just_let_go_of_can_be_had_again_at_once(start_daemon):
    client = start_daemon("--capacity", "4MiB").client()
    assert all(take(client, str(number), 4).numel() for number in range(100))


def test_the_metrics_follow_the_holders(daemon, rank):
    holders = [rank().hold("x", MIB, torch.uint8) for _ in range(3)]
    rank().start(lambda me: me.client.attach("y"))
    daemon.wait_for_waiters(1)
    figures = {"saved_bytes": 2 * MIB, "pool_used_bytes": MIB, "user_used_bytes": MIB}
    figures |= {"leases": 3, "clients": 4, "waiters": 1, "segments": 1, "acquires_total": 3}
    assert {name: daemon.metric(f"shmd_{name}") for name in figures} == figures
    daemon.client().remove("x")
    for holder in holders:
        holder.exit()
    wait_for(lambda: daemon.metric("shmd_freed_bytes_total", reason="removed") == MIB)
    assert f'"/default/x" removed by pid {os.getpid()}' in daemon.log()
    assert "/default" not in daemon.scrape()


def test_the_segment_limit_follows_from_the_descriptor_limit(start_daemon):
    # Root could raise the hard limit again.
    confine = ["setpriv", "--bounding-set=-sys_resource"] * (os.geteuid() == 0)
    client = start_daemon(prefix=[*confine, "prlimit", "--nofile=100:400"]).client()
    held = []
    with pytest.raises(shmd.InvalidRequest, match=r"segments.*ulimit -Hn"):
        while True:
            held.append(client.acquire(str(len(held)), 1))
    assert 200 < len(held) == len(client.list()) < 400


def test_a_refusal_gives_its_figures_as_fields(start_daemon):
    client = start_daemon(config='[pools.cpu]\ncapacity = "1MiB"\nmax_keep = "1m"').client()
    with pytest.raises(shmd.LimitReached) as limit:
        client.acquire("x", 1, keep=61)
    assert (limit.value.limit, limit.value.allowed) == ("max_keep", 60)
    with pytest.raises(shmd.OutOfMemory) as full:
        client.acquire("x", 2 << 20, "uint8")
    assert (full.value.needed, full.value.free) == (2 << 20, 1 << 20)
