import os
import re
import signal

import pytest

from shmd.daemon.config import Source
from shmd.daemon.errors import CannotStart
from shmd.daemon.keeper.supervisor import check_config
from tests.harness.waiting import is_running, wait_for

# The server tells the keeper that it serves, or does not, and dies.
FAULT = """
import os, socket
if "SHMD_LAUNCH" in os.environ:
    from shmd.daemon.persistence import handover
    from shmd.daemon.persistence.launch import Launch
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


# The server that checks a configuration says that it has begun, and goes on once it may.
SLOW_CHECK = """
import os, pathlib, time
if "SHMD_LAUNCH" in os.environ:
    from shmd.daemon.persistence.launch import Launch
    folder = pathlib.Path(__file__).parent
    if Launch.inherited().channel is None:
        (folder / f"check-{os.getpid()}").touch()
        while not (folder / "go").exists():
            time.sleep(0.01)
"""


@pytest.fixture
def reloading(start_daemon, tmp_path):
    """A daemon in the middle of a reload, and the pid of the server that checks it."""
    (tmp_path / "sitecustomize.py").write_text(SLOW_CHECK)
    daemon = start_daemon(env={"PYTHONPATH": str(tmp_path)}, config="")
    daemon.config.write_text('pools.cpu.capacity = "1GiB"')
    daemon.process.send_signal(signal.SIGHUP)
    (flag,) = wait_for(lambda: list(tmp_path.glob("check-*")))
    yield daemon, int(flag.name.removeprefix("check-"))
    (tmp_path / "go").touch()


def test_the_keeper_does_its_work_while_a_check_runs(reloading, tmp_path):
    daemon, checker = reloading
    client = daemon.client()
    client.acquire("x", 1, init=lambda t: t.fill_(3), keep="forever")
    wait_for(lambda: daemon.open_segments() == 2, "the keeper has its copy")
    daemon.replace_server()
    assert is_running(checker)
    (tmp_path / "go").touch()
    wait_for(lambda: client.pools()[0].capacity == 1 << 30, "the reload is finished")
    assert client.attach("x", timeout=0).item() == 3


def test_a_reload_that_is_asked_for_during_a_check_follows_it(reloading, tmp_path):
    daemon, checker = reloading
    daemon.config.write_text('pools.cpu.capacity = "2GiB"')
    daemon.process.send_signal(signal.SIGHUP)
    os.kill(checker, signal.SIGKILL)
    (tmp_path / "go").touch()
    wait_for(lambda: daemon.client().pools()[0].capacity == 2 << 30)
    assert "reload refused, nothing changed: the check ended (Killed)" in daemon.log()


def test_a_stop_does_not_wait_for_a_check_or_leave_it_behind(reloading):
    daemon, checker = reloading
    assert daemon.stop() == 0
    assert not is_running(checker)
    assert "reload refused" not in daemon.log()


def test_a_check_that_hangs_is_refused(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_CHECK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("shmd.daemon.keeper.supervisor._LOAD_SECONDS", 0.1)
    with pytest.raises(CannotStart, match="did not finish in"):
        check_config(Source(socket_dir=str(tmp_path)))


def test_a_stop_does_not_wait_for_a_server_to_take_the_records(start_daemon, tmp_path):
    daemon = start_daemon(env={"PYTHONPATH": str(tmp_path)})
    client = daemon.client()
    for number in range(400):  # more than the channel's buffer holds
        client.acquire(f"{number:01024}", 1, keep="forever")
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time; os.write(2, b'stuck'); time.sleep(60)"
    )
    daemon.signal_server(signal.SIGKILL)
    wait_for(lambda: "stuck" in daemon.log())
    daemon.process.terminate()
    assert daemon.process.wait(10) == 0
