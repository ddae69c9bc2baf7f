import subprocess
import sys

import pytest

from tests.harness.needs import need_program, need_root
from tests.harness.programs import EXAMPLES, run, torchrun

MIB = 1 << 20

INSIDE = """
import os, sys, shmd
assert os.getpid() == 1
client = shmd.Client()
mine = client.acquire_array("/inside", 64 << 20, "uint8", init=lambda a: a.fill(1))
print(client.address, client.attach_array("/outside").item(), flush=True)
print(client.attach_array("/later").item(), len(client.list()), flush=True)
sys.stdin.read()
"""


def test_a_container_needs_only_the_socket_folder_also_across_restarts(daemon):
    need_root()
    mounts = (
        "mount -t tmpfs none /run && mkdir /run/shmd && "
        f"mount --bind -o ro {daemon.address} /run/shmd && mount -t tmpfs none {daemon.root} && "
        'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"'
    )
    namespaces = ["--mount", "--pid", "--ipc", "--net", "--uts", "--kill-child", "--mount-proc"]
    command = [need_program("unshare"), *namespaces, "sh", "-c", mounts, "sh"]
    client = daemon.client()
    outside = client.acquire("/outside", 1, init=lambda t: t.fill_(2))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, sys.executable, "-c", INSIDE], **pipes) as container:
        try:
            assert container.stdout.readline() == "/run/shmd 2.0\n"
            daemon.wait_for_waiters(1)
            daemon.replace_server()
            later = client.acquire("/later", 1, init=lambda t: t.fill_(3), keep=60)
            assert container.stdout.readline() == "3.0 3\n"
            assert client.attach("/inside").eq(1).all()
        finally:
            container.kill()
    client.remove("/later")
    del outside, later
    daemon.wait_until_empty()


@pytest.mark.integration
def test_daemon_and_ranks_work_with_a_1_mb_dev_shm(no_daemon, tmp_path):
    need_root()
    script = tmp_path / "job.py"
    script.write_text(
        (EXAMPLES / "shared_rows.py").read_text()
        + "\nassert shmd.Client().acquire('big', 64 << 20, 'uint8').fill_(1).all()\n"
    )
    confine = 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"'
    command = [need_program("unshare"), "--mount", "sh", "-c", confine, "sh", *torchrun(script)]
    assert str([[3.0] * 5, [-2.0] * 5]) in run(command, no_daemon.env)
