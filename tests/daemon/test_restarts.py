import math
import os
import pickle
import random
import signal
import time
from multiprocessing.reduction import ForkingPickler

import pytest

from tests.harness.clock import driven
from tests.harness.waiting import is_running, wait_for


@pytest.mark.parametrize("how", ["kill", "reload"])
def test_everything_is_as_it_was(daemon, rank, tmp_path, how):
    client, go = daemon.client(), tmp_path / "go"
    holder = rank().hold("held", 1, init=lambda t: t.fill_(1))
    client.acquire("timed", 1, init=lambda t: t.fill_(2), keep=500)
    client.acquire("forever", 1, init=lambda t: t.fill_(3), keep="forever")
    sent = bytes(ForkingPickler.dumps(client.acquire("sent", 1, init=lambda t: t.fill_(4))))
    removed = client.acquire("removed", 1)
    client.remove("removed")

    def fill(me):
        me.tensor = me.client.acquire("slow", 1, init=lambda t: (wait_for(go.exists), t.fill_(5)))

    creator = rank().start(fill)
    wait_for(lambda: [info for info in client.list("slow") if info.holders])
    waiter = rank().start(lambda me: me.client.acquire("slow", 1).item())
    daemon.wait_for_waiters(1)
    before = client.list()

    daemon.replace_server(how)

    after = client.list()
    assert [vars(i) | {"expires": 0} for i in after] == [vars(i) | {"expires": 0} for i in before]
    timers = {old.name: (old.expires, new.expires) for old, new in zip(before, after, strict=True)}
    assert 450 < timers["/default/timed"][1] < timers["/default/timed"][0]
    assert timers["/default/forever"] == (math.inf, math.inf)
    go.touch()
    assert (creator.result(), waiter.result()) == (None, 5)
    assert [client.attach(name).item() for name in ("held", "timed", "forever")] == [1, 2, 3]
    assert pickle.loads(sent).item() == 4
    assert daemon.metric("shmd_server_restarts_total") == 1
    for name in ("timed", "forever"):
        client.remove(name)
    del removed
    holder.kill()
    creator.exit()
    daemon.wait_until_empty()


def test_those_who_died_meanwhile_are_cleaned_up(daemon, rank):
    holder = rank().hold("x", 1)
    creator = rank().start(lambda me: me.client.acquire("y", 1, init=lambda _: signal.pause()))
    wait_for(lambda: len(daemon.client().list()) == 2)
    server = daemon.server_pid
    daemon.process.send_signal(signal.SIGSTOP)
    os.kill(server, signal.SIGKILL)
    wait_for(lambda: not is_running(server))
    holder.kill()
    creator.kill()
    daemon.process.send_signal(signal.SIGCONT)
    assert daemon.client().list() == []
    wait_for(lambda: daemon.server_pid != server)
    daemon.wait_until_empty()
    assert daemon.metric("shmd_client_crashes_total") == 2


def test_a_kept_channel_keeps_its_versions_if_its_holder_died_meanwhile(daemon, rank):
    publisher = rank()
    publisher.run(lambda me: me.client.channel("c", keep=500).publish("checkpoint"))
    server = daemon.server_pid
    daemon.process.send_signal(signal.SIGSTOP)
    os.kill(server, signal.SIGKILL)
    wait_for(lambda: not is_running(server))
    publisher.kill()
    daemon.process.send_signal(signal.SIGCONT)
    assert daemon.client().channel("c").latest(timeout=0) == (1, "checkpoint")


def test_a_wait_keeps_its_deadline(daemon, rank):
    waiter = rank()
    with driven(waiter) as clock:
        waiter.start(lambda me: me.client.attach("x", timeout=60))
        daemon.wait_for_waiters(1)
        clock.jump(59)
        daemon.replace_server()
        # The new server reports only the part that it was asked to wait.
        with pytest.raises(TimeoutError, match=r"Gave up after [012](\.\d+)? s"):
            waiter.result(30)


def test_calls_in_flight_carry_on_through_kills_at_random_instants(daemon, rank, tmp_path):
    stop = tmp_path / "stop"

    def work(me, name):
        rounds = 0
        while not stop.exists():
            rounds += 1
            tensor = me.client.acquire(name, 1, init=lambda t: t.add_(rounds), keep="forever")  # noqa: B023
            sent = ForkingPickler.dumps(tensor)
            del tensor
            me.client.remove(name)
            assert pickle.loads(sent).item() == rounds
        return rounds

    workers = [rank().start(work, name) for name in "ab"]
    chooser = random.Random(0)
    for _ in range(12):
        time.sleep(chooser.uniform(0.06, 0.12))
        daemon.replace_server(chooser.choice(["kill", "kill", "kill", "reload"]))
    stop.touch()
    assert all(worker.result() > 1 for worker in workers)
    # A ticket whose Redeem the server died answering is left on a short timer.
    assert all(0 < info.expires <= 30 for info in daemon.client().list())


DIES_IN_REDEEM = """
import fcntl, os, sys
if "-c" in sys.orig_argv and os.path.exists({flag!r}):
    from shmd.daemon.server.api.descriptor_socket import Connection
    from shmd.daemon.server.operations import Answer
    send = Connection.send

    def die(self, answer):
        sent = answer.reply.segment.id and answer.descriptors
        if not sent or fcntl.fcntl(sent[0], fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
            return send(self, answer)
        if {after_reply}:
            send(self, Answer(answer.reply, sent))
        os.unlink({flag!r})
        os._exit(1)

    Connection.send = die
"""


@pytest.mark.parametrize("after_reply", [False, True])
def test_a_server_that_dies_in_redeem_neither_loses_nor_leaks_the_segment(
    start_daemon, rank, tmp_path, after_reply
):
    flag = tmp_path / "armed"
    flag.touch()
    patch = DIES_IN_REDEEM.format(flag=str(flag), after_reply=after_reply)
    (tmp_path / "sitecustomize.py").write_text(patch)
    daemon = start_daemon(env={"PYTHONPATH": str(tmp_path)})

    def send(me):
        from shmd_client.memory import segments
        from tests.harness.mappings import mapping_of

        mapping = mapping_of(me.client.acquire("x", 1, init=lambda t: t.fill_(9)))
        return mapping.segment.id, segments.lend(mapping)

    def receive(me, segment, ticket):
        from shmd_client.memory import segments

        return segments.redeem(me.client._link, segment, ticket, True).tensor().item()

    assert rank(daemon).run(receive, *rank(daemon).run(send)) == 9
    left = [info.expires for info in daemon.client().list()]
    assert not flag.exists()
    assert len(left) == after_reply
    assert all(0 < seconds <= 30 for seconds in left)


@pytest.mark.parametrize("after_reply", [False, True])
def test_a_waiter_gets_what_a_departed_creator_made_though_the_server_dies_answering(
    start_daemon, rank, tmp_path, after_reply
):
    flag = tmp_path / "armed"
    flag.touch()
    patch = DIES_IN_REDEEM.format(flag=str(flag), after_reply=after_reply)
    (tmp_path / "sitecustomize.py").write_text(patch)
    daemon = start_daemon(env={"PYTHONPATH": str(tmp_path)})
    waiter = rank(daemon).start(lambda me: me.client.attach("x", readonly=True).item())
    daemon.wait_for_waiters(1)
    waiter.signal(signal.SIGSTOP)
    creator = rank(daemon)
    creator.run(lambda me: me.client.acquire("x", 1, init=lambda t: t.fill_(9)).item())
    creator.exit()
    wait_for(lambda: not flag.exists())
    waiter.signal(signal.SIGCONT)
    assert waiter.result() == 9
