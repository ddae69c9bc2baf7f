import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.programs import EXAMPLES, run

pytestmark = pytest.mark.integration


def test_every_process_on_two_nodes_gets_the_exact_total(node):
    daemons = [node.daemon, node.start_daemon()]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = f"127.0.0.1:{probe.getsockname()[1]}"

    def launch(number, workers):
        flags = [f"--node={number}", "--nodes=2", f"--workers={workers}", f"--master={master}"]
        env = {**node.env, "SHMD_ADDRESS": daemons[number].address}
        return run([sys.executable, EXAMPLES / "parameter_server.py", *flags], env)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(launch, (0, 1), (2, 1))) == ["[15, 15, 15]\n", "[15, 15]\n"]
    for daemon in daemons:
        daemon.wait_until_empty()
        assert daemon.metric("shmd_client_crashes_total") == 0
    node.check_contexts([0], [1], [1])  # the workers', and none for the servers
