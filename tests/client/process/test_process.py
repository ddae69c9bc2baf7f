"""The steps at fork and at exit: each once, in order, however the process began."""

import os
import sys

import pytest

from tests.harness.programs import run

STEPS = """
import multiprocessing, os, sys
from shmd_client import process

def note(step):
    os.write(1, f"{step.name} ".encode())
    if step.name == "RESET_LINKS":
        raise RuntimeError("the later steps must run all the same")

for step in reversed([*process.AfterFork, *process.AtExit]):
    process.register(step, lambda step=step: note(step))

if __name__ == "__main__":
    sys.unraisablehook = lambda unraisable: None
    if sys.argv[1] != "os.fork":
        child = multiprocessing.get_context(sys.argv[1]).Process(target=int)
        child.start()
        child.join()
    elif os.fork() == 0:
        sys.exit()
    else:
        os.wait()
    assert "torch" not in sys.modules
    os.write(1, b"parent ")
"""
AFTER_FORK = [
    "RESUME_COLLECTION",
    "STOP_WATCHING",
    "RESET_LINKS",
    "FORGET_GPU_WORK",
    "DISTRUST_HANDLES",
    "DROP_LOADERS",
    "DROP_KEPT_VERSIONS",
    "FORGET_SAVES",
]
AT_EXIT = [
    "STOP_LOADERS",
    "FINISH_SAVES",
    "DROP_KEPT_VERSIONS",
    "FINISH_GPU_WORK",
    "WAIT_FOR_FOLDERS",
    "FINISH_CHECKPOINTS",
    "SAY_GOODBYE",
]


@pytest.mark.parametrize("start", ["os.fork", "fork", "spawn"])
def test_a_child_and_its_parent_take_each_step_once_and_in_order(tmp_path, start):
    (program := tmp_path / "steps.py").write_text(STEPS)
    child = AT_EXIT if start == "spawn" else AFTER_FORK + AT_EXIT
    assert run([sys.executable, program, start], os.environ).split() == [*child, "parent", *AT_EXIT]
