import contextlib
import datetime
import gc
import inspect
import os
import random
import signal
import sys
import threading
import time
import traceback
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shmd
from shmd_client import process
from tests.harness.clock import driven
from tests.harness.group import World
from tests.harness.waiting import wait_for, wait_until_asleep


def total(me):
    dist.all_reduce(tensor := torch.ones(1))
    return tensor.item()


def error_from(me, call):
    with pytest.raises(Exception) as caught:
        call(me)
    return caught.value, time.monotonic()


def reduce_for_ever(me):
    tensor = torch.zeros(1 << 20)
    while True:
        dist.all_reduce(tensor)


WAITS = {
    "barrier": lambda me: dist.barrier(),
    "async": lambda me: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "send": lambda me: dist.send(torch.ones(1), 2),
    "recv": lambda me: dist.recv(torch.ones(1), 2),
    "recv from any": lambda me: dist.recv(torch.ones(1)),
}


def assert_all_learn_of_the_death(group, victim, call, absent=()):
    survivors = [r for i, r in enumerate(group.ranks) if i != victim and i not in absent]
    for rank in survivors:
        rank.start(error_from, call)
    if call is not reduce_for_ever:
        for rank in survivors:
            wait_until_asleep(rank)
    group[victim].kill()
    killed = time.monotonic()
    for rank in survivors:
        error, when = rank.result()
        assert isinstance(error, shmd.PeerDied), error
        assert f"cannot finish: rank {victim} (pid {group[victim].pid} " in str(error)
        assert when - killed < 1
    return survivors


@pytest.mark.parametrize("call", WAITS)
def test_a_death_ends_every_wait_within_a_second(world, call):
    assert_all_learn_of_the_death(world("aaa"), 2, WAITS[call])


def test_a_leader_that_dies_in_the_middle_of_a_message_is_noticed(world):
    """gloo neither finishes nor fails a message that is half sent."""

    def reduce_until_the_death(me):
        with pytest.raises(shmd.PeerDied, match="rank 0"):
            while True:
                dist.all_reduce(me.large)
        dist.destroy_process_group()

    group = world("ab")
    group.run(lambda me: setattr(me, "large", torch.zeros(16 << 20)))
    group.start(reduce_until_the_death)

    def is_stopped_in_a_message():
        # Each attempt lands at another point of the collective.
        for number in (signal.SIGCONT, signal.SIGSTOP):
            group[1].signal(number)
            time.sleep(random.random() / 50)
        return has_unsent_bytes(group[0].pid)

    wait_for(is_stopped_in_a_message, timeout=60)
    group[0].kill()
    group[1].signal(signal.SIGCONT)
    group[1].result(timeout=30)


def has_unsent_bytes(pid):
    own = {os.path.basename(os.path.realpath(fd)) for fd in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]
    return any(int(row[4][:8], 16) > 4096 for row in rows if f"socket:[{row[9]}]" in own)


@pytest.mark.parametrize(
    ("layout", "victim"), [("aaa", 0), ("aabb", 3), ("aabb", 2), ("abcc", 0), ("abcc", 3)]
)
def test_a_death_in_the_middle_of_a_collective_reaches_every_node(world, layout, victim):
    group = world(layout)
    group[victim].start(reduce_for_ever)
    for rank in group.ranks[:victim] + group.ranks[victim + 1 :]:
        rank.start(lambda me: dist.all_reduce(torch.zeros(1 << 20)))
    for rank in group.ranks[:victim] + group.ranks[victim + 1 :]:
        rank.result()
    for rank in assert_all_learn_of_the_death(group, victim, reduce_for_ever):
        with pytest.raises(shmd.PeerDied, match=rf"finish: rank {victim} \(pid "):
            rank.run(total)
        rank.run(lambda me: dist.destroy_process_group())


@pytest.mark.parametrize("victim", [2, 3])
def test_a_death_reaches_other_nodes_while_every_leader_is_busy(world, victim):
    assert_all_learn_of_the_death(world("aabbcc"), victim, total, absent=[0, 2, 4])


def test_a_node_may_end_while_another_finishes_the_last_call(world):
    def last(me):
        dist.broadcast(tensor := torch.full([3_000_000], me.rank + 1), 0)
        if me.rank < 2:
            dist.destroy_process_group()
        return tensor.unique().tolist()

    assert world("aabbc").run(last) == [[1]] * 5


def test_a_death_ends_a_receive_from_another_node(world):
    group = world("ab")
    group[0].start(lambda me: dist.recv(torch.ones(1), 1))
    group[1].kill()
    with pytest.raises(shmd.PeerDied, match=r"rank 1 \(pid"):
        group[0].result()


@pytest.mark.parametrize("operation", ["isend", "irecv"])
def test_a_message_between_nodes_tells_a_timeout_from_a_death(world, operation):
    def post(me):
        me.work = getattr(dist, operation)(torch.ones(1), 1)

    slow, dead = world("ab"), world("ab")
    with pytest.raises(shmd.InvalidRequest, match="its own peer"):
        slow[0].run(lambda me: dist.group.WORLD.send([torch.ones(1)], 0, 0))
    slow[0].run(post)
    with pytest.raises(shmd.Timeout, match=r"waiting for rank 1 \(pid"):
        slow[0].run(lambda me: me.work.wait(datetime.timedelta(seconds=0.1005)))
    dead[0].run(post)
    dead[1].kill()
    with pytest.raises(shmd.PeerDied, match=r"rank 1 \(pid .* has gone"):
        dead[0].run(lambda me: me.work.wait())


@pytest.mark.parametrize("operation", ["isend", "irecv"])
def test_ctrl_c_ends_the_wait_for_a_message_between_nodes(world, operation):
    def run(me):
        work = getattr(dist, operation)(torch.ones(1), 1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            work.wait()
        return work.is_completed()

    assert world("ab")[0].run(run) is False


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_no_thread_outlives_the_group_to_abort_the_interpreters_exit(world, layout):
    def run(me):
        before = set(threading.enumerate())
        works = [dist.isend(torch.ones(1), 1), dist.irecv(torch.ones(1), 1)]
        with driven(speed=100):
            dist.destroy_process_group()
        assert not any(work.is_success() for work in works)
        return [thread.name for thread in set(threading.enumerate()) - before]

    assert world(layout)[0].run(run) == []


def test_a_work_raises_shmds_error_however_it_was_asked_for_and_keeps_no_tensor(kept_world):
    def fail(tensor):
        look_up = getattr
        work = look_up(dist.group.WORLD, "allreduce")([tensor])
        with pytest.raises(shmd.Mismatch):
            work.wait()
        assert isinstance(work.exception(), shmd.Mismatch)

    def run(me):
        tensor = torch.ones(1 + me.rank)
        fail(tensor)
        tensor = weakref.ref(tensor)
        wait_for(lambda: (gc.collect(), tensor())[1] is None)

    kept_world("aa").run(run)


def test_a_future_carries_the_failure(world):
    group = world("aa")
    group[1].kill()
    with pytest.raises(RuntimeError, match=r"PeerDied.*rank 1"):
        group[0].run(lambda me: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait())


def test_a_rank_may_exit_as_soon_as_its_part_is_done(world, tmp_path):
    def stall_between_slices(me):
        """So that the peer both arrives and dies after this rank last looked for it."""
        liveness = dist.group.WORLD._membership.transport().liveness

        def patrol():
            (tmp_path / "stalled").touch()
            return wait_for(liveness.absence)

        liveness.patrol = patrol
        return total(me)

    group = world("aa")
    group[0].start(stall_between_slices)
    wait_for((tmp_path / "stalled").exists)
    assert group[1].run(total) == 2
    group[1].kill()
    assert group[0].result() == 2


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_destroying_the_group_tells_those_who_wait(world, layout):
    group = world(layout)
    group[0].start(total)
    group[1].run(lambda me: dist.destroy_process_group())
    with pytest.raises(shmd.PeerDied, match=r"rank 1 .* destroyed the group"):
        group[0].result()


@pytest.mark.parametrize("layout", ["aaa", "aab"])
def test_a_timeout_names_the_late_rank_and_fails_it_too(world, layout):
    def impatient_barrier(me):
        options = dist.BarrierOptions()
        options.timeout = datetime.timedelta(seconds=0.5)
        if "timeout" in inspect.signature(dist.barrier).parameters:
            dist.barrier(timeout=options.timeout)
        else:
            dist.group.WORLD.barrier(options).wait()

    group = world(layout)
    group[1].start(error_from, lambda me: dist.barrier())
    wait_until_asleep(group[1])
    only_the_late_one = r"barrier .* of 0\.5 s waiting for rank 2 \(pid [^,]*$"
    with pytest.raises(shmd.Timeout, match=only_the_late_one):
        group[0].run(impatient_barrier)
    assert isinstance(group[1].result()[0], shmd.PeerDied)
    with pytest.raises(shmd.PeerDied, match=r"rank 0 .* gave up with Timeout"):
        group[2].run(lambda me: [dist.barrier(), dist.barrier()])
    with pytest.raises(shmd.Timeout, match="has to be destroyed"):
        group[0].run(total)


@pytest.mark.parametrize("layout", ["abc", "abcc"])
def test_a_timeout_between_nodes_names_no_node_that_was_on_time(world, layout):
    def impatient_barrier(me):
        def run_out_of_time():
            leaders = dist.group.WORLD._membership.transport()._leaders
            wait_for(lambda: "rank 2" in str(leaders.late()))
            clock.speed_up(1000)

        with driven() as clock:
            threading.Thread(target=run_out_of_time).start()
            dist.barrier()

    group = world(layout)
    for rank in group.ranks[1:-1]:
        rank.start(error_from, lambda me: dist.barrier())
    with pytest.raises(shmd.Timeout, match=r"for rank 2 \(pid [^,]* a rank of its node$"):
        group[0].run(impatient_barrier)


def test_a_timeout_that_is_set_later_counts_and_the_error_names_the_call(world):
    def run(me):
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=0.1))
        dist.all_gather_into_tensor(torch.ones(2), torch.ones(1))

    with pytest.raises(shmd.Timeout, match=r"^all_gather reached .* 0\.1 s .* for rank 1 \(pid"):
        world("aa")[0].run(run)


def total_in_the_background(me):
    work = dist.all_reduce(torch.ones(1), async_op=True)
    wait_for(lambda: not work.wait.__self__.jobs)  # torch 2.6 gets a proxy
    work.wait()


@pytest.mark.parametrize("call", [total, total_in_the_background])
@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_ctrl_c_interrupts_a_collective(world, layout, call, tmp_path):
    def tell_when_waiting():
        # A futex alone could be the GIL, or the start of the group's thread.
        def callers():
            frame = sys._current_frames()[threading.main_thread().ident]
            return {frame.f_code.co_name for frame, _ in traceback.walk_stack(frame)}

        wait_for(lambda: callers() & {"_take", "sleep"})
        (tmp_path / "waiting").touch()

    group = world(layout)
    group[0].run(lambda me: threading.Thread(target=tell_when_waiting).start())
    group[0].start(call)
    wait_for((tmp_path / "waiting").exists)
    wait_for(lambda: "futex" in Path(f"/proc/{group[0].pid}/wchan").read_text())
    group[0].signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        group[0].result()
    with pytest.raises(shmd.PeerDied, match="KeyboardInterrupt"):
        group[1].run(lambda me: [total(me), total(me)])


def test_ctrl_c_at_any_instant_leaves_no_wait_without_an_end(world):
    def run(me):
        chance, tensor = random.Random(0), torch.ones(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        work = dist.all_reduce(tensor, async_op=True)
        for _ in range(1000):
            # So that one group serves for every interruption.
            dist.group.WORLD._membership.transport()._failure = None
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 3e-4))
                while True:
                    work = dist.all_reduce(tensor, async_op=True)
                    work.wait()
            for pending in (work, dist.barrier(async_op=True)):
                with contextlib.suppress(KeyboardInterrupt, shmd.InvalidRequest):
                    pending.wait(datetime.timedelta(seconds=10))

    world("a").run(run)


def _ones(me, dtype=torch.float32):
    return torch.ones(4, dtype=dtype)


DISAGREEMENTS = {
    "barrier": lambda me, odd: dist.barrier() if odd else total(me),
    "expects 400,000": lambda me, odd: dist.all_reduce(torch.ones(100_000 if odd else 4)),
    "torch.int32": lambda me, odd: dist.all_reduce(_ones(me, torch.int32 if odd else None)),
    "MAX": lambda me, odd: dist.all_reduce(
        _ones(me), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM
    ),
    "root 1": lambda me, odd: dist.broadcast(_ones(me), int(odd)),
    "expects 20": lambda me, odd: dist.broadcast(torch.ones(4 + odd), 0),
    "gives 60": lambda me, odd: dist.all_gather_into_tensor(torch.ones(12), torch.ones(4 + odd)),
    "gives 24": lambda me, odd: dist.reduce_scatter_tensor(torch.ones(1), torch.ones(3 + 3 * odd)),
    "one of 2": lambda me, odd: dist.all_reduce_coalesced([_ones(me) for _ in range(1 + odd)]),
    "not the size": lambda me, odd: dist.all_to_all_single(
        torch.ones(3), torch.ones(3), [1, 1, 1], [2, 0, 1] if odd else [1, 1, 1]
    ),
}


@pytest.mark.parametrize("layout", ["aaa", "aab"])
def test_every_rank_hears_of_a_disagreement_and_the_group_goes_on(kept_world, layout):
    def run(me):
        for words, call in DISAGREEMENTS.items():
            with pytest.raises(shmd.Mismatch, match=words):
                call(me, me.rank == 1)
            assert total(me) == 3
        tensor = torch.ones(1_000_000 + me.rank)
        with pytest.raises(shmd.Mismatch):
            dist.all_reduce(tensor, async_op=True).wait()
        assert tensor.eq(1).all()

    kept_world(layout).run(run)


def test_bad_arguments_are_refused_before_any_rank_is_involved(kept_world):
    def run(me):
        one, freed = torch.ones(2), torch.ones(1000)[500:]
        freed.untyped_storage().resize_(0)
        for words, call in {
            "BAND on torch.float32": lambda: dist.all_reduce(one, dist.ReduceOp.BAND),
            "AVG on torch.bool": lambda: dist.all_reduce(one.bool(), dist.ReduceOp.AVG),
            "it has none": lambda: dist.all_reduce(one.to(torch.float8_e5m2)),
            "share memory": lambda: dist.all_reduce(one.expand(3, 2)),
            "resolve_conj": lambda: dist.reduce(one.cfloat().conj(), 0),
            "resolve_neg": lambda: dist.broadcast(torch.tensor([1j]).conj().imag, 0),
            "freed": lambda: dist.all_reduce(freed),
            "list of 2 tensors": lambda: dist.all_gather([one], one),
            "does not divide": lambda: dist.all_gather_into_tensor(torch.ones(3), one),
            "cannot mix": lambda: dist.all_gather_into_tensor(torch.ones(4).int(), one),
            "add up to 2": lambda: dist.all_to_all_single(one, one, [1, 1], [2, 1]),
            "no rank 5": lambda: dist.broadcast(one, group_src=5),
            "no rank 7": lambda: dist.send(one, group_dst=7),
        }.items():
            with pytest.raises(shmd.InvalidRequest, match=words):
                call()

    group = kept_world("aa")
    group[0].run(run)
    assert group.run(total) == [2, 2]


def test_a_forked_child_is_refused_and_does_no_harm(kept_world):
    def run(me):
        if (child := os.fork()) == 0:
            try:
                refused = "forked child" in str(error_from(me, total)[0])
                # As when it collects the group before its fork hooks have run.
                process.pid = os.getppid()
                dist.group.WORLD._membership.leave(0, 0)
                os._exit(0 if refused else 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert not dist.group.WORLD._membership.transport().liveness.is_gone(me.rank)
        return total(me)

    assert kept_world("aa").run(run) == [2, 2]


def test_the_memory_goes_with_the_group_which_outlives_the_daemon(daemon):
    def use_and_destroy(me):
        dist.barrier(async_op=True).wait()
        (dist.recv if me.rank else dist.send)(torch.ones(1), 1 - me.rank)
        me.old = dist.group.WORLD
        dist.destroy_process_group()
        with pytest.raises(shmd.InvalidRequest, match="destroyed"):
            me.old.barrier()

    def join_again(me, store):
        dist.init_process_group("shmd", f"file://{store}", world_size=2, rank=me.rank)

    with World([daemon] * 2) as group:
        assert daemon.used()
        group.run(use_and_destroy)
        daemon.wait_until_empty()
        group.run(join_again, group.store)
        daemon.kill_everything()
        assert group.run(total) == [2, 2]
        group[1].kill()
        with pytest.raises(shmd.PeerDied):
            group[0].run(total)
