"""An mmap that fails is blamed on the limit that it met."""

import contextlib
import mmap
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shmd
from shmd_client.process import libc

MIB = 1 << 20


@contextlib.contextmanager
def limited(kind, field, room):
    lines = Path("/proc/self/status").read_text().splitlines()
    (used,) = (int(line.split()[1]) << 10 for line in lines if line.startswith(field))
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (used + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def refusal(call):
    with pytest.raises(shmd.OutOfMemory) as raised:
        call()
    return str(raised.value)


def test_an_address_space_with_no_range_left(daemon, rank):
    def exhaust(me):
        me.client.cache("first", capacity="1MiB")
        taken, flags = [], mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        for bits in range(56, 24, -1):
            with contextlib.suppress(OSError):
                while True:
                    taken.append(mmap.mmap(-1, 1 << bits, flags, libc.PROT_NONE))
        return refusal(lambda: me.client.cache("x", capacity="64MiB"))

    message = rank().run(exhaust)
    assert "has no free range that large" in message
    assert "max_map_count" not in message


def test_a_limit_on_private_memory(daemon, rank):
    def confine(me):
        with limited(resource.RLIMIT_DATA, "VmData", 9 * MIB):
            return refusal(lambda: [me.client.attach(name, readonly=True) for name in "abcdefgh"])

    # Under a huge page each. The kernel does not check a mapping that replaces a reservation.
    held = [daemon.client().acquire(name, 2_000_000, torch.uint8) for name in "abcdefgh"]
    message = rank().run(confine)
    assert "(ulimit -d)" in message
    assert "max_map_count" not in message
    del held


def test_a_process_that_cannot_map_its_first_page(daemon, rank):
    def confine(me):
        # Python's own allocations then have room in what these leave.
        spare = [bytes(size) for size in [40, 400, 4000, 40_000] * 2000]
        del spare[: len(spare) // 2]
        with limited(resource.RLIMIT_AS, "VmSize", 0):
            return refusal(me.client.pools)

    assert "(ulimit -v)" in rank().run(confine)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_on_disk_that_cannot_be_mapped(client, tmp_path):
    state = {"x": torch.zeros(16 * MIB)}
    dcp.save(state, checkpoint_id=tmp_path / "step-1")
    checkpoints = shmd.Checkpoints(tmp_path, client=client)
    with limited(resource.RLIMIT_AS, "VmSize", 32 * MIB):
        assert "(ulimit -v)" in refusal(lambda: checkpoints.load(state))
