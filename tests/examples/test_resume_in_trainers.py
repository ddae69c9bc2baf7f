import signal
import subprocess
import sys

import pytest

from tests.harness.programs import EXAMPLES

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("framework", "last"),
    [("transformers", "checkpoint-4"), ("accelerate", "step-4"), ("lightning", "step 4")],
)
def test_a_killed_job_ends_with_the_weights_of_one_that_is_not(
    start_daemon, tmp_path, framework, last
):
    def run(*flags, status=0):
        command = [sys.executable, EXAMPLES / f"resume_{framework}.py", *flags]
        job = subprocess.run(
            command, env=env, cwd=tmp_path, timeout=250, capture_output=True, text=True
        )
        assert job.returncode == status, job.stderr
        assert "straight to disk" not in job.stderr and "Traceback" not in job.stderr
        return job.stdout

    env = {**start_daemon().env, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    undisturbed = run("--folder=undisturbed")
    assert undisturbed.startswith("weights ")
    run("--kill-at=5", status=-signal.SIGKILL)
    assert run() == f"resumed from {last}\n{undisturbed}"
