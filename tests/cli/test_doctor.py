import ctypes
import importlib.metadata
import json
import mmap
import os
import resource
import subprocess
from unittest import mock

import pytest

from shmd.cli import doctor as checks
from shmd_client.memory.cuda import devices
from shmd_client.process import libc
from shmd_protos.system import headroom
from shmd_protos.units import format_size
from tests.harness.needs import need, need_root

PR_SET_THP_DISABLE = 41
CLONE_NEWNS = 0x20000


@pytest.fixture
def doctor(command):
    def run(*flags, **options):
        done = command("doctor", "--json", *flags, **options)
        findings = json.loads(done.out)
        assert done.status == any(finding["level"] == "fail" for finding in findings)
        assert all(bool(f["remedy"]) == (f["level"] != "ok") for f in findings)
        return "\n".join("{level} {subject}: {text} -> {remedy}".format(**f) for f in findings)

    return run


def test_doctor_names_the_daemon_and_covers_every_subject(daemon, doctor):
    report = doctor()
    assert f"pid {daemon.server_pid} answers at {daemon.address} (from SHMD_ADDRESS)" in report
    for subject in ("version", "pool", "kernel", "huge pages", "limits", "memory", "gpu"):
        assert f" {subject}: " in report
    for level in headroom.measure():
        assert f"memory: {level.where} has " in report
        assert f" of {format_size(level.limit)} free" in report
    assert "fail " not in report


def test_doctor_fails_where_no_daemon_answers_and_still_checks_the_rest(doctor, tmp_path):
    report = doctor("--address", str(tmp_path))
    assert f"fail daemon: no daemon answers at {tmp_path}" in report
    assert f"-> Start one with `shmd serve --socket-dir {tmp_path} --metrics off`" in report
    assert "ok kernel" in report


def test_doctor_knows_a_users_own_daemon_and_warns_of_two(daemon, rank, doctor, no_daemon):
    alone = {"on": no_daemon, "env": no_daemon.variables}
    assert "the first client will start one" in doctor(**alone)
    assert no_daemon.keeper_pid() is None
    rank(**alone).hold("x", 1)
    assert f"answers at {no_daemon.own} (your own)" in doctor(**alone)
    assert f"warn daemon: a second daemon of yours runs at {no_daemon.own}" in doctor(
        env=no_daemon.variables
    )


def test_doctor_promises_no_huge_pages_where_pages_are_larger(daemon, doctor):
    report = doctor(on=daemon, before=lambda me: setattr(mmap, "PAGESIZE", 64 << 10))
    assert "huge pages: not sought, since pages are 64.0 KiB" in report


def before_linux_6_1(me):
    libc.MADV_COLLAPSE = 9999  # which this kernel refuses just as those do the real one


def test_doctor_measures_huge_pages_and_its_remedy_for_an_old_kernel_works(
    daemon, doctor, tmp_path
):
    need_root()
    setting = checks._SHMEM_ENABLED
    need(setting.exists() and "[never]" in setting.read_text(), "the default for huge pages")

    def within_size(me):
        """The setting is the whole machine's. A mount's option is the same for its own files."""
        before_linux_6_1(me)
        assert not ctypes.CDLL(None).unshare(CLONE_NEWNS)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-ohuge=within_size", "none", tmp_path], check=True)
        checks.memfd = mock.Mock(create=lambda _: os.open(tmp_path, os.O_TMPFILE | os.O_RDWR))

    def agrees_and_does_nothing(me):
        libc.madvise = lambda *arguments: True

    old = doctor(before=before_linux_6_1)
    assert "lacks MADV_COLLAPSE, which came with Linux 6.1 -> " in old
    assert f"echo within_size > {setting}" in old
    assert "ok huge pages" in doctor(before=within_size)
    assert "found no free 2 MiB" in doctor(before=agrees_and_does_nothing)


def test_doctor_names_a_setuid_launcher_but_not_a_plain_change_of_uid(daemon, rank, doctor):
    need_root()
    assert " process: " not in doctor()
    assert "warn process: this process has real uid 0 and effective uid 54321" in doctor(uid=54321)

    def hidden(me):
        os.setuid(54321)
        return [(finding.text, finding.remedy) for finding in checks._identity()]

    assert rank().run(hidden) == []


def test_doctor_finds_what_was_made_wrong(start_daemon, rank, doctor):
    daemon = start_daemon("--capacity", "1MiB")
    rank(daemon).hold("x", 1 << 18)
    resource.prlimit(daemon.server_pid, resource.RLIMIT_NOFILE, (1000, 1000))

    def spoil(me):
        import shmd.cli.doctor

        shmd.cli.doctor.__version__ = "99"
        headroom.measure = lambda: [headroom.Headroom("cgroup /job", 8 << 30, 1 << 20)]
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        resource.setrlimit(resource.RLIMIT_AS, (1 << 40, 1 << 40))
        assert not ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    report = doctor(on=daemon, before=spoil)
    for expected in (
        "warn pool: cpu uses 1.0 MiB of 1.0 MiB",
        "and this command 99 -> Upgrade",
        "warn limits: the daemon may open 1,000 files",
        "warn limits: ulimit -n is 100;",
        "warn limits: ulimit -v is 1.0 TiB",
        "warn memory: cgroup /job has 1.0 MiB of 8.0 GiB free",
        "warn huge pages: unavailable",
        "turned them off with PR_SET_THP_DISABLE",
    ):
        assert expected in report


@pytest.mark.cuda
@pytest.mark.stand_in
def test_doctor_lists_each_gpus_contexts_within_80_columns(gpus, doctor, terminal):
    frugal = gpus.rank().hold("a", 4, device="cuda:0")
    wasteful = gpus.rank().hold("b", 4, device="cuda:1")

    def touch_the_other_gpu(me):
        with devices.context_on_one_of([devices.by_ordinal(0)]):
            pass

    wasteful.run(touch_the_other_gpu)
    report = doctor(on=gpus.daemon)
    contexts = [line for line in report.splitlines() if f"pid {frugal.pid} " in line]
    assert len(contexts) == 1
    assert contexts[0].startswith("ok context: cuda:0: pid")
    assert "MiB" in contexts[0]
    assert f"warn context: pid {wasteful.pid} " in report
    assert "has contexts on cuda:0, cuda:1 -> " in report
    shell = terminal(gpus.daemon)
    for name in ("doctor", "status", "top --once", "ls"):
        lines = shell.run(f"shmd {name}")
        print(*lines, sep="\n")
        assert "cuda:1" in "".join(lines)
        # Only a path, which doctor keeps whole, may be longer.
        assert [line for line in lines if len(line) > 80 and " " in line.strip()] == []


def test_doctor_finds_nothing_wrong_with_a_python_that_has_no_torch(doctor):
    def uninstall(me):
        absent = importlib.metadata.PackageNotFoundError("torch")
        mock.patch("importlib.metadata.version", side_effect=absent).start()

    (line,) = (line for line in doctor(before=uninstall).splitlines() if "no torch" in line)
    assert line.startswith("ok version: ") and "NumPy arrays work" in line
