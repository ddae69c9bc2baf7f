"""A private Slurm. It has only a loopback, and ends with its PID namespace."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from tests.harness.needs import need, need_program, need_root
from tests.harness.programs import ROOT
from tests.harness.waiting import wait_for

USER = 65534

_SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
# A requeued job may start again only when its credential has expired.
AuthInfo=cred_expire=10
# As on real clusters. The other kinds lose track of a process that has detached.
ProctrackType=proctrack/cgroup
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
KillWait=5
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
Epilog={folder}/epilog
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, folder, first_pid):
        self.folder = folder
        self._enter = ["nsenter", f"--target={first_pid}", "--mount", "--net", "--pid", "--uts"]

    def command(self, *arguments, uid=0):
        identity = [f"--setuid={uid}", f"--setgid={uid}"]
        return [*self._enter, *identity, "env", "-C", str(self.folder), *map(str, arguments)]

    def run(self, *arguments, uid=0):
        options = {"env": _environment(self.folder), "capture_output": True, "text": True}
        done = subprocess.run(self.command(*arguments, uid=uid), timeout=60, **options)
        assert not done.returncode, done.stdout + done.stderr
        return done.stdout.strip()

    def set_epilog(self, commands):
        (self.folder / "epilog").write_text(f"#!/bin/sh\n{commands}\n")
        (self.folder / "epilog").chmod(0o755)

    def submit(self, script, **programs):
        """Each of `programs` becomes a Python file in the job's folder."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        os.chown(folder, USER, USER)
        (folder / "job").write_text(script)
        for name, text in programs.items():
            (folder / f"{name}.py").write_text(text)
        flags = ["--parsable", f"--chdir={folder}", "--output=out", "--open-mode=append"]
        variables = [f"HOME={folder}", f"TMPDIR={folder}"]
        return Job(self, self.run(*variables, "sbatch", *flags, folder / "job", uid=USER), folder)


class Job:
    def __init__(self, slurm, number, folder):
        self._slurm, self.id, self.folder = slurm, number, folder

    def output(self):
        path = self.folder / "out"
        return path.read_text() if path.exists() else ""

    def said(self):
        """The lines that start with `>`, as Slurm and the daemon write to the same file."""
        return re.findall(r"^> (.*)\n", self.output(), re.MULTILINE)

    def finish(self):
        """Waits for the epilog too."""

        def state():
            found = self._slurm.run("squeue", "-h", "-t", "all", "-j", self.id, "-o", "%T")
            return found not in ("PENDING", "RUNNING", "COMPLETING") and found

        assert wait_for(state, f"job {self.id} ends", 100) == "COMPLETED", self.output()
        return self.said()


def _environment(folder):
    path = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
    return {"PATH": path, "SLURM_CONF": f"{folder}/slurm.conf", "PYTHONUNBUFFERED": "1"}


@contextlib.contextmanager
def _freezer():
    own = re.search(r":freezer:(.*)", Path("/proc/self/cgroup").read_text())
    need(own, "the freezer of cgroup v1")
    top = Path(f"/sys/fs/cgroup/freezer{own[1]}", f"shmd-test-{uuid.uuid4().hex}")
    top.mkdir()
    try:
        yield top
    finally:
        wait_for(lambda: not any(tasks.read_text() for tasks in top.rglob("tasks")))
        for folder, _, _ in os.walk(top, topdown=False):
            os.rmdir(folder)


@contextlib.contextmanager
def one_node():
    need_root()
    for program in ("slurmctld", "slurmd", "munged", "unshare", "ip"):
        need_program(program)
    with tempfile.TemporaryDirectory(prefix="shmd-slurm-") as name, _freezer() as cgroup:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(_SETTINGS.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "bin").mkdir()
        (folder / "bin/shmd").symlink_to(Path(sys.executable).with_name("shmd"))
        Slurm(folder, 0).set_epilog("")
        namespaces = ["--mount", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        script = [Path(__file__).with_name("slurm-node.sh"), folder, cgroup]
        command = ["unshare", *namespaces, *script, sys.base_prefix, sys.prefix, ROOT]
        with (
            open(folder / "log", "w") as log,
            subprocess.Popen(command, env=_environment(folder), stdout=log, stderr=log) as node,
        ):
            try:
                wait_for((folder / "started").exists, "Slurm starts")
                first = Path(f"/proc/{node.pid}/task/{node.pid}/children").read_text()
                slurm = Slurm(folder, int(first))
                wait_for(lambda: slurm.run("sinfo", "-h", "-o", "%T") == "idle", "an idle node")
                yield slurm
            finally:
                node.kill()
                print((folder / "log").read_text())
