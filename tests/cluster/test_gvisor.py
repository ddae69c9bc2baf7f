import re
import subprocess
import sys

import pytest

from tests.harness.needs import need_program, need_root

pytestmark = pytest.mark.integration


@pytest.fixture
def in_gvisor(tmp_path):
    """Runs a program that may open this machine's sockets, and gives all that it printed."""
    need_root()
    runsc = [need_program("runsc"), f"--root={tmp_path}/runsc", "--network=none"]
    runsc += ["--ignore-cgroups", "--host-uds=open", "do", "--force-overlay=false"]

    def run(program, env):
        command = [*runsc, sys.executable, "-uc", program]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, env=env, stdin=subprocess.DEVNULL, timeout=100, **output)

    return run


def test_a_daemon_inside_works_or_client_and_doctor_both_name_gvisor(in_gvisor, no_daemon):
    """Releases before March 2023 lack open-file-description locks."""
    program = """
import fcntl, os, sys, shmd
try:
    fcntl.fcntl(os.open("/", os.O_RDONLY), fcntl.F_OFD_GETLK, bytes(32))
except OSError:
    print("no locks")
try:
    print(shmd.Client().acquire_array("x", 1))
except shmd.DaemonUnavailable as error:
    print("client:", error)
from shmd.cli.main import main
sys.argv = ["shmd", "doctor"]
main()
"""
    done = in_gvisor(program, no_daemon.env)
    lines = done.stdout.splitlines()
    if "no locks" not in lines:
        assert "[0.]" in lines and not any(line.startswith("fail") for line in lines), done.stdout
        return
    for start in ("client:", "fail  kernel", "warn  huge pages", "warn  process"):
        assert any(line.startswith(start) and "gVisor" in line for line in lines), done.stdout
    assert done.returncode == 1


def test_with_a_daemon_outside_arrays_work_and_the_rest_points_to_the_doctor(in_gvisor, daemon):
    program = """
import shmd
client = shmd.Client()
client.attach_array("x")[0] += 1 + client.acquire_array("large", 64 << 20, "uint8")[-1]
try:
    shmd.private_bytes(client.attach_array("x", readonly=True))
except shmd.ShmdError as error:
    print(error)
"""
    outside = daemon.client().acquire_array("x", 1)
    done = in_gvisor(program, daemon.env)
    assert re.search("RuntimeWarning: .* cannot see the daemon's file locks", done.stdout)
    assert re.search("cannot read /proc/self/pagemap.*shmd doctor", done.stdout)
    assert (done.returncode, outside[0]) == (0, 1)
