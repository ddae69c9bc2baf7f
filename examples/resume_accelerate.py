"""accelerate's Accelerator, with one import changed. Kill it, run it again, and it goes on.

python examples/resume_accelerate.py --kill-at 5
python examples/resume_accelerate.py

With or without the kill, it prints the same digest of the final weights.
"""

import argparse
import hashlib
import os
import signal
from pathlib import Path

import torch

from shmd.integrations.accelerate import Accelerator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", type=Path, default="checkpoints")
parser.add_argument("--kill-at", type=int, help="SIGKILL this process after so many steps")
options = parser.parse_args()

torch.manual_seed(0)
accelerator = Accelerator(cpu=True)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

done = max((int(path.name[5:]) for path in options.folder.glob("step-*")), default=0)
if done:
    accelerator.load_state(options.folder / f"step-{done}")
    print(f"resumed from step-{done}")

for step in range(done + 1, 11):
    optimizer.zero_grad()
    accelerator.backward(model(torch.randn(8, 16)).square().mean())
    optimizer.step()
    if step == options.kill_at:
        os.kill(os.getpid(), signal.SIGKILL)
    if step % 2 == 0:
        accelerator.save_state(options.folder / f"step-{step}")
accelerator.end_training()

weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
print("weights", hashlib.sha256(weights.numpy()).hexdigest())
