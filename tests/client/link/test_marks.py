"""A daemon is lost while processes still hold its names."""

import contextlib
import mmap
import multiprocessing
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
import warnings
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import shmd
from shmd_client.link import lock_table, session, survivors
from shmd_protos import locks
from shmd_protos.system import memfd
from tests.harness.clock import driven
from tests.harness.needs import need_program, need_root
from tests.harness.waiting import is_running, wait_for

OTHER_USER = 54321


def weights():
    return {"w": np.zeros(1)}


# Each gives something that holds the name, which is that of its kind.
OPEN = {
    "tensor": lambda client: client.acquire("tensor", 1),
    "array": lambda client: client.acquire_array("array", 1 << 20, init=lambda a: None, keep=60),
    "readonly": lambda client: client.acquire_array("readonly", 1, readonly=True),
    "object": lambda client: client.load("object", weights, readonly=False),
    "lock": lambda client: client.lock("lock"),
    "barrier": lambda client: client.barrier("barrier", 1),
    "counter": lambda client: client.counter("counter"),
    "event": lambda client: client.event("event"),
    "queue": lambda client: client.queue("queue"),
    "channel": lambda client: client.channel("channel"),
}


class Node:
    """Starts processes, and loses their daemon. One that clients start comes back by itself."""

    def __init__(self, rank, on, env):
        self._rank, self.on, self._env = rank, on, env

    def process(self, **options):
        process = self._rank(self.on, env=self._env, **options)
        process.run(lambda me: warnings.filterwarnings("ignore", "the shmd daemon .* was replaced"))
        return process

    def lose(self):
        if self._env:
            keeper = self.on.keeper_pid()
            os.killpg(os.getpgid(keeper), signal.SIGKILL)
            wait_for(lambda: not is_running(keeper))
        else:
            self.on.kill_everything()
            self.on.start()


@pytest.fixture(params=["in a folder", "started by a client"])
def any_node(request, rank):
    if request.param == "in a folder":
        return request.getfixturevalue("node")
    no_daemon = request.getfixturevalue("no_daemon")
    return Node(rank, no_daemon, no_daemon.variables)


@pytest.fixture
def node(rank, daemon):
    return Node(rank, daemon, {})


def value(me, name="x"):
    return me.client.acquire_array(name, 1)[0]


def hold(me, name="x"):
    me.array = me.client.acquire_array(name, 1)
    me.array[0] = 7


def refused_by(*holders):
    pids = ", ".join(map(str, sorted(getattr(holder, "pid", holder) for holder in holders)))
    return pytest.raises(shmd.DaemonUnavailable, match=rf"still held by pid {pids} \(this")


def told_of_the_loss(call):
    with pytest.raises(shmd.NotFound, match="replaced") as caught:
        wait_for(lambda: call() and False)
    return caught


def test_no_kind_of_name_is_given_until_its_last_holder_has_gone(any_node):
    def open_all(me):
        me.held = [open_(me.client) for open_ in OPEN.values()]

    def let_go(me):
        for each in me.held:
            getattr(each, "close", dict)()
        del me.held

    def others(me):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return value(me), shmd.Client(namespace="another-job").acquire("tensor", 1).item()

    def refusals(me):
        found = []
        for call in (
            *OPEN.values(),
            lambda client: client.attach("tensor"),
            lambda client: client.attach_array("array", readonly=True),
            lambda client: client.load("object", weights),
        ):
            with pytest.raises(shmd.DaemonUnavailable) as caught:
                call(me.client)
            found.append(re.search(r"still held by pid (.*?) \(this", str(caught.value))[1])
        return {frozenset(map(int, pids.split(","))) for pids in found}

    creator, peer, late = (any_node.process() for _ in range(3))
    creator.run(open_all)
    peer.run(open_all)
    assert late.run(value) == 0
    peer.signal(signal.SIGSTOP)
    any_node.lose()

    assert any_node.process().run(others) == (0, 0)
    assert creator.run(refusals) == {frozenset({creator.pid, peer.pid})}
    wait_for(lambda: late.run(lambda me: me.client.list()) == [])
    creator.run(let_go)
    assert late.run(refusals) == {frozenset({peer.pid})}
    peer.kill()
    late.run(open_all)
    assert late.run(lambda me: me.client.counter("counter").add()) == 1
    assert creator.run(lambda me: me.client.counter("counter").value) == 1


def test_what_can_be_built_again_is_built_again(node):
    def build_all(me, number):
        me.model = me.client.load("model", lambda: {"w": np.full(1, number)})
        me.rows = me.client.records("rows", lambda: [number])
        return me.model["w"][0], me.rows[0], me.client.cache("c", "1MiB").get(0, lambda: number)

    holder, late = node.process(), node.process()
    assert holder.run(build_all, 1) == (1, 1, 1)
    node.lose()
    # The holder would never see this one's writes.
    with refused_by(holder):
        late.run(lambda me: me.client.load("model", weights, readonly=False))
    assert late.run(build_all, 2) == holder.run(build_all, 2) == (2, 2, 2)
    assert holder.run(lambda me: len(me.client.list("model"))) == 1


def test_a_reader_of_what_another_has_trained_keeps_it_from_being_built_again(node):
    def load(me, readonly):
        me.model = me.client.load("model", weights, readonly=readonly)

    trainer, reader = node.process(), node.process()
    trainer.run(load, False)
    reader.run(load, True)
    trainer.kill()
    node.lose()
    with refused_by(reader):
        node.process().run(load, True)


def test_a_forked_child_and_a_receiver_hold_a_name_as_long_as_they_have_it(any_node):
    def leave_it_to_a_child(me):
        array = me.client.acquire_array("x", 1)
        me.lifeline, far_end = multiprocessing.Pipe()
        if not (child := os.fork()):
            me.lifeline.close()
            far_end.poll(60)
            os._exit(int(array[0]))
        return child

    parent, receiver, late = (any_node.process() for _ in range(3))
    child = parent.run(leave_it_to_a_child)
    sent = parent.run(lambda me: bytes(ForkingPickler.dumps(me.client.acquire("y", 1))))
    receiver.run(lambda me: setattr(me, "tensor", pickle.loads(sent)))
    any_node.lose()
    parent.run(value, "z")
    with refused_by(child):
        late.run(value)
    with refused_by(receiver):
        late.run(value, "y")
    parent.run(lambda me: me.lifeline.close())
    wait_for(lambda: not is_running(child))
    receiver.run(lambda me: delattr(me, "tensor"))
    assert late.run(value) == parent.run(value) == late.run(value, "y") == 0


def test_thousands_of_names_cost_no_descriptors_and_each_is_free_when_it_is_dropped(node):
    def hold_many(me):
        hold(me)
        before = len(os.listdir("/proc/self/fd"))
        me.many = [me.client.acquire_array(str(number), 1) for number in range(2000)]
        return len(os.listdir("/proc/self/fd")) - before

    holder, late = node.process(), node.process()
    assert holder.run(hold_many) == 0
    node.lose()
    holder.run(lambda me: setattr(me, "many", me.many[::500]))
    for number in 0, 500, 1500:
        with refused_by(holder):
            late.run(value, str(number))
        assert late.run(value, str(number + 1)) == 0


def test_processes_that_have_been_told_of_the_loss_can_open_their_handles_again(node):
    def use_until_told(me):
        me.error = told_of_the_loss(lambda: me.counter.value)

    def add(me):
        return me.client.counter("n").add()

    with_handle, without = node.process(), node.process()
    with_handle.run(lambda me: setattr(me, "counter", me.client.counter("n")))
    assert without.run(lambda me: me.client.counter("n").value) == 0
    node.lose()
    with refused_by(with_handle, without):
        without.run(add)
    for process in without, with_handle:
        with refused_by(with_handle):
            process.run(add)
    with_handle.run(use_until_told)
    assert (without.run(add), with_handle.run(add)) == (1, 2)


def take_lock(me):
    return me.client.lock("L").acquire(timeout=0)


def test_a_lock_is_refused_while_one_thread_is_inside_and_another_has_met_the_loss(node):
    def enter(me):
        me.lock, me.leave, inside = me.client.lock("L"), threading.Event(), threading.Event()

        def own():
            with contextlib.suppress(shmd.NotFound), me.lock:
                inside.set()
                me.leave.wait()

        me.owner = threading.Thread(target=own, daemon=True)
        me.owner.start()
        assert inside.wait(30)

    owner, late = node.process(), node.process()
    owner.run(enter)
    with driven(owner) as clock:
        owner.start(lambda me: me.lock.acquire())
        node.lose()
        clock.jump(session.PATIENCE)  # its pause, if it found the new daemon still starting
        with pytest.raises(shmd.NotFound, match="still holds it"):
            owner.result(30)
    with refused_by(owner):
        late.run(take_lock)
    owner.run(lambda me: (me.leave.set(), me.owner.join()))
    assert late.run(take_lock) is True


def test_nothing_but_its_release_or_its_owners_end_frees_a_lost_lock(node):
    uses = {
        "locked": lambda me, lock: told_of_the_loss(lock.locked),
        "timed": lambda me, lock: told_of_the_loss(lambda: lock.acquire(timeout=0.01)),
        "reopened": lambda me, lock: told_of_the_loss(me.client.lock("reopened").locked),
        "closed": lambda me, lock: lock.close(),
        "closed early": lambda me, lock: None,
        "no handle": lambda me, lock: me.client.lock("no handle"),
        "abandoned": lambda me, lock: told_of_the_loss(lock.locked),
    }

    def take_all(me):
        me.locks = {name: me.client.lock(name) for name in uses}
        assert all(lock.acquire() for lock in me.locks.values())
        me.locks["closed early"].close()
        me.locks["no handle"] = None

    def take(me, name):
        return me.client.lock(name).acquire(timeout=0)

    owner, waiter, late = (node.process() for _ in range(3))
    owner.run(take_all)
    waiter.run(lambda me: setattr(me, "lock", me.client.lock("locked")))
    node.lose()
    waiter.run(lambda me: bool(told_of_the_loss(me.lock.locked)))
    for name, use in uses.items():
        owner.run(lambda me, name=name, use=use: bool(use(me, me.locks[name])))
        with refused_by(owner):
            late.run(take, name)
        if name == "abandoned":
            owner.kill()
        else:
            with pytest.raises(shmd.NotFound, match="Open it again"):
                owner.run(lambda me, name=name: me.client.lock(name).release())
        assert late.run(take, name) is True


def test_a_waiter_does_not_enter_a_lost_lock_whose_name_its_process_has_given_up(node):
    def meet_the_loss_just_before_taking(me):
        take = shmd.Lock._take

        def late_take(lock, *arguments):
            os.kill(os.getpid(), signal.SIGSTOP)
            told_of_the_loss(lock.locked)
            return take(lock, *arguments)

        with mock.patch.object(shmd.Lock, "_take", late_take):
            return take_lock(me)

    waiter = node.process().start(meet_the_loss_just_before_taking)
    wait_for(lambda: "T (stopped)" in Path(f"/proc/{waiter.pid}/status").read_text())
    node.lose()
    waiter.signal(signal.SIGCONT)
    with pytest.raises(shmd.NotFound, match="replaced"):
        waiter.result(30)
    assert node.process().run(take_lock) is True


def test_what_has_contents_does_not_start_afresh_until_the_program_lets_go(node):
    # How to give each kind contents, and how to read them.
    kinds = {
        "counter": (lambda counter: counter.add(41), lambda counter: counter.value),
        "event": (lambda event: event.set(), lambda event: event.is_set()),
        "queue": (lambda queue: queue.put(1), lambda queue: queue.qsize()),
        "channel": (lambda channel: channel.publish(1), lambda channel: len(channel.versions())),
    }

    def fill(me):
        me.handles = {kind: [OPEN[kind](me.client) for _ in range(2)] for kind in kinds}
        for kind, (write, _) in kinds.items():
            write(me.handles[kind][0])
            write(getattr(me.client, kind)(f"bare {kind}"))

    def read(me, kind, name):
        return kinds[kind][1](getattr(me.client, kind)(name))

    def close_one(me, kind):
        handle = me.handles[kind].pop()
        me.error = told_of_the_loss(lambda: kinds[kind][1](handle))
        handle.close()

    holder, late = node.process(), node.process()
    holder.run(fill)
    node.lose()
    for kind in kinds:
        holder.run(close_one, kind)
        for name in kind, f"bare {kind}":
            for process in holder, holder, late:
                with refused_by(holder):
                    process.run(read, kind, name)
        holder.run(close_one, kind)
        holder.run(lambda me, kind=kind: me.client.remove(f"bare {kind}", missing_ok=True))
        assert late.run(read, kind, kind) == holder.run(read, kind, f"bare {kind}") == 0


def test_only_the_version_that_is_held_is_refused(node):
    def load(me, version, readonly=False):
        me.model = me.client.load("model", weights, version=version, readonly=readonly)
        return me.model["w"][0]

    trainer, receiver, reader, late = (node.process() for _ in range(4))
    trainer.run(load, 1)
    sent = trainer.run(lambda me: bytes(ForkingPickler.dumps(me.model)))
    receiver.run(lambda me: setattr(me, "model", pickle.loads(sent)))
    reader.run(load, 2, True)
    node.lose()
    with refused_by(trainer, receiver):
        late.run(load, "1", True)
    trainer.kill()
    with refused_by(receiver):
        late.run(load, 1)
    with refused_by(reader):
        late.run(load, 2)
    assert late.run(load, 3) == late.run(load, "") == late.run(load, 2, True) == 0


def test_a_wait_that_spans_the_loss_does_not_end_in_new_memory(any_node):
    watcher, filler, creator, attacher = (any_node.process() for _ in range(4))
    filler.start(lambda me: me.client.acquire_array("y", 1, init=lambda _: signal.pause()))
    wait_for(lambda: watcher.run(lambda me: me.client.list()))
    creator.start(lambda me: me.client.acquire_array("y", 1, keep=60))
    wait_for(lambda: watcher.run(lambda me: me.client._link.status().waiters) == 1)
    attacher.start(lambda me: me.client.attach_array("y"))
    wait_for(lambda: watcher.run(lambda me: me.client._link.status().waiters) == 2)
    any_node.lose()
    for waiter in creator, attacher:
        with refused_by(filler):
            waiter.result(30)
    wait_for(lambda: watcher.run(lambda me: me.client.list()) == [])


def test_only_the_loss_of_this_very_daemon_refuses_anyone(node, start_daemon, rank):
    holder = node.process()
    holder.run(hold)
    node.on.replace_server()
    assert node.process().run(value) == 7
    node.lose()
    assert rank(start_daemon()).run(value) == 0
    node.lose()
    with refused_by(holder):
        node.process().run(value)


def test_a_holder_in_another_container_is_seen(node):
    need_root()
    mount = f'mount -t tmpfs none /run && mkdir /run/shmd && mount -B -o ro {node.on.address} "$0"'
    namespaces = ["--mount", "--pid", "--ipc", "--net", "--kill-child", "--mount-proc"]
    contained = [need_program("unshare"), *namespaces, "sh", "-c", f'{mount} && exec "$@"']
    contained += ["/run/shmd", sys.executable, "-uc"]
    program = "import shmd; x = shmd.Client().acquire_array('x', 1); print(x); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*contained, program], **pipes) as holder:
        try:
            assert holder.stdout.readline() == "[0.]\n"
            node.lose()
            late = subprocess.run([*contained, program], input=b"\n", capture_output=True)
            assert b"still held by pid 1, or by children" in late.stderr
            # The host sees the holder, and gives the pid that it has here.
            with refused_by(
                int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text())
            ):
                node.process().run(value)
        finally:
            holder.kill()


def test_another_user_cannot_imitate_a_holder(any_node, rank):
    need_root()

    def copy_what_is_public(me, folder):
        """Every sign and mark that the kernel shows, each on a file or socket of this user's."""
        me.copies, me.names = [], []
        for line in Path("/proc/locks").read_text().splitlines():
            if "OFDLCK" in line and not line.endswith("EOF"):
                start, last = map(int, line.split()[-2:])
                me.copies.append(memfd.create("copy"))
                locks.lock(me.copies[-1], start, last - start + 1)
        if folder:
            me.copies.append(os.open(folder, os.O_RDONLY))
            locks.lock(me.copies[-1], 0, 0)
        for line in Path("/proc/net/unix").read_text().splitlines():
            if (name := line.split()[-1]) not in known and name.startswith("@shmd-client/"):
                me.names.append(name)
        return len(me.copies) + len(me.names)

    def bind(me):
        for name in me.names:
            me.copies.append(socket.socket(socket.AF_UNIX))
            with contextlib.suppress(OSError):
                me.copies[-1].bind(f"\0{name[1:]}")

    holder, other = any_node.process(), any_node.process(uid=OTHER_USER)
    known = Path("/proc/net/unix").read_text()
    holder.run(hold)
    assert other.run(copy_what_is_public, any_node.on.address)
    any_node.lose()
    holder.kill()
    other.run(bind)
    assert any_node.process().run(value) == 0


def test_users_have_secrets_of_their_own_that_outlast_the_daemon(node):
    need_root()

    def secrets():
        users = node.process(), node.process(uid=OTHER_USER)
        return [user.run(lambda me: me.client._link.presence.secret) for user in users]

    before = secrets()
    holder = node.process(uid=OTHER_USER)
    holder.run(hold)
    node.lose()
    assert secrets() == before and len(set(before)) == 2
    assert node.process().run(value) == 0
    # A process that has changed its uid hides its mappings, so the pid is the one in its mark.
    with pytest.raises(shmd.DaemonUnavailable, match=f"still held by pid {holder.pid}, or"):
        node.process(uid=OTHER_USER).run(value)


def test_in_a_sandbox_that_shows_no_marks_any_survivor_counts(any_node):
    def without_the_table(me, call):
        absent = FileNotFoundError(2, "absent")
        with (
            mock.patch.object(lock_table, "read", side_effect=absent),
            mock.patch.object(survivors, "_unconnected_sockets", side_effect=absent),
        ):
            return call(me)

    holder, late = any_node.process(), any_node.process()
    holder.run(hold)
    any_node.lose()
    with pytest.raises(shmd.DaemonUnavailable, match="no /proc/locks"):
        late.run(without_the_table, value)
    assert late.run(without_the_table, lambda me: me.client.load("m", weights)["w"][0]) == 0
    holder.kill()
    assert late.run(without_the_table, value) == 0


def test_a_reference_whose_daemon_was_lost_says_so(node):
    def send(me):
        me.tensor = getattr(me, "tensor", None) or me.client.acquire("x", 1).fill_(1)
        return bytes(ForkingPickler.dumps(me.tensor))

    def fill_across_the_loss(me, readonly):
        def pause(array):
            os.kill(os.getpid(), signal.SIGSTOP)

        me.client.acquire_array(f"filled {readonly}", mmap.PAGESIZE, init=pause, readonly=readonly)

    sender, fillers = node.process(), [node.process(), node.process()]
    sent = sender.run(send)
    for readonly, filler in enumerate(fillers):
        filler.start(fill_across_the_loss, readonly)
        wait_for(lambda pid=filler.pid: "T (stopped)" in Path(f"/proc/{pid}/status").read_text())
    node.lose()
    for filler in fillers:
        filler.signal(signal.SIGCONT)
    for process in (
        *fillers,
        sender.start(send),
        node.process().start(lambda me: pickle.loads(sent)),
    ):
        with pytest.raises(shmd.NotFound, match="a daemon that has been lost") as caught:
            process.result()
        assert "transit" not in str(caught.value)
