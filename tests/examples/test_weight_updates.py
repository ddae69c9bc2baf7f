import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.harness.programs import EXAMPLES, run
from tests.harness.waiting import wait_for

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600)]

WORKERS, NAME = 4, "/weight-updates/model"


@contextlib.contextmanager
def uvicorn(env, log):
    """Yields its port."""
    command = [sys.executable, "-m", "uvicorn", f"--workers={WORKERS}", f"--app-dir={EXAMPLES}"]
    command += ["--host=127.0.0.1", "--port=0", "--no-access-log", "--timeout-keep-alive=600"]
    command += ["--timeout-worker-healthcheck=120", "weight_updates:app"]
    with log.open("w") as errors:
        env = {**env, "OMP_NUM_THREADS": "1"}
        server = subprocess.Popen(command, env=env, stderr=errors, start_new_session=True)
    try:
        yield int(wait_for(lambda: re.search(r"127.0.0.1:(\d+)", log.read_text()), timeout=120)[1])
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    assert not re.search("Traceback|ERROR|Warning", log.read_text()), log.read_text()


def ask(connection):
    connection.request("GET", "/")
    response = connection.getresponse()
    assert response.status == 200
    return json.load(response)


def served(version, model):
    """What a reply says if that whole model made it."""
    with torch.no_grad():
        return version, pytest.approx(model(torch.tensor([1.0, 2, 3, 4])).item(), abs=1e-3)


class Load:
    """A client for each worker, which asks without a pause and checks every reply."""

    def __init__(self, port, threads, first):
        self._port, self._threads, self._clients = port, threads, {}
        # What has been served, in order. Only those from `_due` on may still be.
        self._models, self._due = [first], 0
        self._seen, self.killed, self._over = {}, None, threading.Event()

    def has_every_worker(self):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=100)
        if (worker := ask(connection)["worker"]) in self._clients:
            connection.close()
        else:
            self._clients[worker] = self._threads.submit(self._keep_asking, connection, worker)
        return len(self.workers()) == WORKERS

    def workers(self):
        return self._clients.keys() - {self.killed}

    @contextlib.contextmanager
    def changing_to(self, version, model):
        self._models.append(served(version, model))
        yield
        self._due += 1
        wait_for(self._all_have_changed, timeout=100)

    def stop(self):
        self._over.set()
        for client in self._clients.values():
            client.result()

    def _all_have_changed(self):
        for client in self._clients.values():
            if client.done():
                client.result()
        return all(self._seen.get(worker) == self._due for worker in self.workers())

    def _keep_asking(self, connection, worker):
        with contextlib.closing(connection):
            while not self._over.is_set():
                due = self._due
                try:
                    reply = ask(connection)
                except (ConnectionError, http.client.IncompleteRead):
                    if worker == self.killed:
                        return
                    raise
                assert (reply["version"], reply["sum"]) in self._models[due:]
                self._seen[worker] = due


def test_four_workers_answer_every_request_from_one_whole_and_current_version(node, tmp_path):
    def example(*arguments):
        command = [sys.executable, EXAMPLES / "weight_updates.py", *arguments]
        return run(command, {**node.env, "SLURM_JOB_ID": "another"}).splitlines()

    def swap(version):
        models[version] = torch.nn.Sequential(*(torch.nn.Linear(*n) for n in ((4, 999), (999, 1))))
        with load.changing_to(version, models[version]):
            assert channel.publish(models[version]) == version

    client, models = node.daemon.client(), {}
    channel = client.channel(NAME, history=4)
    with uvicorn(node.env, tmp_path / "log") as port, ThreadPoolExecutor(WORKERS + 1) as threads:
        wait_for(lambda: node.daemon.status().waiters == WORKERS, timeout=200)
        assert example("train") == [f"published version {n}" for n in (1, 2, 3, 4)]
        trained = served(*channel.latest())
        assert trained == (4, 10)
        load = Load(port, threads, trained)
        try:
            wait_for(load.has_every_worker, timeout=100)
            for version in (5, 6, 7):
                swap(version)
            with load.changing_to(5, models[5]):
                example("rollback", "5")
            swap(6)  # the same number, for other weights
            load.killed = min(load.workers())
            os.kill(load.killed, signal.SIGKILL)
            swap(7)
            wait_for(load.has_every_worker, timeout=200)
            swap(8)
        finally:
            load.stop()
        # No worker holds on to a version that has left the history.
        wait_for(lambda: sorted(i.version for i in client.list() if i.version) == [5, 6, 7, 8])
    client.remove(NAME)
    channel.close()
    node.daemon.wait_until_empty()
    node.check_contexts(*[[0]] * (WORKERS + 2))
