"""The code of an earlier release, taken from git and run beside today's."""

import os
import subprocess
import sys

from tests.harness.needs import need, need_program
from tests.harness.programs import ROOT
from tests.harness.rank import Rank, context

COMMITS = {"0.1.0": "6dfc6bc", "0.2.1": "51dad06", "0.3.0": "caa71ce"}
_RANK = """
import sys
from multiprocessing.connection import Connection
from tests.harness.rank import _serve
_serve(Connection(int(sys.argv[1])), sys.argv[2], {}, None)
"""


def check_out(version, folder):
    """Puts the release's source in `folder`, with the native module compiled."""
    command = [need_program("git"), "archive", COMMITS[version], "--", ".", ":!tests"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=60)
    need(not archive.returncode, f"a clone with the history back to {version}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True, timeout=60)
    quickly = {**os.environ, "CFLAGS": "-O0 -w", "LDFLAGS": ""}
    build = [sys.executable, "hatch_build.py"]
    subprocess.run(build, cwd=folder, env=quickly, check=True, timeout=100)
    return folder


def file_of(version, path):
    """Its text in that release."""
    command = [need_program("git"), "show", f"{COMMITS[version]}:{path}"]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    need(not shown.returncode, f"a clone with the history back to {version}")
    return shown.stdout


def importing_from(tree):
    """Variables that put a tree ahead of the installed shmd, for a process not started in ROOT."""
    return {"PYTHONPATH": f"{tree}:{tree}/client:{tree}/protos"}


class ReleasedRank(Rank):
    """A Rank that runs the code in `tree`. Functions that it is sent see that release's shmd."""

    def __init__(self, tree, address):
        self._pipe, far_end = context.Pipe()
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _RANK, str(far_end.fileno()), address],
                cwd=tree,
                env={**os.environ, **importing_from(tree)},
                pass_fds=[far_end.fileno()],
            )
        self.pid = self.process.pid

    def kill(self):
        self.process.kill()
        self.process.wait(20)

    def exit(self):
        self._pipe.send_bytes(b"")
        assert self.process.wait(20) == 0
