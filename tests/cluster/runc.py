"""Containers, confined as runc does by default. Their image is this machine's own software."""

import contextlib
import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

from tests.harness.needs import need_program, need_root
from tests.harness.programs import ROOT
from tests.harness.waiting import wait_for

# Not all of /etc, where a mount could then not add a folder.
_BASE = {"/usr", "/bin", "/lib", "/lib64", "/etc/passwd", "/etc/ld.so.cache", sys.base_prefix}


def python(program):
    return ["python", "-c", f"import os, sys, shmd\nclient = shmd.Client(timeout=60)\n{program}"]


class Container:
    """`mounts` has (source, destination, read-only). `pod` lends its network and IPC namespaces.

    With `path` for its PATH, it has neither the checkout nor its environment.
    """

    def __init__(self, folder, command, *, user, mounts=(), memory=None, pod=None, path=None):
        need_root()
        self._name = f"shmd-test-{uuid.uuid4().hex}"
        self._runc = [need_program("runc"), "--root", str(folder / "runc")]
        bundle = folder / self._name
        (bundle / "rootfs").mkdir(parents=True)
        subprocess.run([*self._runc, "spec"], cwd=bundle, check=True, timeout=20)
        spec = json.loads((bundle / "config.json").read_text())
        folders = _BASE if path else {*_BASE, sys.prefix, str(ROOT)}
        path = path or f"{Path(sys.executable).parent}:/usr/bin:/bin"
        spec["process"] |= {
            "args": command,
            "terminal": False,
            "user": dict(zip(("uid", "gid"), user, strict=True)),
            "env": [f"PATH={path}", "PYTHONUNBUFFERED=1"],
            "capabilities": {},
        }
        image = [(each, each, True) for each in sorted(folders) if os.path.exists(each)]
        spec["mounts"] = [mount for mount in spec["mounts"] if mount["destination"] != "/dev/shm"]
        spec["mounts"] += [
            {"source": str(source), "destination": to, "options": ["bind", "ro" if ro else "rw"]}
            for source, to, ro in (*image, *mounts)
        ]
        # Beneath our own either way: on cgroup v2, runc takes a relative path for a sibling's.
        only_v2 = re.fullmatch(r"0::(.*)\n", Path("/proc/self/cgroup").read_text())
        spec["linux"]["cgroupsPath"] = os.path.join(only_v2[1] if only_v2 else "", self._name)
        if memory:
            spec["linux"]["resources"]["memory"] = {"limit": memory}
        for namespace in spec["linux"]["namespaces"]:
            if pod and (kind := {"network": "net", "ipc": "ipc"}.get(namespace["type"])):
                namespace["path"] = f"/proc/{pod.pid}/ns/{kind}"
        (bundle / "config.json").write_text(json.dumps(spec))
        self._output, pid_file = bundle / "output", bundle / "pid"
        run = [*self._runc, "run", "--bundle", bundle, "--pid-file", pid_file, self._name]
        with open(self._output, "w") as out:
            self._process = subprocess.Popen(run, stdin=subprocess.PIPE, stdout=out, stderr=out)
        wait_for(lambda: pid_file.exists() or self._process.poll() is not None, "it starts")
        assert pid_file.exists(), self.output()
        self.pid = int(pid_file.read_text())

    def output(self):
        return self._output.read_text()

    def wait_for(self, text):
        wait_for(lambda: text in self.output() or self._process.poll() is not None, text, 60)
        assert text in self.output()

    def execute(self, *command):
        options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL, "timeout": 60}
        return subprocess.run([*self._runc, "exec", self._name, *command], **options)

    def finish(self):
        """Ends its input, and returns its output."""
        self._process.stdin.close()
        assert self._process.wait(60) == 0, self.output()
        return self.output()

    def kill(self):
        delete = [*self._runc, "delete", "--force", self._name]
        subprocess.run(delete, capture_output=True, timeout=60)
        self._process.stdin.close()
        self._process.wait(20)


@contextlib.contextmanager
def containers(folder):
    """Yields a function that starts one."""
    with contextlib.ExitStack() as stack:

        def start(command, **options):
            container = Container(folder, command, **options)
            stack.callback(container.kill)
            stack.callback(lambda: print(container.output()))
            return container

        yield start
