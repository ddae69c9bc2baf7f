import os
import subprocess
import sys

import pytest

from tests.harness.programs import ROOT


@pytest.mark.parametrize(
    ("command", "complaint"),
    [(["scripts/test-gpu"], "needs a real GPU"), (["-m", "benchmarks", "gpu"], "gpu cannot run")],
)
def test_with_no_gpu_it_fails_rather_than_skips(command, complaint):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, *command], cwd=ROOT, env=env, capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert complaint in result.stderr
