import os
import sys

import pytest

from tests.harness.programs import ROOT, run


@pytest.mark.integration
def test_a_short_campaign_against_checkpoints():
    command = [sys.executable, "-m", "tests.chaos.resume", "--kills=15", "--seed=1"]
    output = run(command, os.environ, cwd=ROOT)
    assert output.startswith("15 kills")
    assert "ranks and writers" in output
