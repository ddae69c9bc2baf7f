"""GPUs for tests: the stand-in's two where the tests were started on it, else real ones.

Only ranks and programs touch CUDA, never the test's own process, which must stay able to fork.
"""

import contextlib
import functools
import multiprocessing
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from shmd.daemon.backends import cuda_worker
from shmd_client.memory.cuda import devices
from shmd_protos.names import is_gpu_pool
from shmd_protos.system.cuda_driver import Driver
from tests.harness import stand_in
from tests.harness.needs import need
from tests.harness.waiting import wait_for


@functools.cache
def real_gpus():
    """How many real GPUs torch can use here."""
    if torch.version.cuda is None or stand_in.is_in_use():
        return 0
    ask = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    return int(subprocess.check_output([sys.executable, "-c", ask], timeout=120))


class Gpus:
    """A node's GPUs, with a daemon for them. `env` makes any other program see the same."""

    def __init__(self, env, start_daemon, start_rank):
        self.env = env
        self.is_real = not stand_in.is_in_use()
        self._start_daemon, self._start_rank = start_daemon, start_rank

    def start_daemon(self, *flags, env=None, **options):
        """Instead of the default one."""
        self.daemon = self._start_daemon(*flags, env={**self.env, **(env or {})}, **options)
        return self.daemon

    @functools.cached_property
    def daemon(self):
        return self.start_daemon()

    def rank(self, **env):
        return self._start_rank(self.daemon, env={**self.env, **env})

    def nccl_env(self, index):
        """For rank `index` of a group that uses NCCL, with the GPU that `own_gpu` gives.

        NCCL refuses two ranks on one GPU. So where there are too few, each rank claims to be on a
        host of its own, and they talk over loopback.
        """
        env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if self.is_real and index >= real_gpus():
            env["NCCL_HOSTID"] = f"host-{index}"
        return {**self.env, **env, "NCCL_NET": "Socket"}

    @property
    def program_env(self):
        """For a program that should use these GPUs and their daemon."""
        return {**self.daemon.env, **self.env}

    def pools(self):
        """The GPUs' entries in Status, once the daemon has found them."""

        def found():
            status = self.daemon.status()
            return not any("still waiting" in line for line in status.gpu_problems) and status

        return [pool for pool in wait_for(found, timeout=60).pools if is_gpu_pool(pool.name)]

    def pool(self, ordinal=0):
        return self.pools()[ordinal]

    def measured(self):
        """The first pool with NVML's figures, which Status leaves out when they are late."""
        return wait_for(lambda: (pool := self.pool()).HasField("device_used") and pool)

    def need(self, count):
        if self.is_real and real_gpus() < count:
            pytest.skip(f"needs {count} GPUs")

    def need_peers(self, count):
        """That many GPUs, each of which can reach the others' memory."""

        def are_peers(me):
            peers = [{gpu.ordinal for gpu in devices.peers_of(one)} for one in range(count)]
            return all(peers[one] | {one} >= set(range(count)) for one in range(count))

        self.need(count)
        with contextlib.closing(self.rank()) as asker:
            if not asker.run(are_peers):
                pytest.skip("needs peer access")

    @contextlib.contextmanager
    def stalling(self, call):
        """The stand-in blocks in `call` meanwhile. Yields a function that waits until it does."""
        marker = Path(self.env["STAND_IN_FOLDER"], call)
        marker.touch()
        try:
            yield lambda: wait_for(marker.with_suffix(".stalled").exists)
        finally:
            marker.unlink()
            marker.with_suffix(".stalled").unlink(missing_ok=True)


@pytest.fixture
def gpus(request, start_daemon, rank):
    """On the stand-in, its settings go in `env` before anything starts."""
    assert request.node.get_closest_marker("cuda"), "mark this test `cuda`"
    if stand_in.is_in_use():
        with stand_in.folder_for_all("gpus") as folder:
            env = {"STAND_IN_FOLDER": folder, "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
            yield Gpus(env, start_daemon, rank)
    elif real_gpus() and not request.node.get_closest_marker("stand_in"):
        yield Gpus({}, start_daemon, rank)
    else:
        need(False, "a GPU, or `make test-cuda`")


# The rest runs in ranks.


def contexts():
    """Asks the driver, and leaves torch and shmd as they are."""
    driver = Driver("a test")
    states = [driver.call("cuDevicePrimaryCtxGetState", gpu.handle) for gpu in driver.gpus]
    return [ordinal for ordinal, (_, active) in enumerate(states) if active]


def own_gpu(index):
    return torch.device("cuda", index % torch.cuda.device_count())


def open_gpus(pid):
    """The numbers of the GPUs whose device files a process has open."""
    links = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(descriptor))
    return {int(found[1]) for link in links if (found := re.search(r"/nvidia(\d+)$", link))}


def occupy(nbytes):
    """Take memory on cuda:0 outside shmd, as torch's own tensors do, until the process ends."""
    return cuda_worker.export(devices.driver(), nbytes, rdma=False)


def in_forked_child(function):
    """Its exit status: 0 if `function` returns, 1 if it raises, negative for a signal."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the driver has threads
        child = multiprocessing.get_context("fork").Process(target=function)
        child.start()
    child.join(30)
    child.kill()
    return child.exitcode


@contextlib.contextmanager
def capturing():
    """A CUDA graph is being captured within. Leaving fails if anything has ruined it."""
    scratch = torch.zeros(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        scratch.add_(1)
        yield


def fill_slowly(tensor, value):
    """Launch work that sets every byte, and that is still pending when this returns."""
    device = tensor.device if tensor.is_cuda else torch.device("cuda")
    source = torch.full((tensor.nbytes,), value, dtype=torch.uint8, device=device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(500_000_000)
        tensor.view(-1).view(torch.uint8).copy_(source, non_blocking=True)
        source.record_stream(torch.cuda.current_stream())
