"""A denial is not blamed on a limit. SELinux is simulated, by giving the client what it would."""

import contextlib
import ctypes
import errno
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import shmd
from shmd_client import native
from shmd_protos.address import DESCRIPTOR_SOCKET
from shmd_protos.framing import send_packet
from shmd_protos.v1 import descriptors_pb2 as wire
from tests.harness.needs import need_root

PR_SET_DUMPABLE = 4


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
        with pytest.raises(shmd.PermissionDenied, match=r"descriptors to spare.*SELinux.*ausearch"):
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
        pytest.raises(shmd.PermissionDenied, match=r"may not map.*SELinux"),
    ):
        client.attach_array("kept")
    client.remove("kept")


def test_a_setuid_launcher_is_named_when_it_hides_names_and_sockets(daemon, rank):
    need_root()

    def launched(me):
        me.client.attach_array, shmd.private_bytes  # noqa: B018, as root may be needed to import
        os.setresuid(54321, 54322, 54322)

    def private_bytes(me):
        me.array = me.client.acquire_array("y", 1, readonly=True)
        return shmd.private_bytes(me.array)

    rank(uid=54321).run(lambda me: me.client.acquire_array("x", 1, keep=60))
    process, both = rank(), "real uid 54321 and effective uid 54322"
    process.run(launched)
    with pytest.raises(shmd.NotFound, match=both):
        process.run(lambda me: me.client.attach_array("x", timeout=0))
    with pytest.raises(shmd.Timeout, match=both):
        process.run(lambda me: me.client.attach_array("x", timeout=0.01))
    with pytest.raises(shmd.PermissionDenied, match=r"not dumpable.*PR_SET_DUMPABLE"):
        process.run(private_bytes)
    process.run(lambda me: ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, ctypes.c_ulong(1)))
    assert process.run(private_bytes) == 0

    os.chown(daemon.root, 54321, -1)
    daemon.root.chmod(0o700)
    process = rank()
    process.run(launched)
    with pytest.raises(shmd.PermissionDenied, match=both):
        process.run(lambda me: me.client.list())
