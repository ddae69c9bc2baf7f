import os
import subprocess
import sys

import cloudpickle
import pytest

from benchmarks.suites import gpu as suite
from tests.harness.environment import borrowing_environment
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


@pytest.mark.cuda
@pytest.mark.stand_in
def test_it_finds_the_backend_in_a_python_where_shmd_is_not_installed(gpus, tmp_path):
    borrowing_environment(tmp_path)
    chosen = ["-k", "test_work_on_the_cpu_leaves_the_driver_alone", "--numprocesses=0"]
    command = [tmp_path / "bin/python", "scripts/test-gpu", *chosen]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert (result.returncode, result.stdout.count(" PASSED")) == (0, 1), result.stdout


@pytest.mark.cuda
@pytest.mark.stand_in
def test_the_gpu_benchmarks_run_to_their_end(gpus, monkeypatch):
    """At a small size, and for their code alone: the stand-in's speed means nothing."""
    for name, value in {"LARGE": 8 << 20, "MEDIUM": 1 << 20, "SIDE": 16, "ROUNDS": 2}.items():
        monkeypatch.setattr(suite, name, value)
    cloudpickle.register_pickle_by_value(suite)
    rows = {row.work: row for measure in suite.MEASURES for row in measure(gpus)}
    assert rows["Copy a pinned load of 16 x 16 MiB to a GPU"].target == ">= 95%"
    assert rows["Pinning a copy-on-write mapping"].result == "copies its pages"
    assert len(rows) == 11
