"""The stock Trainer is the judge."""

import concurrent.futures
import os
import posix
import resource
import shutil
import signal
import types
import zipfile

import pytest
import torch

import shmd
from shmd_client.checkpoints import folders
from shmd_client.process import children
from tests.harness import trainers, training
from tests.harness.group import World
from tests.harness.needs import need_library
from tests.harness.trainers import contents
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def _imported():
    """Before any rank is forked."""
    from transformers import GPT2LMHeadModel, Trainer  # noqa: F401


def make_model():
    import transformers

    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 32}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)  # it has dropout and tied weights


def make(folder, ours=True, before_step=None, wrap=lambda model: model, **options):
    import transformers

    kind = transformers.Trainer
    if ours:
        from shmd.integrations.transformers import Trainer as kind

    class Hook(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            trainer.trained.append(state.global_step)
            if before_step:
                before_step(state.global_step)

    rows = torch.randint(32, (12, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    defaults = {"max_steps": 8, "save_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True}
    args = transformers.TrainingArguments(folder, **defaults | options, disable_tqdm=True)
    trainer = kind(
        wrap(make_model()),
        args,
        train_dataset=data,
        eval_dataset=data[:2],
        # The best is neither the first nor the last.
        compute_metrics=lambda _: {"score": -abs(trainer.state.global_step - 4.1)},
        callbacks=[Hook],
    )
    trainer.trained = []
    return trainer


def train(me, folder, options, resume=None):
    trainer = make(folder, **options)
    trainer.train(resume)
    best = trainer.state.best_model_checkpoint
    weights = [parameter.tolist() for parameter in trainer.model.parameters()]
    return trainer.trained, weights, best and os.path.relpath(best, folder)


def with_adapters(model):
    import peft

    lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora)
    model.add_adapter("second", lora)
    return model


def as_plain_module(model):
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model.transformer

        def forward(self, input_ids, labels):
            return {"loss": self.inner(input_ids)[0].sin().mean()}

    return Plain()


BEST = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
SETTINGS = {
    "steps": {},
    "limit": {"save_steps": 1, "max_steps": 11, "save_total_limit": 2},
    "epoch": {"save_strategy": "epoch", "save_only_model": True},
    "best": {**BEST, "save_strategy": "best", "save_total_limit": 2},
    "load best": {**BEST, "load_best_model_at_end": True, "save_total_limit": 2},
    "only best": {**BEST, "load_best_model_at_end": True, "save_total_limit": 1},
    "peft": {**BEST, "load_best_model_at_end": True, "wrap": with_adapters},
    "module": {"wrap": as_plain_module},
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_folders_are_the_stock_trainers(rank, tmp_path, setting):
    if setting == "peft":
        need_library("peft")
    job, options = rank(), SETTINGS[setting]
    for resume, more in ((None, {}), (True, {"max_steps": 14})):
        theirs = job.run(train, tmp_path / "theirs", options | more | {"ours": False}, resume)
        assert job.run(train, tmp_path / "ours", options | more, resume) == theirs
        assert contents(tmp_path / "ours") == contents(tmp_path / "theirs") != {}
    assert not any(zipfile.ZipFile(path).testzip() for path in tmp_path.glob("ours/*/*.pt"))


def dying(folder, leader=True):
    """A hook, after which step 4 is only in memory. Its save has not waited for the disk."""

    def before_step(step):
        if step == 3 and leader:
            trainers.stop_writer(folder)
        if step == 5:
            trainers.die()

    return before_step


@pytest.mark.parametrize("lost", ["writer", "daemon"])
def test_a_killed_job_resumes_exactly(start_daemon, rank, tmp_path, folder, lost):
    def look(me):
        from transformers.trainer_utils import get_last_checkpoint

        import shmd.integrations.transformers  # noqa: F401

        return get_last_checkpoint(folder)

    daemon, limit = start_daemon(), {"save_total_limit": 1}
    _, expected, _ = rank(daemon).run(train, tmp_path / "theirs", limit | {"ours": False})
    trainers.expect_death(rank(daemon).start(train, folder, limit | {"before_step": dying(folder)}))
    assert [path.name for path in folder.glob("checkpoint*")] == ["checkpoint-2"]
    if lost == "daemon":
        daemon.kill_everything()
        daemon = start_daemon()
    done, job = 4 if lost == "writer" else 2, rank(daemon)
    last = folder / f"checkpoint-{done}"
    assert job.run(look) == str(last)
    copy = shutil.copytree(last, tmp_path / "copy")
    assert rank(daemon).run(train, tmp_path / "stock", {"ours": False}, str(copy))[1] == expected
    if lost == "writer":
        trainers.spoil(last / "model.safetensors", last / "optimizer.pt", last / "rng_state.pth")
    assert job.run(train, folder, limit, str(last)) == (list(range(done, 8)), expected, None)
    assert os.listdir(folder) == ["checkpoint-8"]
    assert len(daemon.client().list("/shmd.checkpoints/")) <= 10  # two saves, and no dead job's


@pytest.mark.parametrize(("program_looks", "late"), [(False, 0), (True, 1)])
def test_each_rank_resumes_the_same_step_with_its_own_generator(
    daemon, start_daemon, tmp_path, folder, program_looks, late
):
    """The node whose memory has the last step finishes it only after the other has looked."""

    def settings(me, ours=True, doomed=False):
        def before_step(step):
            if not step:
                torch.manual_seed(me.rank)
            if doomed:
                dying(folder, not me.rank)(step)

        trainers.join(me)
        return {**BEST, "save_total_limit": 2, "ours": ours, "before_step": before_step}

    def resume(me):
        from transformers.trainer_utils import get_last_checkpoint

        if me.rank == late:
            wait_for((tmp_path / "looked").exists)
        trainer = make(folder, **settings(me))
        last = get_last_checkpoint(folder) if program_looks else True
        (tmp_path / "looked").touch()
        trainer.train(resume_from_checkpoint=last)
        return trainer.trained, [parameter.tolist() for parameter in trainer.model.parameters()]

    nodes = [daemon, start_daemon()]
    with World(nodes, "gloo", timeout=120) as world:
        expected = world.run(lambda me: train(me, tmp_path / "theirs", settings(me, False)))[0][1]
        world.start(lambda me: train(me, folder, settings(me, doomed=True)))
        trainers.expect_death(*world.ranks)
    assert [path.name for path in folder.glob("checkpoint*")] == ["checkpoint-2"]
    with World(nodes[::-1] if late else nodes, "gloo", timeout=20) as world:
        assert world.run(resume) == [([4, 5, 6, 7], expected)] * 2
    assert contents(folder) == contents(tmp_path / "theirs")


def test_whoever_reads_a_folder_finds_it_whole(rank, folder, tmp_path):
    def job(me):
        import transformers

        from shmd.integrations.transformers import Trainer

        def note(who, path):
            seen[who].append(sorted(os.listdir(path)))

        class Subclass(Trainer):
            def _save_checkpoint(self, model, trial):
                super()._save_checkpoint(model, trial)
                path = folder / f"checkpoint-{self.state.global_step}"
                transformers.GPT2LMHeadModel.from_pretrained(path, local_files_only=True)
                note("subclass", path)

        class Telling(transformers.TrainerCallback):
            def on_save(self, args, state, control, **_):
                path = f"{folder}/checkpoint-{state.global_step}"
                seen["callback"].append(
                    posix.access(path, os.R_OK)
                )  # as another process would look

        def upload_folder(folder_path, path_in_repo=None, **_):
            if path_in_repo:
                note("hub", folder_path)
                assert (folder / "model.safetensors").read_bytes()
            (done := concurrent.futures.Future()).set_result(None)
            return done

        seen = {"subclass": [], "callback": [], "hub": []}
        transformers.trainer.hf_api = lambda: types.SimpleNamespace(upload_folder=upload_folder)
        for who in seen:
            trainer = make(folder, max_steps=4, hub_strategy="all_checkpoints")
            if who == "subclass":
                trainer.__class__ = Subclass
            if who == "callback":
                trainer.add_callback(Telling)
            trainer.args.push_to_hub, trainer.hub_model_id = who == "hub", "mock/mock"
            trainer.push_in_progress = None
            trainer.train()
            shutil.rmtree(folder)
        return seen

    rank().run(train, tmp_path / "theirs", {"ours": False, "max_steps": 2})
    whole = sorted(os.listdir(tmp_path / "theirs/checkpoint-2"))
    expected = {"subclass": [whole] * 2, "callback": [True] * 2, "hub": [whole] * 2}
    assert rank(env={"HF_HUB_OFFLINE": "1"}).run(job) == expected


def test_the_limit_counts_folders_that_are_still_in_memory(rank, tmp_path, folder):
    def before_step(step):
        if step == 2:
            trainers.stop_writer(folder)
        if step == 4:
            assert posix.access(folder / "checkpoint-1", os.R_OK)
            assert not posix.access(folder / "checkpoint-3", os.R_OK)
            os.kill(*training.writers_of(os.getpid()), signal.SIGKILL)  # another takes over

    job, options = rank(), {**SETTINGS["load best"], "save_steps": 1, "save_total_limit": 2}
    theirs = job.run(train, tmp_path / "theirs", options | {"ours": False})
    assert job.run(train, folder, options | {"before_step": before_step}) == theirs
    assert contents(folder) == contents(tmp_path / "theirs")


def test_the_first_save_finds_its_pages_ready(daemon, rank, tmp_path, folder):
    def widened(model):
        model.extra = torch.nn.Parameter(torch.zeros(3 << 20))
        model.lm_head.register_forward_hook(lambda _, __, output: output + model.extra.sum())
        return model

    def job(me):
        def note(step):
            folders.shared().wait()
            large.append({s.id for s in shmd.Client().list() if s.nbytes > 8 << 20})

        large = []
        make(folder, wrap=widened, max_steps=3, before_step=note).train()
        return large

    before, ready, saved = rank().run(job)
    assert (before, len(ready), saved) == (set(), 2, ready)
    rank().run(train, tmp_path / "theirs", {"ours": False, "wrap": widened, "max_steps": 3})
    for name in ("checkpoint-2/model.safetensors", "checkpoint-3/model.safetensors"):
        assert (folder / name).read_bytes() == (tmp_path / "theirs" / name).read_bytes()


def test_a_write_that_fails_is_raised_and_costs_no_older_folder(rank, folder):
    def before_step(step):
        if step == 3:
            training.kill(trainers.stop_writer(folder))
            start = children.start

            def start_limited(*args, **options):
                writer = start(*args, **options)
                resource.prlimit(writer.pid, resource.RLIMIT_FSIZE, (1 << 15, 1 << 15))
                return writer

            children.start = start_limited

    def job(me):
        trainer = make(folder, max_steps=4, save_total_limit=1, before_step=before_step)
        trainer.train()

    with pytest.raises(shmd.CheckpointError, match=r"optimizer\.pt: File too large"):
        rank().run(job)
    assert [path.name for path in folder.glob("checkpoint*")] == ["checkpoint-2"]


@pytest.mark.parametrize("why", ["99.0.0", "pool", "no daemon"])
def test_the_stock_code_takes_over_and_that_is_said_once(start_daemon, rank, tmp_path, folder, why):
    def job(me):
        from shmd.integrations import transformers as ours

        if why == "99.0.0":
            ours.transformers.__version__ = why
        if why == "no daemon":
            os.environ["SHMD_ADDRESS"] = str(tmp_path / "nobody")
        with trainers.warnings_of_shmd() as said:
            return train(me, folder, {"save_total_limit": 2}), said

    daemon = start_daemon("--capacity=40KiB")
    theirs = rank(daemon).run(train, tmp_path / "theirs", {"ours": False, "save_total_limit": 2})
    ours, (said,) = rank(daemon).run(job)
    assert (ours, contents(folder)) == (theirs, contents(tmp_path / "theirs"))
    assert why in said


def test_trls_trainer_is_combined_with_it(rank, tmp_path, folder):
    def job(me, folder, ours, before_step=None, resume=None):
        import datasets
        import tokenizers
        import transformers
        import trl

        from shmd.integrations.transformers import Trainer

        class Ours(trl.SFTTrainer, Trainer):
            pass

        class Hook(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if before_step:
                    before_step(state.global_step)

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
        rows = torch.randint(32, (12, 8), generator=torch.Generator().manual_seed(0))
        options = {"max_steps": 8, "save_steps": 2, "per_device_train_batch_size": 2}
        trainer = (Ours if ours else trl.SFTTrainer)(
            make_model(),
            trl.SFTConfig(folder, **options, use_cpu=True, bf16=False, loss_type="nll"),
            train_dataset=datasets.Dataset.from_dict({"input_ids": rows.tolist()}),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=words, eos_token="end"
            ),
            callbacks=[Hook],
        )
        trainer.train(resume)

    need_library("trl")
    import trl.trainer.sft_trainer  # noqa: F401

    offline = {"CI": "1"}  # or it reports its use
    rank(env=offline).run(job, str(tmp_path / "theirs"), False)
    trainers.expect_death(rank(env=offline).start(job, str(folder), True, dying(folder)))
    assert [path.name for path in folder.glob("checkpoint*")] == ["checkpoint-2"]
    rank(env=offline).run(job, str(folder), True, None, True)
    assert contents(folder) == contents(tmp_path / "theirs")
