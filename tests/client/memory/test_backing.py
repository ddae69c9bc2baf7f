import contextlib
import errno
import mmap
import os
import re
import resource
from pathlib import Path
from unittest import mock

import pytest
import torch

import shmd
from shmd_client.memory import backing, segments
from shmd_client.process import libc
from shmd_protos.system import headroom
from shmd_protos.v1 import shmd_pb2 as pb
from tests.harness.clock import driven
from tests.harness.needs import need
from tests.harness.waiting import wait_for

MIB = 1 << 20


def allocated(daemon):
    """Bytes that the kernel has given to the daemon's segments. One may be open twice."""
    blocks = {}
    for path in Path(f"/proc/{daemon.server_pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path) == "/memfd:shmd (deleted)":
                status = path.stat()
                blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())


def smaps(tensor):
    """The figures of the tensor's mapping, in bytes."""
    entry = Path("/proc/self/smaps").read_text().split(f"\n{tensor.data_ptr():x}-")[1]
    figures = re.findall(r"(\w+):\s+(\d+) kB", entry.split("VmFlags")[0])
    return {name: int(kib) << 10 for name, kib in figures}


@pytest.mark.parametrize("collapse", ["works", "fails", "does nothing"])
@pytest.mark.parametrize("nbytes", [1, 4097, 2 * MIB - 1, 2 * MIB, 2 * MIB + 1, 69 * MIB + 5])
def test_every_page_is_backed_before_acquire_returns(module_daemon, monkeypatch, nbytes, collapse):
    if collapse != "works":
        # With 64 KiB pages it succeeds on any range that has no whole 512 MiB in it.
        monkeypatch.setattr(
            libc, "MADV_COLLAPSE", 9999 if collapse == "fails" else mmap.MADV_NORMAL
        )
    module_daemon.wait_until_empty()
    wait_for(lambda: not allocated(module_daemon), "the last segment's file is closed")
    tensor = module_daemon.client().acquire("x", nbytes, torch.uint8)
    assert allocated(module_daemon) == nbytes + -nbytes % mmap.PAGESIZE
    assert not tensor.any()


@pytest.mark.parametrize("readonly", [False, True])
def test_large_tensors_get_huge_pages_and_a_reader_copies_none(client, readonly):
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    need(release >= (6, 1) and setting.exists() and "[deny]" not in setting.read_text(), "THP")
    tensor = client.acquire("x", 9 * MIB, torch.uint8, readonly=readonly)
    assert not tensor.any()
    assert smaps(tensor)["ShmemPmdMapped"] == 8 * MIB
    assert smaps(tensor)["Anonymous"] == 0


def test_a_shortage_while_backing_is_an_error_and_frees_the_name(client, monkeypatch):
    def no_space(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(backing.os, "posix_fallocate", no_space)
        with pytest.raises(shmd.OutOfMemory, match="No space"):
            client.acquire("x", 80 * MIB, torch.uint8)
    assert client.acquire("x", 1, timeout=0).item() == 0


def test_an_alarm_while_backing_is_not_taken_for_a_shortage(client, monkeypatch):
    monkeypatch.setattr(backing.os, "posix_fallocate", mock.Mock(side_effect=TimeoutError("alarm")))
    with pytest.raises(TimeoutError, match=r"^alarm$"):
        client.acquire("x", MIB, torch.uint8)


def test_cached_pages_make_way_in_a_cgroup_that_is_short(daemon, monkeypatch):
    def measure():
        return [headroom.Headroom("cgroup /job", 64 * MIB, 64 * MIB - allocated(daemon))]

    client = daemon.client()
    monkeypatch.setattr(headroom, "measure", measure)
    segments.allocate(
        client._link, pb.Spec(kind="batch", pool="cpu", nbytes=40 * MIB), recycle=True
    )
    # Slowly enough for a busy machine, but it gives up before the cache's own time is over.
    with driven(speed=0.1):
        assert not client.acquire("x", 30 * MIB, torch.uint8).any()
    assert client.pools()[0].cached == 0


@pytest.mark.timeout(400)
def test_ten_thousand_tensors_cost_their_holder_no_descriptors(daemon, rank):
    def hold(me):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        me.tensors = [me.client.acquire(str(n), 1).fill_(n) for n in range(10_000)]
        return sum(tensor.item() for tensor in me.tensors), len(me.client.list())

    holder = rank().start(hold)
    assert holder.result(timeout=350) == (sum(range(10_000)), 10_000)
    daemon.replace_server()
    assert daemon.client().attach("9999", timeout=0).item() == 9999
    holder.kill()
    daemon.wait_until_empty()


def test_running_out_of_address_space_is_an_error(daemon, rank):
    def confine(me):
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 64 * MIB, resource.RLIM_INFINITY))
        me.client.acquire("x", 128 * MIB, torch.uint8)

    with pytest.raises(shmd.OutOfMemory, match=r"of its limit of .* \(ulimit -v\)") as raised:
        rank().run(confine)
    assert "max_map_count" not in str(raised.value)
    daemon.wait_until_empty()
