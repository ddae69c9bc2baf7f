"""transformers' Trainer, with one import changed. Kill it, run it again, and it goes on.

python examples/resume_transformers.py --kill-at 5
python examples/resume_transformers.py

With or without the kill, it prints the same digest of the final weights.
"""

import argparse
import hashlib
import os
import signal

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from shmd.integrations.transformers import Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="checkpoints")
parser.add_argument("--kill-at", type=int, help="SIGKILL this process after so many steps")
options = parser.parse_args()


class Kill(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == options.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


transformers.set_seed(0)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=100)
model = transformers.GPT2LMHeadModel(config)
data = [{"input_ids": row, "labels": row} for row in torch.randint(100, (48, 16))]
args = transformers.TrainingArguments(
    options.folder, max_steps=10, save_steps=2, save_total_limit=2, use_cpu=True, disable_tqdm=True
)
trainer = Trainer(model, args, train_dataset=data, callbacks=[Kill])
trainer.remove_callback(transformers.PrinterCallback)

if last := get_last_checkpoint(options.folder):
    print("resumed from", os.path.basename(last))
trainer.train(resume_from_checkpoint=last)

weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
print("weights", hashlib.sha256(weights.numpy()).hexdigest())
