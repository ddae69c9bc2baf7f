"""A denial is not blamed on a limit. SELinux is simulated, by giving the client what it would."""

import contextlib
import errno
import mmap
import os
import socket
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch

import shmd
from shmd.daemon.errors import CannotStart
from shmd.daemon.server import leases
from shmd_client import native
from shmd_client.link.presence import Presence
from shmd_protos.address import DESCRIPTOR_SOCKET
from shmd_protos.framing import send_packet
from shmd_protos.system import memfd
from shmd_protos.v1 import descriptors_pb2 as wire
from tests.harness.needs import need_root


def test_a_descriptor_dropped_below_the_limit_is_a_denial(tmp_path, command):
    def answer():
        """With more descriptors than a client has room for, the kernel sets the same flag."""
        with listener.accept()[0] as connection:
            connection.recv(4096)
            reply = wire.DescriptorReply(welcome=wire.Welcome(token="t"))
            send_packet(connection, reply.SerializeToString(), [listener.fileno()] * 20)

    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with contextlib.closing(listener), ThreadPoolExecutor(1) as server:
        listener.bind(str(tmp_path / DESCRIPTOR_SOCKET))
        listener.listen()
        listener.settimeout(60)
        server.submit(answer)
        with pytest.raises(shmd.PermissionDenied, match=r"descriptors to spare.*shmd doctor"):
            shmd.Client(tmp_path).list()
        server.submit(answer)
        report = command("doctor", "--address", str(tmp_path))
    assert report.status == 1
    assert "SELinux" in report.out
    assert "-> Under SELinux, `ausearch" in report.out


def test_a_forbidden_mapping_is_not_a_shortage(client):
    forbidden = PermissionError(errno.EACCES, "Permission denied")
    client.acquire_array("kept", 1, keep=600)
    with (
        mock.patch.object(native.core, "Region", side_effect=forbidden),
        pytest.raises(shmd.PermissionDenied, match=r"may not map.*shmd doctor"),
    ):
        client.attach_array("kept")
    client.remove("kept")


def test_what_a_setuid_launcher_hides_is_refused_with_a_pointer_to_the_doctor(daemon, rank):
    need_root()

    def launched(me):
        me.client.attach_array, shmd.private_bytes  # noqa: B018, as root may be needed to import
        os.setresuid(54321, 54322, 54322)

    def private_bytes(me):
        me.array = me.client.acquire_array("y", 1, readonly=True)
        return shmd.private_bytes(me.array)

    rank(uid=54321).run(lambda me: me.client.acquire_array("x", 1, keep=60))
    process = rank()
    process.run(launched)
    with pytest.raises(shmd.NotFound):
        process.run(lambda me: me.client.attach_array("x", timeout=0))
    assert process.run(private_bytes) == 0

    os.chown(daemon.root, 54321, -1)
    daemon.root.chmod(0o700)
    process = rank()
    process.run(launched)
    with pytest.raises(shmd.PermissionDenied, match=r"may not open the sockets.*shmd doctor"):
        process.run(lambda me: me.client.list())


def test_a_sandbox_that_has_the_locks_is_not_judged_by_its_name(rank):
    def use(me):
        with mock.patch.object(leases, "is_gvisor", lambda: True), warnings.catch_warnings():
            warnings.simplefilter("error")
            leases.check_kernel()
            me.client.lock("lock").acquire()

    owner = rank()
    owner.run(lambda me: me.client.lock("lock", keep=60).acquire())
    owner.kill()
    with pytest.raises(shmd.PeerDied):
        rank().run(use)


def test_a_sandbox_with_a_lock_table_of_its_own_takes_no_living_peer_for_dead(rank):
    def enter_sandbox(me):
        def take(reply, descriptors):
            """There, the daemon's file is one on which nobody has a lock."""
            descriptors[1] = memfd.create("sandboxed")
            return real(reply, descriptors)

        real = Presence.take
        warned = pytest.warns(RuntimeWarning, match="cannot see the daemon's file locks")
        with mock.patch.object(Presence, "take", take), warned:
            return me.client.acquire_array("large", 64 << 20, "uint8")[-1]

    owner, sandboxed = rank(), rank()
    owner.run(lambda me: me.client.lock("lock").acquire())
    assert sandboxed.run(enter_sandbox) == 0
    with pytest.raises(shmd.ShmdError, match="cannot tell that another has died"):
        sandboxed.run(lambda me: me.client.lock("lock").acquire(recover=True))
    owner.run(lambda me: me.client.lock("lock").release())


@pytest.mark.parametrize(
    ("module", "name", "value", "problem"),
    [
        (leases, "_FIXED_SIZE", 0, "lets a sealed memfd shrink"),
        # An event that a memfd never has: IN_MOVE_SELF.
        (leases, "_IN_CLOSE", 0x800, "does not report that a memfd was closed"),
    ],
)
def test_a_kernel_that_takes_seals_or_watches_and_ignores_them_is_refused(
    monkeypatch, module, name, value, problem
):
    monkeypatch.setattr(module, name, value)
    with pytest.raises(CannotStart, match=problem):
        leases.check_kernel()


def test_after_setuid_only_what_was_written_is_private_or_sent_by_value(daemon, rank):
    need_root()

    def send(me):
        def sizes():
            sent = [len(ForkingPickler.dumps(part)) >> 20 for part in parts]
            return sent, shmd.private_bytes(parts)

        def load(name):
            return me.client.load(name, lambda: [torch.ones(1 << 18) for _ in range(3)])

        parts = load("x")
        sizes()  # root may be needed to import
        os.seteuid(54321)
        assert not os.access("/proc/self/pagemap", os.R_OK, effective_ids=True)
        before = sizes()
        parts[1][5000] = 2
        return before, sizes()

    assert rank().run(send) == (([0, 0, 0], 0), ([0, 1, 0], mmap.PAGESIZE))
