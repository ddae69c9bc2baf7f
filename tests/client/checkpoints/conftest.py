import contextlib
import multiprocessing
import os
import signal

import pytest
import torch

from tests.harness import rank as ranks
from tests.harness import training
from tests.harness.waiting import is_running


@pytest.fixture(autouse=True)
def _forked_ranks(request, monkeypatch):
    """From this process. In the fork server's ranks, importing dcp would take seconds each."""
    if not request.node.get_closest_marker("cuda"):
        import shmd_client.checkpoints.steps  # noqa: F401

        training.make()  # the first optimizer imports much of torch
        monkeypatch.setattr(ranks, "context", multiprocessing.get_context("fork"))
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
        request.addfinalizer(lambda: torch.set_num_threads(threads))


@pytest.fixture
def daemon(daemon):
    """Without the steps that the test kept, it can be lent to the next."""
    yield daemon
    client = daemon.client()
    for segment in client.list("/shmd.checkpoints/"):
        client.remove(segment.name, missing_ok=True)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def stop_writer():
    """Stops a process's writer, which makes its disk as slow as can be. Returns its pid."""
    stopped = []

    def stop(pid):
        (writer,) = set(training.writers_of(pid))
        os.kill(writer, signal.SIGSTOP)
        stopped.append(writer)
        return writer

    yield stop
    with contextlib.suppress(ProcessLookupError):
        training.kill(*filter(is_running, stopped))
