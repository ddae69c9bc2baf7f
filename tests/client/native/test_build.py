import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

import hatch_build
from shmd_client.native import sources
from tests.harness.needs import need_program
from tests.harness.programs import ROOT

EXTRA = """
#include "module.h"
SHMD_FUNCTION(extra, 0, 0) { return PyLong_FromLong(%s); }
"""


@pytest.fixture
def checkout(tmp_path):
    """The module's frame alone, which compiles in a moment."""
    folder = tmp_path / sources.FOLDER.relative_to(ROOT)
    folder.mkdir(parents=True)
    (folder.parent / "__init__.py").touch()
    for name in ("__init__.py", "sources.py", "module.c", "module.h"):
        shutil.copy(sources.FOLDER / name, folder)
    shutil.copy(ROOT / "hatch_build.py", tmp_path)
    return folder


def python(checkout, *arguments, **env):
    env = {**os.environ, "PYTHONPATH": str(checkout.parents[1]), **env}
    options = {"cwd": checkout.parents[2], "capture_output": True, "text": True, "timeout": 60}
    return subprocess.run([sys.executable, *arguments], env=env, **options)


def test_a_checkout_never_runs_a_stale_library(checkout):
    use = ("-c", "from shmd_client import native; print(native.core.extra())")
    for value in (1, 2):
        (checkout / "extra.c").write_text(EXTRA % value)
        stale = python(checkout, *use)
        assert stale.returncode and "make native" in stale.stderr
        assert python(checkout, "hatch_build.py").returncode == 0
        assert python(checkout, *use).stdout == f"{value}\n"

    library = checkout / sources.LIBRARY.name
    inode = library.stat().st_ino
    python(checkout, "hatch_build.py")
    assert library.stat().st_ino == inode


def test_a_missing_compiler_is_named(checkout):
    failed = python(checkout, "hatch_build.py", CC="no-such-compiler")
    assert failed.returncode and "needs a C compiler (no-such-compiler)" in failed.stderr


def test_free_threaded_python_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    with pytest.raises(SystemExit, match="does not support free-threaded Python"):
        hatch_build.build(tmp_path / "library.so", tmp_path)


def test_a_call_outside_the_stable_abi_fails_the_build(checkout):
    (checkout / "extra.c").write_text(EXTRA % "PyGILState_Check()")
    failed = python(checkout, "hatch_build.py")
    assert failed.returncode and "PyGILState_Check" in failed.stderr


def test_it_compiles_for_arm64_without_a_warning(tmp_path):
    command = [need_program("aarch64-linux-gnu-gcc"), *hatch_build.FLAGS, "-O0", "-Werror", "-c"]
    command += ["-isystem", sysconfig.get_paths()["include"], '-DSHMD_STAMP=""']
    files = [file for file in sources.files() if file.suffix == ".c"]
    subprocess.run([*command, *files], cwd=tmp_path, check=True, timeout=100)
