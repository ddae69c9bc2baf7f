"""What tests/deploy/test_unit.py cannot make a real systemd hold."""

import os
import resource
import socket

import pytest

from shmd.daemon.errors import CannotStart
from shmd.daemon.persistence import systemd
from shmd_protos.framing import close_all, send_packet
from shmd_protos.system import memfd
from tests.harness.needs import need


@pytest.fixture
def store(monkeypatch):
    held = {}
    monkeypatch.setattr(systemd, "_supervising", lambda: True)
    monkeypatch.setattr(systemd, "_forget", lambda name: None)
    monkeypatch.setattr(systemd, "_store", lambda name, file: held.update({name: os.dup(file)}))
    monkeypatch.setattr(systemd, "_stored", lambda: {k: os.dup(v) for k, v in held.items()})
    yield held
    close_all(held.values())


def test_more_descriptors_than_one_queue_takes_come_back_in_order_and_twice(store):
    count, limits = 17_000, resource.getrlimit(resource.RLIMIT_NOFILE)
    need(limits[1] > count + 1000, "a high limit on descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    files = [memfd.create("test") for _ in range(7)]
    try:
        assert systemd.save_entries((b"%d" % i, b"record", [files[i % 7]]) for i in range(count))
        for _ in range(2):
            changes = list(systemd.load_entries().changes())
            found = [(key, os.fstat(file).st_ino) for key, _, (file,) in changes]
            close_all(file for _, _, (file,) in changes)
            assert found == [(b"%d" % i, os.fstat(files[i % 7]).st_ino) for i in range(count)]
    finally:
        close_all(files)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_another_releases_layout_is_refused_rather_than_ignored(monkeypatch):
    monkeypatch.setenv("LISTEN_PID", str(os.getpid()))
    monkeypatch.setenv("LISTEN_FDNAMES", "shmd-parked-2")
    with pytest.raises(CannotStart, match="install the release that left them"):
        systemd.load_entries()


def test_damaged_entries_are_refused_rather_than_ignored(store):
    reader, writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with writer, open(memfd.create("test"), "wb", buffering=0) as file:
        file.write(b"\xff" * 9)
        send_packet(writer, b".", [file.fileno()])
    store["shmd-parked-1"] = reader.detach()
    with pytest.raises(CannotStart, match="damaged"):
        systemd.load_entries()


def test_saving_reports_a_systemd_that_has_gone(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "gone"))
    assert not systemd.save_entries([(b"key", b"record", [])])
    assert "cannot leave 1 entries with systemd" in caplog.text
