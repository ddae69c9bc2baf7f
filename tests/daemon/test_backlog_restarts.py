"""What has ended stays ended, though the server is replaced before it has freed all of it."""

import signal

import pytest

import shmd
from tests.harness.waiting import wait_for

COUNT, PAGE = 300, 4096
# The server signals itself at the first turn of its loop that finds condemned segments waiting. A
# signal from outside would hit that moment only by luck.
INTERRUPT = """
import os
if "SHMD_LAUNCH" in os.environ:
    from shmd.daemon.server.runtime import Runtime
    work = Runtime._work

    def interrupt(self):
        if self.registry.condemned and os.path.exists({flag!r}):
            os.unlink({flag!r})
            os.kill(os.getpid(), {number})
        work(self)

    Runtime._work = interrupt
"""


@pytest.fixture
def interrupted(start_daemon, tmp_path):
    """Starts a daemon. Also returns a function that makes a call which its server does not end."""

    def start(config, number=signal.SIGKILL):
        flag = tmp_path / "armed"
        patch = INTERRUPT.format(flag=str(flag), number=int(number))
        (tmp_path / "sitecustomize.py").write_text(patch)
        daemon = start_daemon(config=config, env={"PYTHONPATH": str(tmp_path)})

        def during(call):
            server = daemon.server_pid
            flag.touch()
            result = call()
            wait_for(lambda: daemon.server_pid != server, "a new server")
            return result

        return daemon, during

    return start


@pytest.mark.parametrize(
    ("limit", "number"),
    # A reload sends the server SIGTERM.
    [("capacity", signal.SIGKILL), ("quota", signal.SIGKILL), ("capacity", signal.SIGTERM)],
)
def test_what_was_evicted_for_room_stays_evicted(interrupted, limit, number):
    daemon, during = interrupted(f'[pools.cpu]\n{limit} = "{4 * COUNT}KiB"', number)
    client = daemon.client()
    for name in map(str, range(COUNT)):
        client.acquire_array(name, 1, keep=600)[0] = int(name)
        client.pools()  # so that they become idle in this order
    big = during(lambda: client.acquire_array("big", (COUNT - 1) * PAGE, "uint8"))
    assert daemon.used() == big.nbytes + PAGE
    assert [info.name for info in client.list()] == [f"/default/{COUNT - 1}", "/default/big"]
    assert client.attach_array(str(COUNT - 1)).item() == COUNT - 1
    with pytest.raises(shmd.NotFound, match="to make room"):
        client.attach_array("0", timeout=0)
    wait_for(lambda: daemon.open_segments() == 4, "the keeper and the server have two each")


def test_a_removed_queue_does_not_come_back_with_what_it_carried(interrupted):
    daemon, during = interrupted("")
    client = daemon.client()
    queue = client.queue("queue", keep=600)
    for name in map(str, range(COUNT)):
        queue.put(client.acquire_array(name, 1))
    queue.close()
    assert len(client.list()) > COUNT
    during(lambda: client.remove("queue"))
    daemon.wait_until_empty()


@pytest.mark.parametrize("end", ["limit", "expiry"])
def test_a_channel_does_not_come_back_with_part_of_its_history(interrupted, end):
    daemon, during = interrupted(f"[limits]\nsegments = {COUNT + 1}")
    client = daemon.client()
    channel = client.channel("channel", history=COUNT, keep=0.01 if end == "expiry" else 600)
    for version in range(COUNT):
        channel.publish(version)

    def end_it():
        channel.close()
        if end == "limit":
            client.acquire_array("one more", 1)

    during(end_it)
    daemon.wait_until_empty()
