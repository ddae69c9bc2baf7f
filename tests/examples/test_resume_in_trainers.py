import signal
import subprocess
import sys

import pytest

from tests.harness.programs import EXAMPLES, run

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("framework", "last"),
    [("transformers", "checkpoint-4"), ("accelerate", "step-4"), ("lightning", "step 4")],
)
def test_a_killed_job_ends_with_the_weights_of_one_that_is_not(
    start_daemon, tmp_path, framework, last
):
    env = {**start_daemon().env, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, EXAMPLES / f"resume_{framework}.py"]
    undisturbed = run([*command, "--folder=undisturbed"], env, cwd=tmp_path)
    assert undisturbed.startswith("weights ")
    killed = subprocess.run([*command, "--kill-at=5"], env=env, cwd=tmp_path, timeout=250)
    assert killed.returncode == -signal.SIGKILL
    assert run(command, env, cwd=tmp_path) == f"resumed from {last}\n{undisturbed}"
