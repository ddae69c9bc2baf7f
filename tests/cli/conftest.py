import subprocess
import types
import uuid

import pytest

from tests.cli.inside import run_here
from tests.harness.daemon import SHMD
from tests.harness.needs import need_program
from tests.harness.waiting import wait_for


@pytest.fixture
def command(rank):
    """Runs `shmd` in a rank, which is far quicker than a new interpreter and can be any user."""

    def run(*arguments, on=None, before=None, uid=None, **options):
        process = rank(on, **options)
        if before:
            process.run(before)
        status, out, err = process.run(run_here, arguments, uid)
        process.exit()
        return types.SimpleNamespace(status=status, out=out, err=err)

    return run


class Terminal:
    """A shell in tmux, 80 columns wide."""

    def __init__(self, folder, env):
        self._tmux = [need_program("tmux"), "-u", "-f", "/dev/null", "-S", str(folder / "tmux")]
        shell = ("env", "PS1=$ ", "LC_ALL=C.UTF-8", "bash", "--norc", "+o", "history")
        self._call("new-session", "-d", "-x", "80", "-y", "40", *shell, env=env)
        self.enter(f'shmd() {{ {" ".join(SHMD)} "$@"; }}')

    def _call(self, *arguments, env=None):
        return subprocess.check_output([*self._tmux, *arguments], env=env, text=True, timeout=20)

    def press(self, *keys):
        self._call("send-keys", *keys)

    def enter(self, line):
        self.press("-l", line + "\n")

    def screen(self):
        """A line that the terminal itself had to wrap comes back whole, and so too long."""
        return [line.rstrip() for line in self._call("capture-pane", "-p", "-J").splitlines()]

    def wait_for(self, text):
        return wait_for(lambda: text in "\n".join(lines := self.screen()) and lines, text)

    def run(self, line):
        end = uuid.uuid4().hex
        self.enter(f"clear; {line}; echo end''{end}")
        lines = self.wait_for(f"end{end}")
        return lines[: lines.index(f"end{end}")]

    def close(self):
        self._call("kill-server")


@pytest.fixture
def terminal(tmp_path, request):
    def start(daemon):
        started = Terminal(tmp_path, daemon.env)
        request.addfinalizer(started.close)
        return started

    return start
