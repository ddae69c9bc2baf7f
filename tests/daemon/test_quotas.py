"""Quotas for single users. The daemon reads an /etc/passwd of the test's own."""

import os
import signal
import threading
import time
from unittest import mock

import pytest

import shmd
from shmd_protos import users
from tests.harness.needs import need_program, need_root
from tests.harness.waiting import wait_for

ALICE, BOB, CAROL = 54321, 54322, 54323
MIB = 1 << 20
PASSWD = f"alice.b:x:{ALICE}:{ALICE}::/:/bin/sh\n"
CONFIG = f"""
[pools.cpu]
capacity = "16MiB"
quota = "2MiB"
[users."alice.b"]
quota = "50%"
[users.{BOB}]
quota = "1MiB"
"""


@pytest.fixture
def passwd(tmp_path):
    return tmp_path / "passwd"


@pytest.fixture
def with_passwd(passwd):
    need_root()
    script = 'mount --bind "$0" /etc/passwd && exec "$@"'
    return (need_program("unshare"), "--mount", "sh", "-c", script, str(passwd))


def room(me):
    """The most MiB that this user gets, and why not one more."""
    for size in range(17):
        try:
            me.client.acquire_array("probe", (size + 1) * MIB, "uint8")
        except shmd.OutOfMemory as error:
            return size, str(error)


def test_each_user_has_their_own_quota_and_a_reload_changes_it(
    start_daemon, rank, passwd, with_passwd
):
    passwd.write_text(PASSWD)
    daemon = start_daemon(config=CONFIG, prefix=with_passwd)
    users = alice, bob, carol = [rank(daemon, uid=uid) for uid in (ALICE, BOB, CAROL)]
    assert [user.run(room)[0] for user in users] == [8, 1, 2]
    assert "raise your quota, in your table under [users]" in bob.run(room)[1]
    assert "raise the pool's quota, under [pools.cpu]" in carol.run(room)[1]

    # Only her own quota makes her give way.
    alice.run(lambda me: me.client.acquire_array("kept", 4 * MIB, "uint8", keep=600).size)
    alice.hold("held", 4 * MIB, "uint8")
    assert len(daemon.client().list()) == 2
    assert alice.run(room)[0] == 4
    assert [info.name for info in daemon.client().list()] == ["/default/held"]

    daemon.config.write_text(CONFIG.replace("50%", "0").replace(str(BOB), str(CAROL)))
    daemon.replace_server("reload")
    assert [user.run(room)[0] for user in users] == [0, 2, 1]
    assert alice.run(lambda me: me.client.attach("held").numel()) == 4 * MIB

    for table, refusal in (
        ("alcie", "there is no user 'alcie', or the name service is down"),
        (ALICE, f"'alice.b' and '{ALICE}' under [users] are the same user"),
    ):
        daemon.config.write_text(f"{CONFIG}[users.{table}]\n")
        daemon.process.send_signal(signal.SIGHUP)
        line = f"reload refused, nothing changed: {daemon.config}: {refusal}"
        wait_for(lambda line=line: line in daemon.log(), line)
    assert alice.run(room)[0] == 0


def test_a_name_that_is_not_found_at_the_start_gets_its_quota_later(
    start_daemon, rank, passwd, with_passwd
):
    passwd.touch()
    daemon = start_daemon(config=CONFIG, prefix=with_passwd)
    assert "there is no user 'alice.b', or the name service is down" in daemon.log()
    alice = rank(daemon, uid=ALICE)
    assert alice.run(room)[0] == 2
    passwd.write_text(PASSWD)
    wait_for(lambda: alice.run(room)[0] == 8, "her quota applies", 60)


def test_a_name_service_that_hangs_holds_up_neither_the_start_nor_a_uid(
    start_daemon, rank, passwd, with_passwd
):
    os.mkfifo(passwd)
    # Without these two, Python and the shell would ask too.
    daemon = start_daemon(config=CONFIG, prefix=with_passwd, env={"HOME": "/", "SHELL": "/bin/sh"})
    assert [rank(daemon, uid=uid).run(room)[0] for uid in (ALICE, BOB)] == [2, 1]


@pytest.mark.cuda
def test_a_gpu_quota_holds_on_a_gpu_and_not_on_the_cpu(gpus):
    gpus.start_daemon(config=f'[users.{os.geteuid()}]\ngpu_quota = "4MiB"')
    process = gpus.rank().hold("cpu", 8 * MIB, "uint8")
    process.hold("fits", 4 * MIB, "uint8", device="cuda:0")
    with pytest.raises(shmd.OutOfMemory, match=r"0 B of 4\.0 MiB free.* your gpu_quota"):
        process.hold("more", 1, device="cuda:0")


def test_a_name_service_that_fails_or_hangs_only_delays_the_names(rank):
    def ask(me):
        answering, asked = threading.Event(), []

        def hang(uid):
            asked.append(uid)
            answering.wait()
            return mock.Mock(pw_name=f"user{uid}")

        uids = range(54400, 54410)
        with mock.patch("pwd.getpwuid", side_effect=KeyError) as failing:
            assert [users.user_name(54399) for _ in range(3)] == ["54399"] * 3
            assert failing.call_count == 1
        with mock.patch("pwd.getpwuid", hang), mock.patch.object(users, "_LOOKUP_SECONDS", 0.05):
            assert list(map(users.user_name, uids)) == list(map(str, uids))
            wait_for(lambda: asked == [54400])
            answering.set()
            wait_for(lambda: all(users.user_name(uid) == f"user{uid}" for uid in uids))
            later = time.monotonic() + 61
            with mock.patch.object(users, "time", mock.Mock(monotonic=lambda: later)):
                wait_for(lambda: users.user_name(54399) == "user54399")

    rank().run(ask)
