"""Which GPUs the daemon finds, when, and what it asks of their driver."""

import json
import os
from pathlib import Path

import pytest

import shmd
from tests.harness.waiting import wait_for

pytestmark = [pytest.mark.cuda, pytest.mark.stand_in]


def marker(gpus, name):
    return Path(gpus.env["STAND_IN_FOLDER"], name)


def warnings_of_doctor(daemon):
    findings = json.loads(daemon.run("doctor", "--json").stdout)
    ours = [f for f in findings if (f["subject"], f["level"]) == ("gpu", "warn")]
    return "\n".join("{text} -> {remedy}".format(**finding) for finding in ours)


def test_a_daemon_that_starts_before_the_fabric_manager_says_so_and_gets_its_gpus(gpus):
    fault = marker(gpus, "no-fabric-manager")
    # This rank's CUDA has started, so its error is the daemon's.
    rank = gpus.rank().hold("cpu", 1, init=lambda t: t.fill_(7), pin=True)
    fault.touch()
    gpus.daemon.replace_server()
    with pytest.raises(shmd.DeviceUnavailable, match=r"in the daemon.*nvidia-fabricmanager"):
        rank.hold("x", 1, device="cuda:0")
    with pytest.raises(shmd.DeviceUnavailable, match=r"in this process.*nvidia-fabricmanager"):
        gpus.rank().hold("x", 1, device="cuda:0")
    assert "keeps trying" in warnings_of_doctor(gpus.daemon)

    server = gpus.daemon.server_pid
    fault.unlink()
    wait_for(lambda: len(gpus.pools()) == 2, "the GPUs are found, with nobody asking", 120)
    assert gpus.daemon.server_pid == server
    assert not warnings_of_doctor(gpus.daemon)
    assert gpus.daemon.client().attach("cpu", timeout=0).item() == 7
    rank.hold("x", 1, device="cuda:0")


def test_a_driver_that_comes_late_is_looked_for_only_when_a_gpu_is_asked_for(gpus, tmp_path):
    library = tmp_path / "libcuda.so.1"
    library.write_text("not a library")
    daemon = gpus.start_daemon(env={"LD_LIBRARY_PATH": str(tmp_path), "LD_PRELOAD": ""})
    rank, server = gpus.rank(), daemon.server_pid
    for _ in range(2):
        with pytest.raises(shmd.DeviceUnavailable, match="the daemon finds no NVIDIA driver"):
            rank.hold("x", 1, device="cuda:0")
    assert daemon.log().count("finds no NVIDIA driver") == 1
    library.unlink()
    library.symlink_to(os.environ["LD_PRELOAD"])
    assert not gpus.pools()
    assert daemon.server_pid == server
    rank.hold("x", 1, device="cuda:0")


def test_gpus_that_come_and_go_are_found_when_one_is_asked_for(gpus):
    """As at a change of MIG mode, which gives the GPUs other names."""
    before = [pool.name for pool in gpus.pools()]
    marker(gpus, "mig-mode").touch()
    gpus.rank().hold("x", 1, device="cuda:1")
    pools = {pool.name: (pool.device, pool.used > 0) for pool in gpus.pools()}
    assert [pools[name] for name in before] == [("unavailable", False)] * 2
    now = [pools[name.replace("GPU", "MIG")] for name in before]
    assert now == [("cuda:0", False), ("cuda:1", True)]


def test_a_gpu_that_nobody_uses_gets_no_allocation(gpus):
    with gpus.stalling("cuMemCreate"):
        stalled = marker(gpus, "cuMemCreate.stalled")
        wait_for(lambda: len(gpus.daemon.status().pools) == 3 or stalled.exists())
        assert not stalled.exists()


def test_a_gpu_that_cannot_export_is_explained_at_each_use_and_by_doctor(gpus):
    daemon = gpus.start_daemon(env={"STAND_IN_CANNOT_EXPORT": "0"})
    rank = gpus.rank()
    for _ in range(2):
        with pytest.raises(shmd.DeviceUnavailable, match=r"cannot use GPU-a.*_NOT_SUPPORTED"):
            rank.hold("x", 1, device="cuda:0")
    assert (gpus.pool().used, gpus.pool().device_used) == (0, 0)
    rank.hold("x", 1, device="cuda:1")
    assert warnings_of_doctor(daemon).count("cannot use GPU-a") == 1


@pytest.mark.parametrize(
    "fault",
    [
        {},
        {"STAND_IN_LACKS_ATTRIBUTE": "110"},
        {"STAND_IN_UNKNOWN_ATTRIBUTE": "110"},
        {"STAND_IN_REFUSES_RDMA": "1"},
    ],
    ids=["supported", "unsupported", "query refused", "allocation refused"],
)
def test_memory_is_rdma_capable_wherever_the_driver_allows(gpus, fault):
    daemon = gpus.start_daemon(env=fault)
    gpus.rank().hold("x", 1, device="cuda:0").hold("y", 1, device="cuda:0")
    assert marker(gpus, "rdma-capable").exists() == (not fault)
    assert daemon.log().count("RDMA") == ("STAND_IN_REFUSES_RDMA" in fault)


@pytest.mark.parametrize("allowed", [0, 1, 2])
def test_a_daemon_confined_to_one_slurm_tasks_gpus_tells_the_other_tasks(gpus, no_daemon, allowed):
    gpus.daemon = no_daemon

    def task(number, **env):
        place = {"SLURM_STEP_ID": "4", "SLURM_PROCID": number, "CUDA_VISIBLE_DEVICES": number}
        return gpus.rank(**no_daemon.variables, **place, **env)

    # Like a device cgroup, this setting hides GPUs from a process and from all that it starts.
    task("0", STAND_IN_GPUS=str(allowed)).hold("starts the daemon", 1)
    if allowed == 2:
        task("1").hold("x", 1, device="cuda:0")
        return
    way_out = r"task 0 of Slurm step \w+\.4.*--gres-flags=allow-task-sharing"
    with pytest.raises(shmd.DeviceUnavailable, match=way_out):
        task("1").hold("x", 1, device="cuda:0")
