import json
import re
import signal
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import shmd
from shmd.cli.main import make_app
from shmd.cli.output import plain
from tests.harness.daemon import SHMD
from tests.harness.programs import ROOT

COMMANDS = ("serve", "ls", "rm", "status", "top", "doctor", "install", "uninstall")


def test_every_command_has_help_that_fits_80_columns():
    def help_of(*command):
        app = make_app(only_serve=command == ("serve",))
        done = CliRunner().invoke(app, [*command, "--help"], prog_name="shmd", terminal_width=80)
        assert done.exit_code == 0
        assert max(map(len, done.output.splitlines())) <= 80
        return done.output

    manual = (ROOT / "docs/command.md").read_text()
    for name in COMMANDS:
        assert f"\n  {name} " in help_of()
        assert help_of(name).startswith(f"Usage: shmd {name}")
        assert [
            flag for flag in re.findall(r"--[a-z-]+", help_of(name)) if flag not in manual
        ] == []


@pytest.mark.parametrize("arguments", [["list"], ["rm"], ["status", "--jsn"], []])
def test_bad_usage_exits_with_2(command, module_daemon, arguments):
    done = command(*arguments, on=module_daemon)
    assert (done.status, "Usage:" in done.err) == (2, True)


def test_with_no_daemon_each_command_fails_in_one_line_and_starts_none(no_daemon):
    commands = (["ls"], ["rm", "x"], ["status"], ["top"])
    pipes = {"env": no_daemon.env, "stderr": subprocess.PIPE, "text": True}
    for process in [subprocess.Popen([*SHMD, *arguments], **pipes) for arguments in commands]:
        [line] = process.communicate(timeout=60)[1].splitlines()
        assert process.returncode == 1
        assert line.startswith(f"shmd: no daemon answers at {no_daemon.own}")
    assert no_daemon.keeper_pid() is None


def test_the_command_does_not_import_torch():
    check = "import sys, shmd.cli.main as cli; cli.make_app(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], timeout=60).returncode == 0


def test_control_characters_are_shown_as_escapes():
    assert plain("a\x1b[2Jb\n\u202e\u91cd") == "a\\x1b[2Jb\\n\\u202e\u91cd"


def test_status_shows_the_daemon_and_its_pools(start_daemon, rank, command):
    daemon = start_daemon("--capacity", "4MiB")
    rank(daemon).hold("x", 1 << 18)
    assert json.loads(daemon.run("status", "--json").stdout) == {
        "address": daemon.address,
        "pid": daemon.server_pid,
        "version": shmd.__version__,
        "clients": 1,
        "segments": 1,
        "waiters": 0,
        "pools": [
            {"name": "cpu", "device": "cpu", "capacity": 4 << 20, "used": 1 << 20, "cached": 0}
        ],
    }
    assert command("status", on=daemon).out.splitlines()[3:] == [
        "POOL  DEVICE     USED  CACHED  CAPACITY  USE",
        "cpu   cpu     1.0 MiB     0 B   4.0 MiB  25%",
    ]


def serve(folder, *flags):
    command = [*SHMD, "serve", "--socket-dir", folder, "--metrics", "off", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=folder)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--capacity", "lots"], "--capacity: 'lots' is not a size"),
        (["--metrics", "9847"], "--metrics: '9847' is neither HOST:PORT"),
        (["--config", "absent.toml"], "absent.toml: No such file"),
        (["--socket-dir", "/dev/null/x"], "cannot listen in /dev/null/x"),
    ],
)
def test_serve_refuses_a_bad_flag_in_one_line(tmp_path, flags, message):
    done = serve(tmp_path, *flags)
    [line] = done.stderr.splitlines()
    assert (done.returncode, message in line) == (1, True), line


def test_serve_refuses_a_folder_or_a_port_that_is_taken(module_daemon, tmp_path):
    second = serve(module_daemon.address)
    assert (second.returncode, "another daemon is serving" in second.stderr) == (1, True)
    assert module_daemon.status().pid == module_daemon.server_pid
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = serve(tmp_path, "--metrics", f"127.0.0.1:{taken.getsockname()[1]}")
    assert (done.returncode, "cannot serve metrics" in done.stderr) == (1, True)


def test_serve_check_starts_nothing(tmp_path):
    done = serve(tmp_path, "--check")
    assert (done.returncode, done.stdout) == (0, "The settings are valid.\n")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_serve_stops_cleanly(daemon, number):
    daemon.process.send_signal(number)
    assert daemon.process.wait(20) == 0
    assert list((daemon.root / "run").glob("*.sock")) == []
