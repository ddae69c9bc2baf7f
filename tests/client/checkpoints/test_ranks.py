import os
import signal
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shmd
from tests.harness import training
from tests.harness.group import World
from tests.harness.waiting import is_running, wait_for

MIB = 1 << 20


def sharded(model):
    training.let_fsdp_run_on_the_cpu()
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def resume(me, folder, wrap, seed=1):
    me.checkpoints, me.state = shmd.Checkpoints(folder), training.make(seed, wrap)
    return me.checkpoints.load(me.state)


def advance(me, *steps, persist=True):
    for step in steps:
        me.checkpoints.save(step, training.train(me.state, step), persist=persist)
    return training.weights(me.state)


def in_memory(me, *steps):
    return advance(me, *steps, persist=False)


def wait(me):
    me.checkpoints.wait()


def close(first, second):
    """Another number of ranks averages in another order."""
    pairs = zip(first, second, strict=True)
    return all(torch.allclose(torch.tensor(a), torch.tensor(b), atol=1e-6) for a, b in pairs)


@pytest.mark.parametrize("persist", [False, True], ids=["memory", "disk"])
def test_fsdp_resumes_on_any_number_of_ranks(daemon, start_daemon, folder, persist):
    backend = "gloo" if training.FSDP_RUNS_ON_GLOO else "shmd"
    with World([daemon] * 2, backend) as world:
        assert world.run(resume, folder, sharded, 0) == [None] * 2
        world.run(lambda me: advance(me, 1, 2, persist=persist))
        world.run(wait)
        expected = world.run(lambda me: training.weights(training.train(me.state, 3, 4)))[0]
    node = start_daemon() if persist else daemon
    with World([node] * 3, backend) as world:
        assert world.run(resume, folder, sharded) == [2] * 3
        got = world.run(lambda me: training.weights(training.train(me.state, 3, 4)))[0]
        assert close(got, expected)
    with World([node], "gloo") as world:
        assert world.run(resume, folder, sharded) == [2]
        assert close(world.run(in_memory, 3, 4)[0], expected)


def test_what_is_replicated_is_stored_once_and_a_ranks_own_key_is_its_own(daemon, folder):
    def state_of(me, value):
        large = {f"w{n}": torch.full((MIB // 4,), value) for n in range(8)}
        return {
            **large,
            "small": torch.full((2,), value + me.rank),
            f"rng{me.rank}": me.rank * value,
        }

    def job(me):
        me.checkpoints = shmd.Checkpoints(folder)
        me.checkpoints.save(1, state_of(me, 5.0), persist=False)
        me.checkpoints.load(state := state_of(me, 0.0))
        return state["w7"][-1].item(), state["small"].tolist(), state[f"rng{me.rank}"]

    with World([daemon] * 2) as world:
        before = daemon.used()
        assert world.run(job) == [(5, [5, 5], 0), (5, [6, 6], 5)]
        assert 8 * MIB < daemon.used() - before < 9 * MIB


def test_a_ranks_own_optimizer_is_loaded_on_another_number_of_ranks(daemon, folder):
    def job(me, saving):
        weight = torch.nn.Parameter(torch.zeros(1))
        top, nested = torch.optim.Adam([weight]), torch.optim.Adam([weight])
        state = {f"optimizer {me.rank}": top, "by rank": {me.rank: nested}}
        if saving:
            weight.grad = torch.tensor([10.0 + me.rank])
            top.step()
            nested.step()
            shmd.Checkpoints(folder).save(1, state, persist=False)
        else:
            shmd.Checkpoints(folder).load(state)
        assert list(state["by rank"]) == [me.rank]
        return [optimizer.state[weight]["exp_avg"].item() for optimizer in (top, nested)]

    with World([daemon] * 3, "gloo") as world:
        saved = world.run(job, True)
    with World([daemon] * 2, "gloo") as world:
        assert world.run(job, False) == saved[:2]


def test_two_nodes(start_daemon, folder, stop_writer):
    first, second, spare = (start_daemon() for _ in range(3))

    def spread(me, step=None):
        """Each node gets half of a replicated state."""
        state = {name: torch.full((MIB // 4,), float(step or 0)) for name in "ab"}
        checkpoints = shmd.Checkpoints(folder / "other")
        if step:
            return checkpoints.save(step, state, persist=False)
        return checkpoints.load(state), [tensor.unique().item() for tensor in state.values()]

    # With the trainers dead, the two writers commit the step between them.
    with World([first, second], "gloo") as world:
        world.run(spread, 7)
        assert world.run(spread) == [(7, [7, 7])] * 2
        world.run(resume, folder, sharded, 0)
        world.run(advance, 1)
        world.run(wait)
        writers = [stop_writer(rank.pid) for rank in world.ranks]
        world.run(advance, 2)
    for writer in writers:
        assert not (folder / "step-2").exists()
        os.kill(writer, signal.SIGCONT)
        wait_for(lambda writer=writer: not is_running(writer))
    assert (folder / "step-2").exists()

    # The second node writes its share of step 4 and is lost. The first has not written its own.
    with World([first, second], "gloo") as world:
        assert world.run(resume, folder, sharded) == [2] * 2
        world.run(advance, 3)
        world.run(wait)
        writer = stop_writer(world[0].pid)
        expected = world.run(advance, 4)
        world.run(in_memory, 5)
        wait_for(lambda: list(folder.glob("shmd-run/*-4-2/files/__1_0.distcp")))
    training.kill(writer)
    with World([spare, first], "gloo") as world:
        assert world.run(spread) == [(None, [0, 0])] * 2
        assert world.run(resume, folder, sharded) == [4] * 2
        assert world.run(lambda me: training.weights(me.state)) == expected
        world.run(wait)
        assert world.run(lambda me: me.checkpoints.steps()) == [[1, 2, 3, 4]] * 2
    assert (folder / "step-4").exists()


def test_two_attempts_at_a_step_are_never_combined(start_daemon, folder):
    def save(me, step, attempt):
        shmd.Checkpoints(folder).save(step, {f"x{me.rank}": attempt}, persist=False)

    def load(me):
        return shmd.Checkpoints(folder).load(state := {f"x{me.rank}": None}), *state.values()

    a, b, c, d = (start_daemon() for _ in range(4))
    for nodes, attempt in (([a, b], "first"), ([c, d], "second")):
        with World(nodes, "gloo") as world:
            world.run(save, 5, attempt)
    for nodes, found in (([a, d], (None, None)), ([b, a], (5, "first"))):
        with World(nodes, "gloo") as world:
            assert world.run(load) == [found] * 2


def test_one_ranks_error_is_raised_in_all_and_the_job_goes_on(daemon, start_daemon, folder):
    class Broken:
        def state_dict(self):
            if dist.get_rank():
                raise ZeroDivisionError
            return {}

        def load_state_dict(self, state):
            self.state_dict()

    def job(me):
        resume(me, folder, DistributedDataParallel)
        advance(me, 1)
        checkpoints = me.checkpoints
        for kind, call in [
            (shmd.InvalidRequest, lambda: checkpoints.save(2 + me.rank, me.state)),
            (shmd.OutOfMemory, lambda: checkpoints.save(2, {f"x{me.rank}": torch.ones(MIB)})),
            (ZeroDivisionError, lambda: checkpoints.load({"model": Broken()})),
            (shmd.Mismatch, lambda: checkpoints.load({"x": 1} if me.rank else me.state)),
        ]:
            with pytest.raises(kind):
                call()
        with pytest.raises(ZeroDivisionError) as caught:
            checkpoints.save(2, {"x": Broken()})
        assert me.rank or "Raised in rank 1" in caught.value.__notes__[0]
        dcp.save(training.train(me.state, 2), storage_writer=checkpoints.writer(3))
        expected = training.weights(me.state)
        checkpoints.wait()
        assert resume(me, folder, DistributedDataParallel, seed=2) == 3
        assert training.weights(me.state) == expected
        return checkpoints.steps()

    with World([daemon, start_daemon("--capacity=2MiB")], "gloo") as world:
        assert world.run(job) == [[1, 3]] * 2
    assert os.listdir(folder / "shmd-run") == ["id"]


def test_the_default_group_is_not_kept_past_its_end(rank, folder):
    def job(me):
        checkpoints = shmd.Checkpoints(folder)
        for step in (1, 2):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            group = weakref.ref(dist.group.WORLD)
            checkpoints.save(step, {"n": step}, persist=False)
            assert checkpoints.load({"n": 0}) == step
            dist.destroy_process_group()
            assert group() is None

    rank().run(job)


def test_a_subgroup_saves_by_itself(daemon, folder):
    def job(me):
        group = dist.new_group([1, 2])
        if me.rank:
            checkpoints = shmd.Checkpoints(folder, group=group)
            checkpoints.save(1, {f"x{me.rank}": me.rank}, persist=False)
            return checkpoints.load(state := {f"x{me.rank}": 0}), *state.values()

    with World([daemon] * 3, "gloo") as world:
        assert world.run(job) == [None, (1, 1), (1, 2)]
