"""What a test needs from the machine. Without it the test skips, except in CI, where it fails."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest


def need(condition, what):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_program(name):
    need(shutil.which(name), name)
    return shutil.which(name)


def need_library(*names, environment=".venv"):
    """Libraries that only one environment installs. CI skips them in the others."""
    for name in names:
        found = importlib.util.find_spec(name)
        if not found and Path(sys.prefix).name != environment:
            pytest.skip(f"needs {name}, which is in {environment}")
        need(found, name)


def torchscript():
    """`torch.jit`, if it can still make a script. No machine can help that, so CI skips too."""
    import torch

    if not hasattr(torch.jit, "script"):
        pytest.skip(f"torch {torch.__version__} has no TorchScript")
    return torch.jit


def need_root():
    need(os.geteuid() == 0, "root")
