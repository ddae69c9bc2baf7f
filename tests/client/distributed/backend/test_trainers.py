"""transformers' Trainer and Lightning's, set up as the guide says, under torchrun."""

import json
import subprocess

import pytest

from tests.harness import programs

pytestmark = pytest.mark.integration

# Each program defines `train(backend)`, which returns the model and what it evaluated to.
FRAME = """
import json, sys, torch, torch.distributed as dist
{program}
def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()

results = {{"untrained": flat(make())}}
for backend in ("shmd", "gloo"):
    # The profiler shows which backend did the work.
    with torch.autograd.profiler.profile(enabled=backend == "shmd") as profile:
        model, score = train(backend)
    events = profile.function_events if profile else []
    paths = {{event.name.partition(":")[0] for event in events}}
    results[backend] = [flat(model), score, dist.get_backend(), sorted(paths & {{"shmd", "gloo"}})]
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
with open(f"{{rank}}.json", "w") as file:
    json.dump(results, file)
"""

TRANSFORMERS = """
import transformers

def make():
    torch.manual_seed(0)
    sizes = dict(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))

def train(backend):
    dist.init_process_group(backend)
    model, tokens = make(), torch.randint(16, (20, 8))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    arguments = transformers.TrainingArguments(
        backend, use_cpu=True, max_steps=3, per_device_train_batch_size=2, learning_rate=0.01,
        save_steps=2, report_to=[], disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:7])
    trainer.train()
    return model, trainer.evaluate()["eval_loss"]
"""

LIGHTNING = """
import lightning
from lightning.pytorch.strategies import DDPStrategy

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 2)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

def make():
    torch.manual_seed(0)
    return Model()

def train(backend):
    model, data = make(), torch.utils.data.DataLoader(torch.randn(20, 8), batch_size=2)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=DDPStrategy(process_group_backend=backend),
        max_epochs=2, default_root_dir=backend, logger=False, enable_progress_bar=False,
    )
    trainer.fit(model, data, data)
    return model, trainer.callback_metrics["loss"].item()
"""


@pytest.mark.parametrize("program", [TRANSFORMERS, LIGHTNING], ids=["transformers", "lightning"])
def test_a_trainer_gives_the_weights_and_the_score_that_gloo_gives(nodes, tmp_path, program):
    (script := tmp_path / "job.py").write_text(FRAME.format(program=program))
    env = {**nodes["a"].env, "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(programs.torchrun(script), env=env, cwd=tmp_path) as launcher:
        try:
            assert launcher.wait(250) == 0
        finally:
            launcher.terminate()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    weights, score, backend, paths = first["shmd"]
    assert (backend, paths) == ("shmd", ["shmd"])
    assert [weights, score] == second["shmd"][:2] == first["gloo"][:2]
    assert weights != first["untrained"]
