"""Two network namespaces, joined by a link of limited rate. It needs root, `ip` and `tc`."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator

INTERFACE = "wire"
_CLONE_NEWNET = 0x40000000


def possible() -> bool:
    tools = all(map(shutil.which, ("ip", "tc", "unshare", "nsenter")))
    return (
        tools and not subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode
    )


@contextlib.contextmanager
def limited_link(rate: str) -> Iterator[list[str]]:
    """Yields the path of each end's namespace. `rate` is for each direction, in tc's words."""
    with _namespace() as first, _namespace() as second:
        _run(first, f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {second}")
        for host, pid in enumerate((first, second), 1):
            _run(pid, f"ip address add 192.0.2.{host}/24 dev {INTERFACE}")
            _run(pid, f"ip link set {INTERFACE} up")
            _run(pid, "ip link set lo up")
            _run(pid, f"tc qdisc add dev {INTERFACE} root tbf rate {rate} burst 256kb latency 20ms")
        yield [f"/proc/{pid}/ns/net" for pid in (first, second)]


def enter(namespace: str) -> None:
    """Moves this thread, and those that it starts later."""
    with open(namespace) as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), namespace)


@contextlib.contextmanager
def _namespace() -> Iterator[int]:
    """Yields the pid of a process that holds it. It has no name, so a crash leaves nothing."""
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        # Until it has spoken, it may still be in this machine's own namespace.
        if not holder.stdout.readline():
            raise RuntimeError("cannot make a network namespace")
        yield holder.pid


def _run(pid: int, command: str) -> None:
    subprocess.run(["nsenter", f"--net=/proc/{pid}/ns/net", *command.split()], check=True)
