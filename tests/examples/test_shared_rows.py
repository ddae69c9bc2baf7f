import functools
import sys

import pytest

from tests.harness.programs import EXAMPLES, run, torchrun
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.integration

ROWS = str([[3.0] * 5, [-2.0] * 5])


def test_against_a_daemon(daemon):
    assert run(torchrun(EXAMPLES / "shared_rows.py"), daemon.env).strip() == ROWS
    daemon.wait_until_empty()
    assert daemon.metric("shmd_client_crashes_total") == 0


@pytest.mark.cuda
@pytest.mark.core_path
def test_from_and_back_to_gpus(gpus):
    assert run(torchrun(EXAMPLES / "shared_rows.py"), gpus.program_env).strip() == ROWS
    gpus.daemon.wait_until_empty()
    freed = functools.partial(gpus.daemon.metric, "shmd_freed_bytes_total", pool=gpus.pool().name)
    wait_for(freed, "a GPU was used")


def test_the_demo_runs_it_with_no_daemon_and_shows_a_killed_ranks_memory_come_back(node, no_daemon):
    env = {name: value for name, value in node.env.items() if name != "SHMD_ADDRESS"}
    output = run([sys.executable, EXAMPLES / "demo.py"], env | no_daemon.variables)
    assert ROWS in output
    assert "holds 256 MiB" in output
    assert "the daemon has freed it" in output
    assert no_daemon.log().count(" serving ") == 1
    node.check_contexts([0], [1])
