"""Other systems, set up as a user who knows them would."""

import contextlib
import ctypes
import importlib.resources
import subprocess
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path

from tests.harness.waiting import wait_for

GLOO, OPEN_MPI = "gloo, on loopback", "Open MPI, in shared memory"
# For `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def mpirun(ranks: int) -> list[str]:
    """Open MPI over shared memory, with any number of ranks."""
    command = [str(Path(sys.executable).with_name("mpirun")), "-n", str(ranks), "--oversubscribe"]
    return [*command, "--allow-run-as-root", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"]


def keep_freed_pages() -> None:
    """Has malloc keep its pages, so that a new batch costs no page faults. It cannot be undone."""
    # Threads would otherwise get arenas of their own, which unmap a large block when it is freed.
    for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1)):
        if not ctypes.CDLL(None).mallopt(option, value):
            raise RuntimeError(f"mallopt refused option {option}")


@contextlib.contextmanager
def huge_tmpfs() -> Iterator[Path | None]:
    """A folder on a tmpfs with huge pages, or None if this user cannot mount one.

    Only one process has the mount, in a namespace of its own, so a crash leaves nothing mounted.
    """
    with tempfile.TemporaryDirectory() as folder:
        script = 'mount -t tmpfs -o huge=within_size tmpfs "$0" && echo && exec cat'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            if holder.stdout.readline():
                yield Path(f"/proc/{holder.pid}/root{folder}")
            else:
                print("not measured: peers on a tmpfs with huge pages", file=sys.stderr)
                yield None


@contextlib.contextmanager
def tmpfs_folders() -> Iterator[list[Path]]:
    """A folder with small pages and, if possible, one with huge pages. Either may be faster."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as small, huge_tmpfs() as huge:
        yield [Path(small), huge] if huge else [Path(small)]


@contextlib.contextmanager
def vineyard_client() -> Iterator[object]:
    vineyard = _import_vineyard()
    program = importlib.resources.files("vineyard.bdist") / "vineyardd"
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "vineyard.sock")
        flags = [f"--socket={socket}", "--meta=local", "--rpc=false", "--size=4Gi"]
        with subprocess.Popen([str(program), *flags], stderr=subprocess.DEVNULL) as server:
            try:
                wait_for(socket.exists)
                yield vineyard.connect(str(socket))
            finally:
                server.kill()


def _import_vineyard() -> types.ModuleType:
    """Vineyard finds its programs with `pkg_resources`, which setuptools no longer has."""
    if "pkg_resources" in sys.modules:
        return importlib.import_module("vineyard")
    substitute = sys.modules["pkg_resources"] = types.ModuleType("pkg_resources")
    substitute.resource_filename = lambda package, name: str(
        importlib.resources.files(package) / name
    )
    try:
        return importlib.import_module("vineyard")
    finally:
        del sys.modules["pkg_resources"]
