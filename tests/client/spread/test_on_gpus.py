"""`load` with a group, over NCCL and onto GPUs."""

import datetime
import os
import signal

import pytest
import torch
import torch.distributed as dist

import shmd
from shmd_client.spread import transfer
from tests.harness.gpu import contexts, own_gpu
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.cuda

LENGTH = 1_200_003


@pytest.fixture
def start(gpus, start_daemon, rank, tmp_path):
    """start("aab", backend) gives three ranks, of which the first two share a daemon."""

    def join(me, backend, index, size, bound):
        me.rank, me.gpu = index, own_gpu(index)
        transfer.MIN_PIECE = transfer.MAX_PIECE = 1 << 20
        torch.cuda.set_device(me.gpu)
        limit, options = datetime.timedelta(seconds=60), {"device_id": me.gpu} if bound else {}
        dist.init_process_group(backend, f"file://{tmp_path}/store", limit, size, index, **options)

    def start(layout, backend, bound=False, own_gpus=True):
        gpus.need(len(layout) if own_gpus else 1)
        gpus.env["STAND_IN_GPUS"] = "3"
        nodes = {letter: start_daemon(env=gpus.env) for letter in set(layout)}
        ranks = [rank(nodes[node], env=gpus.nccl_env(index)) for index, node in enumerate(layout)]
        run(ranks, lambda me, index: join(me, backend, index, len(layout), bound))
        return ranks, nodes

    return start


def run(ranks, function):
    for index, each in enumerate(ranks):
        each.start(function, index)
    return [each.result(200) for each in ranks]


def load(me, name, **options):
    """Returns who built it, and the backends that this rank's messages went through."""

    def build():
        return torch.arange(LENGTH, dtype=torch.int32), me.rank

    def post(self, *arguments, theirs=transfer.Relay._post):
        backends.add(self._backend.name()[:4])
        theirs(self, *arguments)

    backends, transfer.Relay._post = set(), post
    me.ramp, builder = me.client.load(name, build, **{"group": dist.group.WORLD, **options})
    assert torch.equal(me.ramp.cpu(), torch.arange(LENGTH, dtype=torch.int32))
    assert shmd.private_bytes(me.ramp) == 0
    return builder, backends


@pytest.mark.parametrize(
    ("backend", "bound", "for_cpu", "for_gpu"),
    [
        ("nccl", False, "nccl", "nccl"),
        ("nccl", True, "nccl", "nccl"),
        ("gloo", False, "gloo", "gloo"),
        ("shmd", False, "gloo", "nccl"),
        ("cpu:gloo,cuda:nccl", False, "gloo", "nccl"),
    ],
)
def test_each_node_gets_a_copy_and_so_does_each_gpu(start, backend, bound, for_cpu, for_gpu):
    def pinned(me, index):
        result = load(me, "host", pin=True)
        assert me.ramp.is_pinned()
        return result

    def on_own_gpu(me, index):
        result = load(me, "weights", device=me.gpu, version=3)
        assert me.ramp.device == me.gpu and contexts() == [index]
        return result

    ranks, nodes = start("aab", backend, bound)
    assert run(ranks, pinned) == [(0, {for_cpu}), (0, set()), (0, {for_cpu})]
    assert run(ranks, on_own_gpu) == [(0, {for_gpu})] * 3
    assert [len(nodes[letter].client().list("weights")) for letter in "ab"] == [2, 1]


def test_two_daemons_that_share_a_gpu_do_without_nccl(start):
    ranks, _ = start("ab", "shmd", own_gpus=False)
    assert run(ranks, lambda me, index: load(me, "x", device="cuda:0")) == [(0, {"gloo"})] * 2


def test_an_nccl_subgroup_loads_by_itself_and_outlives_a_failure(start):
    def in_subgroup(me, index):
        group = dist.new_group([1, 2])
        if index == 0:
            return None
        with pytest.raises(shmd.Mismatch, match=r"rank 1 .* on a GPU.* rank 2 .* on the CPU"):
            load(me, "x", group=group, device=me.gpu if index == 1 else "cpu")
        with pytest.raises((ZeroDivisionError, shmd.PeerDied), match="division"):
            me.client.load("x", lambda: 1 / 0, group=group)
        result = load(me, "x", group=group)
        dist.all_reduce(total := torch.ones(1, device=me.gpu), group=group)
        return result, total.item()

    ranks, _ = start("aab", "nccl", own_gpus=False)
    assert run(ranks, in_subgroup) == [None, *[((1, {"nccl"}), 2)] * 2]


def test_a_death_in_a_transfer_over_nccl_is_named_and_leaves_no_copy(start):
    def fail(me, index):
        def die(self, piece, theirs=transfer.Relay._pass_on):
            return os.kill(os.getpid(), signal.SIGKILL) if piece == 1 else theirs(self, piece)

        def never_taken(self, peer, piece, theirs=transfer.Relay._finish):
            """The stand-in's sends end at once, where NCCL's wait for the receiver."""
            return wait_for(self._reports.check) if piece == 2 else theirs(self, peer, piece)

        if index == 0:
            transfer.Relay._finish = never_taken
        if index == 1:
            transfer.Relay._pass_on = die
        with pytest.raises(shmd.PeerDied, match=r"rank 1 \(pid"):
            load(me, "weights", device=me.gpu)

    ranks, nodes = start("abc", "nccl")
    for index, each in enumerate(ranks):
        each.start(fail, index)
    ranks[0].result(40), ranks[2].result(40)
    wait_for(lambda: not any(node.client().list("weights") for node in nodes.values()))


def test_a_rank_that_dies_before_an_nccl_groups_first_call_is_named(start):
    def fail(me):
        dist.distributed_c10d._get_default_store().set_timeout(datetime.timedelta(seconds=1))
        with pytest.raises(shmd.Timeout, match="rank 1 has died"):
            load(me, "weights")

    ranks, _ = start("ab", "nccl", own_gpus=False)
    ranks[1].kill()
    ranks[0].run(fail)
