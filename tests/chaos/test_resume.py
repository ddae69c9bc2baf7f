import os
import subprocess
import sys

import pytest

from tests.chaos.resume import UNSHARE
from tests.harness.needs import need
from tests.harness.programs import ROOT, run


@pytest.mark.integration
def test_a_short_campaign_against_checkpoints():
    need(not subprocess.run([*UNSHARE, "true"], timeout=20).returncode, "a mount namespace")
    command = [sys.executable, "-m", "tests.chaos.resume", "--kills=15", "--seed=1"]
    output = run(command, os.environ, cwd=ROOT)
    assert output.startswith("15 kills")
    assert all(fault in output for fault in ("writer", "the folder", "the disk", "the pool"))
