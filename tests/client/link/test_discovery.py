import os

import pytest

import shmd
from shmd_client.link import discovery

NETWORK = os.stat("/proc/self/ns/net").st_ino


@pytest.mark.parametrize(
    ("variables", "namespace"),
    [
        ({}, "default"),
        ({"SHMD_NAMESPACE": "mine", "SLURM_JOB_ID": "7"}, "mine"),
        ({"SLURM_JOB_ID": "7"}, "slurm-7"),
        ({"TORCHELASTIC_RUN_ID": "a/b", "MASTER_PORT": "1"}, "torchrun-a%2Fb"),
        ({"TORCHELASTIC_RUN_ID": "none", "MASTER_PORT": "29500"}, f"torchrun-29500-{NETWORK}"),
        ({"SLURM_JOB_ID": "7", "TORCHELASTIC_RUN_ID": "r"}, "slurm-7.torchrun-r"),
    ],
)
def test_the_namespace_comes_from_the_job(monkeypatch, variables, namespace):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert shmd.Client().namespace == namespace
    assert shmd.Client(namespace="given").namespace == "given"


def test_a_daemon_is_started_only_where_none_is_named_or_installed(monkeypatch, tmp_path):
    def found(given=None):
        address, may_start = discovery.find_daemon(given)
        return str(address), may_start

    system = tmp_path / "shmd"
    monkeypatch.setattr(discovery, "SYSTEM_FOLDER", str(system))
    assert found() == (f"@shmd-{os.geteuid()}", True)
    system.mkdir()
    assert found() == (str(system), False)
    monkeypatch.setenv("SHMD_ADDRESS", "/from/environment")
    assert found() == ("/from/environment", False)
    assert found("/given") == ("/given", False)
