"""shmd in a process that gevent has patched."""

import importlib.util
import os
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.harness import programs
from tests.harness.needs import need
from tests.harness.waiting import wait_for

FOLDER = Path(__file__).with_name("gevent_programs")
ORDERS = ["patched first", "patched last"]


@pytest.fixture(autouse=True)
def _gevent():
    need(importlib.util.find_spec("gevent"), "gevent")


def run(scenario, order, env):
    command = [sys.executable, FOLDER / "scenarios.py", scenario, order]
    assert programs.run(command, env, timeout=120) == "done\n"


def environment_of(client, **more):
    return {
        **os.environ,
        "SHMD_ADDRESS": client.address,
        "SHMD_NAMESPACE": client.namespace,
        **more,
    }


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "scenario",
    [
        "names",
        "many_calls_at_once",
        "one_build_for_all",
        "a_builder_that_is_killed",
        "a_build_that_asks_for_itself",
        "channel",
        "lock",
        "a_dead_owner",
        "event",
        "barrier",
        "queue",
        "a_fork_during_a_wait",
        "a_call_in_the_hub",
        "a_real_thread",
        "spawn",
    ],
)
def test_other_greenlets_run_during_a_wait(client, scenario, order):
    run(scenario, order, environment_of(client))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("scenario", ["gets_that_need_the_daemon", "a_stopped_daemon"])
def test_other_greenlets_run_while_the_daemon_is_stopped(daemon, scenario, order):
    run(scenario, order, environment_of(daemon.client(), SERVER_PID=str(daemon.server_pid)))
    daemon.wait_until_empty()


@pytest.mark.parametrize("order", ORDERS)
def test_other_greenlets_run_while_a_daemon_starts(no_daemon, order):
    run("autostart", order, no_daemon.env)


def test_checkpoints_and_a_loader(client, tmp_path):
    run("with_torch", "patched first", environment_of(client, FOLDER=str(tmp_path)))


@pytest.mark.integration
@pytest.mark.parametrize("flags", [[], ["--preload"]])
def test_one_gunicorn_worker_serves_others_while_a_request_waits(client, tmp_path, flags):
    need(importlib.util.find_spec("gunicorn"), "gunicorn")
    requests = client.counter("requests")
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def fetch(page):
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/{page}"
            with opener.open(url, timeout=60) as reply:
                return reply.read().decode()

        def overlapping(first, second):
            before, waiting = requests.value, pool.submit(fetch, first)
            wait_for(lambda: requests.value > before, timeout=60)
            answer = fetch(second)
            return waiting.result(), answer

        command = [sys.executable, "-m", "gunicorn", "-k", "gevent", "--workers=1", *flags]
        command += [f"--bind=fd://{listener.fileno()}", f"--chdir={FOLDER}", "web:application"]
        env = environment_of(client, XDG_RUNTIME_DIR=str(tmp_path))  # for gunicorn's own socket
        with subprocess.Popen(command, env=env, pass_fds=[listener.fileno()]) as server:
            try:
                assert overlapping("get", "put") == ("6", "None")
                assert overlapping("attach", "acquire") == ("[0.0]", "[0.0]")
                assert sorted(overlapping("meet", "meet")) == ["0", "1"]
            finally:
                server.terminate()
    assert server.returncode == 0
