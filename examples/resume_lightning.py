"""Lightning, with one plug-in added. Kill it, run it again, and it goes on.

python examples/resume_lightning.py --kill-at 5
python examples/resume_lightning.py

With or without the kill, it prints the same digest of the final weights.
"""

import argparse
import hashlib
import logging
import os
import signal
import warnings

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from shmd.integrations.lightning import CheckpointIO

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="checkpoints")
parser.add_argument("--kill-at", type=int, help="SIGKILL this process after so many steps")
options = parser.parse_args()
warnings.simplefilter("ignore")
for name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 1)

    def on_train_start(self):
        if self.global_step:
            print("resumed from step", self.global_step)

    def training_step(self, batch, index):
        if self.global_step == options.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.manual_seed(0)
model, loader = Model(), torch.utils.data.DataLoader(torch.randn(16, 16), batch_size=8)
trainer = lightning.Trainer(
    plugins=[CheckpointIO()],
    callbacks=[ModelCheckpoint(options.folder, save_last=True)],
    max_epochs=5,
    accelerator="cpu",
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model, loader, ckpt_path="last")

weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
print("weights", hashlib.sha256(weights.numpy()).hexdigest())
