import contextlib
import os
import uuid
from pathlib import Path

from tests.harness.needs import need, need_root
from tests.harness.waiting import wait_for


@contextlib.contextmanager
def memory_cgroup(limit=None, parent=None):
    """Under this process's own on cgroup v1. On v2 only the root's children can have a limit."""
    need_root()
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = [path for _, controllers, path in lines if "memory" in controllers.split(",")]
    if parent and not own:
        (parent / "cgroup.subtree_control").write_text("+memory")
    parent = parent or Path("/sys/fs/cgroup/memory" + own[0] if own else "/sys/fs/cgroup")
    need(os.access(parent, os.W_OK), "a writable memory cgroup")
    folder = parent / f"shmd-test-{uuid.uuid4().hex}"
    folder.mkdir()
    try:
        if limit:
            (folder / ("memory.limit_in_bytes" if own else "memory.max")).write_text(str(limit))
        yield folder
    finally:
        wait_for(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


def enter(cgroup, pid):
    (cgroup / "cgroup.procs").write_text(str(pid))


def oom_kills(cgroup):
    events = cgroup / "memory.events"
    text = (events if events.exists() else cgroup / "memory.oom_control").read_text()
    return int(dict(map(str.split, text.splitlines()))["oom_kill"])
