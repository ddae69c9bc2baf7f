import json
import os
import re
import signal
import socket
import subprocess

import pytest

import shmd
from shmd.cli.main import make_parsers
from shmd.cli.output import aligned, plain, width_of
from tests.harness.daemon import SHMD
from tests.harness.programs import ROOT

FLAGS_OF_0_3_0 = {
    "serve": "--config=x --socket-dir=x --metrics=x --capacity=x --check --on-demand",
    "ls": "x --json --address=x",
    "rm": "x y --prefix --user=x --address=x",
    "status": "--json --address=x",
    "top": "--interval=x -n x --once --address=x",
    "doctor": "--json --address=x",
    "install": "",
    "uninstall": "--force",
}


def test_every_command_has_help_that_fits_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("NO_COLOR", "1")
    root, commands = make_parsers()
    manual = (ROOT / "docs/command.md").read_text()
    for name, parser in commands.items():
        text = parser.format_help()
        assert re.search(rf"\n +{name}\s", root.format_help())
        assert text.startswith(f"usage: shmd {name}")
        assert max(map(len, (text + root.format_help()).splitlines())) <= 80
        assert [flag for flag in re.findall(r"--[a-z-]+", text) if flag not in manual] == []


@pytest.mark.parametrize("name", FLAGS_OF_0_3_0)
def test_no_command_or_flag_has_gone(name):
    make_parsers()[1][name].parse_args(FLAGS_OF_0_3_0[name].split())


@pytest.mark.parametrize("arguments", [["list"], ["rm"], ["status", "--js"], ["--json"], []])
def test_bad_usage_exits_with_2(command, module_daemon, arguments):
    done = command(*arguments, on=module_daemon)
    assert (done.status, "usage: shmd" in done.err) == (2, True)


def test_with_no_daemon_each_command_fails_in_one_line_and_starts_none(no_daemon):
    commands = (["ls"], ["rm", "x"], ["status"], ["top"])
    pipes = {"env": no_daemon.env, "stderr": subprocess.PIPE, "text": True}
    for process in [subprocess.Popen([*SHMD, *arguments], **pipes) for arguments in commands]:
        [line] = process.communicate(timeout=60)[1].splitlines()
        assert process.returncode == 1
        assert line.startswith(f"shmd: no daemon answers at {no_daemon.own}")
    assert no_daemon.keeper_pid() is None


def imported_by(daemon, *arguments):
    done = daemon.run(*arguments, prefix=("env", "PYTHONPROFILEIMPORTTIME=1"))
    assert done.returncode == 0, done.stderr
    return set(re.findall(r"\| +(\w+)", done.stderr))


def test_status_and_ls_import_nothing_heavy_and_doctor_no_torch(daemon, rank):
    rank().hold("x", 1)
    heavy = {"asyncio", "cloudpickle", "grpc", "numpy", "prometheus_client", "rich", "torch"}
    for name in ("status", "ls"):
        assert imported_by(daemon, name) & {"shmd", *heavy} == {"shmd"}
    assert "torch" not in imported_by(daemon, "doctor")


def test_a_table_that_is_too_wide_folds_its_text_and_loses_none():
    rows = [["\u91cd" * 9, "10 KiB", "held by pid 7"], ["e\u0301", "1 B", ""]]
    lines = aligned(["NAME", "SIZE", "WHY"], rows, {"SIZE"}, 30)
    assert lines == [
        "NAME          SIZE  WHY",
        "\u91cd" * 5 + "  10 KiB  held by",
        "\u91cd" * 4 + "            pid 7",
        "e\u0301              1 B",
    ]
    assert max(map(width_of, aligned(["NAME", "SIZE", "WHY"], rows, {"SIZE"}, 1))) == 18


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
        "users": [{"pool": "cpu", "uid": os.geteuid(), "used": 1 << 20, "quota": None}],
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
