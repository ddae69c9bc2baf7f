"""A daemon in a PID namespace of its own, which sees pid 0 for every client."""

import contextlib
import re
import subprocess
import sys

import pytest

import shmd
from tests.harness.needs import need_program, need_root
from tests.harness.waiting import wait_for

TRAINER = """
import os, sys, shmd
assert os.getpid() == 1
client = shmd.Client()
shared, channel = client.acquire_array("shared", 1), client.channel("steps", history=2, keep=600)
lock = client.lock("lock")
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except shmd.ShmdError as error:
        print(type(error).__name__, error, flush=True)
"""


def test_clients_with_one_pid_are_told_apart(start_daemon):
    need_root()
    own_pids = [need_program("unshare"), "--pid", "--kill-child", "--mount-proc"]
    # The shell is the namespace's init, whose end takes the daemon with it.
    daemon = start_daemon(prefix=[*own_pids, "sh", "-c", '"$@" & wait', "sh"])

    def ask(trainer, code):
        print(code, file=trainer.stdin, flush=True)
        return trainer.stdout.readline().strip()

    with contextlib.ExitStack() as stack:
        stack.callback(daemon.process.kill)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        first, second = (
            stack.enter_context(
                subprocess.Popen(
                    [*own_pids, sys.executable, "-c", TRAINER],
                    env={**daemon.env, "RANK": rank},
                    **pipes,
                )
            )
            for rank in "01"
        )
        assert (
            ask(first, "channel.publish(0, 1), channel.publish(0, 2), lock.acquire()")
            == "(1, 2, True)"
        )
        # Who created what is in the journal.
        inside = ["nsenter", f"--pid=/proc/{daemon.process.pid}/ns/pid_for_children"]
        server = daemon.server_pid
        subprocess.run([*inside, "sh", "-c", f"kill -9 {server}"], check=True, timeout=20)
        wait_for(lambda: daemon.server_pid != server)
        assert "is at version 2" in ask(second, "channel.publish(0, 2)")

        label = r"client ([0-9a-f]{6}) \(python rank (\d), pid 1 on [^)]+\)"
        tags = {
            rank: tag for tag, rank in re.findall(label, daemon.run("ls", "/default/shared").stdout)
        }
        assert len(tags) == len(set(tags.values())) == 2
        assert f"held by client {tags['0']} (rank 0)" in ask(second, "lock.release()")
        with pytest.raises(shmd.Mismatch, match=f"created by {label}"):
            daemon.client().acquire_array("shared", 2)

        first.kill()
        wait_for(lambda: re.search(f"client {tags['0']} .* crashed", daemon.log()))
        assert ask(second, "channel.publish(0, 2)") == "2"
        assert ask(second, "lock.acquire()").startswith(f"PeerDied client {tags['0']}")
        assert "pid 0" not in daemon.log()
