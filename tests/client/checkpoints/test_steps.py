"""Where steps go: none is lost, mixed or brought back from the dead."""

import errno
import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shmd
from shmd_client.checkpoints import mounts
from shmd_client.checkpoints.disk import Folder
from tests.client.checkpoints.test_one_process import begin, filled, forget, loaded, on_disk, save
from tests.harness import training
from tests.harness.group import World
from tests.harness.needs import need, need_program, need_root
from tests.harness.waiting import is_running, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
MIB = 1 << 20


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(mounts, "_PATIENCE_SECONDS", 0.1)


def in_memory(me, *steps):
    for step in steps:
        me.checkpoints.save(step, filled(step, me.count), persist=False)


def wait(me):
    me.checkpoints.wait()


def saved(client, folder, persisted, others=(), **options):
    checkpoints = shmd.Checkpoints(folder, client=client, **options)
    for step in sorted([*persisted, *others]):
        checkpoints.save(step, filled(step), persist=step in persisted)
    checkpoints.wait()
    return checkpoints


def own_mounts(me):
    import ctypes

    assert not ctypes.CDLL(None).unshare(0x20000)  # CLONE_NEWNS, which only this thread enters
    shell("mount --make-rprivate /")


def shell(command, *arguments):
    subprocess.run(["sh", "-c", command, "-", *arguments], check=True, timeout=20)


def need_mounts():
    need_root()
    need(not subprocess.run(["unshare", "-m", "true"], timeout=20).returncode, "a mount namespace")


def test_run_control(client, folder):
    checkpoints = saved(client, folder, [1, 2], [3, 4], history=3)
    assert (checkpoints.steps(), checkpoints.steps(on_disk=True)) == ([1, 2, 3, 4], [1, 2])
    for step in (1, 3):
        assert (checkpoints.load(state := filled(0), step=step), state["n"]) == (step, step)
    checkpoints.persist(3)
    checkpoints.persist(1)
    checkpoints.wait()
    assert on_disk(folder) == [1, 2, 3]
    checkpoints.delete(2)
    checkpoints.delete(3)
    assert (checkpoints.steps(), on_disk(folder), loaded(checkpoints)) == ([1, 4], [1], 4)
    calls = checkpoints.persist, checkpoints.delete, checkpoints.rewind
    for call in (*calls, lambda step: checkpoints.load({}, step=step)):
        with pytest.raises(shmd.NotFound, match="no whole step 2"):
            call(2)
        with pytest.raises(shmd.InvalidRequest):
            call("1")
    checkpoints.save(5, filled(5))
    checkpoints.rewind(1)
    checkpoints.wait()
    assert (checkpoints.steps(), on_disk(folder), loaded(checkpoints)) == ([1], [1], 1)
    checkpoints.save(2, filled(2), persist=False)
    assert loaded(checkpoints) == 2


def test_clearing_out_old_steps_leaves_no_records(client, folder):
    checkpoints = saved(client, folder, [1, 2, 3], [4])
    checkpoints.delete(1)
    checkpoints.delete(2)
    assert (checkpoints.steps(), os.listdir(folder / "shmd-run")) == ([3, 4], ["id"])


def test_a_rewind_covers_the_memory_of_other_nodes(daemon, client, rank, folder, stop_writer):
    trainer = rank()
    trainer.run(begin, folder)
    writer = stop_writer(trainer.pid)
    trainer.run(save, 2)
    trainer.run(in_memory, 3)
    trainer.kill()
    shmd.Checkpoints(folder, client=client).rewind(1)
    os.kill(writer, signal.SIGCONT)
    wait_for(lambda: not is_running(writer))
    assert (loaded(shmd.Checkpoints(folder, client=daemon.client())), on_disk(folder)) == (1, [1])
    assert not any(segment.unevictable for segment in daemon.client().list())


@pytest.mark.parametrize("late", [False, True])
def test_a_step_that_is_deleted_on_disk_is_gone_from_memory(client, folder, late):
    checkpoints = saved(client, folder, [1])
    shutil.copytree(folder, backup := folder.with_name("backup"))
    checkpoints.save(2, filled(2), persist=not late)
    checkpoints.persist(2)
    checkpoints.wait()
    shutil.rmtree(folder)
    shutil.copytree(backup, folder)
    assert (checkpoints.steps(), loaded(shmd.Checkpoints(folder, client=client))) == ([1], 1)


@pytest.mark.parametrize(("call", "step"), [("rewind", 1), ("persist", 5)])
def test_load_does_not_guess_between_a_rollback_and_a_clean_up(client, folder, call, step):
    checkpoints = saved(client, folder, [0, 1, 2], [3, 4, 5])
    shutil.rmtree(folder / "step-0")
    assert loaded(checkpoints) == 5
    shutil.rmtree(folder / "step-2")
    for _ in range(2):
        with pytest.raises(shmd.CheckpointError, match=rf"step 2 .* deleted.*{call}\({step}\)"):
            loaded(shmd.Checkpoints(folder, client=client))
    assert checkpoints.load(filled(0), step=4) == 4
    getattr(checkpoints, call)(step)
    assert loaded(shmd.Checkpoints(folder, client=client)) == step
    checkpoints.wait()


def test_memory_follows_a_folder_that_is_moved_and_not_one_that_is_copied(client, folder):
    saved(client, folder, [1], [2])
    shutil.copytree(folder, copy := folder.with_name("copy"))
    assert loaded(shmd.Checkpoints(copy, client=client)) == 1
    moved = folder.rename(folder.with_name("moved"))
    assert saved(client, folder, [], [7, 8, 9]).steps() == [8, 9]
    checkpoints = shmd.Checkpoints(moved, client=client)
    assert loaded(checkpoints) == 2
    checkpoints.persist(2)
    checkpoints.wait()
    assert on_disk(moved) == [1, 2]


def test_two_volumes_at_one_path_are_two_runs(rank, tmp_path, folder):
    def job(me, volume, step):
        own_mounts(me)
        shell('mkdir -p "$1" "$2" && mount --bind "$1" "$2"', tmp_path / volume, folder)
        checkpoints = shmd.Checkpoints(folder, history=1)
        done = loaded(checkpoints)
        checkpoints.save(step, filled(step), persist=False)
        return done

    need_mounts()
    jobs = ("a", 5), ("b", 9), ("a", 6), ("b", 10)
    assert [rank().run(job, *one) for one in jobs] == [None, None, 5, 9]


@pytest.mark.parametrize("how", ["renamed", "unmounted"])
def test_a_folder_that_is_away_loses_no_step(rank, tmp_path, stop_writer, impatient, how):
    real, seen = tmp_path / "real", tmp_path / "seen"
    away, back = 'mv "$2" "$1"', 'mv "$1" "$2"'
    real.mkdir()
    trainer = rank()
    if how == "unmounted":
        need_mounts()
        seen.mkdir()
        trainer.run(own_mounts)
        away, back = 'umount -l "$2"', 'mount --bind "$1" "$2"'
    path = seen if how == "renamed" else seen / "run"
    trainer.run(lambda me: shell(back, real, seen))
    trainer.run(begin, path)
    writer = stop_writer(trainer.pid)
    trainer.run(save, 2)
    trainer.run(lambda me: shell(away, real, seen))
    os.kill(writer, signal.SIGCONT)
    trainer.run(in_memory, 3, 4, 5, 6)
    for call in (wait, lambda me: save(me, 7), lambda me: loaded(me.checkpoints)):
        with pytest.raises(shmd.CheckpointError, match="no longer has this run"):
            trainer.run(call)
    assert not trainer.run(lambda me: path.exists())
    trainer.run(lambda me: shell(back, real, seen))
    trainer.run(wait)
    assert trainer.run(lambda me: (on_disk(path), me.checkpoints.steps())) == ([1, 2], [1, 2, 5, 6])


def test_a_write_that_is_deleted_under_its_job_is_reported(rank, folder, stop_writer):
    trainer = rank()
    trainer.run(begin, folder)
    writer = stop_writer(trainer.pid)
    trainer.run(save, 2)
    shutil.rmtree(*folder.glob("shmd-run/*-2-1"))
    os.kill(writer, signal.SIGCONT)
    with pytest.raises(shmd.CheckpointError, match="step-2 was deleted before"):
        trainer.run(wait)
    trainer.run(wait)


def test_one_job_saves_at_a_time_and_its_claim_ends_with_it(daemon, rank, folder, impatient):
    def fork_a_worker(me):
        if not (pid := os.fork()):
            signal.pause()
        return pid

    first, second = rank(), shmd.Checkpoints(folder, client=daemon.client())
    first.run(begin, folder)
    worker = first.run(fork_a_worker)
    try:
        for call in (lambda: second.save(2, filled(2), persist=False), lambda: second.rewind(1)):
            with pytest.raises(shmd.CheckpointError, match=f"another job .* pid {first.pid}"):
                call()
        assert loaded(second) == 1
        first.signal(signal.SIGKILL)
        wait_for(lambda: not is_running(first.pid))
        second.save(2, filled(2))
        second.wait()
    finally:
        training.kill(worker)


def test_a_flipped_bit_in_an_archives_directory_is_found(client, folder):
    checkpoints = saved(client, folder, [1])
    forget(client)
    good = (path := folder / "step-1/__0_0.distcp").read_bytes()
    entry = good.rindex(b"archive/data/0") - 46
    for at in range(entry + 2, entry + 46, 4):
        path.write_bytes(good[:at] + bytes([good[at] ^ 0x10]) + good[at + 1 :])
        with pytest.raises(shmd.CheckpointError, match="fails its checksum"):
            loaded(checkpoints)
    path.write_bytes(good)
    good = (path := folder / "shmd-run/id").read_bytes()
    path.write_bytes(good[:5] + (b"0" if good[5:6] == b"1" else b"1") + good[6:])
    with pytest.raises(shmd.CheckpointError, match="shmd-run is damaged"):
        loaded(checkpoints)


def test_an_image_is_not_filled_again_while_another_thread_reads_it(client, folder):
    class Slow(dcp.DefaultLoadPlanner):
        def finish_plan(self, plan):
            (thread := threading.Thread(target=save_more)).start()
            thread.join(60)
            return plan

    def save_more():
        for step in range(2, 7):
            checkpoints.save(step, filled(step), persist=False)

    checkpoints = saved(client, folder, [], [1])
    reader = shmd.Checkpoints(folder, client=client).reader(1)
    dcp.load(state := filled(0), storage_reader=reader, planner=Slow())
    assert (state["n"], state["x"].unique().tolist(), loaded(checkpoints)) == (1, [1], 6)


def test_eviction_takes_whole_steps_oldest_first(start_daemon, folder):
    def job(me):
        me.checkpoints = shmd.Checkpoints(folder, history=3)
        for step in (3, 4, 5):
            me.checkpoints.save(step, {f"x{me.rank}": torch.zeros(MIB // 4)}, persist=False)

    daemon = start_daemon("--capacity=10MiB")
    with World([daemon] * 2, "gloo") as world:
        world.run(job)
        for one in world.ranks:
            one.kill()
            wait_for(lambda one=one: all(one.pid not in s.holders for s in daemon.client().list()))
    client, held = daemon.client(), []
    for size, left in ((4, [4, 5]), (2, [5])):
        held.append(client.acquire_array(f"other {size}", size * MIB, "uint8"))
        assert shmd.Checkpoints(folder, client=client).steps() == left
        assert sum(s.kind == "checkpoint label" for s in client.list()) == 3 * len(left)


@pytest.mark.parametrize(("persisted", "written"), [([1], [1, 3]), ([], [])])
def test_a_clean_end_writes_the_last_step(daemon, folder, persisted, written):
    def job(me):
        saved(me.client, folder, persisted, [2, 3], keep=0)
        gc.collect()

    with World([daemon] * 2, "gloo") as world:
        world.run(job)
        assert on_disk(folder) == persisted
        for one in world.ranks:
            one.exit()
    assert on_disk(folder) == written
    daemon.wait_until_empty()


@pytest.mark.parametrize("saves", [True, False])
def test_so_does_a_job_that_resumed_and_itself_persisted_none(daemon, rank, folder, saves):
    def resume(me):
        me.checkpoints, me.count = shmd.Checkpoints(folder), 1000
        loaded(me.checkpoints)
        in_memory(me, *[3] * saves)

    first, evaluator, second = rank(), rank(), rank()
    first.run(begin, folder)
    first.run(in_memory, 2)
    first.kill()
    evaluator.run(lambda me: shmd.Checkpoints(folder).load(filled(0, 1000), step=2))
    evaluator.exit()
    assert on_disk(folder) == [1]
    second.run(resume)
    second.exit()
    assert on_disk(folder) == [1, 2 + saves]
    shutil.rmtree(folder / f"step-{2 + saves}")
    assert loaded(shmd.Checkpoints(folder, client=daemon.client())) == 1 + saves


def test_saves_to_memory_wait_for_the_disk_only_once_the_pool_is_full(
    start_daemon, rank, folder, stop_writer
):
    daemon = start_daemon("--capacity=18MiB")
    trainer = rank(daemon)
    trainer.run(begin, folder, MIB)
    writer = stop_writer(trainer.pid)
    trainer.run(save, 2)
    trainer.run(in_memory, *range(3, 9))
    trainer.run(save, 9)
    trainer.start(in_memory, 10, 11, 12)
    wait_for(lambda: 11 in shmd.Checkpoints(folder, client=daemon.client()).steps())
    assert not trainer.has_result()
    os.kill(writer, signal.SIGCONT)
    trainer.result()
    trainer.run(wait)
    assert trainer.run(lambda me: me.checkpoints.steps()) == [1, 2, 9, 11, 12]


def test_saves_to_memory_go_on_while_the_disk_is_full(rank, folder):
    def job(me):
        own_mounts(me)
        shell('mkdir "$1" && mount -t tmpfs -o size=6m none "$1"', folder)
        begin(me, folder, MIB)
        save(me, 2)
        for first in (3, 7):
            in_memory(me, *range(first, first + 4))
            with pytest.raises(shmd.CheckpointError, match="step-2: No space") as caught:
                wait(me)
        me.checkpoints.delete(1)
        wait(me)
        return caught.value.errno, me.checkpoints.steps()

    need_mounts()
    assert rank().run(job) == (errno.ENOSPC, [2, 9, 10])


def test_any_later_job_releases_a_pending_step_whose_folder_was_deleted(
    daemon, rank, folder, stop_writer
):
    trainer, client = rank(), daemon.client()
    trainer.run(lambda me: begin(me, folder, keep=0))
    writer = stop_writer(trainer.pid)
    trainer.run(save, 2)
    trainer.kill()
    training.kill(writer)
    away = folder.rename(folder.with_name("away"))
    assert loaded(shmd.Checkpoints(folder, client=client)) is None
    assert any(segment.unevictable for segment in client.list())
    shutil.rmtree(away)
    loaded(shmd.Checkpoints(folder.with_name("another"), client=client))
    daemon.wait_until_empty()


def test_a_long_history_costs_no_descriptors(rank, folder, stop_writer):
    def job(me):
        resource.setrlimit(resource.RLIMIT_NOFILE, [len(os.listdir("/proc/self/fd")) + 20] * 2)
        save(me, *range(2, 30))
        in_memory(me, *range(30, 50))

    trainer = rank()
    trainer.run(lambda me: begin(me, folder, history=100))
    writer = stop_writer(trainer.pid)
    trainer.run(job)
    os.kill(writer, signal.SIGCONT)
    trainer.run(wait)
    assert on_disk(folder) == list(range(1, 30))


BUCKET = """
import errno, os
def refuse(*args, **options):
    raise OSError(errno.ENOSYS, "not on a bucket")
def rename(source, target, real=os.rename):
    refuse() if os.path.isdir(source) or not {files} else real(source, target)
os.rename, os.link, os.pwrite = rename, refuse, refuse
"""


@pytest.mark.parametrize("files", [True, False], ids=["renames files", "renames nothing"])
def test_a_bucket_that_cannot_rename(daemon, tmp_path, folder, files):
    def job(me):
        exec(BUCKET.format(files=files), {})
        sys.path.insert(0, str(tmp_path))  # for the writers
        checkpoints = saved(me.client, folder, [1, 2, 3])
        checkpoints.save(2, {"x": torch.zeros(1)})
        checkpoints.save(2, filled(2))
        checkpoints.wait()
        checkpoints.delete(1)
        return checkpoints.steps(on_disk=True)

    (tmp_path / "sitecustomize.py").write_text(BUCKET.format(files=files))
    with World([daemon] * 2, "gloo") as world:
        assert world.run(job) == [[3, 2]] * 2
    assert (on_disk(folder), os.listdir(folder / "shmd-run")) == ([2, 3], ["id"])
    assert sorted(os.listdir(folder / "step-2")) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    forget(daemon.client())
    assert loaded(shmd.Checkpoints(folder, client=daemon.client())) == 2
    dcp.load(state := filled(0), checkpoint_id=folder / "step-3")
    assert state["x"].unique().tolist() == [3]


@pytest.mark.parametrize("dies_at", ["move", "write"])
def test_a_commit_in_place_that_is_cut_short_is_finished(client, folder, monkeypatch, dies_at):
    def die(*_):
        raise KeyboardInterrupt

    checkpoints, run = saved(client, folder, [1]), Folder(str(folder))
    (folder / "step-1").rename(old := folder.with_name("old"))
    checkpoints.save(1, filled(2))
    checkpoints.wait()
    forget(client)
    run.stage(new := run.save_of(1))
    (folder / "step-1").rename(run.staging(new) + ".new")
    shutil.copytree(run.staging(new) + ".new", run.staging(new), dirs_exist_ok=True)
    old.rename(folder / "step-1")
    real = mounts.rename
    monkeypatch.setattr(mounts, "rename", lambda a, b, **_: os.path.isfile(a) and real(a, b))
    with monkeypatch.context() as dying, pytest.raises(KeyboardInterrupt):
        dying.setattr(mounts, dies_at, die)
        run.commit(new)
    assert not (folder / "step-1/.metadata").exists()
    assert (checkpoints.load(state := filled(0)), state["n"]) == (1, 2)
    assert (checkpoints.steps(on_disk=True), os.listdir(folder / "shmd-run")) == ([1], ["id"])


@pytest.mark.integration
def test_nodes_that_remember_a_failed_lookup(daemon, start_daemon, tmp_path):
    def job(me):
        own_mounts(me)
        shell('bindfs -o negative_timeout=60 "$1" "$2"', server, shared)
        try:
            checkpoints = shmd.Checkpoints(shared / "run")
            assert loaded(checkpoints) is None
            for step in (1, 2):
                assert not (shared / f"run/step-{step}").exists()
                checkpoints.save(step, filled(step))
                checkpoints.wait()
                forget(me.client)
                assert loaded(checkpoints) == step
        finally:
            shell('umount -l "$1"', shared)

    need_mounts()
    need_program("bindfs")
    (server := tmp_path / "server").mkdir()
    (shared := tmp_path / "shared").mkdir()
    with World([daemon, start_daemon()], "gloo") as world:
        world.run(job)
    assert on_disk(server / "run") == [1, 2]


ASYNC = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp, shmd
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    checkpoints = shmd.Checkpoints(sys.argv[1])
    checkpoints.save(0, {"x": torch.zeros(1)})
    for step in (1, 2, 3):
        writer, kind = checkpoints.writer(step, persist=step == 1), AsyncCheckpointerType.PROCESS
        state = {"x": torch.ones(1) * step}
        dcp.async_save(state, storage_writer=writer, async_checkpointer_type=kind).result(100)
    checkpoints.wait()
    print(checkpoints.steps(on_disk=True), checkpoints.load(state := {"x": torch.zeros(1)}), state)
"""


@pytest.mark.integration
def test_async_save_can_use_the_writer_from_a_process(daemon, tmp_path, folder):
    need(hasattr(dcp.state_dict_saver, "AsyncCheckpointerType"), "a later torch")
    (tmp_path / "train.py").write_text(ASYNC)
    env = {**daemon.env, "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, tmp_path / "train.py", folder]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert "[0, 1] 3 {'x': tensor([3.])}" in done.stdout, done.stderr
    assert on_disk(folder) == [0, 1, 3]


def test_a_step_that_is_saved_again_to_memory_replaces_the_one_on_disk(client, folder):
    checkpoints = saved(client, folder, [1])
    checkpoints.save(1, filled(7), persist=False)
    for step in (2, 3, 4):
        checkpoints.save(step, filled(step), persist=False)
    checkpoints.wait()
    assert (checkpoints.load(state := filled(0), step=1), state["n"]) == (1, 7)


def test_rewind_settles_the_doubt_about_an_earlier_step(client, folder):
    checkpoints = saved(client, folder, [1], [2, 3], history=3)
    shutil.rmtree(f"{folder}/step-1")
    checkpoints.rewind(2)
    assert (checkpoints.load(state := filled(0)), state["n"]) == (2, 2)


def test_persist_does_not_take_a_damaged_step_for_written(client, folder):
    checkpoints = saved(client, folder, [1])
    os.remove(f"{folder}/step-1/__0_0.distcp")
    with pytest.raises(shmd.CheckpointError, match="load it and save it again"):
        checkpoints.persist(1)
    checkpoints.load(state := filled(0), step=1)
    checkpoints.save(1, state)
    checkpoints.wait()
    assert checkpoints.steps(on_disk=True) == [1]


def test_ranks_that_make_different_calls_change_nothing(daemon, folder):
    def job(me):
        checkpoints = saved(me.client, folder, [1, 2, 3], keep=0)
        with pytest.raises(shmd.InvalidRequest, match=r"rewind.*delete"):
            (checkpoints.delete if me.rank else checkpoints.rewind)(2)
        return checkpoints.steps()

    with World([daemon] * 2, "gloo") as world:
        assert world.run(job) == [[1, 2, 3]] * 2
