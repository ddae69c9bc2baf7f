import os
import signal

import pytest

import shmd
from tests.harness.waiting import is_running, wait_for


def test_a_second_daemon_refuses_to_start_and_harms_nothing(daemon, rank):
    rank().hold("x", 1, init=lambda t: t.fill_(1))
    second = daemon.run("serve", "--socket-dir", daemon.address, "--metrics", "off")
    assert second.returncode == 1
    assert "another daemon is serving" in second.stderr
    assert rank().run(lambda me: (me.client.attach("x").item(), len(me.client.list()))) == (1, 1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_is_clean_and_holders_keep_their_memory(daemon, rank, number):
    one, two = rank().hold("x", 1), rank().hold("x", 1)
    daemon.process.send_signal(number)
    assert daemon.process.wait(20) == 0
    assert not is_running(daemon.server_pid)
    assert os.listdir(daemon.address) == ["daemon.lock"]
    one.run(lambda me: me.tensor.add_(2).item())
    assert two.run(lambda me: me.tensor.item()) == 2


def test_stale_sockets_are_no_obstacle_and_holders_are_told_what_was_forgotten(daemon, rank):
    holder = rank().hold("x", 1, init=lambda t: t.fill_(1))
    daemon.kill_everything()
    assert "descriptors.sock" in os.listdir(daemon.address)
    daemon.start()

    def look(me):
        warned = pytest.warns(RuntimeWarning, match="still holds /default/x")
        with warned, pytest.raises(shmd.DaemonUnavailable, match="still held"):
            me.client.attach("x", timeout=0)
        return me.tensor.item()

    assert holder.run(look) == 1


def test_the_server_does_not_outlive_its_keeper(daemon):
    daemon.process.kill()
    wait_for(lambda: not is_running(daemon.server_pid))


def test_a_folder_whose_path_is_too_long_for_a_socket(start_daemon, tmp_path):
    folder = tmp_path / ("a b%20" * 30)
    start_daemon("--socket-dir", str(folder))
    assert shmd.Client(folder).acquire("x", 1).item() == 0
