import re
import sys

import pytest

from tests.harness.programs import EXAMPLES, run

pytestmark = pytest.mark.integration


def test_two_jobs_learn_from_images_that_are_decoded_about_once(daemon):
    output = run([sys.executable, EXAMPLES / "cached_sweep.py"], daemon.env)
    losses = dict(re.findall(r"learning rate (\S+): loss (\d\.\d+)", output))
    assert float(losses["1.0"]) < 0.2 < float(losses["0.01"])
    # The jobs may both be decoding an image at once, but only rarely.
    assert 192 <= int(re.search(r"192 images, read 1152 times, decoded (\d+)", output)[1]) < 240
    daemon.wait_until_empty()
    assert daemon.metric("shmd_client_crashes_total") == 0
