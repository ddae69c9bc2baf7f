import sys

import pytest

from tests.harness.programs import EXAMPLES, run

pytestmark = pytest.mark.integration


def test_results_return_both_ways_after_their_producers_have_exited(node):
    output = run([sys.executable, EXAMPLES / "scatter_gather.py"], node.env)
    assert output == "queue:  [10.0, 20.0, 30.0]\ngather: [10.0, 20.0, 30.0]\n"
    node.daemon.wait_until_empty()
    assert node.daemon.metric("shmd_client_crashes_total") == 0
    node.check_contexts([0], [0], [1])
