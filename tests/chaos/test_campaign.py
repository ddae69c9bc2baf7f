import os
import subprocess
import sys

import pytest

from tests.chaos import census
from tests.harness.programs import ROOT

# Each goes into the server alone, and hits names that even the shortest campaign makes.
PLANT = """
import re, sys
if "shmd.daemon.server" in sys.orig_argv[-1]:
    from shmd.daemon.registry.lifetimes import Lifetimes
    from shmd.daemon.registry.registry import Registry
"""
LEAK = """
    condemn = Lifetimes.condemn
    Lifetimes.condemn = lambda self, segments, *args: condemn(
        self, [s for s in segments if not s.name.endswith("/pair")], *args
    )
"""
EARLY_FREE = """
    add = Registry.add_lease
    Registry.add_lease = lambda self, s, key: re.search("/t[0-9]+-", s.name) or add(self, s, key)
"""


def campaign(*flags, **variables):
    command = [sys.executable, "-m", "tests.chaos", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, **pipes) as process:
        try:
            return process.communicate(timeout=280)[0], process.returncode
        finally:
            process.terminate()


@pytest.mark.integration
def test_a_short_campaign():
    output, status = campaign("--kills=200", "--rounds=2", "--seed=1")
    assert status == 0, output
    assert "kill server" in output
    assert "kill keeper" in output
    assert "pause daemon past a timeout" in output


def test_the_census_finds_a_stray_process_and_its_mapping(daemon, monkeypatch):
    monkeypatch.setenv(census.VARIABLE, str(os.getpid()))
    program = "import shmd; held = shmd.Client().acquire('x', 1); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], env=daemon.env, **pipes) as stray:
        stray.stdout.readline()
        strays, references = census.strays(expected=set()), census.references()
        stray.kill()
    assert stray.pid in strays
    assert references[stray.pid] == "a mapping"
    assert stray.pid not in census.strays(expected=set())


@pytest.mark.integration
@pytest.mark.parametrize(
    ("fault", "complaint"),
    [(LEAK, "AssertionError: leaked"), (EARLY_FREE, "tensors failed")],
    ids=["a leak", "an early free"],
)
def test_it_catches_a_planted_fault(tmp_path, fault, complaint):
    (tmp_path / "sitecustomize.py").write_text(PLANT + fault)
    output, status = campaign("--kills=3", "--rounds=1", PYTHONPATH=str(tmp_path))
    assert status == 1, output
    assert complaint in output
