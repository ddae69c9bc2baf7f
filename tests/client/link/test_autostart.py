import contextlib
import multiprocessing
import os
import resource
import signal
import socket
from pathlib import Path
from unittest import mock

import pytest

import shmd
from shmd_client.link import discovery, session
from shmd_client.process import clock
from tests.harness.clock import driven
from tests.harness.needs import need_root
from tests.harness.waiting import is_running, wait_for


def test_sixteen_racers_start_one_daemon(no_daemon, rank):
    def race(me, number):
        me.launch = discovery._launch = mock.Mock(wraps=discovery._launch)
        me.tensor = me.client.acquire("x", 16)
        me.tensor[number] = 1

    ranks = [rank(no_daemon, env=no_daemon.variables) for _ in range(16)]
    with driven(*ranks, speed=0.1):  # so that the first turn lasts, even on a busy machine
        for racer in [racer.start(race, number) for number, racer in enumerate(ranks)]:
            racer.result()
    assert ranks[0].run(lambda me: me.tensor.sum().item()) == 16
    assert no_daemon.log().count(" serving ") == 1
    assert "metrics off" in no_daemon.log()
    assert sum(racer.run(lambda me: me.launch.call_count) for racer in ranks) == 1


def test_racers_whose_turn_never_comes_still_end_up_with_one_daemon(no_daemon, rank):
    def race(me):
        def take_or_lose_the_turn(*arguments, take=discovery._take):
            return take(*arguments) or clock.jump(discovery._TURN_SECONDS)

        discovery._take = take_or_lose_the_turn
        with driven() as clock:
            return me.client.acquire("x", 1, init=lambda t: t.fill_(os.getpid()), keep=60).item()

    with socket.socket(socket.AF_UNIX) as turn, no_daemon.own.socket_path("starting") as path:
        turn.bind(path)
        ranks = [rank(no_daemon, env=no_daemon.variables) for _ in range(3)]
        assert len({racer.result() for racer in [each.start(race) for each in ranks]}) == 1
    assert no_daemon.log().count(" serving ") == 1


def test_a_start_that_outlasts_its_turn_lets_only_one_more_client_launch(no_daemon, rank):
    def wait_behind_two(me):
        """The clock stands still in the second turn, and reaches the third at the tenth look."""
        looks, listens = [], discovery.nobody_listens

        def look(address):
            looks.append(address)
            return listens(address)

        def now():
            return discovery._TURN_SECONDS * (0 if not looks else 1.5 if len(looks) < 10 else 2.5)

        clock.now, discovery.nobody_listens = now, look
        discovery._launch = launch = mock.Mock()
        address = me.client._link.address
        with socket.socket(socket.AF_UNIX) as first, socket.socket(socket.AF_UNIX) as second:
            assert discovery._take(first, address)
            assert discovery._take(second, address, 1)
            discovery.start_if_absent(address)
        return launch.call_count, len(looks)

    assert rank(no_daemon, env=no_daemon.variables).run(wait_behind_two) == (1, 11)


def test_a_slow_start_does_not_use_up_the_patience_for_the_daemon(no_daemon, rank):
    def start_slowly(me):
        launch, link = discovery._launch, me.client._link

        def launch_late(address):
            me.launched = True
            driver.jump(50)
            launch(address)

        def attempt(patience):
            me.left = patience
            link._greet(session.PATIENCE)

        discovery._launch = launch_late
        with driven() as driver:
            link._retry(attempt, session.PATIENCE)
        return me.launched and me.left

    assert rank(no_daemon, env=no_daemon.variables).run(start_slowly) > session.PATIENCE / 2


@pytest.mark.parametrize("free", range(5))
def test_a_client_too_short_of_descriptors_to_start_one_says_so(no_daemon, rank, free):
    def exhaust(me):
        client, spare = me.client, []
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        with contextlib.suppress(OSError):
            while True:
                spare.append(os.dup(0))
        for _ in range(free):
            os.close(spare.pop())
        try:
            client.list()
        finally:
            for descriptor in spare:
                os.close(descriptor)

    with pytest.raises(shmd.ShmdError, match=r"ulimit -n|Too many open files"):
        rank(no_daemon, env=no_daemon.variables).run(exhaust)


def test_a_child_forked_during_a_start_does_not_keep_the_turn(no_daemon, rank):
    def start_and_fork(me):
        launch = discovery._launch
        ready, parent = multiprocessing.Pipe()

        def fork_and_launch(address):
            if os.fork() == 0:
                ready.close()
                parent.send(None)
                parent.poll(60)
                os._exit(0)
            me.lifeline = ready
            ready.recv()
            launch(address)

        discovery._launch = fork_and_launch
        me.client.acquire("x", 1)
        return hasattr(me, "lifeline")

    assert rank(no_daemon, env=no_daemon.variables).run(start_and_fork)
    with socket.socket(socket.AF_UNIX) as turn:
        assert discovery._take(turn, no_daemon.own)


def test_it_is_detached_from_the_client_that_started_it(no_daemon, rank):
    variables = {**no_daemon.variables, "CUDA_VISIBLE_DEVICES": "3"}
    starter = rank(no_daemon, env=variables).hold("x", 1, init=lambda t: t.fill_(2), keep=60)
    keeper = no_daemon.keeper_pid()
    assert os.getsid(keeper) != os.getsid(starter.pid)
    assert b"CUDA_VISIBLE_DEVICES" not in Path(f"/proc/{keeper}/environ").read_bytes()
    starter.kill()
    later = rank(no_daemon, env=no_daemon.variables)
    assert later.run(lambda me: me.client.attach("x", timeout=0).item()) == 2


def test_it_does_not_keep_the_scheduling_and_soft_limits_of_that_client(no_daemon, rank):
    def confine(me):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        os.nice(1)
        for limit in (resource.RLIMIT_CPU, resource.RLIMIT_FSIZE):
            resource.setrlimit(limit, (1 << 20, resource.getrlimit(limit)[1]))
        me.client.pools()

    rank(no_daemon, env=no_daemon.variables).run(confine)
    keeper = no_daemon.keeper_pid()
    assert os.sched_getaffinity(keeper) >= os.sched_getaffinity(0)
    assert os.sched_getscheduler(keeper) == os.SCHED_OTHER
    soft, hard = resource.prlimit(keeper, resource.RLIMIT_CPU)
    assert soft == hard
    if rank(no_daemon).run(can_undo_nice):
        assert os.getpriority(os.PRIO_PROCESS, keeper) == 0
    rank(no_daemon, env=no_daemon.variables).hold("larger than that client's files", 1 << 20)


def can_undo_nice(me):
    os.nice(1)
    with contextlib.suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, 0)
    return os.nice(0) == 0


def test_one_whose_code_is_gone_makes_way_for_another(no_daemon, rank, tmp_path):
    variables = {**no_daemon.variables, "PYTHONPATH": str(tmp_path), "SHMD_IDLE_EXIT": "1"}
    holder = rank(no_daemon, env=variables).hold("x", 1, init=lambda t: t.fill_(4))
    keeper = no_daemon.keeper_pid()
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(1)")
    os.kill(holder.run(lambda me: me.client._link.status().pid), signal.SIGKILL)
    try:
        wait_for(lambda: not is_running(keeper))
    finally:
        if is_running(keeper):  # the fixture finds a keeper only through its server
            os.kill(keeper, signal.SIGTERM)
    assert "makes way" in no_daemon.log()
    assert rank(no_daemon, env=no_daemon.variables).run(lambda me: me.client.list()) == []
    assert holder.run(lambda me: me.tensor.item()) == 4


def test_it_exits_once_it_has_no_client_and_no_segment(no_daemon, rank):
    variables = {**no_daemon.variables, "SHMD_IDLE_EXIT": "0.2"}
    first = rank(no_daemon, env=variables).hold("x", 1, keep=1.5)
    keeper = no_daemon.keeper_pid()
    first.exit()
    wait_for(lambda: not is_running(keeper))
    assert "freed (expired)" in no_daemon.log()
    assert rank(no_daemon, env=variables).run(lambda me: me.client.acquire("x", 1).item()) == 0


def test_a_client_that_reaches_an_exiting_daemon_starts_the_next(no_daemon, rank):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as exiting:
        exiting.bind(f"\0{no_daemon.own.location[1:]}/descriptors.sock")
        exiting.listen()
        exiting.settimeout(20)
        client = rank(no_daemon, env=no_daemon.variables)
        client.start(lambda me: me.client.acquire("x", 1).item())
        exiting.accept()[0].close()
    assert client.result() == 0


def test_a_holder_is_warned_when_its_daemon_has_forgotten_everything(no_daemon, rank):
    holder = rank(no_daemon, env=no_daemon.variables).hold("x", 1, init=lambda t: t.fill_(6))
    keeper = no_daemon.keeper_pid()
    os.killpg(os.getpgid(keeper), signal.SIGKILL)

    def again(me):
        warned = pytest.warns(RuntimeWarning, match=r"still holds /slurm-\w+/x")
        with warned, pytest.raises(shmd.DaemonUnavailable, match="still held"):
            me.client.acquire("x", 1)
        return me.client.acquire("y", 1).item(), me.tensor.item()

    assert holder.run(again) == (0, 6)


def test_autostart_can_be_turned_off(no_daemon, rank):
    def attempt(me):
        with driven(speed=20):
            me.client.pools()

    with pytest.raises(shmd.DaemonUnavailable, match="SHMD_AUTOSTART"):
        rank(no_daemon, env={**no_daemon.variables, "SHMD_AUTOSTART": "0"}).run(attempt)
    assert no_daemon.keeper_pid() is None


def test_a_daemon_that_fails_to_start_says_why(no_daemon, rank):
    client = rank(no_daemon, env={**no_daemon.variables, "SHMD_IDLE_EXIT": "soon"})
    with pytest.raises(shmd.DaemonUnavailable, match="'soon' is not a duration"):
        client.run(lambda me: me.client.pools())


def test_another_users_socket_is_not_taken_for_our_daemon(no_daemon, rank):
    need_root()

    def occupy(me, name):
        me.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        me.socket.bind(name)
        me.socket.listen()

    other = rank(no_daemon, uid=54321)
    other.run(occupy, f"\0{no_daemon.own.location[1:]}/descriptors.sock")
    with pytest.raises(shmd.PermissionDenied, match="uid 54321"):
        rank(no_daemon, env=no_daemon.variables).run(lambda me: me.client.pools())
    other.kill()


def test_a_users_own_daemon_serves_nobody_else(no_daemon, rank):
    need_root()
    rank(no_daemon, env=no_daemon.variables).hold("x", 1)

    def intrude(me, address):
        session.Session._trusted = lambda self, connection: connection
        shmd.Client(address).list()

    with pytest.raises(shmd.PermissionDenied, match="serves only uid 0"):
        rank(no_daemon, uid=54321).run(intrude, str(no_daemon.own))
