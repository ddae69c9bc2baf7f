"""The stock Accelerator is the judge."""

import glob
import os
import posix
import shutil
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import shmd
from shmd_client.checkpoints import meeting
from tests.harness import trainers, training
from tests.harness.group import World
from tests.harness.trainers import contents
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def _imported():
    """Before any rank is forked."""
    import accelerate  # noqa: F401


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def make(me, ours=True, **project):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration, set_seed

    if ours:
        from shmd.integrations.accelerate import Accelerator

    # Before NumPy 1.25, accelerate cannot otherwise read its own file of generators.
    torch.serialization.add_safe_globals([type(np.dtype("uint32"))])
    me.accelerator = Accelerator(cpu=True, project_config=ProjectConfiguration(**project))
    state = training.make()
    me.model, me.optimizer, me.scheduler = me.accelerator.prepare(*state.values())
    me.progress = Progress()
    me.accelerator.register_for_checkpointing(me.progress)
    set_seed(me.accelerator.process_index)
    return me.accelerator


def step(me):
    me.optimizer.zero_grad()
    me.accelerator.backward(me.model(torch.randn(4, 6)).square().mean())
    me.optimizer.step()
    me.scheduler.step()
    me.progress.step += 1


def run(me, folder, ours=True, doomed=False):
    """Four steps with automatic names, from the last that was saved."""
    if hasattr(me, "rank"):
        trainers.join(me)
    accelerator = make(
        me, ours, project_dir=str(folder), automatic_checkpoint_naming=True, total_limit=2
    )
    if (folder / "checkpoints").exists():
        accelerator.load_state()
    first = accelerator.project_configuration.iteration = me.progress.step
    for number in range(first, 4):
        step(me)
        if doomed and number == 2 and accelerator.is_main_process:
            trainers.stop_writer(folder / "checkpoints")
        assert accelerator.save_state() == folder / f"checkpoints/checkpoint_{number}"
        accelerator.wait_for_everyone()
        if doomed and number == 2:
            trainers.die()
    accelerator.end_training()
    return first, training.weights({"model": me.model})


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_job_resumes_from_memory_to_the_stock_folders(daemon, tmp_path, folder, ranks):
    with World([daemon] * ranks, "gloo") as world:
        expected = world.run(run, tmp_path / "theirs", False)[0][1]
    with World([daemon] * ranks, "gloo") as world:
        trainers.expect_death(*world.start(run, folder, True, True).ranks)
    assert sorted(os.listdir(folder / "checkpoints")) == ["checkpoint_0", "checkpoint_1"]
    with World([daemon] * ranks, "gloo") as world:
        world.run(lambda me: __import__("shmd.integrations.accelerate") and None)
        trainers.spoil(*(spoilt := list(folder.glob("*/checkpoint_2/[moc]*"))))
        assert len(spoilt) == 3
        assert world.run(run, folder) == [(3, expected)] * ranks
    for root in (folder, tmp_path / "theirs"):
        shutil.rmtree(root / "checkpoints/checkpoint_2")
    assert contents(folder) == contents(tmp_path / "theirs")


def test_a_large_state_comes_back_from_memory_and_its_small_files_from_disk(daemon, rank, folder):
    def start(me, seed):
        from shmd.integrations.accelerate import Accelerator

        torch.manual_seed(seed)
        me.accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1501, 1499)
        me.model, me.optimizer = me.accelerator.prepare(model, torch.optim.Adam(model.parameters()))

    def go_on(me):
        me.model(torch.randn(1501)).square().sum().backward()
        me.optimizer.step()
        me.optimizer.zero_grad()
        return me.model.weight.detach().numpy().tobytes()

    def save(me):
        start(me, 0)
        go_on(me)
        me.accelerator.save_state(folder / "state")
        me.accelerator.wait_for_saves()
        return go_on(me)

    def resume(me):
        start(me, 1)
        me.accelerator.load_state(folder / "state")
        return go_on(me)

    expected = rank().run(save)
    assert len(daemon.client().list("/shmd.checkpoints/")) == 2
    trainers.spoil(folder / "state/model.safetensors", folder / "state/optimizer.bin")
    assert rank().run(resume) == expected


def test_every_node_finds_the_state_that_one_node_has_to_finish(daemon, start_daemon, folder):
    def look(me):
        trainers.join(me)
        if me.rank:
            (folder / "looking").touch()
        else:
            wait_for((folder / "looking").exists)
        from shmd.integrations.accelerate import Accelerator

        Accelerator(cpu=True)
        return max(os.listdir(folder / "checkpoints"))

    nodes = [daemon, start_daemon()]
    with World(nodes, "gloo") as world:
        trainers.expect_death(*world.start(run, folder, True, True).ranks)
    with World(nodes, "gloo") as world:
        assert world.run(look) == ["checkpoint_2"] * 2


def test_hooks_and_every_kind_of_tensor_give_the_stock_files(rank, tmp_path):
    def hook(models, weights, folder):
        os.mkdir(inner := os.path.join(folder, "inner"))
        kinds = (torch.bool, torch.bfloat16, torch.int64, torch.float8_e4m3fn, torch.complex64)
        tensors = {f'é"\n{kind}': torch.arange(3.0).to(kind) for kind in kinds}
        tensors |= {"empty": torch.ones(0, 2), "scalar": torch.tensor(1.0), "z": torch.ones(3)[1:]}
        safetensors.torch.save_file(tensors, f"{inner}/kinds.safetensors", {"by": "hook"})
        safetensors.torch.save_file({}, f"{inner}/none.safetensors")
        for bad in ({"a": torch.ones(2, 2).t()}, dict.fromkeys("ab", torch.ones(1)), {"a": 1}):
            with pytest.raises(
                (ValueError, RuntimeError), match=r"contiguous|share memory|invalid"
            ):
                safetensors.torch.save_file(bad, f"{inner}/bad.safetensors")
        for value in (1, 2):
            torch.save(value, f"{inner}/twice.pt")
        torch.save(os.path.basename(folder), f"{inner}/old.pt")
        os.rename(f"{inner}/old.pt", f"{inner}/renamed.pt")
        torch.save(torch.load(f"{inner}/renamed.pt"), f"{inner}/read back.pt")

    def job(me, folder, ours):
        accelerator = make(me, ours)
        (folder / "used").mkdir(parents=True)
        (folder / "used/notes").write_text("kept")
        for name in ("used", "used", "deep/new"):
            step(me)
            assert accelerator.save_state(f"{folder}/{name}/") == folder / name
        accelerator.save_state(folder / "pickled", safe_serialization=False)
        accelerator.register_save_state_pre_hook(hook)
        if ours:
            accelerator.register_save_state_pre_hook(lambda *_: accelerator.wait_for_saves())
        accelerator.save_state(folder / "hooked")
        step(me)
        accelerator.load_state(folder / "used")
        return me.progress.step, training.weights({"model": me.model})

    job_of = rank().run
    assert job_of(job, tmp_path / "ours", True) == job_of(job, tmp_path / "theirs", False)
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")


def in_a_child(function, *args):
    if not (pid := os.fork()):
        os._exit(not function(*args))
    return not os.waitpid(pid, 0)[1]


def test_the_programs_next_use_of_the_folder_waits_and_nothing_else_does(rank, folder):
    uses = {
        "exists": lambda path: os.path.isfile(path / "optimizer.bin"),
        "access": lambda path: os.access(path, os.R_OK),
        "touch": lambda path: os.utime(path) is None,
        "pathlib": lambda path: (path / "optimizer.bin").stat().st_size,
        "list": lambda path: path.name in os.listdir(folder),
        "glob": lambda path: glob.glob(f"{folder}/{path.name}/*"),
        "add": lambda path: (path / "more").write_text("more"),
        "save": lambda path: torch.save(1, path / "more.pt") is None,
        "load": lambda path: torch.load(path / "optimizer.bin"),
        "safe_open": lambda path: sys.modules["early"].opener(path / "model.safetensors", "pt"),
        "load_file": lambda path: safetensors.torch.load_file(path / "model.safetensors"),
        "rename": lambda path: path.rename(folder / "renamed"),
        "delete older": lambda path: shutil.rmtree(folder / "first") is None,
        "program": lambda path: subprocess.check_output(["ls", path]),
        "fork": lambda path: in_a_child(os.path.isdir, path),
        "wait": lambda path: accelerators[0].wait_for_saves() is None,
    }
    accelerators = []

    def job(me):
        sys.modules["early"] = types.ModuleType("early")  # as after `from safetensors import ...`
        sys.modules["early"].opener = safetensors.safe_open
        accelerators.append(make(me))
        accelerators[0].save_state(folder / "first")
        for name, use in uses.items():
            writer = trainers.stop_writer(folder)
            accelerators[0].save_state(folder / name)
            (folder / "log").write_text("other files are not held up")
            assert not posix.access(folder / name, os.F_OK)
            threading.Timer(0.05, os.kill, (writer, signal.SIGCONT)).start()
            assert use(folder / name), name
            assert posix.access(folder / name.replace("rename", "renamed"), os.F_OK), name

    rank().run(job)


def test_rank_0_may_save_alone_and_a_late_rank_adds_its_file(daemon, folder):
    def job(me):
        trainers.join(me)
        accelerator = make(me)
        meeting._LEADER_SECONDS = meeting._FOLLOWER_SECONDS = 0.2
        for name in ("alone", "again"):
            if not me.rank:
                accelerator.save_state(folder / name)
        for turn in (0, 1):
            if me.rank == turn:
                accelerator.save_state(folder / "late")
            accelerator.wait_for_everyone()
        step(me)
        accelerator.load_state(folder / "again")
        return me.progress.step

    with World([daemon] * 2, "gloo") as world:
        assert world.run(job) == [0, 0]
    found = sorted(str(path.relative_to(folder)) for path in folder.glob("*/random*"))
    names = ["again/random_states_0", "alone/random_states_0", "late/random_states_0"]
    assert found == [f"{name}.pkl" for name in (*names, "late/random_states_1")]


@pytest.mark.parametrize("first", [0, 1])
def test_ranks_that_miss_each_other_leave_a_whole_folder_and_meet_next_time(daemon, folder, first):
    def job(me):
        trainers.join(me)
        accelerator, seen = make(me), []
        meeting._LEADER_SECONDS = meeting._FOLLOWER_SECONDS = 0
        accelerator.register_save_state_pre_hook(lambda *args: seen.append("_shmd" in args[2]))
        for name in ("missed", "met"):
            if name == "missed" and me.rank != first:
                accelerator.wait_for_everyone()
            accelerator.save_state(folder / name)
            if name == "missed" and me.rank == first:
                accelerator.wait_for_everyone()
            accelerator.wait_for_everyone()
            if name == "missed":
                for file in ("optimizer.bin", "random_states_1.pkl"):
                    assert posix.access(folder / name / file, os.F_OK)
        accelerator.wait_for_saves()
        return seen

    with World([daemon] * 2, "gloo") as world:
        assert world.run(job) == [[True, True], [False, True]]
    assert sorted(os.listdir(folder / "met")) == sorted(os.listdir(folder / "missed"))


def test_the_project_folder_is_whole_for_a_copy_after_the_first_save(rank, tmp_path, folder):
    def job(me):
        make(me, project_dir=str(folder), automatic_checkpoint_naming=True).save_state()
        shutil.copytree(folder, tmp_path / "copy")

    rank().run(job)
    assert contents(tmp_path / "copy") == contents(folder) != {}


FAILING = """
import multiprocessing, os, resource, shutil, sys, torch
from shmd.integrations.accelerate import Accelerator

def main(folder):
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(torch.nn.Linear(256, 256))
    os.makedirs(f"{folder}/old")
    start = children.start
    def start_limited(*args, **options):
        writer = start(*args, **options)
        resource.prlimit(writer.pid, resource.RLIMIT_FSIZE, (1 << 15, 1 << 15))
        return writer
    children.start = start_limited
    accelerator.save_state(f"{folder}/new")
    assert not os.path.exists(f"{folder}/new")
    try:
        shutil.rmtree(f"{folder}/old")
    except OSError as error:
        print(error.strerror[-14:], os.listdir(f"{folder}/old"))
    shutil.rmtree(f"{folder}/old")  # now that it knows

from shmd_client.process import children
child = multiprocessing.get_context("fork").Process(target=main, args=["child"])
child.start()
child.join()
main("parent")
unclosed = open("log", "w")
unclosed.write(str(child.exitcode))
"""


def test_a_write_that_fails_after_the_last_call_fails_the_program(daemon, tmp_path):
    command = [sys.executable, "-c", FAILING]
    ended = subprocess.run(
        command, env=daemon.env, cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, ended.stdout) == (1, "File too large []\n" * 2), ended.stderr
    assert ended.stderr.count("the last checkpoint is not on disk") == 2
    assert "Traceback" not in ended.stderr
    assert (tmp_path / "log").read_text() == "1"


def test_a_save_that_one_rank_fails_leaves_no_folder(daemon, folder):
    def job(me):
        trainers.join(me)
        make(me).register_save_state_pre_hook(lambda *_: 1 / (1 - me.rank))
        with pytest.raises(ZeroDivisionError if me.rank else shmd.CheckpointError):
            me.accelerator.save_state(folder / "state")

    with World([daemon] * 2, "gloo") as world:
        world.run(job)
    assert not (folder / "state").exists()


def test_the_offer_of_a_job_that_torchrun_has_restarted_holds_up_no_rank(daemon, rank, folder):
    def job(me):
        trainers.join(me)
        accelerator = make(me)
        accelerator.save_state(folder / "state")
        accelerator.wait_for_saves()
        accelerator.wait_for_everyone()
        meeting.offer(str(folder / "cut short"), str(work))
        accelerator.wait_for_everyone()
        accelerator.load_state(folder / "state")

    trainers.expect_death(rank().start(save, folder / "cut short", trainers.die))
    (work,) = folder.iterdir()
    with World([daemon] * 2, "gloo") as world:
        world.run(job)


def test_saves_go_on_when_the_daemon_is_lost_and_when_it_is_back(start_daemon, rank, folder):
    def save_again(me, name):
        step(me)
        me.accelerator.save_state(folder / name)
        me.accelerator.wait_for_saves()

    job = rank(daemon := start_daemon())
    job.run(save, folder / "first")
    job.run(lambda me: me.accelerator.wait_for_saves())
    daemon.kill_everything()
    job.run(save_again, "lost")
    daemon.start()
    job.run(save_again, "back")
    trainers.spoil(folder / "back/custom_checkpoint_0.pkl")
    assert [rank(daemon).run(loaded_step, folder / name) for name in ("lost", "back")] == [1, 2]


def save(me, path, then=lambda: None):
    make(me).register_save_state_pre_hook(lambda *_: then())
    me.accelerator.save_state(path)


def test_a_job_that_is_killed_in_a_save_leaves_nothing_once_it_is_repeated(rank, folder):
    trainers.expect_death(rank().start(save, folder / "state", trainers.die))
    assert not (folder / "state").exists()
    job = rank()
    job.run(save, folder / "state")
    training.kill(*training.writers_of(job.pid))
    job.exit()  # which starts another writer
    assert os.listdir(folder) == ["state"]


@pytest.fixture
def unwritten(rank, folder):
    """A live job, with "state" at step 0 on disk, and at step 1 only in memory."""
    job = rank()
    job.run(save, folder / "state")
    writer = job.run(lambda me: trainers.stop_writer(folder))
    job.run(lambda me: (step(me), me.accelerator.save_state(folder / "state")))
    yield job, writer
    training.kill(writer)


def loaded_step(me, path):
    make(me).load_state(path)
    return me.progress.step


def test_a_dead_jobs_folder_does_not_replace_a_later_one(rank, folder, unwritten):
    training.kill(unwritten[1], unwritten[0].pid)
    path = folder / "state"
    rank().run(lambda me: (make(me, False), step(me), step(me), me.accelerator.save_state(path))[3])
    assert (rank().run(loaded_step, path), os.listdir(folder)) == (2, ["state"])


def test_another_job_may_finish_a_live_ones_folder(rank, folder, unwritten):
    job, writer = unwritten
    assert rank().run(loaded_step, folder / "state") == 1
    os.kill(writer, signal.SIGCONT)
    job.run(lambda me: me.accelerator.end_training())


def test_a_folder_whose_files_were_deleted_behind_is_an_error(folder, unwritten):
    job, writer = unwritten
    next(Path(folder).glob("_shmd*/*.partial")).unlink()
    os.kill(writer, signal.SIGCONT)
    with pytest.raises(shmd.CheckpointError, match="state was deleted before it had been written"):
        job.run(lambda me: me.accelerator.end_training())
    assert os.listdir(folder) == ["state"]


def test_a_sharded_mode_goes_to_the_stock_code(daemon, rank, folder):
    def job(me):
        from accelerate.utils import DistributedType

        accelerator = make(me)
        accelerator.state.distributed_type = DistributedType.MULTI_NPU
        with trainers.warnings_of_shmd() as said:
            for name in "ab":
                accelerator.save_state(folder / name)
        return said, training.writers_of(os.getpid())

    assert rank().run(job) == (["saving straight to disk: shmd does not know MULTI_NPU"], [])
    assert sorted(os.listdir(folder)) == ["a", "b"]
