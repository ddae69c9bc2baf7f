"""Each test provokes an error, does what its message says, and then succeeds."""

import queue
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import shmd
from tests.harness.waiting import wait_for

MIB = 1 << 20
AWKWARD = """it's a "name" $HOME; *"""


def refusal(call, kind=shmd.ShmdError, tries=5000):
    """Calls `call(0)`, `call(1)` and so on, and returns the message of the first that fails."""
    with pytest.raises(kind) as caught:
        for step in range(tries):
            call(step)
    return str(caught.value)


def pasted(message, start):
    """The quoted command, as arguments for a shell that finds this `shmd`."""
    command = re.search(f"`({start}.*?)`", message)[1]
    return ["sh", "-c", f"exec {shlex.quote(sys.executable)} -m {command}"]


@pytest.mark.parametrize("nbytes", [1000, 4 * MIB], ids=["rings", "large items"])
def test_a_pool_that_a_queue_has_filled(start_daemon, nbytes):
    client = start_daemon("--capacity", "24MiB").client()
    item, jobs = bytes(nbytes), client.queue("jobs")
    message = refusal(lambda _: jobs.put(item), shmd.OutOfMemory, 30_000)
    assert "shmd rm" not in message and "unnamed" not in message
    named = client.queue(re.search(r'largest: "(.*?)".*get items.*maxsize=', message)[1])
    while not named.empty():
        named.get()
    named.close()
    jobs.put(item)
    jobs.close()
    bounded = client.queue("bounded", maxsize=2)
    assert "get some" in refusal(lambda _: bounded.put(item, timeout=0.01), queue.Full)
    bounded.get()
    bounded.put_nowait(item)


def test_a_pool_that_is_held_and_then_kept(start_daemon):
    daemon = start_daemon("--capacity", "8MiB")
    client = daemon.client()

    def create(name, **options):
        return client.acquire_array(name, 6 * MIB, "uint8", **options)

    held = create("held")
    message = refusal(lambda _: create("next"))
    assert "drop every reference" in message and "shmd rm" not in message
    del held
    create(AWKWARD, keep="forever")
    for provoke in (lambda _: create("next"), lambda _: client.acquire_array(AWKWARD, 1, "int8")):
        subprocess.run(pasted(refusal(provoke), "shmd rm"), env=daemon.env, check=True, timeout=60)
        provoke(0)
        create(AWKWARD, keep="forever")
    eval(re.search(r"(client\.remove\(.*\)) or `", refusal(lambda _: create("next")))[1])
    create("next")


@pytest.mark.parametrize("kind", ["event", "counter", "queue", "channel", "barrier", "lock"])
def test_the_limit_on_segments_with_a_name_for_each_step(start_daemon, kind):
    client = start_daemon(config="[limits]\nsegments = 20").client()

    def open_(name):
        return getattr(client, kind)(str(name), *[1] * (kind == "barrier"))

    message = refusal(open_, shmd.LimitReached)
    assert f"close() on each {kind}" in message and "ulimit" not in message
    open_(re.search(r'such as "(.*?)"', message)[1]).close()
    for step in range(100, 150):
        open_(step).close()


def test_the_limit_on_tickets_and_raising_it(start_daemon):
    daemon = start_daemon(config="[limits]\ntickets = 10")
    client = daemon.client()
    jobs, event = client.queue("jobs"), client.event("event")
    message = refusal(lambda _: jobs.put(event), shmd.LimitReached)
    assert re.search('queue "/default/jobs": get items', message)
    jobs.get()
    jobs.put(event)
    key, table, path = re.search(r"raise `(\w+)` under (\S+)\. .* rereads (\S+)", message).groups()
    with open(path, "w") as file:
        file.write(f"{table}\n{key} = 100")
    daemon.replace_server("reload")
    for _ in range(20):
        jobs.put(event)


def test_a_process_that_can_map_no_more(rank):
    def exhaust(me):
        import mmap

        events = [me.client.event(f"step-{step}") for step in range(50)]
        filler = []
        with open("/proc/sys/vm/max_map_count") as limit, open("/proc/self/maps") as maps:
            room = int(limit.read()) - len(maps.readlines())
        if room > 2_000_000:
            return None
        filler += (mmap.mmap(-1, 1) for _ in range(room - 30))
        message = refusal(lambda step: me.client.event(f"more-{step}"), shmd.OutOfMemory)
        for event in events:
            event.close()
        me.client.event("next")
        return message

    if (message := rank().run(exhaust)) is None:
        pytest.skip("vm.max_map_count is too high to reach")
    assert re.search(r"vm.max_map_count\..*close\(\) on each event", message)


def test_no_daemon_in_a_folder_with_an_awkward_name(tmp_path):
    client = shmd.Client(tmp_path / AWKWARD, timeout=1)
    command = pasted(refusal(lambda _: client.pools(), shmd.DaemonUnavailable), "shmd serve")
    with subprocess.Popen(command) as daemon:
        try:
            wait_for((tmp_path / AWKWARD / "shmd.sock").exists)
            assert not np.any(shmd.Client(tmp_path / AWKWARD).acquire_array("x", 1, "int8"))
            second = subprocess.run(command, capture_output=True, text=True, timeout=60)
            subprocess.run(pasted(second.stderr, "shmd status"), check=True, timeout=60)
        finally:
            daemon.terminate()
