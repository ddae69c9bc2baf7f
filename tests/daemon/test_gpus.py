import os
import signal
from pathlib import Path

import pytest
import torch

import shmd
from shmd.daemon.backends import cuda
from tests.harness.gpu import occupy, open_gpus
from tests.harness.needs import need_root
from tests.harness.waiting import is_running, wait_for

pytestmark = pytest.mark.cuda

MIB = 1 << 20


def mebibytes(name, count):
    return name, count * MIB, torch.uint8, "cuda:0"


def names(daemon):
    return [info.name.removeprefix("/default/") for info in daemon.client().list()]


def children(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for task in tasks for child in task.read_text().split()]


def held_open_by(daemon):
    processes = [daemon.process.pid, daemon.server_pid]
    try:
        return set().union(*map(open_gpus, processes + children(daemon.server_pid)))
    except (FileNotFoundError, ProcessLookupError):  # a thread or a child has just ended
        return held_open_by(daemon)


def test_the_daemon_keeps_a_gpu_open_only_while_it_has_segments_there(gpus):
    daemon = gpus.daemon
    gpus.measured()
    wait_for(lambda: not held_open_by(daemon))
    gpus.rank().hold("x", 1, device="cuda:0", init=lambda t: t.fill_(3), keep="forever").exit()
    assert len(held_open_by(daemon)) == 1
    daemon.client().remove("x")
    wait_for(lambda: not held_open_by(daemon), "the GPU can be reset")
    assert gpus.rank().run(lambda me: me.client.acquire("x", 1, device="cuda:0").item()) == 0


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_the_process_that_calls_the_driver_is_replaced_and_never_left_behind(gpus, victim):
    rank = gpus.rank().hold("old", 1, device="cuda:0", init=lambda t: t.fill_(5), keep=600)
    (worker,) = children(gpus.daemon.server_pid)
    os.kill(worker, signal.SIGKILL) if victim == "worker" else gpus.daemon.replace_server()
    wait_for(lambda: not is_running(worker))
    rank.hold("new", 1, device="cuda:0")
    assert rank.run(lambda me: me.client.attach("old").item()) == 5


@pytest.mark.stand_in
def test_as_a_containers_first_process_the_keeper_collects_dead_servers_children(gpus):
    need_root()
    daemon = gpus.start_daemon(prefix=["unshare", "--pid", "--fork", "--kill-child"])
    (keeper,) = children(daemon.process.pid)
    rank = gpus.rank()
    for number in range(3):
        rank.hold(str(number), 1, device="cuda:0")
        (server,) = filter(is_running, children(keeper))
        (worker,) = children(server)
        os.kill(server, signal.SIGKILL)
        wait_for(lambda worker=worker: not is_running(worker))
    rank.hold("last", 1, device="cuda:0")
    assert len(children(keeper)) <= 2  # the server, and the last one's child
    os.kill(keeper, signal.SIGTERM)


def test_a_pool_counts_rounded_sizes_against_its_capacity(gpus):
    gpus.start_daemon(config='[pools.gpu]\ncapacity = "6 MiB"')
    rank = gpus.rank().hold("small", 1, device="cuda:0", keep="forever")
    rank.hold("odd", 2 * MIB + 1, torch.uint8, "cuda:0")
    assert (gpus.pool().used, gpus.pool().capacity) == (6 * MIB, 6 * MIB)
    with pytest.raises(shmd.OutOfMemory, match=r"needs 2.0 MiB.*0 B of 6.0 MiB free.*/odd"):
        rank.hold("more", 0, device="cuda:0")


@pytest.mark.whole_gpu
def test_status_and_metrics_show_contexts_and_none_is_the_daemons(gpus):
    daemon, name = gpus.daemon, gpus.pool().name
    before = gpus.measured()
    rank = gpus.rank().hold(*mebibytes("x", 64), keep="forever")
    during = gpus.measured()
    assert len(during.contexts) == len(before.contexts) + 1
    assert during.device_used > before.device_used + 64 * MIB
    assert daemon.metric("shmd_gpu_contexts", pool=name) == len(during.contexts)
    assert daemon.metric("shmd_gpu_memory_used_bytes", pool=name) > 64 * MIB
    assert daemon.metric("shmd_pool_used_bytes", pool=name) == 64 * MIB
    rank.kill()
    wait_for(lambda: len(gpus.measured().contexts) == len(before.contexts))
    kept = gpus.measured().device_used
    daemon.client().remove("x")
    wait_for(lambda: gpus.measured().device_used <= kept - 64 * MIB, "the GPU has its memory back")
    if gpus.is_real:
        daemon.stop()
        assert len(cuda.measure([name])[name].contexts) == len(before.contexts)
    else:
        assert (list(before.contexts), before.device_used) == ([], 0)
        assert [(c.pid, c.memory) for c in during.contexts] == [(rank.pid, 8 * MIB)]


@pytest.mark.whole_gpu
def test_the_keepers_descriptor_alone_keeps_the_memory(gpus):
    daemon, maker = gpus.daemon, gpus.rank()
    maker.hold("x", 1 << 20, device="cuda:0", init=lambda t: t.fill_(1), keep="forever").exit()
    # Stopped, the keeper starts no successor, so for now no process has the driver loaded.
    server = daemon.server_pid
    daemon.process.send_signal(signal.SIGSTOP)
    os.kill(server, signal.SIGKILL)
    wait_for(lambda: not is_running(server) and os.listdir(f"/proc/{server}/task") == [str(server)])
    daemon.process.send_signal(signal.SIGCONT)
    assert gpus.rank().run(lambda me: me.client.attach("x").sum().item()) == 1 << 20


@pytest.mark.whole_gpu
def test_a_gpu_that_others_have_filled_evicts_timed_tensors_and_then_gives_figures(gpus):
    gpus.start_daemon(config='[pools.gpu]\ncapacity = "100%"')
    rank = gpus.rank().hold(*mebibytes("forever", 16), keep="forever")
    rank.hold(*mebibytes("timed", 32), keep=600).hold(*mebibytes("held", 2))

    def fill(me):
        size = 1 << 36
        while size >= 16 * MIB:
            try:
                occupy(size)
            except shmd.OutOfMemory:
                size //= 2

    rank.run(fill)
    figures = r"/big.* needs 100.*has .* of .* free. Its pool uses 50.*largest.*/timed"
    with pytest.raises(shmd.OutOfMemory, match=figures):
        rank.run(lambda me: me.client.acquire(*mebibytes("big", 100)))
    assert names(gpus.daemon) == ["forever", "held", "timed"]
    rank.hold(*mebibytes("big", 24))
    assert names(gpus.daemon) == ["big", "forever"]


@pytest.mark.stand_in
class TestWithTheStandIn:
    def test_each_gpu_has_a_pool_with_its_own_settings(self, gpus):
        second = "GPU-b0000000-0000-0000-0000-00000000000b"
        absent = second.replace("b", "c")
        config = f'[pools."{second}"]\ncapacity = "50%"\n[pools."{absent}"]\nquota = "1 GiB"'
        daemon = gpus.start_daemon(config=config)
        assert [(pool.device, pool.capacity) for pool in gpus.pools()] == [
            ("cuda:0", int(0.9 * 256 * MIB)),
            ("cuda:1", 128 * MIB),
        ]
        (problem,) = daemon.status().gpu_problems
        assert f"configuration names {absent}" in problem

    def test_an_evicted_tensors_memory_is_waited_for_while_the_keeper_has_it(self, gpus):
        rank = gpus.rank().hold(*mebibytes("timed", 150), keep=600).hold("cpu", 1)
        gpus.daemon.process.send_signal(signal.SIGSTOP)
        rank.start(lambda me: me.client.acquire(*mebibytes("new", 150)).numel())
        wait_for(lambda: names(gpus.daemon) == ["cpu", "new"])
        assert not rank.has_result()
        gpus.daemon.process.send_signal(signal.SIGCONT)
        assert rank.result() == 150 * MIB

    def test_a_request_too_large_for_both_pool_and_gpu_evicts_only_if_it_then_fits(self, gpus):
        gpus.start_daemon(config='[pools.gpu]\ncapacity = "100 MiB"')
        rank = gpus.rank().hold(*mebibytes("a", 30), keep=600).hold(*mebibytes("b", 30), keep=600)
        rank.hold("cpu", 1).run(lambda me: occupy(180 * MIB))
        figures = r"needs 80.*has 8.0 MiB of 256.* free. Its pool uses 60"
        with pytest.raises(shmd.OutOfMemory, match=figures):
            rank.hold(*mebibytes("big", 80))
        with pytest.raises(shmd.OutOfMemory, match=figures):
            rank.run(
                lambda me: me.client.load("big", lambda: torch.zeros(20 * MIB - 999), device=0)
            )
        assert names(gpus.daemon) == ["a", "b", "cpu"]
        rank.hold(*mebibytes("big", 60))
        assert names(gpus.daemon) == ["big"]

    def test_a_restarted_server_serves_before_the_driver_has_started(self, gpus):
        rank = gpus.rank().hold("old", 1, device="cuda:0", init=lambda t: t.fill_(5), keep=60)
        rank.hold("cpu", 1)
        with gpus.stalling("cuInit") as reached:
            gpus.daemon.replace_server()
            reached()
            assert rank.run(lambda me: me.client.acquire("old", 1, device="cuda:0").item()) == 5
            assert rank.run(lambda me: me.client.acquire("new cpu", 1).item()) == 0
            assert "still waiting" in gpus.daemon.status().gpu_problems[0]
            rank.start(lambda me: me.client.acquire("new", 1, device="cuda:0").item())
        assert rank.result() == 0
        assert (gpus.pool().device, gpus.pool().used) == ("cuda:0", 2 * MIB)

    @pytest.mark.parametrize("victim", [None, "server", "creator"])
    def test_a_slow_allocation_blocks_nobody_and_outlasts_a_death(self, gpus, victim):
        creator = gpus.rank().hold("warm", 1, device="cuda:0")
        idle = gpus.measured().device_used
        with gpus.stalling("cuMemCreate") as reached:
            creator.start(lambda me: me.client.acquire("x", 2, device="cuda:0").tolist())
            reached()
            assert gpus.daemon.client().acquire("cpu", 1).item() == 0
            if victim == "server":
                gpus.daemon.replace_server()
            elif victim == "creator":
                creator.kill()
                wait_for(lambda: not names(gpus.daemon))
        if victim != "creator":
            assert creator.result() == [0, 0]
            wait_for(lambda: gpus.measured().device_used == idle)
            creator.kill()
        gpus.rank().hold("after the first", 1, device="cuda:0").kill()
        wait_for(lambda: gpus.measured().device_used == 0)
        gpus.daemon.wait_until_empty()

    def test_a_silent_nvml_costs_only_its_figures(self, gpus):
        with gpus.stalling("nvmlDeviceGetHandleByUUID"):
            assert not gpus.pool().HasField("device_used")
            assert gpus.daemon.metric("shmd_pool_used_bytes", pool=gpus.pool().name) == 0
        wait_for(lambda: gpus.pool().HasField("device_used"))

    def test_without_nvml_a_full_gpu_is_still_out_of_memory(self, gpus):
        gpus.env.update(STAND_IN_NO_NVML="1", STAND_IN_MIG="1")
        rank = gpus.rank()
        rank.run(lambda me: occupy(200 * MIB))
        with pytest.raises(shmd.OutOfMemory, match=r"MIG-\S+ has less than that of 256"):
            rank.hold(*mebibytes("x", 100))
        rank.hold(*mebibytes("x", 10))

    def test_a_contexts_memory_may_be_unknown(self, gpus):
        gpus.env["STAND_IN_NO_PROCESS_MEMORY"] = "1"
        rank = gpus.rank().hold("x", 1, device="cuda:0")
        assert [(c.pid, c.HasField("memory")) for c in gpus.measured().contexts] == [
            (rank.pid, False)
        ]

    @pytest.mark.parametrize(
        ("fault", "reason", "pools"),
        [
            ({"CUDA_VISIBLE_DEVICES": ""}, "the daemon sees no GPU", 0),
            ({"CUDA_VISIBLE_DEVICES": "1"}, "the daemon sees only GPU-b", 1),
            ({"STAND_IN_LACKS_ATTRIBUTE": "103"}, "not support exporting memory", 0),
            ({"STAND_IN_CANNOT_EXPORT": "0"}, "cannot use GPU-a.*CUDA_ERROR_NOT_SUPPORTED", 2),
        ],
    )
    def test_a_gpu_that_the_daemon_lacks_is_explained(self, gpus, fault, reason, pools):
        gpus.start_daemon(env=fault)
        rank = gpus.rank()
        with pytest.raises(shmd.DeviceUnavailable, match=reason):
            rank.hold("x", 1, device="cuda:0")
        rank.hold("x", 1)
        assert len(gpus.pools()) == pools

    def test_a_gpu_segment_counts_twice_against_the_limit_on_descriptors(self, gpus):
        gpus.start_daemon(config="[limits]\nsegments = 4")
        rank = gpus.rank()
        for name in "ab":
            rank.hold(name, 1, device="cuda:0", keep="forever")
        with pytest.raises(shmd.InvalidRequest, match="4 segments, counting a GPU's twice"):
            rank.hold("c", 1)
        gpus.daemon.client().remove("a")
        rank.hold("c", 1)

    def test_with_no_driver_the_daemon_says_so_and_never_imports_the_bindings(self, gpus, tmp_path):
        (tmp_path / "libcuda.so.1").write_text("not a library")
        daemon = gpus.start_daemon(env={"LD_LIBRARY_PATH": str(tmp_path), "LD_PRELOAD": ""})
        with pytest.raises(shmd.DeviceUnavailable, match="the daemon finds no NVIDIA driver"):
            gpus.rank().hold("x", 1, device="cuda:0")
        assert "cuda/bindings" not in Path(f"/proc/{daemon.server_pid}/maps").read_text()


def test_a_protected_name_ends_at_max_keep_though_the_server_was_replaced(gpus):
    daemon = gpus.start_daemon(config='[pools.gpu]\nmax_keep = "10s"')
    rank = gpus.rank().hold("x", 1, device="cuda:0")
    rank.run(lambda me: me.client._link.protect(me.client.list()[0].id))
    rank.kill()
    wait_for(lambda: daemon.client().list()[0].state == "kept")
    daemon.replace_server()
    assert names(daemon) == ["x"]
    wait_for(lambda: not names(daemon), timeout=30)
