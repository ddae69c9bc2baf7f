"""A log that nobody reads, and one that nobody looks after."""

import contextlib
import os
import pty
import re
import select
import signal
import socket
import subprocess
import termios
import urllib.request

import numpy as np
import pytest

import shmd
from shmd.daemon.logs import MAX_FILE_BYTES
from tests.harness.daemon import SHMD
from tests.harness.waiting import wait_for


def ends_of(kind):
    if kind == "socket":
        return [end.detach() for end in socket.socketpair()]
    return pty.openpty() if kind == "terminal" else os.pipe()


def read_until(reader, pattern):
    text = ""
    while not (found := re.search(pattern, text)):
        assert select.select([reader], [], [], 30)[0], text[-2000:]
        text += os.read(reader, 1 << 20).decode()
    return found


@pytest.mark.parametrize("kind", ["pipe", "socket", "terminal"])
def test_a_stalled_log_costs_lines_and_stops_neither_process(kind, tmp_path):
    def flood():
        for number in range(700):
            client.acquire_array("x" * 500 + str(number), 1)

    with contextlib.ExitStack() as stack:
        reader, writer = ends_of(kind)
        stack.callback(os.close, reader)
        stack.callback(os.close, writer)
        command = [*SHMD, "serve", "--socket-dir", str(tmp_path), "--metrics", "127.0.0.1:0"]
        # gRPC's C code has a log of its own, which a user's shell may have turned up.
        env = {**os.environ, "GRPC_VERBOSITY": "debug", "GRPC_TRACE": "http"}
        keeper = stack.enter_context(subprocess.Popen(command, stderr=writer, env=env))
        stack.callback(keeper.kill)
        server, port = read_until(reader, r"pid (\d+)\) serving.* on \S+:(\d+)\s").groups()
        client = shmd.Client(str(tmp_path))
        kept = client.acquire_array("kept", 1)
        flood()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=20) as reply:
            counted = re.search(rb"\nshmd_log_lines_dropped_total (\d+)", reply.read())[1]
        said = read_until(reader, r"dropped ([\d,]+) log lines")[1]
        assert 0 < int(counted) <= int(said.replace(",", ""))
        # Whoever else has this end, such as a shell, must not find it changed.
        assert os.get_blocking(writer)

        if kind == "terminal":
            termios.tcflow(writer, termios.TCOOFF)  # as Ctrl-S does
        flood()
        # The keeper logs this death, and the next server its start.
        os.kill(int(server), signal.SIGKILL)
        assert client.attach_array("kept").shape == kept.shape
        keeper.terminate()
        assert keeper.wait(20) == 0


def test_the_log_of_a_daemon_that_a_client_started_is_bounded(no_daemon, rank, tmp_path):
    user = rank(no_daemon, env=no_daemon.env)
    user.hold("first", 1)
    (log,) = tmp_path.rglob("*.log")
    old = log.with_name(f"{log.name}.old")
    for name in ("second", "third"):
        os.truncate(log, MAX_FILE_BYTES)
        user.hold(name, 1, keep=60)
        assert f'{name}" (' in log.read_text() and log.stat().st_size < 4096
    # The keeper still has the first file, and so at first has the server that it starts.
    os.kill(user.run(lambda me: me.client._link.status().pid), signal.SIGKILL)
    wait_for(lambda: " serving " in log.read_text())
    assert "starting another" in log.read_text()
    assert sorted(log.parent.iterdir()) == [log, old]
    user.run(lambda me: [me.client.remove(name) for name in ("second", "third")])


def test_every_way_to_make_a_name_is_logged_and_counted_once(daemon):
    client = daemon.client()
    ways = {
        "small": lambda name: client.acquire_array(name, 1),
        "filled": lambda name: client.acquire_array(name, 1, init=lambda _: None, keep=60),
        "load": lambda name: client.load(name, lambda: np.ones(4)),
        "plain load": lambda name: client.load(name, dict),
        "records": lambda name: client.records(name, lambda: range(4)),
        "cache": lambda name: client.cache(name, "1MiB"),
        "barrier": lambda name: client.barrier(name, 2),
        **{way: getattr(client, way) for way in ("channel", "queue", "lock", "event", "counter")},
    }
    held = []
    for count, (way, make) in enumerate(ways.items(), 1):
        name = f"/{way} %s %(x)d {{0}} [red]"
        held += [make(name), make(name)]
        lines = [line for line in daemon.log().splitlines() if f'"{name}"' in line]
        assert len(lines) == 1, way
        assert re.search(rf" INFO .* created by pid {os.getpid()}$", lines[0])
        assert daemon.metric("shmd_acquires_total", result="created") == count, way
