import os
import shutil
import signal
import sys
import time
import zipfile

import pytest
import torch

import shmd
from tests.harness import training
from tests.harness.programs import run
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def _imported():
    """Before any rank is forked."""
    import lightning  # noqa: F401


def make(folder, plugin=True, hook=None, steps=6, **options):
    import lightning

    from shmd.integrations.lightning import CheckpointIO

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.trained = torch.nn.Linear(3, 1), []

        def training_step(self, batch, index):
            if hook:
                hook(self.global_step)
            self.trained.append(self.global_step)
            self.log("score", float(self.global_step * 3 % 5))
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=steps,
        plugins=[CheckpointIO()] * plugin,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, **options)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return trainer, Model()


def fit(me, folder, options):
    trainer, model = make(folder, every_n_train_steps=1, **options)
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(1, 3)), ckpt_path="last")
    return model.trained, model.layer.weight.tolist()


def contents(folder):
    return {
        path.name: (path.is_symlink(), torch.load(path, mmap=True)["global_step"])
        for path in folder.iterdir()
    }


@pytest.mark.parametrize(
    "options",
    [
        {"save_last": True},
        {"save_last": True, "monitor": "score", "save_top_k": 2},
        {"filename": "best", "monitor": "score", "save_top_k": 2, "mode": "max"},
        {"save_last": "link", "save_top_k": -1},
    ],
    ids=str,
)
def test_the_folder_ends_as_it_does_without_the_plugin(rank, tmp_path, options):
    job = rank()
    for steps in (6, 9):
        theirs = job.run(fit, tmp_path / "theirs", {**options, "steps": steps, "plugin": False})
        assert job.run(fit, tmp_path / "ours", {**options, "steps": steps}) == theirs
        assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")
    assert all(zipfile.ZipFile(path).testzip() is None for path in (tmp_path / "ours").iterdir())


@pytest.mark.parametrize("deleted", [False, True])
def test_last_is_found_though_it_had_not_reached_the_disk(rank, tmp_path, folder, deleted):
    def die(step):
        if step == 2:
            wait_for(lambda: not list(folder.glob("*.partial")))
            os.kill(*training.writers_of(os.getpid()), signal.SIGSTOP)
        if step == 3:
            training.kill(*training.writers_of(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)

    _, expected = rank().run(fit, tmp_path / "undisturbed", {"plugin": False})
    doomed = rank().start(fit, folder, {"save_last": True, "hook": die})
    doomed.process.join(60)
    assert torch.load(folder / "last.ckpt")["global_step"] == 2
    # The old file has not been deleted ahead of its successor.
    assert [path.name for path in folder.glob("epoch*")] == ["epoch=1-step=2.ckpt"]
    if deleted:
        shutil.rmtree(folder)
    trained = list(range(0 if deleted else 3, 6))
    assert rank().run(fit, folder, {"save_last": True}) == (trained, expected)


def plug_in(me):
    from shmd.integrations.lightning import CheckpointIO

    me.plugin = CheckpointIO()


def save(me, path, value, wait=True):
    me.plugin.save_checkpoint({"value": value}, path)
    if wait:
        me.plugin.wait()


@pytest.fixture
def unwritten(rank, folder, stop_writer):
    """A file that has "first" in it, and whose dead job has left "second" in memory."""
    job, path = rank(), folder / "last.ckpt"
    job.run(plug_in)
    job.run(save, path, "first")
    writer = stop_writer(job.pid)
    job.run(save, path, "second", False)
    job.kill()
    training.kill(writer)
    return path


@pytest.mark.parametrize("plugin", [True, False])
def test_a_dead_jobs_write_does_not_replace_a_later_file(
    daemon, start_daemon, rank, unwritten, plugin
):
    if plugin:
        elsewhere = rank(start_daemon())
        elsewhere.run(plug_in)
        elsewhere.run(save, unwritten, "later")
    else:
        torch.save({"value": "later"}, unwritten)
    job = rank(daemon)
    job.run(plug_in)
    assert job.run(lambda me: me.plugin.load_checkpoint(unwritten)) == {"value": "later"}
    assert (torch.load(unwritten), os.listdir(unwritten.parent)) == (
        {"value": "later"},
        ["last.ckpt"],
    )


def test_a_job_that_cannot_see_the_folder_does_not_cancel_its_write(rank, folder, unwritten):
    hidden = folder.rename(folder.with_name("hidden"))
    rank().run(plug_in)
    hidden.rename(folder)
    rank().run(plug_in)
    assert torch.load(unwritten) == {"value": "second"}


def test_what_is_at_the_path_does_not_stop_this_or_later_saves(rank, tmp_path):
    job, path = rank(), tmp_path / "from a clock that is ahead.ckpt"
    job.run(plug_in)
    for bad in (tmp_path, tmp_path / ("x" * 300)):
        with pytest.raises(shmd.CheckpointError, match=f"cannot write {bad}"):
            job.run(save, bad, 0, False)
    path.touch()
    os.utime(path, (0, time.time() + 3600))
    job.run(save, path, 1)
    assert torch.load(path) == {"value": 1}


def test_loading_is_from_memory_unless_the_file_is_another(daemon, rank, folder):
    def job(me):
        from shmd.integrations.lightning import CheckpointIO

        trainer, model = make(folder, steps=1, save_top_k=0)
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(1, 3)))
        trainer.save_checkpoint(folder / "by hand.ckpt")
        type(model).load_from_checkpoint(folder / "by hand.ckpt")

        plugin, path, base = CheckpointIO(), folder / "x.ckpt", torch.arange(6.0)
        plugin.save_checkpoint({"a": base, "b": base[2:], "c": base.to(torch.uint16)[:0]}, path)
        plugin.wait()
        assert torch.load(path)["b"].tolist() == [2, 3, 4, 5]
        with open(path, "r+b") as file:
            file.write(bytes(100))  # so that it cannot be loaded from disk
        loaded = plugin.load_checkpoint(path)
        loaded["a"].zero_()
        assert (loaded["b"].tolist(), loaded["c"].dtype) == ([0] * 4, torch.uint16)
        assert plugin.load_checkpoint(path)["a"].tolist() == base.tolist()
        torch.save("another", path)
        assert plugin.load_checkpoint(path) == "another"
        plugin.remove_checkpoint(path)
        with pytest.raises(FileNotFoundError):
            plugin.load_checkpoint(path)

    rank().run(job)


def test_lightning_writes_what_the_pool_has_no_room_for(start_daemon, rank, folder):
    job = rank(start_daemon("--capacity=1MiB"))
    job.run(plug_in)
    for value in ("small", "large" * (1 << 20)):
        job.run(save, folder / "last.ckpt", value, False)
    assert job.run(lambda me: me.plugin.load_checkpoint(folder / "last.ckpt")) == {"value": value}
    assert os.listdir(folder) == ["last.ckpt"]


DDP = """
import importlib, logging, os, sys, warnings
import torch
from shmd.integrations.lightning import CheckpointIO

lightning = importlib.import_module(sys.argv[2])
warnings.simplefilter("ignore")
for name in (sys.argv[2], "lightning.fabric", "lightning_fabric", "lightning"):
    logging.getLogger(name).setLevel(logging.ERROR)
logging.getLogger("shmd").addFilter(lambda record: "the disk is slower" not in record.msg)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(3, 1)

    def on_train_start(self):
        self.print("from", self.all_gather(self.global_step).tolist(), flush=True)

    def training_step(self, batch, index):
        return self.layer(batch * (self.global_rank + 1)).square().mean()

    def on_train_epoch_start(self):
        if self.global_step % 3:
            self.on_fit_end()

    def on_fit_end(self):
        callback = self.trainer.checkpoint_callback
        for path in (callback.last_model_path, callback.best_model_path):
            assert torch.load(path, mmap=True)["global_step"] == self.global_step

    def on_save_checkpoint(self, checkpoint):
        checkpoint["slow to write"] = torch.ones(4 << 20)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

def fit(folder, steps):
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=sys.argv[1], max_steps=steps, logger=False,
        enable_progress_bar=False, enable_model_summary=False, plugins=[CheckpointIO()],
        callbacks=[lightning.callbacks.ModelCheckpoint(folder, save_last=True)],
    )
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(1, 3)), ckpt_path="last")
    return trainer.is_global_zero, model.layer.weight.tolist()

fit("resumed", 3)
first, weights = fit("resumed", 5)
same = fit("whole", 5)[1] == weights != Model().layer.weight.tolist()
if first:
    print(same, sorted(name.split("-")[-1] for name in os.listdir("resumed")))
"""


@pytest.mark.parametrize(
    ("strategy", "package"),
    [
        ("ddp", "lightning.pytorch"),
        ("ddp_fork", "lightning.pytorch"),
        ("ddp_fork", "pytorch_lightning"),
    ],
)
def test_under_ddp(daemon, tmp_path, strategy, package):
    (tmp_path / "train.py").write_text(DDP)
    env = {**daemon.env, "TMPDIR": str(tmp_path)}
    output = run([sys.executable, "train.py", strategy, package], env, cwd=tmp_path)
    assert output.splitlines() == [
        "from [0, 0]",
        "from [3, 3]",
        "from [0, 0]",
        "True ['last.ckpt', 'step=5.ckpt']",
    ]


@pytest.mark.parametrize("caller", ["callback", "subclass"])
def test_a_file_is_there_once_anothers_save_checkpoint_has_returned(rank, folder, caller):
    def job(me):
        from lightning.pytorch.callbacks import Callback, ModelCheckpoint

        class Uploading(Callback):
            def on_train_epoch_end(self, trainer, model):
                trainer.save_checkpoint(folder / "staged.ckpt")
                steps.append(torch.load(folder / "staged.ckpt")["global_step"])

        class Subclass(ModelCheckpoint):
            def _save_checkpoint(self, trainer, path):
                super()._save_checkpoint(trainer, path)
                steps.append(torch.load(path)["global_step"])

        steps, (trainer, model) = [], make(folder, steps=2, save_top_k=0)
        trainer.callbacks.append(Uploading() if caller == "callback" else Subclass(folder))
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(1, 3)))
        return steps

    assert rank().run(job) == [1, 2]


def test_memory_is_read_as_lightning_2_5_reads_a_file(rank, folder):
    def job(me):
        from lightning.pytorch.plugins import TorchCheckpointIO

        TorchCheckpointIO.load_checkpoint = lambda self, path, map_location=None: None
        plug_in(me)
        save(me, folder / "x.ckpt", folder)
        return me.plugin.load_checkpoint(folder / "x.ckpt")

    assert rank().run(job) == {"value": folder}
