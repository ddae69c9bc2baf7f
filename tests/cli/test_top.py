import json
import re

import pytest

from tests.harness.needs import need_root
from tests.harness.waiting import wait_for


def tables(text):
    return [[re.split(" {2,}", line) for line in part.splitlines()] for part in text.split("\n\n")]


def test_top_ranks_users_and_segments_by_size(start_daemon, rank, command):
    need_root()
    daemon = start_daemon("--capacity", "8MiB")
    rank(daemon, uid=4001).hold("small", 1 << 20, "uint8", keep="forever").exit()
    holder = rank(daemon, uid=4002).hold("large", 3 << 20, "uint8")
    heading, pools, users, segments, holders = tables(command("top", on=daemon).out)
    assert heading[0][2:] == ["clients: 1", "segments: 2", "waiters: 0"]
    assert pools[1] == ["cpu", "cpu", "4.0 MiB", "0 B", "8.0 MiB", "50%"]
    assert users[1:] == [
        ["4002", "cpu", "3.0 MiB", "-", "-", "0 B", "1"],
        ["4001", "cpu", "1.0 MiB", "-", "-", "1.0 MiB", "1"],
    ]
    assert segments[1:] == [
        ["/default/large", "4002", "cpu", "3.0 MiB", f"held by pid {holder.pid}"],
        ["/default/small", "4001", "cpu", "1.0 MiB", "kept forever"],
    ]
    assert [row[0] for row in holders] == ["PID", str(holder.pid)]
    own = command("top", on=daemon, uid=4001).out
    assert ["(others)", "cpu", "3.0 MiB", *"----"] in tables(own)[2]
    assert not re.search(r"large|\b4002\b", own)


def test_root_sees_each_users_quota_and_a_user_only_their_own(start_daemon, rank, command):
    need_root()
    config = '[pools.cpu]\nquota = "37MiB"\n[users.4001]\nquota = "4MiB"\n[users.4003]\nquota = 0'
    daemon = start_daemon(config=config)
    rank(daemon, uid=4001).hold("a", 4 << 20, "uint8")
    rank(daemon, uid=4002).hold("b", 1 << 20, "uint8")
    root, *others = quotas = [
        ["root", "cpu", "0 B", "37.0 MiB", "0%"],
        ["4001", "cpu", "4.0 MiB", "4.0 MiB", "100%"],
        ["4002", "cpu", "1.0 MiB", "37.0 MiB", "3%"],
        ["4003", "cpu", "0 B", "0 B", "-"],
    ]
    assert tables(command("status", on=daemon).out)[2][1:] == quotas
    ranked = [row[:5] for row in tables(command("top", on=daemon).out)[2][1:]]
    assert ranked == [*others[:2], root, others[2]]
    assert tables(command("status", on=daemon, uid=4002).out)[2][1:] == [others[1]]
    own = tables(command("top", on=daemon, uid=4002).out)[2][1:]
    assert [row[:5] for row in own] == [["(others)", "cpu", "4.0 MiB", "-", "-"], others[1]]
    report = json.loads(command("doctor", "--json", on=daemon, uid=4001).out)
    found = [(line["level"], line["text"]) for line in report if line["subject"] == "quota"]
    assert found == [("warn", "4001 uses 4.0 MiB of 4.0 MiB on cpu")]
    assert not daemon.status().pools[0].users  # for a caller who has not said who they are
    for user, mib in {"4001": 4, "4002": 37, "4003": 0}.items():
        assert daemon.metric("shmd_user_quota_bytes", pool="cpu", user=user) == mib << 20


def test_top_follows_the_daemon_live_and_gives_the_terminal_back(daemon, rank, terminal):
    shell = terminal(daemon)
    shell.enter("before=$(stty -g); shmd top -n 100ms; echo exit: $?")
    shell.wait_for("segments: 0")
    holder = rank()
    holder.run(
        lambda me: setattr(
            me, "all", [me.client.acquire(f"{'deep/' * 20}{i}", 1024 * i) for i in range(1, 100)]
        )
    )
    lines = shell.wait_for("/deep/99 ")
    assert lines[0].startswith("shmd ")  # nothing has scrolled off
    assert lines[-4].endswith(f"held by pid {holder.pid}")
    assert lines[-1].startswith(f"{holder.pid}  python")
    assert max(map(len, lines)) <= 80
    daemon.replace_server()
    holder.kill()
    wait_for(lambda: "deep" not in "".join(shell.screen()))
    shell.press("q")
    shell.wait_for("exit: 0")
    assert shell.run('[ "$before" = "$(stty -g)" ] && echo same') == ["same"]


@pytest.mark.parametrize("interval", ["0", "soon", "forever"])
def test_top_refuses_a_bad_interval(command, module_daemon, interval):
    done = command("top", "--interval", interval, on=module_daemon)
    assert (done.status, repr(interval) in done.err) == (1, True)
