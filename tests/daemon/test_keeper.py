import re
import signal

from tests.harness.waiting import wait_for

# The server tells the keeper that it serves, or does not, and dies.
FAULT = """
import os, socket
if "SHMD_LAUNCH" in os.environ:
    from shmd.daemon import handover
    from shmd.daemon.launch import Launch
    channel = socket.socket(fileno=Launch.inherited().channel)
    channel.recv(1 << 16)
    if {serves}:
        handover.send_alive(channel)
    os._exit(3)
"""


def pauses_of_a_loop(start_daemon, folder, serves):
    daemon = start_daemon(env={"PYTHONPATH": str(folder)})
    daemon.status()
    (folder / "sitecustomize.py").write_text(FAULT.format(serves=serves))
    daemon.signal_server(signal.SIGKILL)
    wait_for(lambda: daemon.log().count("keeps failing") >= 2, timeout=60)
    return [float(pause) for pause in re.findall(r"next try in (\S+) s", daemon.log())]


def test_a_loop_of_servers_that_serve_is_reported_but_not_slowed(start_daemon, tmp_path):
    assert set(pauses_of_a_loop(start_daemon, tmp_path, serves=True)) == {0}


def test_the_keeper_backs_off_from_servers_that_never_serve(start_daemon, tmp_path):
    assert max(pauses_of_a_loop(start_daemon, tmp_path, serves=False)) > 0
