"""Compiles the native module: as hatch's build hook, or in place when run as a script.

CC, CFLAGS and LDFLAGS are honoured.
"""

import hashlib
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

ROOT = Path(__file__).resolve().parent
FLAGS = ["-std=c11", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
# Python.h declares only the stable ABI, so this refuses a call to anything else.
FLAGS.append("-Werror=implicit-function-declaration")

sources = SimpleNamespace(**runpy.run_path(str(ROOT / "client/shmd_client/native/sources.py")))


def get_build_hook() -> type:
    """hatch asks for this. A build in place needs no hatchling, so it is imported only here."""
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class NativeHook(BuildHookInterface):
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            self._scratch = tempfile.TemporaryDirectory()
            if version == "editable":
                build_in_place()
                return
            library = Path(self._scratch.name) / sources.LIBRARY.name
            build(library, library.parent)
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(library)] = f"shmd_client/native/{library.name}"
            build_data.update(pure_python=False, tag=f"cp310-abi3-{platform}")

        def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
            self._scratch.cleanup()

    return NativeHook


def build_in_place() -> None:
    if not sources.is_built(_stamp()):
        build(sources.LIBRARY, ROOT / "build/native")


def build(library: Path, objects: Path) -> None:
    """`objects` is a folder of object files, which later builds reuse."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise SystemExit(
            f"shmd does not support free-threaded Python, which {sys.executable} is: its native "
            "module needs the stable ABI and the GIL. Install it with the ordinary build of Python."
        )
    include = Path(sysconfig.get_paths()["include"])
    if not shutil.which(_compiler()[0]) or not (include / "Python.h").exists():
        raise SystemExit(
            f"building shmd needs a C compiler ({_compiler()[0]}) and {include}/Python.h. "
            "On Debian or Ubuntu: apt-get install gcc python3-dev"
        )
    objects.mkdir(parents=True, exist_ok=True)
    headers = b"".join(file.read_bytes() for file in sources.files() if file.suffix == ".h")

    def compile_file(file: Path) -> Path:
        command = [*_compiler(), "-isystem", str(include), "-c", str(file)]
        if file.name == "module.c":
            command.append(f'-DSHMD_STAMP="{_stamp()}"')
        key = _hash(repr(command).encode() + headers + file.read_bytes())
        target = objects / f"{file.stem}-{key}.o"
        if not target.exists():
            _make(target, command)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = list(pool.map(compile_file, [f for f in sources.files() if f.suffix == ".c"]))
    _make(library, [*_compiler(), "-shared", *map(str, parts), "-lm", *_setting("LDFLAGS")])


def _make(target: Path, command: list[str]) -> None:
    # By renaming: writing over a library would crash the processes that have it loaded.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        fresh = Path(folder) / target.name
        if subprocess.run([*command, "-o", str(fresh)]).returncode:
            raise SystemExit(f"failed: {shlex.join(command)}")
        fresh.replace(target)


def _compiler() -> list[str]:
    return [*(_setting("CC") or ["cc"]), *FLAGS, *_setting("CFLAGS")]


def _setting(name: str) -> list[str]:
    return shlex.split(os.environ.get(name, ""))


def _stamp() -> str:
    return f"{sources.digest()} {_hash(repr([_compiler(), _setting('LDFLAGS')]).encode())}"


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


if __name__ == "__main__":
    build_in_place()
