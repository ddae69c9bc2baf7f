import json
import os
import re
import subprocess
import sys

import shmd
from shmd.cli.output import width_of
from tests.harness.daemon import SHMD
from tests.harness.needs import need_root
from tests.harness.waiting import wait_for

ODD_NAMES = ["[red]x[/red]", "[/]", ":smile:", "%s %(x)d {0}", "<3>high", "\u91cd\u307f", "a\\b"]


def rows(text):
    """Of the first table."""
    lines = text.split("\n\n")[0].splitlines()
    return {row[0]: row[1:] for row in (re.split(" {2,}", line) for line in lines)}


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


def test_holders_show_their_command_as_plain_text(daemon, rank, command, tmp_path):
    (tmp_path / "train.py").write_text(
        "import shmd; x = shmd.Client().acquire_array('x', 1); print(flush=True); input()"
    )
    odd = [b"--title=\x1b[2J\n\xff", "\u91cd\u202e".encode(), b"y" * 100_000]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    words = [sys.executable, "train.py", *odd]
    with subprocess.Popen(words, cwd=tmp_path, env=daemon.env, **pipes) as holder:
        holder.stdout.readline()
        start = f"{os.path.basename(sys.executable)} train.py --title="
        shown = re.escape(f"{holder.pid}  {start}\\x1b[2J\\n\\xff \u91cd\\u202e ") + r"y+\.\.\."
        for view in ("ls", "top"):
            assert re.fullmatch(shown, command(view).out.splitlines()[-1])
        [[whole]] = [info["holder_commands"] for info in json.loads(command("ls", "--json").out)]
        assert whole.startswith(f"{start}\x1b[2J\n\\xff ") and len(whole) == 200
        assert "train.py" not in daemon.scrape() + daemon.log()
        holder.communicate(b"\n")


def test_only_root_is_shown_another_users_command(rank, command):
    """A pid in a listing may have passed to another user's process, as this one does."""
    need_root()
    holder = rank(uid=4001).hold("a", 1)
    assert f"\n{holder.pid}  python" in command("ls", uid=4001).out
    changer = rank()
    changer.run(lambda me: os.seteuid(4002))
    changer.run(lambda me: setattr(me, "b", shmd.Client().acquire_array("b", 1)))
    changer.run(lambda me: os.seteuid(0))
    own = command("ls", uid=4002).out
    assert f"held by pid {changer.pid}" in own and "python" not in own
    assert f"\n{changer.pid}  python" in command("ls").out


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
