"""What one rank of many asks of the kernel and of the store."""

import ctypes
import json
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shmd
from shmd_client.distributed import peers
from shmd_client.distributed.p2p.message import Message
from shmd_client.distributed.p2p.queues import Queues
from shmd_client.distributed.peers import Liveness
from shmd_client.link.discovery import find_daemon
from shmd_client.link.link import link_to

SIZE = 40


@pytest.fixture
def group():
    """Every rank's liveness, over a kernel that records whom it is asked about."""
    memory = ctypes.create_string_buffer(Liveness.footprint(SIZE))
    members = [peers.Member(rank, rank, rank, "node", 0, "host", "") for rank in range(SIZE)]
    asked, dead = [], set()
    presence = types.SimpleNamespace(is_alive=lambda key: asked.append(key) or key not in dead)
    ranks = [Liveness(members, rank, ctypes.addressof(memory), presence) for rank in range(SIZE)]
    return types.SimpleNamespace(ranks=ranks, asked=asked, dead=dead, memory=memory)


def test_one_waiter_looks_for_deaths_for_all(group):
    for _ in range(3):
        assert not any(liveness.patrol() for liveness in group.ranks)
    assert len(group.asked) == 3 * SIZE


def test_another_takes_over_from_the_one_that_looked_and_tells_the_rest(group):
    first, second, *rest = group.ranks
    first.patrol()
    group.dead.add(0)
    reason = second.patrol() or second.patrol()
    assert "rank 0" in reason
    second.fail(reason)
    assert {liveness.patrol() for liveness in rest} == {reason}


def test_a_receive_asks_only_about_its_sender(group):
    memory = ctypes.create_string_buffer(Queues.footprint(SIZE))
    queues = Queues(group.ranks[0], 0, ctypes.addressof(memory), memory)
    queues.add(Message("recv", torch.ones(1), 7, 0, group.ranks[0].members, 0, 30))
    queues.step()
    queues.fail_absent_peers()
    assert group.asked == [7]


def test_joining_makes_a_few_calls_to_the_store_however_many_ranks_there_are(client):
    store = mock.Mock(wraps=dist.HashStore())
    for rank in range(1, SIZE):
        fields = vars(peers.Member(rank, rank, rank, "node", 0, "host", ""))
        store.set(f"shmd/meeting/1/{rank}", json.dumps(["", [peers.FORMAT, fields]]))
    store.reset_mock()
    members = peers.meet(link_to(*find_daemon(client.address)), store, 0, range(SIZE), 30)
    assert [member.rank for member in members] == list(range(SIZE))
    assert len(store.method_calls) == 5


def test_a_rank_of_another_release_is_named(client):
    store = dist.HashStore()
    store.set("shmd/meeting/1/1", json.dumps(["", [peers.FORMAT - 1, {}]]))
    with pytest.raises(shmd.Mismatch, match=r"rank 1 has .* Install the same release"):
        peers.meet(link_to(*find_daemon(client.address)), store, 0, range(2), 30)
