"""A real systemd, in namespaces and a cgroup of its own."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.harness.needs import need, need_program, need_root
from tests.harness.waiting import wait_for

REPOSITORY = Path(__file__).parents[2]
SHIPPED = REPOSITORY / "deploy" / "systemd"


@contextlib.contextmanager
def scratch_folder():
    """Its `run` is what the namespace has as /run."""
    folder = Path(tempfile.mkdtemp(prefix="shmd-systemd-"))
    try:
        (folder / "run").mkdir()
        for part in (folder, folder / "run"):
            part.chmod(0o755)
        yield folder
    finally:
        shutil.rmtree(folder)


@contextlib.contextmanager
def booted(script, namespaces, scratch, *arguments):
    """Runs a script of this folder, and at the end kills whatever it has started."""
    need_root()
    need_program("systemctl")
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    hierarchies = [mount[1] for mount in mounts if mount[2] == "cgroup2"]
    need(hierarchies and os.access(hierarchies[0], os.W_OK), "a writable cgroup2 hierarchy")
    cgroup = Path(hierarchies[0], scratch.name)
    cgroup.mkdir()
    enter = ["sh", "-c", f'echo $$ > {cgroup}/cgroup.procs && exec "$@"', "sh"]
    command = [Path(__file__).with_name(script), scratch, cgroup, *arguments]
    with open(scratch / "systemd.log", "w") as log:
        process = subprocess.Popen(
            [*enter, "unshare", "--mount", "--cgroup", *namespaces, *command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            umask=0o022,
        )
    try:
        yield process
    finally:
        (cgroup / "cgroup.kill").write_text("1")
        process.wait(20)
        wait_for(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)
        print((scratch / "systemd.log").read_text())


def run(*command, check=True):
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert not check or not done.returncode, done.stdout + done.stderr
    return done
