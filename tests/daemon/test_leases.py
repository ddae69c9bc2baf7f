import asyncio
import fcntl
import os
import random
import signal
import struct
import time
from pathlib import Path

import grpc
import pytest

from shmd.daemon.errors import CannotStart
from shmd.daemon.server import leases
from shmd.daemon.server.watcher import Watcher
from shmd_protos import locks
from shmd_protos.framing import close_all
from shmd_protos.v1 import shmd_pb2 as pb
from tests.harness.waiting import wait_for
from tests.harness.wire import Caller


@pytest.fixture
def file():
    descriptor = leases.sealed_memfd("test", 4096)
    yield descriptor
    os.close(descriptor)


def test_every_holder_is_read_back_from_the_kernel_in_whatever_order(file):
    keys = [locks.new_key(pid) for pid in (1, 2, 77, 2**22 - 1) for _ in range(20)]
    random.Random(0).shuffle(keys)
    taken = [leases.new_lease(file, key, readonly=True) for key in keys]
    assert locks.locked_keys(file) == set(keys)
    assert set(map(locks.pid_of, keys)) == {1, 2, 77, 2**22 - 1}
    close_all(taken[1:])
    assert locks.locked_keys(file) == {keys[0]}
    os.close(taken[0])


def test_a_kernel_without_the_locks_is_refused(monkeypatch):
    leases.check_kernel()
    with monkeypatch.context() as patch, pytest.raises(CannotStart, match="Invalid argument"):
        patch.setattr(fcntl, "F_OFD_SETLK", 9999)
        leases.check_kernel()
    # A process's own locks end at any close, as if a mapping did not keep them.
    monkeypatch.setattr(fcntl, "F_OFD_SETLK", fcntl.F_SETLK)
    with pytest.raises(CannotStart, match="as long as its file is mapped"):
        leases.check_kernel()


def seconds_of_looks(file, count):
    async def watch():
        loop, looks = asyncio.get_running_loop(), asyncio.Queue()
        watcher = Watcher(lambda subjects: [looks.put_nowait(loop.time()) for _ in subjects])
        watcher.add("subject", file)
        closed = loop.time()
        os.close(leases.new_lease(file, 1, readonly=True))
        return [await asyncio.wait_for(looks.get(), 20) - closed for _ in range(count)]

    return asyncio.run(watch())


def test_a_close_is_looked_at_again_since_it_is_reported_before_the_lock_goes(file):
    looks = seconds_of_looks(file, 4)
    assert looks[1] >= 0.01
    assert looks[-1] >= 1


@pytest.mark.parametrize("name", ["/x", "/other"])
def test_a_request_sees_a_lock_that_went_long_after_its_close_was_reported(start_daemon, name):
    """As when the closing process loses its core between the two."""
    daemon = start_daemon(config="[limits]\nsegments = 1")
    spec = pb.Spec(kind="tensor", pool="cpu", nbytes=1)

    def create(name, request_id):
        wanted = pb.AcquireRequest(request_id=request_id, name=name, spec=spec, create=True)
        wanted.zeros = True
        submission = pb.Submission(reply_to=caller.reply_to, acquire=wanted).SerializeToString()
        channel.stream_unary("/shmd.v1.Shmd/Submit")(iter([submission]), timeout=20)
        return caller.receive()

    target = f"unix:{daemon.address}/shmd.sock"
    with Caller(daemon.address) as caller, grpc.insecure_channel(target) as channel:
        first, lease = create("/x", "1").segment.id, caller.descriptors[-1]
        os.close(leases.reopen(lease, readonly=True))
        time.sleep(0.2)  # past all of the daemon's looks but the last
        fcntl.fcntl(lease, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_UNLCK, 0, 0, 0, 0))
        reply = create(name, "2")
        assert (reply.message, reply.segment.id == first) == ("", False)


def test_a_file_that_got_no_watch_is_swept(file, monkeypatch, caplog):
    monkeypatch.setattr(leases.libc, "inotify_add_watch", lambda *_: -1)
    assert len(seconds_of_looks(file, 2)) == 2
    assert "max_user_watches" in caplog.text


def test_a_release_is_not_lost_when_the_event_queue_overflows(daemon, rank):
    client = daemon.client()
    noise = [client.acquire(name, 1) for name in "ab"]
    holder = rank().hold("x", 1)
    folder = Path(f"/proc/{daemon.server_pid}/fd")
    inodes = {
        int(line.split()[4])
        for line in Path("/proc/self/maps").read_text().splitlines()
        if "memfd:shmd " in line
    }
    files = [
        path
        for path in folder.iterdir()
        if path.exists() and path.stat().st_ino in inodes and path.is_file()
    ]
    assert len(files) == len(noise)
    daemon.signal_server(signal.SIGSTOP)
    try:
        # Two files in turn, because the kernel merges an event with an equal one before it.
        for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 10):
            os.close(os.open(files[number % 2], os.O_RDONLY))
        holder.kill()
    finally:
        daemon.signal_server(signal.SIGCONT)
    wait_for(lambda: daemon.used() == 2 * 4096 and daemon.status().clients == 1)
