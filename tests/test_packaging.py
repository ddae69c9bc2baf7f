"""shmd runs from an installed copy, outside the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hatchling.metadata.core import ProjectMetadata
from packaging.requirements import Requirement

from tests.harness.environment import borrowing_environment
from tests.harness.needs import need
from tests.harness.programs import EXAMPLES, ROOT, run, torchrun

INSTALL = ["-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]


def dependencies():
    return map(Requirement, ProjectMetadata(str(ROOT), None).core_raw_metadata["dependencies"])


def wheel(folder):
    # By way of the sdist, so that a file missing from that is noticed too.
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(command, check=True, capture_output=True, timeout=200)
    return str(next(folder.glob("*.whl")))


def git_url(folder):
    need((ROOT / ".git").exists(), "a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.integration
@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_example_runs_from_a_clean_install(source, tmp_path, no_daemon):
    home = tmp_path / "environment"
    packages = borrowing_environment(home)
    python = str(home / "bin" / "python")
    install = [python, *INSTALL, source(tmp_path)]
    subprocess.run(install, check=True, timeout=200, cwd=tmp_path)

    where = "import shmd, shmd_client, shmd_protos as p; print(shmd.__file__, p.__file__)"
    files = run([python, "-c", where], no_daemon.env, cwd=tmp_path).split()
    assert [Path(file).is_relative_to(packages) for file in files] == [True, True]
    assert all((packages / name / "py.typed").exists() for name in ("shmd", "shmd_client"))
    assert "serve" in run([home / "bin" / "shmd", "--help"], no_daemon.env, cwd=tmp_path)
    script = shutil.copy(EXAMPLES / "shared_rows.py", tmp_path)
    output = run(torchrun(script, python=python), no_daemon.env, cwd=tmp_path)
    assert str([[3.0] * 5, [-2.0] * 5]) in output


def test_the_list_without_torch_has_every_other_dependency():
    listed = (ROOT / "deploy/requirements-no-torch.txt").read_text().splitlines()[1:]
    declared = set(dependencies())
    assert [missing.name for missing in declared ^ set(map(Requirement, listed))] == ["torch"]


def test_the_oldest_end_has_the_lower_bound_of_every_dependency():
    lines = (ROOT / "requirements-oldest.txt").read_text().splitlines()
    pinned = dict(line.split("==") for line in lines if "==" in line)
    for declared in dependencies():
        (bound,) = declared.specifier
        # A bound of 12.535 is met by its first release, whatever the third number of that is.
        assert f"{pinned.pop(declared.name)}.".startswith(f"{bound.version}."), declared
    assert pinned == {}


def test_the_list_for_both_ends_names_tests_that_exist_from_every_part_of_the_client():
    listed = (ROOT / "tests/both_ends.txt").read_text()
    lines = re.findall(r"^(tests/[\w/.]+)(?:::(\w+)\S*)?$", listed, re.M)
    for path, name in lines:
        assert f"def {name}(" in (ROOT / path).read_text() if name else (ROOT / path).exists(), path
    parts = {file.parent.name for file in ROOT.glob("tests/client/*/test_*.py")}
    assert parts <= {part for path, _ in lines for part in Path(path).parts}


@pytest.mark.integration
@pytest.mark.timeout(600)
def test_the_documented_install_without_torch_serves_arrays(tmp_path, no_daemon):
    """It downloads the packages, so it runs only where CI is set."""
    if not no_daemon.env.get("CI"):
        pytest.skip("downloads packages")
    page, home = (ROOT / "docs/operations.md").read_text(), tmp_path / "shmd"
    (commands,) = [
        block for block in re.findall(r"```sh\n(.*?)```", page, re.S) if "no-torch" in block
    ]
    commands = commands.replace("/opt/shmd", str(home)).replace("/usr/bin/python3", sys.executable)
    subprocess.run(["bash", "-ec", commands], cwd=ROOT, check=True, timeout=500)
    assert not list(home.glob("lib/*/site-packages/torch*"))
    # The first client starts a daemon with its own Python.
    program = "import shmd; c = shmd.Client(); a = c.acquire_array('x', 2); a += 1\n"
    program += "print(c.attach_array('x'))"
    assert run([home / "bin/python", "-c", program], no_daemon.env, cwd=tmp_path) == "[1. 1.]\n"
    assert "cpu" in run([home / "bin/shmd", "status"], no_daemon.env, cwd=tmp_path)
