import os
import subprocess
import sys
import threading

import pytest

from shmd_client.process import children, no_fork
from tests.harness.waiting import is_running


def test_no_thread_can_fork_while_popen_has_its_pipe_open(monkeypatch):
    def try_for_the_lock():
        could_fork.append(no_fork.acquire(blocking=False))
        if could_fork[-1]:
            no_fork.release()

    def pipe_and_look(pipe=os.pipe):
        other = threading.Thread(target=try_for_the_lock)
        other.start()
        other.join(20)
        return pipe()

    could_fork = []
    monkeypatch.setattr(os, "pipe", pipe_and_look)
    assert children.run(["true"], os.environ, 60) == (0, "")
    assert could_fork == [False]


def test_output_and_status_come_back_even_if_they_are_not_text():
    program = r"import os; os.write(1, b'a\xff'); os.write(2, b'b'); os._exit(3)"
    assert children.run([sys.executable, "-c", program], os.environ, 60) == (3, "a\ufffdb")


def test_a_program_that_outlasts_its_time_is_killed(monkeypatch):
    def start(*command, start=children.start, **options):
        started.append(start(*command, **options))
        return started[0]

    started = []
    monkeypatch.setattr(children, "start", start)
    with pytest.raises(subprocess.TimeoutExpired):
        children.run(["sleep", "600"], os.environ, 0.05)
    assert not is_running(started[0].pid)
