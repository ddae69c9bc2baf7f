import socket
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.harness.programs import EXAMPLES, run


def test_every_process_on_two_nodes_gets_the_exact_total(start_daemon):
    daemons = [start_daemon(), start_daemon()]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = f"127.0.0.1:{probe.getsockname()[1]}"

    def node(number, workers):
        flags = [f"--node={number}", "--nodes=2", f"--workers={workers}", f"--master={master}"]
        return run([sys.executable, EXAMPLES / "parameter_server.py", *flags], daemons[number].env)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(node, (0, 1), (2, 1))) == ["[15, 15, 15]\n", "[15, 15]\n"]
    for daemon in daemons:
        daemon.wait_until_empty()
        assert daemon.metric("shmd_client_crashes_total") == 0
