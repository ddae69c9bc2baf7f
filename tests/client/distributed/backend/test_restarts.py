"""A store outlives the ranks of an attempt, as torchrun's does, and the next ranks still join."""

import datetime
import itertools
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist

from shmd_client.distributed import rendezvous
from tests.harness import programs

LIMIT = datetime.timedelta(seconds=30)
ENV = {"GLOO_SOCKET_IFNAME": "lo"}


class Killed(Exception):
    pass


class Mortal:
    """A rank's view of a store. The rank is killed at its `life`th call, or when it would wait."""

    def __init__(self, store, life):
        self._store, self._life = store, life

    def __getattr__(self, method):
        def call(keys, *rest):
            self._life -= 1
            awaited = {"get": [keys], "multi_get": keys}.get(method, [])
            if self._life < 0 or not self._store.check(awaited):
                raise Killed
            return getattr(self._store, method)(keys, *rest)

        return call


class Watched:
    """Says when the rank has to wait for another."""

    def __init__(self, store, waiting):
        self._store, self._waiting = store, waiting

    def __getattr__(self, method):
        def call(keys, *rest):
            if not self._store.check({"get": [keys], "multi_get": keys}.get(method, [])):
                self._waiting.set()
            return getattr(self._store, method)(keys, *rest)

        return call


def gather_in_order(store, order, value):
    """Each rank gets as far as it can before the next begins."""
    results, threads = {}, []

    def run(index, paused):
        try:
            mine = f"{value} {index}"
            results[index] = rendezvous.gather(Watched(store, paused), index, len(order), mine)
        finally:
            paused.set()

    for index in order:
        threads.append(threading.Thread(target=run, args=(index, paused := threading.Event())))
        threads[-1].start()
        assert paused.wait(30)
    for thread in threads:
        thread.join()
    assert results == {i: [f"{value} {j}" for j in range(len(order))] for i in order}


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (2, 0, 1), (1, 2, 0), (0,)])
@pytest.mark.parametrize("after_a_whole_group", [False, True])
def test_ranks_that_were_killed_at_any_call_leave_nothing_that_misleads(order, after_a_whole_group):
    for lives, leader_first in itertools.product(itertools.product(range(7), repeat=2), (0, 1)):
        store = dist.HashStore()
        store.set_timeout(LIMIT)
        if after_a_whole_group:
            gather_in_order(store, (0, 1, 2), "oldest")
        for index in (0, 1) if leader_first else (1, 0):
            with pytest.raises(Killed):
                rendezvous.gather(Mortal(store, lives[index]), index, 2, "old")
                raise Killed
        gather_in_order(store, order, "new")


@pytest.mark.parametrize("after_a_whole_group", [False, True])
@pytest.mark.parametrize(("came", "absent"), [([0, 2], [1, 3]), ([1, 2, 3], [0]), ([3, 0, 1], [2])])
def test_those_who_did_not_come_can_be_named(came, absent, after_a_whole_group):
    store = dist.HashStore()
    if after_a_whole_group:
        gather_in_order(store, (0, 1, 2, 3), "old")
    for index in sorted(came):
        with pytest.raises(Killed):
            rendezvous.gather(Mortal(store, 99), index, 4, "new")
    assert rendezvous.absent(store, 4) == absent


@pytest.fixture
def port():
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=LIMIT)
    yield agent.port


def join(me, port, index, size, fatal=None):
    """With `fatal`, it is killed as it calls that function for the subgroup or the default one."""

    def watch(frame, event, argument):
        if event == "call" and (frame.f_code.co_name, dist.is_initialized()) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    if fatal:
        sys.setprofile(watch)
    store = dist.TCPStore("127.0.0.1", port, timeout=LIMIT)
    dist.init_process_group("shmd", store=store, rank=index, world_size=size, timeout=LIMIT)
    totals = []
    for group in (None, dist.new_group([0, size - 1], timeout=LIMIT)):
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            dist.all_reduce(dense := torch.ones(1), group=group)
            dist.all_reduce(over_gloo := torch.ones(1).to_sparse(), group=group)
            totals += [dense.item(), over_gloo.to_dense().item()]
    return totals


def assert_all_join(ranks, port):
    size = len(ranks)
    for index in reversed(range(size)):
        ranks[index].start(join, port, index, size)
    ends = [size, size, 2, 2]
    assert [rank.result() for rank in ranks] == [ends, *[[size, size]] * (size - 2), ends]


@pytest.mark.parametrize("in_subgroup", [False, True])
def test_a_job_restarts_at_another_size_wherever_a_rank_died(nodes, rank, port, in_subgroup):
    def start(layout):
        return [rank(nodes[letter], env=ENV) for letter in layout]

    steps = ["meet", "_network", "_gloo", "_take"]
    for step, (old, new) in zip(steps, itertools.cycle([("aab", "ab"), ("aa", "aba")])):
        ranks = start(old)
        victim = 0 if step == "_gloo" else len(old) - 1
        for index, each in enumerate(ranks):
            fatal = (step, in_subgroup) if index == victim else None
            each.start(join, port, index, len(old), fatal)
        ranks[victim].process.join(30)
        assert ranks[victim].process.exitcode == -signal.SIGKILL
        for each in ranks:
            each.kill()
        assert_all_join(ranks := start(new), port)
        for each in ranks:
            each.kill()


def test_processes_destroy_their_groups_and_join_again_in_other_places(nodes, rank, port):
    ranks = [rank(nodes[letter], env=ENV) for letter in "aab"]
    for order in ([0, 1, 2], [2, 1, 0], [1, 2], [0, 2, 1]):
        assert_all_join([ranks[index] for index in order], port)
        for index in order:
            ranks[index].run(lambda me: dist.destroy_process_group())


RESTARTED = """
import os, sys, torch, torch.distributed as dist

rank, restarts = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
agent = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if (restarts, rank) in (("0", 1), ("1", 0)):
    # The other rank goes first: in the first attempt to leave its keys, and then to find them.
    agent.wait([f"default_pg/0//cpu//shmd/{'meetings' if rank else 'meeting/1/1'}"])
    if rank:
        os._exit(1)
dist.init_process_group("shmd")
dist.all_reduce(total := torch.ones(1))
sys.stdout.write(f"{restarts} {total.item()}\\n")
"""


def test_torchrun_restarts_a_job_whose_rank_died_before_it_joined(nodes, tmp_path):
    (script := tmp_path / "job.py").write_text(RESTARTED)
    command = programs.torchrun(script)
    command.insert(-1, "--max-restarts=1")
    env = {**nodes["a"].env, **ENV}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            output = launcher.communicate(timeout=100)[0]
        finally:
            launcher.terminate()
    assert programs.without_gloo_greetings(output) == "1 2.0\n" * 2
