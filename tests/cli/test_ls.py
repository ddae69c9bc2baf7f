import json
import re
import subprocess

from shmd.cli.output import width_of
from tests.harness.daemon import SHMD
from tests.harness.needs import need_root
from tests.harness.waiting import wait_for

ODD_NAMES = ["[red]x[/red]", "[/]", ":smile:", "%s %(x)d {0}", "<3>high", "\u91cd\u307f", "a\\b"]


def rows(text):
    return {row[0]: row[1:] for row in (re.split(" {2,}", line) for line in text.splitlines())}


def test_ls_says_why_each_segment_is_alive(daemon, rank, command):
    first = rank().hold("held", (2, 3), "int64")
    second = rank().hold("held", (2, 3), "int64")
    then = rank().hold("then", 1, keep=600)
    rank().hold("forever", 1, keep="forever").exit()
    rank().hold("timer", 1, keep=7500).exit()
    gone = rank().hold("gone", 1)
    gone.run(lambda me: me.client.remove("gone"))
    filler = rank().start(
        lambda me: me.client.acquire("slow", 1, init=lambda _: me.client.attach("never"))
    )
    daemon.wait_for_waiters(1)
    low, high = sorted((first.pid, second.pid))
    assert rows(command("ls").out) == {
        "NAME": ["HOLDS", "SIZE", "ALIVE BECAUSE"],
        "/default/held": ["int64[2,3]", "48 B", f"held by pid {low}, {high}"],
        "/default/then": ["float32[1]", "4 B", f"held by pid {then.pid}, then kept 10 min"],
        "/default/forever": ["float32[1]", "4 B", "kept forever"],
        "/default/timer": ["float32[1]", "4 B", "kept 2 h more"],
        "/default/gone (removed)": ["float32[1]", "4 B", f"held by pid {gone.pid}"],
        "/default/slow": ["float32[1]", "4 B", f"being filled by pid {filler.pid}"],
    }
    [found] = json.loads(command("ls", "--json", "fore").out)
    expected = {"name": "/default/forever", "shape": [1], "holders": [], "expires": "forever"}
    assert expected.items() <= found.items()
    assert command("ls", "/other").out == "No segments start with /other.\n"
    assert command("ls", "--json", "/other").out == "[]\n"


def test_root_sees_users_and_a_user_only_their_own(rank, command):
    need_root()
    rank(uid=4001).hold("a", 1)
    rank(uid=4002).hold("b", 1)
    assert [row[0] for row in rows(command("ls").out).values()] == ["USER", "4001", "4002"]
    assert list(rows(command("ls", uid=4001).out)) == ["NAME", "/default/a"]


def test_a_name_stays_plain_text_in_every_table_and_log(daemon, rank, terminal):
    names = [*ODD_NAMES, "long/" * 30 + "end"]
    rank().run(lambda me: setattr(me, "all", [me.client.acquire(name, 1) for name in names]))
    shell = terminal(daemon)
    assert set(rows(daemon.run("ls").stdout)) == {"NAME", *(f"/default/{n}" for n in names)}
    screens = [shell.run("shmd ls"), shell.run("shmd top --once")]
    for lines in screens:
        assert max(map(width_of, lines)) <= 80
    removed = daemon.run("rm", *ODD_NAMES).stdout
    wait_for(lambda: daemon.log().count("removed by") == len(ODD_NAMES))
    for text in (*map("\n".join, screens), removed, daemon.log()):
        assert [name for name in ODD_NAMES if f"/default/{name}" not in text] == []


def test_ls_copes_with_an_ascii_terminal_and_a_closed_pipe(daemon, rank):
    rank().run(lambda me: setattr(me, "all", [me.client.acquire(n, 1) for n in ODD_NAMES]))
    assert "\\u91cd" in daemon.run("ls", prefix=("env", "PYTHONIOENCODING=ascii")).stdout
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    for unbuffered in ("", "1"):
        env = {**daemon.env, "PYTHONUNBUFFERED": unbuffered}
        with subprocess.Popen([*SHMD, "ls", "--json"], env=env, **pipes) as process:
            process.stdout.close()
            assert process.stderr.read() == b""
