import asyncio
import collections
import errno
import io
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import shmd
from tests.harness import training
from tests.harness.memory import memory_of
from tests.harness.needs import need, need_root
from tests.harness.waiting import is_running, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
MIB = 1 << 20


def filled(value, count=1000):
    return {"x": torch.full((count,), float(value)), "n": value}


def loaded(checkpoints, count=1000):
    """The step, which is also what all of its state holds."""
    step = checkpoints.load(state := filled(-1, count))
    assert state["x"].unique().tolist() == [state["n"]] == [-1 if step is None else step]
    return step


def on_disk(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def forget(client):
    for segment in client.list("/shmd.checkpoints/"):
        client.remove(segment.name, missing_ok=True)


def begin(me, folder, count=1000, **options):
    """A job whose writer is up, and has written step 1."""
    me.checkpoints, me.count = shmd.Checkpoints(folder, **options), count
    me.checkpoints.save(1, filled(1, count))
    me.checkpoints.wait()


def save(me, *steps):
    for step in steps:
        me.checkpoints.save(step, filled(step, me.count))


@pytest.mark.parametrize("source", ["memory", "disk", "plain dcp"])
def test_a_new_job_trains_on_to_the_same_weights(client, folder, source):
    checkpoints = shmd.Checkpoints(folder, client=client)
    state, fresh = training.make(), training.make(seed=1)
    assert checkpoints.load(state) is None
    assert not folder.exists()
    training.train(state, 1, 2, 3)
    if source == "plain dcp":
        dcp.save(state, checkpoint_id=folder / "step-3")
    else:
        checkpoints.save(3, state, persist=source == "disk")
        checkpoints.wait()
    if source == "disk":
        forget(client)
    assert on_disk(folder) == [3] * (source != "memory")
    assert shmd.Checkpoints(folder, client=client).load(fresh) == 3
    assert fresh["scheduler"].milestones == collections.Counter([2, 5])
    trained = [training.weights(training.train(one, 4, 5, 6, 7)) for one in (state, fresh)]
    assert trained[0] == trained[1]


def kinds_of_tensor():
    base = torch.arange(24.0).view(2, 3, 2, 2)
    dtypes = torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.bool, torch.int64
    return {str(dtype): base.to(dtype) for dtype in dtypes} | {
        "scalar": torch.tensor(3.0),
        "empty": torch.empty(0, 3),
        "slice": base[1, :, 0],
        "expanded": base[:1].expand(3, 3, 2, 2),
        "channels last": base.contiguous(memory_format=torch.channels_last),
        "conjugate": torch.complex(base, base).conj(),
        "parameter": torch.nn.Parameter(base),
        "large": torch.rand(5 * MIB + 3),
    }


def test_every_kind_of_tensor_comes_back_and_dcp_reads_it_without_shmd(client, folder):
    saved = kinds_of_tensor()
    checkpoints = shmd.Checkpoints(folder, client=client)
    checkpoints.save(0, saved)
    checkpoints.wait()

    def from_disk(state):
        forget(client)
        checkpoints.load(state)

    for load in (
        checkpoints.load,
        lambda state: dcp.load(state, storage_reader=checkpoints.reader(0)),
        lambda state: dcp.load(state, checkpoint_id=folder / "step-0"),
        from_disk,
    ):
        load(state := {key: torch.zeros(t.shape, dtype=t.dtype) for key, t in saved.items()})
        for key, tensor in saved.items():
            assert torch.equal(state[key].to(torch.complex64), tensor.to(torch.complex64)), key
    content = (folder / "step-0/.metadata").read_bytes()
    assert b"shmd_client" not in content
    for place in pickle.loads(content).storage_data.values():
        item = (folder / "step-0" / place.relative_path).read_bytes()[place.offset :]
        assert zipfile.ZipFile(io.BytesIO(item[: place.length])).testzip() is None


@pytest.mark.filterwarnings("ignore:.*sparse")
def test_a_sparse_tensor_comes_back_from_memory_and_from_disk(client, folder):
    checkpoints = shmd.Checkpoints(folder, client=client)
    checkpoints.save(1, {"x": torch.eye(3).to_sparse()})
    checkpoints.wait()
    for _ in ("memory", "disk"):
        checkpoints.load(state := {"x": torch.zeros(3, 3).to_sparse()})
        assert torch.equal(state["x"].to_dense(), torch.eye(3))
        forget(client)


def test_files_have_checksums_though_the_program_has_turned_torchs_off(client, folder, request):
    torch.serialization.set_crc32_options(False)
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    checkpoints = shmd.Checkpoints(folder, client=client)
    checkpoints.save(1, filled(1, 1234))  # a shape whose archive has not been laid out yet
    checkpoints.wait()
    forget(client)
    assert (loaded(checkpoints, 1234), torch.serialization.get_crc32_options()) == (1, False)
    (path := folder / "step-1/__0_0.distcp").write_bytes(path.read_bytes().replace(b"\x80?", b"xx"))
    with pytest.raises(shmd.CheckpointError, match="fails its checksum"):
        loaded(checkpoints, 1234)


def test_an_async_save_can_use_the_writer(client, folder):
    checkpoints = shmd.Checkpoints(folder, client=client)
    dcp.async_save(filled(1), storage_writer=checkpoints.writer(1)).result(60)
    checkpoints.wait()
    assert (loaded(checkpoints), on_disk(folder)) == (1, [1])


class Growing:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_state_comes_back_with_the_structure_that_was_saved(client, folder):
    checkpoints = shmd.Checkpoints(folder, client=client)
    saved = {"seen": {3: "a", (1, 2): {}}, "buffer": [torch.ones(1), {"k": 2}], "was": None}
    checkpoints.save(1, {"own": Growing(seen={}), "plain": {"epoch": 0}}, persist=False)
    checkpoints.save(2, {"own": Growing(**saved), "plain": {"epoch": 4}}, persist=False)
    own, plain = Growing(seen=None, buffer=[], was={"k": 1}), {"epoch": 0}
    assert checkpoints.load({"own": own, "plain": plain}) == 2
    assert (own.state, plain) == (saved, {"epoch": 4})
    checkpoints.save(3, {"x": torch.ones(2)}, persist=False)
    checkpoints.save(4, {"x": torch.full((2,), 5, dtype=torch.int32)}, persist=False)
    checkpoints.load(state := {"x": torch.zeros(2)})
    assert state["x"].tolist() == [5, 5]


def test_keys_of_any_class_come_back_as_they_were(client, folder):
    keys = [np.int64(3), np.float32(0.1), signal.SIGHUP, Path("a"), (np.int8(1), torch.int8)]
    checkpoints = shmd.Checkpoints(folder, client=client)
    counts = {key: {"n": number} for number, key in enumerate(keys)}
    checkpoints.save(1, {"own": Growing(counts=counts)}, persist=False)
    for known in ({}, {keys[2]: {}}):
        checkpoints.load({"own": (own := Growing(counts=known))})
        assert own.state == {"counts": counts}
        assert set(map(type, own.state["counts"])) == set(map(type, keys))


def test_objects_inside_lists_and_dicts_are_loaded_in_place(client, folder):
    def nested(state):
        model, optimizer, scheduler = state.values()
        return {"nets": {"g": model, "kind": torch.nn.Linear}, "all": [(optimizer, scheduler)]}

    checkpoints = shmd.Checkpoints(folder, client=client)
    state, fresh = training.train(training.make(), 1, 2, 3), training.make(seed=1)
    checkpoints.save(3, nested(state), persist=False)
    given = nested(fresh)
    assert checkpoints.load(given) == 3
    trained = [training.weights(training.train(one, 4, 5, 6)) for one in (state, fresh)]
    assert (trained[0], given) == (trained[1], nested(fresh))
    with pytest.raises(shmd.Mismatch, match='has 1 of "all", not 2'):
        checkpoints.load({"all": given["all"] * 2})
    dcp.save(given, checkpoint_id=folder / "other/step-1")
    with pytest.raises(shmd.Mismatch, match=r'"nets\.g" was pickled whole'):
        shmd.Checkpoints(folder / "other", client=client).load(given)


@pytest.mark.integration
@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_loader_goes_on_where_it_was(client, folder, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        return StatefulDataLoader(range(40), batch_size=4, shuffle=True, num_workers=workers)

    batches = iter(loader := make())
    for _ in range(3):
        next(batches)
    checkpoints = shmd.Checkpoints(folder, client=client)
    checkpoints.save(3, {"loader": loader}, persist=False)
    checkpoints.load({"loader": (fresh := make())})
    assert [batch.tolist() for batch in fresh] == [batch.tolist() for batch in batches]


def test_a_state_that_does_not_fit_is_left_as_it_was(client, folder):
    checkpoints = shmd.Checkpoints(folder, client=client)
    checkpoints.save(1, {**filled(1), "model": torch.nn.Linear(2, 2)}, persist=False)
    for more, why in [
        ({"y": 0}, 'no "y"'),
        ({"model": torch.nn.Linear(2, 3)}, r"model.weight. has shape \[2, 2\], not \[3, 2\]"),
        ({"model": torch.nn.Linear(2, 2, bias=False)}, 'has "model.bias"'),
    ]:
        with pytest.raises(shmd.Mismatch, match=f"step-1 does not fit.*{why}"):
            checkpoints.load(state := filled(0) | more)
        assert (state["n"], state["x"].any()) == (0, False)


@pytest.mark.parametrize(
    ("saved", "live"),
    [([[0]], [[0, 1]]), ([[0, 1]], [[0]]), ([[0], [1]], [[0]]), ([[0]], [[0], [1]])],
)
def test_an_optimizer_with_other_groups_is_found_before_the_model_is_loaded(
    client, folder, saved, live
):
    def state_of(groups):
        parameters = list((model := torch.nn.Linear(2, 2)).parameters())
        groups = [{"params": [parameters[index] for index in group]} for group in groups]
        return {"model": model, "optimizer": torch.optim.Adam(groups)}

    checkpoints = shmd.Checkpoints(folder, client=client)
    checkpoints.save(1, state_of(saved), persist=False)
    state = state_of(live)
    before = state["model"].weight.tolist()
    with pytest.raises(shmd.Mismatch, match=r'has \d of "optimizer.param_groups'):
        checkpoints.load(state)
    assert state["model"].weight.tolist() == before


def test_bad_arguments(client, folder):
    checkpoints = shmd.Checkpoints(folder, client=client)
    for call in (
        *(lambda f=f: shmd.Checkpoints(f) for f in ("", None, "memory://a", "a\0", "a/" * 2000)),
        lambda: shmd.Checkpoints(folder, history=0),
        lambda: shmd.Checkpoints(folder, keep=-1),
        lambda: shmd.Checkpoints(folder, group="gloo"),
        lambda: shmd.Checkpoints(folder, client="/run/shmd"),
        *(lambda step=step: checkpoints.save(step, {}) for step in (-1, 1.5, "1", True)),
        lambda: checkpoints.save(1, torch.nn.Linear(1, 1)),
        lambda: checkpoints.save(1, {"x": torch.empty(1, device="meta")}),
        lambda: checkpoints.load([]),
        lambda: checkpoints.wait(-1),
    ):
        with pytest.raises(shmd.InvalidRequest):
            call()
    with pytest.raises(shmd.NotFound, match="no whole step 1"):
        checkpoints.reader(1)
    assert checkpoints.steps() == []


def test_history_rewinds_and_saving_a_step_again(client, folder, caplog):
    checkpoints = shmd.Checkpoints(folder, client=client)
    for step in range(1, 7):
        checkpoints.save(step, filled(step), persist=step % 3 == 0)
        checkpoints.wait()
    assert (checkpoints.steps(), on_disk(folder)) == ([3, 5, 6], [3, 6])
    dcp.save(filled(4), storage_writer=checkpoints.writer(4))
    assert (checkpoints.steps()[-2:], loaded(checkpoints)) == ([6, 4], 4)
    assert f"loaded step 4 of {folder}, since it was saved after step 6" in caplog.text
    checkpoints.save(3, filled(30))
    checkpoints.save(3, filled(3))
    checkpoints.wait()
    forget(client)
    again = shmd.Checkpoints(folder, client=client)
    assert (again.steps(), loaded(again)) == ([6, 4, 3], 3)
    assert os.listdir(folder / "shmd-run") == ["id"]


def test_any_spelling_of_the_folder_in_any_job_is_the_same_run(client, tmp_path):
    real = tmp_path / "mes données [1] \udcff"
    real.mkdir()
    (tmp_path / "link").symlink_to(real)
    first = shmd.Checkpoints(f"{real}/", client=client)
    first.save(1, filled(1))
    first.save(2, filled(2), persist=False)
    first.wait()
    other_job = shmd.Client(client.address, namespace="slurm-2")
    again = pickle.loads(pickle.dumps(shmd.Checkpoints(tmp_path / "link", client=other_job)))
    assert (again.steps(), loaded(again), on_disk(real)) == ([1, 2], 2, [1])


def test_the_writer_outlives_the_trainers_process_group_and_then_ends(rank, folder, stop_writer):
    trainer = rank()
    trainer.run(lambda me: os.setpgid(0, 0))
    trainer.run(begin, folder)
    writer = stop_writer(trainer.pid)
    assert "torch" not in open(f"/proc/{writer}/maps").read().replace(str(folder), "")  # noqa: SIM115
    trainer.run(save, 2, 3)
    os.kill(writer, signal.SIGCONT)
    wait_for(lambda: on_disk(folder) == [1, 2, 3])
    stop_writer(trainer.pid)
    trainer.run(save, 4)
    os.killpg(trainer.pid, signal.SIGKILL)
    trainer.kill()
    os.kill(writer, signal.SIGTERM)
    os.kill(writer, signal.SIGCONT)
    wait_for(lambda: not is_running(writer))
    dcp.load(state := filled(0), checkpoint_id=folder / "step-4")
    assert state["n"] == 4


def test_what_a_writer_killed_after_its_commit_leaves_is_cleared(client, folder):
    from shmd_client.checkpoints.disk import Folder

    checkpoints, run = shmd.Checkpoints(folder, client=client), Folder(str(folder))
    checkpoints.save(1, filled(1))
    checkpoints.wait()
    for end in ("", ".discarded"):
        os.makedirs(f"{os.path.dirname(run.staging(run.save_of(1)))}{end}/replaced")
        checkpoints.wait()
        assert (os.listdir(folder / "shmd-run"), on_disk(folder)) == (["id"], [1])


def test_two_writers_that_commit_over_an_empty_folder_keep_the_step(folder, monkeypatch):
    from shmd_client.checkpoints.disk import Folder, Save

    run, save, rename = Folder(str(folder)), Save("0" * 24, 1, 1), os.rename
    (folder / "step-1").mkdir(parents=True)
    run.stage(save)
    for name in save.files:
        (folder / run.staging(save) / name).touch()

    def overtaken(*paths):
        monkeypatch.setattr(os, "rename", rename)
        other = Folder(str(folder))
        other.discard = lambda save: None  # it has yet to get that far
        other.commit(save)
        rename(*paths)

    monkeypatch.setattr(os, "rename", overtaken)
    run.commit(save)
    assert set(os.listdir(folder / "step-1")) == save.files


def test_a_clean_exit_waits_for_the_disk(rank, folder):
    trainer = rank()
    trainer.run(lambda me: shmd.Checkpoints(folder).save(1, filled(1)))
    trainer.exit()
    assert on_disk(folder) == [1]


@pytest.mark.parametrize("max_keep", ["forever", "1h"])
def test_the_next_job_finishes_a_write_that_nothing_could_evict(
    start_daemon, rank, folder, stop_writer, max_keep
):
    daemon = start_daemon(config=f'[pools.cpu]\ncapacity = "20MiB"\nmax_keep = "{max_keep}"\n')
    trainer, client = rank(daemon), daemon.client()
    trainer.run(lambda me: begin(me, folder, MIB, keep=0))
    writer = stop_writer(trainer.pid)
    trainer.run(save, 2)
    trainer.kill()
    training.kill(writer)
    with pytest.raises(shmd.OutOfMemory):
        client.acquire("large", 17 * MIB, torch.uint8)
    checkpoints = shmd.Checkpoints(folder, keep=0, client=client)
    assert (on_disk(folder), loaded(checkpoints, MIB)) == ([1], 2)
    wait_for(lambda: on_disk(folder) == [1, 2])
    checkpoints.wait()
    del checkpoints
    daemon.wait_until_empty()


@pytest.mark.parametrize("deleted", [False, True])
def test_the_guards_of_release_0_3_go_once_their_step_is_written_or_dropped(
    daemon, rank, folder, stop_writer, deleted
):
    trainer, client = rank(), daemon.client()
    trainer.run(begin, folder)
    writer = stop_writer(trainer.pid)
    trainer.run(save, 2)
    trainer.kill()
    training.kill(writer)
    for label in [info for info in client.list() if info.unevictable]:
        client.acquire_array(f"{label.name}/unwritten", 1, "uint8", keep="forever")
        client._link.protect(label.id, False)
    assert sum(info.name.endswith("/unwritten") for info in client.list()) == 2
    if deleted:
        shutil.rmtree(folder)
    checkpoints = shmd.Checkpoints(folder, client=client)
    checkpoints.save(3, filled(3))
    checkpoints.wait()
    assert on_disk(folder) == ([3] if deleted else [1, 2, 3])
    assert not any(i.unevictable or i.name.endswith("/unwritten") for i in client.list())


def test_the_writer_waits_for_the_end_of_a_save_unless_the_trainer_dies(rank, folder):
    def stall_at_the_end(me):
        from shmd_client.checkpoints.saver import Saver

        Saver.trim = lambda saver: ((folder / "stalled").touch(), signal.pause())
        save(me, 2)

    trainer = rank()
    trainer.run(begin, folder)
    (writer,) = set(training.writers_of(trainer.pid))
    trainer.start(stall_at_the_end)
    wait_for((folder / "stalled").exists)
    wait_for(lambda: re.search(rf"-> FLOCK .* {writer} ", Path("/proc/locks").read_text()))
    assert on_disk(folder) == [1]
    trainer.kill()
    wait_for(lambda: on_disk(folder) == [1, 2])


def test_a_slow_disk_holds_up_save_and_memory_stays_bounded(daemon, rank, folder, stop_writer):
    def save_and_log(me, step):
        import logging

        logging.getLogger("shmd").addHandler(logging.FileHandler(folder / "log"))
        before = memory_of()["Anonymous"]
        me.checkpoints.save(step, me.state)
        return memory_of()["Anonymous"] - before

    def images():
        return {s.id for s in daemon.client().list() if s.kind == "checkpoint" and s.nbytes > MIB}

    trainer = rank()
    trainer.run(begin, folder, 8 * MIB)
    writer = stop_writer(trainer.pid)
    trainer.run(save, 2, 3, 4)
    trainer.run(lambda me: setattr(me, "state", filled(5, me.count)))
    with pytest.raises(shmd.Timeout, match=f"step-2 is still being written, by pid {writer}"):
        trainer.run(lambda me: me.checkpoints.wait(0))
    used = images()
    trainer.start(save_and_log, 5)
    wait_for(lambda: (folder / "log").exists() and "step-2" in (folder / "log").read_text())
    assert "the disk is slower than the saves" in (folder / "log").read_text()
    assert not trainer.has_result()
    training.kill(writer)
    assert trainer.result() < 8 * MIB
    trainer.run(lambda me: me.checkpoints.wait())
    assert (on_disk(folder), len(used), images()) == ([1, 2, 3, 4, 5], 3, used)
    assert memory_of(*training.writers_of(trainer.pid))["Anonymous"] < 30 * MIB


def test_memory_goes_after_keep_and_what_was_loaded_holds_none(daemon, folder):
    checkpoints = shmd.Checkpoints(folder, keep=0.1, client=daemon.client())
    checkpoints.save(1, training.train(training.make(), 1), persist=False)
    checkpoints.load(state := training.make())
    del checkpoints
    daemon.wait_until_empty()
    assert len(state["optimizer"].state) == 4


def test_a_full_pool_is_an_error_and_loses_nothing(start_daemon, folder):
    checkpoints = shmd.Checkpoints(folder, client=start_daemon("--capacity=10MiB").client())
    for step in (1, 2):
        checkpoints.save(step, filled(step, MIB), persist=False)
    with pytest.raises(shmd.OutOfMemory, match=r"Step 3 of .* needs"):
        checkpoints.save(3, filled(3, MIB))
    assert (checkpoints.steps(), loaded(checkpoints, MIB)) == ([1, 2], 2)
    assert os.listdir(folder / "shmd-run") == ["id"]


def test_a_full_disk_is_an_error_and_the_step_is_written_once_there_is_room(client, folder):
    need_root()
    folder.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=10m", "none", folder], timeout=20)
    need(not mounted.returncode, "mount")
    try:
        checkpoints = shmd.Checkpoints(folder, client=client)
        checkpoints.save(1, filled(1, MIB))
        checkpoints.wait()
        (folder / "other").write_bytes(bytes(4 * MIB))
        checkpoints.save(2, filled(2, MIB))
        for call in (lambda: checkpoints.save(3, filled(3, MIB)), checkpoints.wait):
            with pytest.raises(shmd.CheckpointError, match="step-2: No space left") as caught:
                call()
            assert caught.value.errno == errno.ENOSPC
        assert (on_disk(folder), checkpoints.steps()) == ([1], [1, 2])
        (folder / "other").unlink()
        checkpoints.wait()
        assert on_disk(folder) == [1, 2]
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True, timeout=20)


def test_what_cannot_be_written_or_is_not_ours_is_named(client, folder):
    folder.write_text("a file")
    with pytest.raises(shmd.CheckpointError, match=f"{folder}.*Not a directory"):
        shmd.Checkpoints(folder, client=client).save(1, filled(1))
    folder.unlink()
    (folder / "step-1").mkdir(parents=True)
    (folder / "step-1/notes.txt").write_text("mine")
    checkpoints = shmd.Checkpoints(folder, client=client)
    for call in (lambda: checkpoints.save(1, filled(1)), lambda: loaded(checkpoints)):
        with pytest.raises(shmd.CheckpointError, match=f"{folder}/step-1"):
            call()
    assert os.listdir(folder / "step-1") == ["notes.txt"]
    dcp.save(filled(2), checkpoint_id=folder / "step-2")
    with pytest.raises(shmd.CheckpointError, match="is itself a checkpoint"):
        loaded(shmd.Checkpoints(folder / "step-2", client=client))


def test_damage_is_named_and_nothing_is_loaded(client, folder):
    checkpoints = shmd.Checkpoints(folder, client=client)
    for step in (1, 2):
        checkpoints.save(step, {**filled(step), "last": torch.ones(100)})
    checkpoints.wait()
    forget(client)
    outcomes = collections.Counter()
    for path in (folder / "step-2").iterdir():
        good = path.read_bytes()
        places = range(0, len(good), 37)
        flipped = [good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in places]
        for content in (*flipped, good[: len(good) // 2], b"", None):
            path.unlink() if content is None else path.write_bytes(content)
            state = {**filled(0), "last": torch.zeros(100)}
            try:
                expected = checkpoints.load(state)
                assert expected == 2 and content in flipped  # a byte that means nothing
            except shmd.CheckpointError as error:
                assert "step-2" in str(error)
                expected = 0
            outcomes[expected] += 1
            assert [state["n"], *state["x"].unique(), *state["last"].unique() * 2] == [expected] * 3
            if content not in flipped:
                assert checkpoints.steps() == [1]
        path.write_bytes(good)
    assert outcomes[0] > outcomes[2]


def test_damage_to_any_of_several_large_tensors_is_found(client, folder):
    checkpoints = shmd.Checkpoints(folder, client=client)
    checkpoints.save(1, {str(n): torch.ones(1 << 19) for n in range(5)})
    checkpoints.wait()
    forget(client)
    good = (path := folder / "step-1/__0_0.distcp").read_bytes()
    state = {str(n): torch.zeros(1 << 19) for n in range(5)}
    for at in range(1 << 20, len(good), 2 << 20):
        path.write_bytes(good[:at] + b"x" + good[at + 1 :])
        with pytest.raises(shmd.CheckpointError, match="fails its checksum"):
            checkpoints.load(state)
        assert not any(tensor.any() for tensor in state.values())
    path.write_bytes(good)
    assert checkpoints.load(state) == 1 and all(tensor.all() for tensor in state.values())


def test_damage_after_a_rewind_does_not_bring_back_the_abandoned_steps(client, folder):
    checkpoints = shmd.Checkpoints(folder, client=client)
    for step in (5, 9, 6):
        checkpoints.save(step, filled(step))
    checkpoints.wait()
    forget(client)
    (folder / "step-5/.metadata").unlink()
    assert loaded(checkpoints) == 6
    (folder / "step-6/.metadata").write_bytes(b"")
    with pytest.raises(shmd.CheckpointError, match="step-6 is damaged"):
        loaded(checkpoints)


def test_a_file_of_another_save_is_not_loaded(client, folder):
    checkpoints = shmd.Checkpoints(folder, client=client)
    for step in (1, 2):
        checkpoints.save(step, filled(step))
    checkpoints.wait()
    forget(client)
    shutil.copy(folder / "step-1/__0_0.distcp", folder / "step-2")
    with pytest.raises(shmd.CheckpointError, match=r"step-2 is damaged.*from another save"):
        loaded(checkpoints)
    assert checkpoints.steps() == [1]


def test_a_step_of_dcps_that_is_replaced_while_it_is_read_is_not_mixed(client, folder):
    dcp.save(filled(1), checkpoint_id=folder / "step-1")
    checkpoints = shmd.Checkpoints(folder, client=client)
    reader = checkpoints.reader(1)
    checkpoints.save(1, filled(2))
    checkpoints.wait()
    with pytest.raises(dcp.CheckpointException, match="replaced while it was read"):
        dcp.load(filled(0), storage_reader=reader)


def test_the_formats_of_a_later_release_are_refused(daemon, folder, monkeypatch):
    from shmd_client.checkpoints import claim, parts, stamps

    def check(message):
        with pytest.raises(shmd.ShmdError, match=message):
            loaded(shmd.Checkpoints(folder, client=client))

    client = daemon.client()
    shmd.Checkpoints(folder, client=client).save(1, filled(1))
    shmd.Checkpoints(folder, client=client).wait()
    with monkeypatch.context() as other:
        other.setattr(parts, "_KNOWN_LAYOUTS", ["layout=0"])
        check("in memory need a later release")
    forget(client)
    monkeypatch.setattr(claim, "FORMAT", 0)
    check("id has format 1")
    shutil.rmtree(folder / "shmd-run")
    monkeypatch.setattr(stamps, "FORMAT", 1)
    check("step-1 has format 2")


@pytest.mark.parametrize("command", ['rm -r "$0"', 'rm -r "$0"/*'])
def test_a_deleted_run_does_not_come_back(daemon, rank, folder, stop_writer, command):
    trainer = rank()
    trainer.run(begin, folder)
    writer = stop_writer(trainer.pid)
    trainer.run(save, 2)
    trainer.kill()
    subprocess.run(["sh", "-c", command, folder], check=True, timeout=20)
    checkpoints = shmd.Checkpoints(folder, client=daemon.client())
    assert (checkpoints.steps(), loaded(checkpoints)) == ([], None)
    checkpoints.save(0, filled(0))
    os.kill(writer, signal.SIGCONT)
    wait_for(lambda: not is_running(writer))
    checkpoints.wait()
    assert (checkpoints.steps(), on_disk(folder)) == ([0], [0])
    assert len(daemon.client().list("/shmd.checkpoints/")) == 2

    checkpoints.save(1, filled(1))
    wait_for(lambda: on_disk(folder) == [0, 1] and os.listdir(folder / "shmd-run") == ["id"])
    shutil.rmtree(folder)
    with pytest.raises(shmd.CheckpointError, match="was deleted"):
        checkpoints.wait()
    assert loaded(checkpoints) is None


@pytest.mark.filterwarnings("ignore:the shmd daemon")
def test_a_write_survives_the_loss_of_the_daemon_and_of_the_writer(
    daemon, rank, folder, stop_writer
):
    trainer = rank()
    trainer.run(begin, folder)
    writer = stop_writer(trainer.pid)
    trainer.run(save, 2)
    daemon.kill_everything()
    daemon.start()
    training.kill(writer)
    trainer.run(save, 3, 4, 5)
    trainer.run(lambda me: me.checkpoints.wait())
    assert on_disk(folder) == [1, 2, 3, 4, 5]


def test_a_handler_of_sigterm_can_save_even_during_a_save(rank, folder):
    def job(me):
        class Signalling(Growing):
            def state_dict(self):
                os.kill(os.getpid(), signal.SIGTERM)
                return {}

        checkpoints = shmd.Checkpoints(folder)
        signal.signal(signal.SIGTERM, lambda *_: checkpoints.save(2, filled(2), persist=False))
        checkpoints.save(1, {"other": Signalling(), **filled(1)}, persist=False)
        return checkpoints.steps(), loaded(checkpoints)

    assert rank().run(job) == ([1, 2], 2)


def test_a_signal_during_a_save_reaches_an_asyncio_handler_once(rank, folder):
    class Signalling(Growing):
        def state_dict(self):
            signal.raise_signal(signal.SIGTERM)
            return {}

    async def main():
        seen, loop, later = [], asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, seen.append, 1)
        loop.add_signal_handler(signal.SIGWINCH, later.set)
        shmd.Checkpoints(folder).save(1, {"other": Signalling()}, persist=False)
        signal.raise_signal(signal.SIGWINCH)  # the loop runs handlers in the order of their signals
        await later.wait()
        return seen

    assert rank().run(lambda me: asyncio.run(main())) == [1]


def test_an_image_is_not_filled_again_while_another_job_reads_it(daemon, rank, folder):
    class Slow(dcp.DefaultLoadPlanner):
        def finish_plan(self, plan):
            trainer.run(lambda me: [me.checkpoints.save(n, filled(n)) for n in range(2, 7)])
            return plan

    trainer = rank()
    trainer.run(begin, folder)
    reader = shmd.Checkpoints(folder, client=daemon.client()).reader(1)
    dcp.load(state := filled(0), storage_reader=reader, planner=Slow())
    assert (state["n"], state["x"].unique().tolist()) == (1, [1])


def test_ls_shows_each_step_and_whether_it_is_on_disk(daemon, rank, folder, stop_writer):
    trainer = rank()
    trainer.run(begin, folder)
    stop_writer(trainer.pid)
    trainer.run(save, 2)
    trainer.run(lambda me: me.checkpoints.save(3, filled(3), persist=False))
    rows = [line.split() for line in daemon.run("ls").stdout.splitlines()]
    assert [(row[0], row[1], row[-1]) for row in rows if row and row[0] == str(folder)] == [
        (str(folder), "1", "yes"),
        (str(folder), "2", "pending"),
        (str(folder), "3", "no"),
    ]
    shown = [entry["checkpoint"] for entry in json.loads(daemon.run("ls", "--json").stdout)]
    assert {"folder": str(folder), "step": 2, "on_disk": "pending"} in shown


@pytest.mark.cuda
def test_gpu_tensors_go_straight_to_pinned_shared_memory(gpus, folder):
    def job(me):
        from shmd_client.memory import mapping
        from tests.harness.gpu import fill_slowly

        state = {"x": torch.empty(MIB, dtype=torch.uint8, device="cuda"), "host": torch.ones(2)}
        checkpoints = shmd.Checkpoints(folder, history=1)
        for step in (1, 2, 3):
            fill_slowly(state["x"], step)
            checkpoints.save(step, state)
            checkpoints.wait()
        images = [s for s in me.client.list() if s.kind == "checkpoint" and s.nbytes > MIB]
        pinned = [mapping.mapped(image.id, False).pinned for image in images]
        fill_slowly(state["x"], 0)
        torch.cuda.synchronize()
        return pinned, checkpoints.load(state), state["x"].cpu().unique().tolist()

    assert gpus.rank().run(job) == ([True, True], 3, [3])
    dcp.load(state := {"x": torch.zeros(MIB, dtype=torch.uint8)}, checkpoint_id=folder / "step-2")
    assert state["x"].unique().tolist() == [2]
