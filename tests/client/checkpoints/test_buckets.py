"""Checkpoints at a URL, in a real S3 server."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import shmd
from shmd_client.checkpoints import buckets, disk, mounts, stamps
from tests.client.checkpoints.test_one_process import begin, filled, forget, loaded, save
from tests.harness import training
from tests.harness.clock import driven
from tests.harness.group import World
from tests.harness.needs import need_library, need_program
from tests.harness.s3 import KEY, S3, SECRET
from tests.harness.waiting import is_running, wait_for

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:torch.distributed is")]
MIB = 1 << 20
# Floats, for an upload of several parts.
LARGE = 40 * MIB


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    need_library("s3fs")
    need_program("weed")
    server = S3(tmp_path_factory.mktemp("s3"))
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture
def url(tmp_path):
    return f"s3://bucket/{tmp_path.name}"


def steps_in(s3, url, ranks=1):
    """Also checks that nothing else is left."""
    names = [n for n in s3.objects(url) if not n.startswith("shmd-run/") or n.count("/") > 1]
    steps = sorted({int(name.partition("/")[0].removeprefix("step-")) for name in names})
    wanted = {f"step-{n}/{file}" for n in steps for file in disk.Save("", n, ranks).files}
    assert (set(names), s3.uploads()) == (wanted, [])
    return steps


def test_every_call_of_two_ranks(daemon, s3, url, tmp_path):
    options = s3.options

    def job(me):
        checkpoints = shmd.Checkpoints(url, storage_options=options, keep_last=3, keep_best=1)
        assert loaded(checkpoints) is None
        for step in range(1, 7):
            checkpoints.save(step, filled(step) | {"rank": me.rank}, loss=abs(step - 2))
        checkpoints.save(5, filled(5) | {"rank": -me.rank, "model": {"w": torch.eye(3)}})
        checkpoints.save(7, filled(7), persist=False)
        checkpoints.wait()
        assert checkpoints.steps() == [2, 4, 6, 5, 7]
        checkpoints.persist(7)
        checkpoints.wait()
        assert checkpoints.steps(on_disk=True) == [2, 6, 5, 7]
        checkpoints.delete(6)
        checkpoints.save(8, filled(8))
        checkpoints.rewind(5)
        checkpoints.wait()

    def resume(me):
        state = filled(0) | {"rank": None}
        return shmd.Checkpoints(url, storage_options=options).load(state), state["rank"]

    with World([daemon] * 2, "gloo") as world:
        world.run(job)
        assert steps_in(s3, url, 2) == [2, 5]
        forget(daemon.client())
        assert world.run(resume) == [(5, 0), (5, -1)]
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

    dcp.load(state := filled(0), storage_reader=FsspecReader(f"{url}/step-2", **options))
    assert state["x"].unique().tolist() == [2]
    env = daemon.env | {"FSSPEC_S3": json.dumps(options)}
    command = [sys.executable, "-m", "shmd", "export", url, tmp_path / "out"]
    subprocess.run(command, env=env, check=True, timeout=120)
    assert load_file(tmp_path / "out")["w"].equal(torch.eye(3))


def test_the_server_and_then_the_job_are_killed_in_a_write(daemon, s3, url, rank):
    trainer, options = rank(), s3.options
    trainer.run(lambda me: begin(me, url, storage_options=options, keep_last=1))
    trainer.run(lambda me: setattr(me, "count", LARGE))
    (writer,) = training.writers_of(trainer.pid)

    def stop_in_upload(step):
        trainer.run(save, step)
        wait_for(s3.uploads)
        os.kill(writer, signal.SIGSTOP)
        assert f"step-{step}/.metadata" not in s3.objects(url)

    stop_in_upload(2)
    seen = [daemon.run("ls", *flags).stdout for flags in ([], ["--json"])] + [daemon.log()]
    seen += [Path(f"/proc/{writer}/{name}").read_text() for name in ("cmdline", "environ")]
    seen += [repr(entry) for entry in daemon.client()._link.entries("/shmd.checkpoints/")]
    assert "sent" in seen[0] and "pending" in seen[0]
    assert not any(KEY in text or SECRET in text for text in seen)
    s3.kill()
    os.kill(writer, signal.SIGCONT)
    try:
        trainer.run(lambda me: me.checkpoints.save(3, filled(3), persist=False))
        with driven(trainer, speed=200), pytest.raises(shmd.CheckpointError, match="cannot reach"):
            trainer.run(lambda me: me.checkpoints.steps())
        with driven(speed=50), pytest.raises(shmd.CheckpointError, match="cannot reach"):
            shmd.Checkpoints(url, storage_options=options)
    finally:
        s3.start()
    trainer.run(lambda me: me.checkpoints.wait())
    assert steps_in(s3, url) == [2]
    (writer,) = training.writers_of(trainer.pid)
    stop_in_upload(4)
    trainer.kill()
    training.kill(writer)
    checkpoints = shmd.Checkpoints(url, storage_options=options, client=daemon.client())
    assert checkpoints.steps(on_disk=True) == [2]
    checkpoints.wait()
    forget(daemon.client())
    assert (steps_in(s3, url), loaded(checkpoints, LARGE)) == ([4], 4)


def test_what_a_lost_node_left_is_no_step_and_is_cleared(daemon, s3, url, rank, stop_writer):
    options = s3.options
    with World([daemon] * 2, "gloo") as world:
        world.run(lambda me: begin(me, url, storage_options=options))
        writers = [stop_writer(world[1].pid), *training.writers_of(world[0].pid)]
        world.run(lambda me: me.checkpoints.save(2, {"x": torch.full((9,), me.rank)}))
        wait_for(lambda: "step-2/__0_0.distcp" in s3.objects(url))
        training.kill(*writers, *(one.pid for one in world.ranks))
    s3.fs.call_s3("create_multipart_upload", Bucket="bucket", Key=f"{url[12:]}/step-2/__1_0.distcp")
    forget(daemon.client())
    checkpoints = shmd.Checkpoints(url, storage_options=options, client=daemon.client())
    assert (loaded(checkpoints), checkpoints.steps()) == (1, [1])
    first, second = rank(), rank()
    first.run(lambda me: begin(me, url, storage_options=options))
    assert steps_in(s3, url) == [1]
    second.run(lambda me: begin(me, url, storage_options=options))
    with pytest.raises(shmd.CheckpointError, match="another job has begun saving"):
        first.run(save, 4)


def test_a_save_of_a_new_number_waits_for_two_requests(s3, url, client, monkeypatch):
    url += "/a::b c"
    first, second = (shmd.Checkpoints(url, storage_options=s3.options, client=client) for _ in "12")
    first.save(9, filled(9))
    asked, ask = [], buckets.Bucket._ask
    with monkeypatch.context() as counting:
        counting.setattr(buckets.Bucket, "_ask", lambda *all_: asked.append(1) or ask(*all_))
        for step, persist in ((1, True), (2, False), (3, True)):
            first.save(step, filled(step), persist=persist)
    assert len(asked) == 4
    second.save(4, filled(0))
    first.save(4, filled(4))
    second.wait()
    first.wait()
    forget(client)
    assert (steps_in(s3, url), loaded(second)) == ([1, 3, 4, 9], 4)
    s3.fs.rm(s3.fs.find(url))
    second.save(5, filled(5))
    first.save(6, filled(6))
    second.wait()
    first.wait()
    assert steps_in(s3, url) == [5, 6]


def test_an_upload_in_parts_that_is_given_up_at_its_end_leaves_nothing(s3, url, monkeypatch):
    monkeypatch.setattr(buckets, "_PART_BYTES", 5 * MIB)
    bucket, content = mounts.connect(url, s3.options), os.urandom(25 * MIB)
    upload = f"{url}/file", len(content), lambda: [content[:7], content[7:]]
    with pytest.raises(FileNotFoundError, match="given up"):
        bucket.upload(*upload, iter([True, False]).__next__)
    assert (s3.objects(url), s3.uploads()) == ([], [])
    bucket.upload(*upload, lambda: True)
    assert s3.fs.cat_file(f"{url}/file") == content


def test_a_clean_exit_writes_the_last_step_and_says_nothing(daemon, s3, url):
    program = f"""
import torch, shmd
checkpoints = shmd.Checkpoints({url!r}, storage_options={s3.options!r}, keep_last=1)
for step in (1, 2):
    checkpoints.save(step, {{"x": torch.ones(1)}}, persist=step == 1)
"""
    command = [sys.executable, "-"]
    done = subprocess.run(
        command, input=program, env=daemon.env, capture_output=True, text=True, timeout=120
    )
    assert (done.stderr, steps_in(s3, url)) == ("", [2])


def test_a_deletion_that_overtakes_a_commit_leaves_no_step(s3, url, monkeypatch):
    mounts.connect(url, s3.options)
    folder, save, write = disk.Folder(url), disk.Save("1" * 24, 1, 1), mounts.write
    folder.stage(save)
    write(folder.place_for(save, disk.file_of(0)), stamps.ending(save.id))
    write(f"{folder.staging(save)}/{disk.file_of(0)}.done", b"")
    write(f"{folder.staging(save)}/{disk.METADATA}", stamps.stamped(b"", save.id, 1))

    def overtaken(*arguments):
        folder.delete([save], disk.Deletion("0", save.id, "1"))
        write(*arguments)

    monkeypatch.setattr(mounts, "write", overtaken)
    folder.commit(save)
    assert steps_in(s3, url) == []


def test_what_is_missing_is_said_at_once(s3, url, client):
    fsspec.register_implementation("absent", "absent.FileSystem", True, "Install absent")
    for target, options, kind, words in (
        ("s3://absent/run", s3.options, shmd.CheckpointError, "no such bucket"),
        (url, s3.options | {"secret": "wrong-secret"}, shmd.CheckpointError, "PermissionError"),
        (url, s3.options | {"key": lambda: 0}, shmd.InvalidRequest, "storage_options"),
        ("absent://bucket/run", {}, shmd.InvalidRequest, r"shmd\[s3\].*Install absent"),
        ("nothing://bucket/run", {}, shmd.InvalidRequest, "not known"),
        (
            "s3://me:wrong-secret@bucket/run",
            s3.options,
            shmd.InvalidRequest,
            "no query or password",
        ),
        ("run", s3.options, shmd.InvalidRequest, "are for a URL"),
    ):
        with pytest.raises(kind, match=words) as caught:
            shmd.Checkpoints(target, storage_options=options, client=client)
        assert "-secret" not in str(caught.value)
    assert s3.fs.ls("") == ["bucket"]


def test_an_object_that_is_replaced_while_it_is_read_is_not_mixed(s3, url):
    mounts.connect(url, s3.options)
    mounts.write(path := f"{url}/file", bytes(9 * MIB))
    view = mounts.view(path)
    assert view[:1] == b"\0"
    mounts.write(path, b"1" * 9 * MIB)
    with pytest.raises(shmd.NotFound, match="replaced"):
        view[-1:]


def test_lightning(daemon, s3, url, rank, tmp_path):
    need_library("lightning")
    options = s3.options

    def fit(me, steps, stopped):
        import lightning
        from lightning.pytorch.callbacks import ModelCheckpoint
        from lightning.pytorch.demos.boring_classes import BoringModel

        from shmd.integrations.lightning import CheckpointIO

        class Dying(BoringModel):
            def on_train_batch_start(self, *_):
                me.first = getattr(me, "first", self.global_step)
                if stopped and self.global_step == steps - 2:
                    plugin.wait()
                    os.kill(*training.writers_of(os.getpid()), signal.SIGSTOP)
                if stopped and self.global_step == steps - 1:
                    training.kill(*training.writers_of(os.getpid()))
                    os.kill(os.getpid(), signal.SIGKILL)

        fsspec.config.conf["s3"] = options
        saving = ModelCheckpoint(url, "{step}", every_n_train_steps=1, save_last=True)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        plugin = CheckpointIO()
        trainer = lightning.Trainer(max_steps=steps, callbacks=[saving], plugins=[plugin], **quiet)
        trainer.fit(model := Dying(), ckpt_path=None if stopped else "last")
        stock = BoringModel.load_from_checkpoint(saving.best_model_path)
        return me.first, stock.layer.weight.equal(model.layer.weight)

    import lightning.pytorch.demos.boring_classes  # noqa: F401

    (first := rank()).start(fit, 4, True)
    wait_for(lambda: not is_running(first.pid) or first.has_result(), timeout=120)
    assert "step=3.ckpt" not in s3.objects(url)
    assert rank().run(fit, 5, False) == (3, True)
    left = set(s3.objects(url)) - {"step=2.ckpt", "step=3.ckpt"}  # which are the dead job's
    assert (left, s3.uploads()) == ({"last.ckpt", "step=5.ckpt"}, [])
