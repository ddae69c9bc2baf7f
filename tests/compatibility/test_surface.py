import shutil
import subprocess

import pytest

import shmd
from tests.compatibility import RELEASES, surface
from tests.compatibility.__main__ import record
from tests.harness.programs import ROOT


def recorded(release):
    return (RELEASES / release / "surface.txt").read_text().splitlines()


@pytest.mark.parametrize("release", sorted(path.name for path in RELEASES.iterdir()))
def test_a_program_written_against_any_release_still_works(release):
    assert surface.breaks(recorded(release), surface.current()) == []


def test_additions_are_recorded():
    assert set(surface.current()) == set(recorded(shmd.__version__)), "run `make snapshot`"


@pytest.mark.parametrize(
    ("signature", "compatible"),
    [
        ("a, b=1, *, c=None, d=2", True),
        ("a, b=1, d=2, *, c=None", True),
        ("a=0, b=1, c=None", True),
        ("a, b=1", False),
        ("x, b=1, *, c=None", False),
        ("a, b=2, *, c=None", False),
        ("a, b, *, c=None", False),
        ("a, d=2, b=1, *, c=None", False),
        ("a, *, b=1, c=None", False),
        ("a, /, b=1, *, c=None", False),
        ("a, b=1, *, c=None, d", False),
    ],
)
def test_a_signature_may_only_grow(signature, compatible):
    problems = surface.breaks(["python shmd.f(a, b=1, *, c=None)"], [f"python shmd.f({signature})"])
    assert (not problems) == compatible


def test_a_flag_may_become_optional_but_not_required():
    optional = ["command shmd x", "command shmd x --y"]
    required = [*optional, "command shmd x requires --y"]
    assert surface.breaks(optional, required) == ["added: command shmd x requires --y"]
    assert surface.breaks(required, optional) == surface.breaks([], required) == []


def test_the_command_records_an_addition_and_refuses_a_removal(tmp_path, monkeypatch):
    shutil.copytree(RELEASES, tmp_path, dirs_exist_ok=True)
    snapshot = tmp_path / shmd.__version__ / "surface.txt"
    with monkeypatch.context() as patch:
        patch.setattr(shmd.Client, "added", lambda self, x=1: None, raising=False)
        assert record(tmp_path, retake=False) == []
    assert record(tmp_path, retake=False) == ["removed: python shmd.Client.added(x=1)"]
    assert "python shmd.Client.added(x=1)\n" in snapshot.read_text()


def test_the_check_of_the_protos_catches_a_renumbered_field(tmp_path):
    shutil.copytree(ROOT / "protos/shmd_protos/v1", tmp_path / "shmd_protos/v1")
    file = tmp_path / "shmd_protos/v1/records.proto"
    file.write_text(file.read_text().replace("uint32 uid = 2;", "uint32 uid = 99;"))
    command = [ROOT / "scripts/check-protos", tmp_path]
    check = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert check.returncode
    assert '"uid"' in check.stdout
