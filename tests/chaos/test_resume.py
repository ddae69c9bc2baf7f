import os
import sys

from tests.harness.programs import ROOT, run


def test_a_short_campaign_against_checkpoints():
    command = [sys.executable, "-m", "tests.chaos.resume", "--kills=15", "--seed=1"]
    output = run(command, os.environ, cwd=ROOT)
    assert output.startswith("15 kills")
    assert "ranks and writers" in output
