from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.harness.programs import EXAMPLES, run, torchrun

pytestmark = pytest.mark.integration


def test_a_job_that_loses_a_rank_ends_with_the_weights_of_one_that_does_not(node, tmp_path):
    command = torchrun(EXAMPLES / "resume_training.py")
    restarting = [*command[:-1], "--max-restarts=1", command[-1], "--kill-at=7"]
    jobs = [
        [*job, f"--folder={tmp_path / name}"]
        for name, job in (("undisturbed", command), ("killed", restarting))
    ]
    # torchrun and the surviving rank both report the death, and `save` may report a slow disk.
    logged = [["sh", "-c", 'exec "$@" 2>>"$0"', tmp_path / "stderr", *job] for job in jobs]
    with ThreadPoolExecutor() as pool:
        undisturbed, killed = pool.map(lambda job: run(job, node.env), logged)
    assert undisturbed.startswith("weights ")
    assert killed == f"resumed after step 6\n{undisturbed}"
    assert "exitcode: -9" in (tmp_path / "stderr").read_text()
    assert sorted(path.name for path in tmp_path.glob("killed/step-*")) == ["step-10", "step-20"]
    assert node.daemon.run("rm", "--prefix", "/resume", "/shmd.checkpoints").returncode == 0
    node.daemon.wait_until_empty()
    # In older releases of torch, gloo's own threads give every rank a context on GPU 0.
    second = [1] if torch.__version__ >= "2.16" else [1, 0]
    node.check_contexts(*[[0]] * 3, *[second] * 3)
