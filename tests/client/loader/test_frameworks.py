"""Frameworks build loaders of their own. With no /dev/shm, their batches are in the pool."""

import sys
import textwrap

import pytest

from tests.harness.needs import need_program, need_root
from tests.harness.programs import run

pytestmark = pytest.mark.integration

WITHOUT_DEV_SHM = (
    'mount -t tmpfs none /dev && mknod /dev/null c 1 3 && mknod /dev/urandom c 1 9 && exec "$@"'
)

PRELUDE = """
import logging, os, warnings
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
import shmd, torch
from torch.utils.data import DataLoader

assert not os.path.exists("/dev/shm")
WIDTH = 1 << 18
# Two rows make a batch that is large enough for a segment.
ROWS = torch.arange(8.0)[:, None].expand(-1, WIDTH)

def rows_of(batch):
    assert shmd.private_bytes(batch) == 0
    return batch[:, 0].int().tolist()

def epoch(batches):
    return [row for batch in batches for row in rows_of(batch)]
"""


def as_main(program):
    """From Python 3.14 on, workers start from a fork server, and so import the main module."""
    return 'if __name__ == "__main__":' + textwrap.indent(program, "    ")


@pytest.fixture
def output_of(daemon, tmp_path):
    need_root()

    def output_of(program):
        (script := tmp_path / "program.py").write_text(PRELUDE + program)
        unshare = [need_program("unshare"), "--mount", "sh", "-c", WITHOUT_DEV_SHM, "sh"]
        env = {**daemon.env, "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        output = run([*unshare, sys.executable, script], env, cwd=tmp_path)
        daemon.wait_until_empty()
        assert daemon.metric("shmd_client_crashes_total") == 0
        return output.splitlines()

    return output_of


ACCELERATE = """
from accelerate import Accelerator, DataLoaderConfiguration

accelerator, context = Accelerator(cpu=True), shmd.loader_context()
ours = accelerator.prepare(shmd.DataLoader(ROWS, 2, num_workers=2, persistent_workers=True))
torchs = accelerator.prepare(DataLoader(ROWS, 2, num_workers=2, multiprocessing_context=context))
print(epoch(ours), epoch(ours) == epoch(torchs))
print(epoch(accelerator.skip_first_batches(torchs, 3)))

stateful = DataLoaderConfiguration(use_stateful_dataloader=True)
accelerator = Accelerator(cpu=True, dataloader_config=stateful)
before, after = (accelerator.prepare(shmd.DataLoader(ROWS, 2, num_workers=1)) for _ in range(2))
first = rows_of(next(iter(before)))
after.load_state_dict(before.state_dict())
print(first, epoch(after))
"""


def test_accelerate(output_of):
    assert output_of(as_main(ACCELERATE)) == [
        "[0, 1, 2, 3, 4, 5, 6, 7] True",
        "[6, 7]",
        "[0, 1] [2, 3, 4, 5, 6, 7]",
    ]


TRANSFORMERS = """
import json
from transformers import PrinterCallback, Trainer, TrainingArguments

class Model(torch.nn.Linear):
    seen = []

    def forward(self, x, labels):
        self.seen += rows_of(x)
        return {"loss": super().forward(x).mean()}

def trainer():
    samples = [{"x": row, "labels": 0} for row in ROWS]
    made = Trainer(Model(WIDTH, 1), args, train_dataset=samples, eval_dataset=samples)
    made.remove_callback(PrinterCallback)
    return made

args = TrainingArguments(
    "run", use_cpu=True, disable_tqdm=True, num_train_epochs=1, save_steps=2,
    per_device_train_batch_size=2, per_device_eval_batch_size=4, prediction_loss_only=True,
    dataloader_num_workers=2, dataloader_multiprocessing_context=shmd.loader_context(),
)
trainer().train()
trainer().train(resume_from_checkpoint="run/checkpoint-2")
trainer().evaluate()
print(sorted(Model.seen[:8]), Model.seen[8:12] == Model.seen[4:8], Model.seen[12:])

# What its callbacks log, and what a checkpoint keeps.
logged = json.loads(args.to_json_string())
print(logged["dataloader_multiprocessing_context"], "loader_context" in str(args))
saved = torch.load("run/checkpoint-2/training_args.bin", weights_only=False)
print(saved.dataloader_multiprocessing_context)
"""


def test_transformers_trainer(output_of):
    assert output_of(as_main(TRANSFORMERS)) == [
        "[0, 1, 2, 3, 4, 5, 6, 7] True [0, 1, 2, 3, 4, 5, 6, 7]",
        "{'start_method': None} True",
        "shmd.loader_context(None)",
    ]


LIGHTNING = """
import lightning
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(WIDTH, 1), []

    def training_step(self, batch):
        self.seen += rows_of(batch)
        return self.layer(batch).mean()

    validation_step = training_step

    def val_dataloader(self):
        return DataLoader(ROWS, 4, num_workers=1, multiprocessing_context=shmd.loader_context())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

# Under DDP it builds each loader anew, with a sampler of its own.
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
trainer = lightning.Trainer(
    accelerator="cpu", strategy=DDPStrategy(cluster_environment=LightningEnvironment()),
    max_epochs=2, num_sanity_val_steps=0, logger=False, enable_checkpointing=False,
    enable_progress_bar=False, enable_model_summary=False,
)
trainer.fit(model := Model(), shmd.DataLoader(ROWS, 2, num_workers=2, persistent_workers=True))
print(sorted(model.seen) == sorted(4 * list(range(8))))
print([type(each.sampler).__name__ for each in (trainer.train_dataloader, trainer.val_dataloaders)])

fabric = lightning.Fabric(accelerator="cpu", plugins=[LightningEnvironment()])
print(epoch(fabric.setup_dataloaders(shmd.DataLoader(ROWS, 2, num_workers=1))))
"""


def test_lightning(output_of):
    assert output_of(as_main(LIGHTNING)) == [
        "True",
        "['DistributedSampler', 'DistributedSampler']",
        "[0, 1, 2, 3, 4, 5, 6, 7]",
    ]


TORCHDATA = """
import itertools, pickle, threading
from torchdata.stateful_dataloader import StatefulDataLoader

class Stream(torch.utils.data.IterableDataset):
    position = 0

    def __iter__(self):
        share = ROWS[torch.utils.data.get_worker_info().id :: 2]
        while self.position < len(share):
            self.position += 1
            yield share[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]

def loader(dataset, method=None, batch_size=2, num_workers=2, **options):
    torch.manual_seed(0)
    options |= {"num_workers": num_workers, "multiprocessing_context": shmd.loader_context(method)}
    return StatefulDataLoader(dataset, batch_size, **options)

def resumes(dataset, method=None, **options):
    whole, before = epoch(loader(dataset, **options)), loader(dataset, **options)
    first = epoch(itertools.islice(before, 1))
    state = pickle.dumps(before.state_dict())
    del before
    after = loader(dataset, method, **options)
    after.load_state_dict(pickle.loads(state))
    return first + epoch(after) == whole and sorted(epoch(after)) == sorted(whole) == [*range(8)]

def outcomes(dataset):  # which only a forked worker can be given
    batches = iter(loader(dataset, "fork", batch_size=None, snapshot_every_n_steps=None))
    for _ in dataset:
        try:
            yield next(batches)
        except Exception as error:
            yield type(error).__name__

class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)

class Unsendable(Stream):
    def state_dict(self):
        return {"position": Unloadable()}

if __name__ == "__main__":
    print(resumes(ROWS, shuffle=True), resumes(Stream(), persistent_workers=True))
    print(resumes(Stream(), "forkserver", persistent_workers=True))
    print(*outcomes([0, threading.Lock(), Unloadable(), 3]))
    try:
        iter(loader(Unsendable()))
    except ValueError as error:
        print("not a number" in str(error))
"""


def test_torchdatas_loader_resumes_mid_epoch_and_raises_errors_in_their_place(output_of):
    assert output_of(TORCHDATA) == ["True True", "True", "0 TypeError ValueError 3", "True"]
