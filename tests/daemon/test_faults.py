"""What goes wrong inside the daemon, or around it, stays out of its clients' way."""

import contextlib
import os
import signal
import socket
import sys
import threading
import urllib.parse

import pytest

import shmd
from shmd.daemon.persistence import handover
from shmd_protos.system import memfd
from tests.chaos.census import descriptors
from tests.harness.waiting import wait_for

ONCE = """
import errno, os
if "SHMD_LAUNCH" in os.environ:
    from shmd.daemon.persistence import handover
    from shmd.daemon.registry.registry import Registry
    original = {target}

    def fail_once(*arguments):
        if os.path.exists({flag!r}):
            os.unlink({flag!r})
            raise {error}
        return original(*arguments)

    {target} = fail_once
"""


@pytest.mark.parametrize(
    ("target", "error"),
    [
        # Between dropping a claim and binding its segment.
        ("Registry.bind", "KeyError"),
        ("handover.send", "OSError(errno.ETOOMANYREFS, 'too many references')"),
    ],
)
def test_a_transaction_that_fails_halfway_is_not_kept(start_daemon, tmp_path, target, error):
    flag = tmp_path / "armed"
    patch = ONCE.format(target=target, error=error, flag=str(flag))
    (tmp_path / "sitecustomize.py").write_text(patch)
    daemon = start_daemon(env={"PYTHONPATH": str(tmp_path)})
    client = daemon.client()
    try:
        client.acquire("x", 1, init=lambda t: (t.fill_(7), flag.touch()), keep="forever")
        assert not flag.exists()
        daemon.replace_server()
        assert client.attach("x", timeout=0).item() == 7
    finally:
        (daemon.root / "log").write_text(daemon.log().replace("Traceback", "Expected"))


def test_no_socket_is_ever_closed_to_other_users(start_daemon, tmp_path):
    """A client that polls through a restart would take that for a refusal."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os; os.umask(0o077); os.chmod = lambda *_: None"
    )
    daemon = start_daemon(env={"PYTHONPATH": str(tmp_path)})
    paths = ("", "shmd.sock", "descriptors.sock", "daemon.lock")
    modes = [os.stat(f"{daemon.address}/{path}").st_mode & 0o777 for path in paths]
    assert modes == [0o755, 0o666, 0o666, 0o600]


def test_the_signal_settings_of_whoever_started_it_do_not_matter(start_daemon):
    launcher = (
        "import os, signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); "
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP]); "
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    daemon = start_daemon(prefix=[sys.executable, "-c", launcher])
    daemon.replace_server()
    assert "the server ended (Killed)" in daemon.log()
    daemon.replace_server("reload")


def test_a_first_server_that_dies_as_it_says_it_is_serving_is_replaced(start_daemon, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import logging, os\n"
        "def info(self, text, *arguments, original=logging.Logger.info):\n"
        "    original(self, text, *arguments)\n"
        "    if ' serving ' in text and not os.path.exists(__file__ + '.died'):\n"
        "        os.mkdir(__file__ + '.died')\n"
        "        os.kill(os.getpid(), 9)\n"
        "logging.Logger.info = info\n"
    )
    daemon = start_daemon(env={"PYTHONPATH": str(tmp_path)})
    wait_for(lambda: daemon.log().count(" serving ") == 2 or daemon.process.poll() is not None)
    assert "the server ended (Killed)" in daemon.log()
    assert daemon.client().acquire("x", 1).item() == 0


def test_idle_connections_to_the_metrics_port_do_not_pile_up(daemon):
    def threads():
        return len(os.listdir(f"/proc/{daemon.server_pid}/task"))

    url, before = urllib.parse.urlsplit(daemon.metrics_url), threads()
    with contextlib.ExitStack() as stack:
        for number in range(100):
            stack.enter_context(socket.create_connection((url.hostname, url.port), timeout=20))
            if not number % 4:
                assert "shmd_build_info" in daemon.scrape()
        wait_for(lambda: threads() < before + 50, timeout=5)


def test_the_keeper_frees_large_segments_beside_its_work(monkeypatch):
    sizes = {b"small": 4096, b"large": 1 << 30}
    files = {key: memfd.create("test") for key in sizes}
    for key, file in files.items():
        os.ftruncate(file, sizes[key])
    closers, close = {}, os.close

    def note_closer(descriptor):
        closers[descriptor] = threading.current_thread()
        close(descriptor)

    monkeypatch.setattr(os, "close", note_closer)
    holdings = handover.Holdings({key: (b"record", [file]) for key, file in files.items()})
    server, keeper = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with server, keeper:
        handover.send(server, [(key, b"", ()) for key in files])
        holdings.receive(keeper)
    assert closers[files[b"small"]] is threading.current_thread()
    assert wait_for(lambda: closers.get(files[b"large"])) is not threading.current_thread()


def test_a_reload_with_a_slip_in_the_metrics_host_changes_nothing(start_daemon):
    daemon = start_daemon(config="")
    daemon.config.write_text('metrics = "127.0.0..1:9847"')
    daemon.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "reload" in daemon.log())
    assert "reload refused, nothing changed" in daemon.log()


def test_waits_that_fail_leave_no_connection_open(daemon):
    def sockets():
        daemon.client().close()
        daemon.status()  # older grpcio keeps its latest call's connection
        return descriptors(daemon.server_pid)["socket"]

    before = sockets()
    for timeout in [0, 0.01] * 4:
        with pytest.raises(shmd.ShmdError):
            daemon.client().attach("absent", timeout=timeout)
    sockets()
    wait_for(lambda: descriptors(daemon.server_pid)["socket"] <= before)
