import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.programs import EXAMPLES, run
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.integration


def test_workers_of_other_jobs_follow_the_trainer(node):
    def launch(role, job):
        command = [sys.executable, EXAMPLES / "weight_updates.py", role]
        return run(command, {**node.env, "SLURM_JOB_ID": job}).splitlines()

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(launch, "infer", job) for job in "12"]
        wait_for(lambda: node.daemon.status().waiters == 2, timeout=120)
        assert launch("train", "3") == ["version 200: 1 + 2 + 3 + 4 = 10.000"]
    for lines in (worker.result() for worker in workers):
        versions = [int(line.split()[1].rstrip(":")) for line in lines]
        assert versions == sorted(set(versions))
        assert lines[-1] == "version 200: 1 + 2 + 3 + 4 = 10.000"
    node.daemon.wait_until_empty()
    node.check_contexts([0], [0], [0])
