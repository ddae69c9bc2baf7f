"""Which steps stay on disk, and progress while they are written."""

import contextlib
import itertools
import math
import os
import pty
import shutil
import signal
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shmd
from shmd_client.checkpoints import mounts
from shmd_client.checkpoints.disk import Folder
from shmd_client.objects import progress
from tests.client.checkpoints.test_one_process import begin, filled, forget, loaded, on_disk, save
from tests.harness import training
from tests.harness.group import World
from tests.harness.waiting import is_running, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def run(checkpoints, folder, losses):
    for step, loss in losses.items():
        checkpoints.save(step, filled(step), loss=loss)
    checkpoints.wait()
    assert sorted(checkpoints.steps(on_disk=True)) == on_disk(folder)
    return on_disk(folder)


def test_the_rules_add_up_and_losses_outlive_the_job(client, folder):
    rule = {"keep_last": 2, "keep_every": 5, "keep_best": 2, "client": client}
    low = torch.tensor([0.5], requires_grad=True)
    losses = {1: math.nan, 2: low, 3: None, 4: 1, 5: 7, 6: 1.0, 7: math.inf, 8: 9, 9: None}
    assert run(shmd.Checkpoints(folder, **rule), folder, losses) == [2, 4, 5, 8, 9]
    forget(client)
    checkpoints = shmd.Checkpoints(folder, **rule)
    assert run(checkpoints, folder, {11: 0.7, 12: 3, 13: 3}) == [2, 5, 11, 12, 13]
    checkpoints.rewind(5)
    assert run(checkpoints, folder, {6: 4, 7: 5, 8: 6, 9: 7}) == [2, 5, 6, 8, 9]
    assert run(checkpoints, folder, {2: 8, 3: 8, 4: 8}) == [3, 4, 5, 6, 8]
    checkpoints.save(21, filled(21), persist=False, loss=0)
    checkpoints.persist(21)
    assert run(checkpoints, folder, {22: 9, 23: 9}) == [5, 6, 21, 22, 23]
    assert run(shmd.Checkpoints(folder, client=client), folder, {24: 9}) == [5, 6, 21, 22, 23, 24]
    assert len(os.listdir(folder / "shmd-run")) == 2  # the id, and the record of the rewind
    for loss in ("1", torch.ones(2), [1], 1j):
        with pytest.raises(shmd.InvalidRequest, match="one number"):
            checkpoints.save(30, filled(30), loss=loss)
    for bad in ({"keep_last": -1}, {"keep_every": 0}, {"keep_best": 1.5}, {"keep_last": True}):
        with pytest.raises(shmd.InvalidRequest, match=next(iter(bad))):
            shmd.Checkpoints(folder, **bad)


def test_the_newest_stays_and_so_does_what_is_no_checkpoint(client, folder):
    dcp.save(filled(1), checkpoint_id=folder / "step-1")
    (folder / "step-2").mkdir()
    (folder / "step-2/notes").touch()
    checkpoints = shmd.Checkpoints(folder, client=client, keep_best=1, history=4)
    for step, persist in ((3, True), (4, True), (5, True), (6, False)):
        checkpoints.save(step, filled(step), persist=persist, loss=step)
    checkpoints.wait()
    assert (on_disk(folder), loaded(shmd.Checkpoints(folder, client=client))) == ([2, 3, 5], 6)
    shutil.rmtree(folder / "step-5")
    with pytest.raises(shmd.CheckpointError, match=r"step 5 .* was deleted"):
        loaded(checkpoints)


def test_the_mean_over_ranks_counts(daemon, folder):
    def job(me):
        losses = {1: (0, 9), 2: (4, 4), 3: (5, None), 4: (0, math.nan), 5: (None, 6)}
        checkpoints = shmd.Checkpoints(folder, keep_best=1)
        return run(checkpoints, folder, {step: both[me.rank] for step, both in losses.items()})

    with World([daemon] * 2, "gloo") as world:
        assert world.run(job) == [[2, 5]] * 2


def test_a_writer_applies_the_rule_after_its_job_has_died(rank, folder, stop_writer):
    trainer = rank()
    trainer.run(lambda me: begin(me, folder, keep_last=1))
    writer = stop_writer(trainer.pid)
    trainer.run(save, 2, 3)
    trainer.kill()
    assert on_disk(folder) == [1]
    os.kill(writer, signal.SIGCONT)
    wait_for(lambda: not is_running(writer))
    assert on_disk(folder) == [3]


@pytest.fixture
def staged(client, folder, tmp_path):
    """A copy of a run with `keep_last=1`, in which step 1 is on disk and step 2 about to be."""
    checkpoints = shmd.Checkpoints(tmp_path / "model", client=client, keep_last=1)
    run(checkpoints, (model := tmp_path / "model"), {1: None})
    shutil.copytree(model / "step-1", tmp_path / "first")
    run(checkpoints, model, {2: None})
    forget(client)
    staging = Folder(str(model)).staging(Folder(str(model)).save_of(2))
    os.renames(model / "step-2", staging)
    os.rename(tmp_path / "first", model / "step-1")

    def copy():
        shutil.rmtree(folder, ignore_errors=True)
        return Folder(str(shutil.copytree(model, folder)))

    return copy


@pytest.mark.parametrize("renames", [True, False], ids=["a folder", "a bucket's mount"])
def test_a_kill_at_any_moment_leaves_the_newest(client, folder, staged, monkeypatch, renames):
    def commit_until(moment):
        calls = itertools.count()

        def dying(real):
            def call(*args, **options):
                if next(calls) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(*args, **options)

            return call

        for name in ("rename", "unlink", "rmdir", "mkdir", "fsync"):
            setattr(os, name, dying(getattr(os, name)))
        Folder(str(folder)).commit_all()

    if not renames:
        monkeypatch.setattr(mounts, "rename", lambda *_, **__: False)
    for moment in itertools.count():
        staged()
        if not (pid := os.fork()):
            try:
                commit_until(moment)
            finally:
                os._exit(0)
        killed = os.waitpid(pid, 0)[1]
        checkpoints = shmd.Checkpoints(folder, client=client)
        whole = [step for step in on_disk(folder) if (folder / f"step-{step}/.metadata").exists()]
        assert whole and checkpoints.steps(on_disk=True)[: len(whole)] == whole
        assert loaded(checkpoints) == 2
        assert [path.name for path in folder.glob("step-*") if any(path.iterdir())] == ["step-2"]
        if not killed:
            break
    assert moment > 5


@pytest.mark.parametrize("first", ["commit", "rewind"])
def test_a_rewind_that_meets_a_commit_leaves_a_step(client, folder, staged, monkeypatch, first):
    other, touch = staged(), mounts.touch
    (pending,) = other.staged()

    def meet(path):
        monkeypatch.setattr(mounts, "touch", touch)
        if first == "rewind":
            touch(path)
        other.commit(pending)
        touch(path)

    monkeypatch.setattr(Folder, "commit_all", lambda _: None)
    monkeypatch.setattr(mounts, "touch", meet)
    checkpoints = shmd.Checkpoints(folder, client=client)
    with pytest.raises(shmd.NotFound, match="just expired"):
        checkpoints.rewind(1)
    assert loaded(checkpoints) == 2


def test_a_reader_that_a_commit_overtakes_finds_the_successor(client, folder, staged, monkeypatch):
    other, steps = staged(), Folder.steps

    def overtaken(self):
        monkeypatch.setattr(Folder, "steps", steps)
        listed = steps(self)
        other.commit_all()
        return listed

    monkeypatch.setattr(Folder, "steps", overtaken)
    assert [(save.step, save.ranks) for save in Folder(str(folder)).committed()] == [(2, 1)]


def test_a_clean_exit_writes_the_last_step_though_the_one_before_was_deleted(rank, folder):
    trainer = rank()
    trainer.run(begin, folder)
    trainer.run(lambda me: me.checkpoints.save(2, filled(2), persist=False))
    shutil.rmtree(folder / "step-1")
    trainer.exit()
    assert on_disk(folder) == [2]


def test_slow_work_shows_progress_on_a_terminal_and_only_there(rank, folder):
    def shown(me, terminal):
        reader, writer = pty.openpty() if terminal else os.pipe()
        os.dup2(writer, 2)
        os.set_blocking(reader, False)
        progress.DELAY_SECONDS, seen = 0, bytearray()

        def read():
            with contextlib.suppress(BlockingIOError):
                seen.extend(os.read(reader, 1 << 16))
            return seen

        class Slow:
            state_dict = dict

            def load_state_dict(self, state):
                wait_for(lambda: not terminal or b"copied " in read() or b"read " in read())

        class Waiting(dcp.DefaultLoadPlanner):
            def resolve_tensor(self, item):
                wait_for(lambda: not terminal or b'step-2": ' in read())
                return super().resolve_tensor(item)

        os.kill(*(stopped := training.writers_of(os.getpid())), signal.SIGSTOP)
        me.checkpoints.save(2, state := {"slow": Slow(), "x": torch.ones(9)})

        def resume():
            try:
                wait_for(lambda: not terminal or b"wrote " in read())
            finally:
                os.kill(*stopped, signal.SIGCONT)

        threading.Thread(target=resume).start()
        me.checkpoints.wait()
        me.checkpoints.load(state)
        dcp.load({"x": torch.ones(9)}, storage_reader=me.checkpoints.reader(2), planner=Waiting())
        wait_for(lambda: not terminal or read().endswith(b"\r\x1b[K"), "the line is erased")
        return bytes(read())

    trainer = rank(env={"TERM": "xterm"})
    trainer.run(begin, folder)
    assert (b"wrote " in trainer.run(shown, True), trainer.run(shown, False)) == (True, b"")
