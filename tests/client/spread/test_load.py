"""`load` and `records` with a group, where each daemon is a node."""

import codecs
import contextlib
import ctypes
import datetime
import errno
import os
import select
import signal
import sys
import uuid
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shmd
from shmd_client.memory import backing, segments
from shmd_client.objects import progress
from shmd_client.spread import transfer
from tests.client.inputs import cells
from tests.harness import cgroup
from tests.harness.daemon import Daemon
from tests.harness.group import World
from tests.harness.waiting import wait_for

BACKENDS = pytest.mark.parametrize("backend", ["gloo", "shmd"])
# Four whole pieces and a part of one.
LENGTH = 5_000_003


@pytest.fixture(scope="module")
def nodes():
    with Daemon() as a, Daemon() as b, Daemon() as c, Daemon("--capacity", "8MiB") as small:
        yield {"a": a, "b": b, "c": c, "s": small}


@pytest.fixture
def world(nodes):
    """world("aab") starts a group of three ranks, of which the first two share a daemon."""
    with contextlib.ExitStack() as stack:
        yield lambda layout, backend="gloo", **options: stack.enter_context(
            World([nodes[letter] for letter in layout], backend, **options)
        )


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


class Job:
    """A name to load, and builds that leave a record. The ranks get a copy of it."""

    def __init__(self, folder):
        self.name, self.folder = f"/{uuid.uuid4().hex}", folder

    def build(self):
        """Differs each time."""
        (self.folder / f"built-{uuid.uuid4().hex}").write_text(str(os.getpid()))
        return {"ramp": torch.arange(LENGTH, dtype=torch.int32), "mark": uuid.uuid4().hex}

    def held_build(self):
        result = self.build()
        wait_for((self.folder / "go").exists, timeout=60)
        return result

    def builders(self):
        return sorted(int(path.read_text() or 0) for path in self.folder.glob("built-*"))

    def go(self):
        (self.folder / "go").touch()

    def load(self, me, build=None, **options):
        """Returns the mark of the build that it got."""
        # The build goes by way of a module that counts by name, so that one which is held up or
        # broken has the same inputs as the rest.
        sys.build_of_the_job, options = build or self.build, {"group": dist.group.WORLD, **options}
        me.loaded = me.client.load(self.name, lambda: sys.build_of_the_job(), **options)
        assert torch.equal(me.loaded["ramp"], torch.arange(LENGTH, dtype=torch.int32))
        assert shmd.private_bytes(me.loaded) == 0
        return me.loaded["mark"]

    def load_alone(self, me, build=None):
        return self.load(me, build, group=None)

    def error(self, me, build=None, **options):
        """Keeps the error, as a notebook does."""
        with pytest.raises(BaseException) as caught:
            self.load(me, build, **options)
        me.error = caught.value
        return caught.value

    def copies(self, nodes):
        """A letter for each segment or claim under the name."""
        return "".join(key * len(node.client().list(self.name)) for key, node in nodes.items())

    def assert_nothing_is_left(self, nodes):
        def objects():
            return [
                s for node in nodes.values() for s in node.client().list() if s.kind == "object"
            ]

        wait_for(lambda: not objects(), "no object is left, with a name or without")


def total(me):
    dist.all_reduce(tensor := torch.ones(1))
    return tensor.item()


@BACKENDS
@pytest.mark.parametrize("layout", ["a", "aa", "abacb"])
def test_one_rank_builds_and_each_node_gets_one_copy(world, nodes, job, rank, backend, layout):
    group = world(layout, backend)
    (mark,) = set(group.run(job.load))
    assert job.builders() == [group[0].pid]
    assert job.copies(nodes) == "".join(sorted(set(layout)))
    assert rank(nodes[layout[-1]]).run(job.load_alone) == mark
    assert set(group.run(job.load)) == {mark} and len(job.builders()) == 1
    assert group.run(total) == [len(layout)] * len(layout)


@BACKENDS
def test_records_arrive_whole_and_so_do_objects_without_arrays(world, job, backend):
    def load(me):
        def items():
            job.build()
            return ({"number": n, "text": "x" * n} for n in range(5000))

        group = dist.group.WORLD
        records = me.client.records(job.name, items, group=group)
        assert list(records) == [{"number": n, "text": "x" * n} for n in range(5000)]
        assert len(me.client.records(f"{job.name}/none", list, group=group)) == 0
        return me.client.load(f"{job.name}/pid", os.getpid, group=group)

    group = world("abb", backend)
    assert group.run(load) == [group[0].pid] * 3
    assert job.builders() == [group[0].pid]


def test_a_replaced_node_fills_from_a_kept_copy_and_versions_stay_apart(world, nodes, job):
    def load(me, version):
        return job.load(me, keep=60, version=version)

    first = world("ab")
    (one,), (two,) = set(first.run(load, 1)), set(first.run(load, "two"))
    first.close()
    assert one != two and job.copies(nodes) == "aabb"
    second = world("ccb")
    assert (second.run(load, "two"), second.run(load, "1")) == ([two] * 3, [one] * 3)
    second.close()
    assert len(job.builders()) == 2 and job.copies(nodes) == "aabbcc"
    assert {info.keep for info in nodes["c"].client().list(job.name)} == {60}
    for node in nodes.values():
        node.client().remove(job.name, missing_ok=True)


def test_a_copy_behaves_as_if_it_had_been_built_on_its_node(world, job):
    def write(me, readonly):
        me.mine = me.client.load(
            job.name, lambda: torch.zeros(4), readonly=readonly, group=me.group
        )
        me.mine[me.rank] = 1
        dist.barrier()
        return me.mine.tolist()

    def other_code(me):
        with pytest.warns(shmd.StaleWarning):
            me.client.load(job.name, lambda: torch.ones(4))

    group = world("abb")
    group.run(lambda me: setattr(me, "group", dist.group.WORLD))
    assert group.run(write, True) == [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]
    assert group.run(write, False) == [[1, 0, 0, 0], [0, 1, 1, 0], [0, 1, 1, 0]]
    group[2].run(other_code)


def test_a_receiver_holds_no_private_copy(world, job):
    def growth(me):
        def peak():
            status = Path("/proc/self/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0]) << 10

        me.client.load(f"{job.name}/first", lambda: torch.ones(1), group=dist.group.WORLD)
        before = peak()
        me.client.load(job.name, lambda: torch.ones(25_000_000), group=dist.group.WORLD)
        return (peak() - before) / 100e6

    assert all(0.9 < each < 1.2 for each in world("abc").run(growth)[1:])


@BACKENDS
def test_subgroups_load_by_themselves(world, nodes, job, backend):
    def load(me):
        groups = [dist.new_group(ranks) for ranks in ([1, 3], [0, 2])]
        with pytest.raises(shmd.InvalidRequest, match="has this rank in it"):
            job.load(me, group=groups[me.rank % 2])
        return job.load(me, group=groups[1 - me.rank % 2], version=me.rank % 2)

    group = world("aabc", backend)
    marks = group.run(load)
    assert marks[0] == marks[2] != marks[1] == marks[3]
    assert job.builders() == sorted([group[0].pid, group[1].pid])
    assert job.copies(nodes) == "aabc"


def test_a_node_whose_copy_is_from_other_inputs_gets_a_new_one(world, nodes, job):
    def load(me, value, group):
        def build():
            job.build()
            return torch.full([100], value)

        with warnings.catch_warnings(record=True) as caught:
            me.held = [*getattr(me, "held", ()), me.client.load(job.name, build, group=group)]
        return me.held[-1].unique().tolist(), ["`value`" in str(one.message) for one in caught]

    group = world("abc")
    for index in (0, 1):
        group[index].run(load, index, None)
    results = group.run(lambda me: load(me, 1, dist.group.WORLD))
    assert results == [([1], [True]), ([1], []), ([1], [])]
    assert len(job.builders()) == 2 and job.copies(nodes) == "aabc"


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_ranks_whose_builds_differ_are_refused_unless_by_their_rank_alone(world, job, layout):
    def load(me, width, **options):
        rank, group = me.rank, dist.group.WORLD
        me.held = me.client.load(job.name, lambda: torch.ones(width) + rank, group=group, **options)
        return me.held.tolist()

    def refused(me):
        with pytest.raises(shmd.Mismatch, match=r"rank 1 .* rank 0 .*`width` is different"):
            load(me, 3 + me.rank, version=2)

    group = world(layout)
    assert group.run(load, 2) == [[1, 1]] * 2
    group.run(refused)
    assert group.run(lambda me: load(me, 1 + me.rank, version=3, check=False)) == [[1]] * 2


def test_code_from_a_librarys_registry_must_agree_too(world, job):
    def build():
        return torch.ones(codecs.lookup_error("n")(0))

    def load(me, width, version):
        cells.register(f"WIDTH, T = {width}, {{}}\ndef entry(_): return T.setdefault(0, WIDTH)")
        me.held = me.client.load(job.name, build, group=dist.group.WORLD, version=version)
        return me.held.tolist()

    def refused(me):
        with pytest.raises(shmd.Mismatch, match=r"rank 1 .* rank 0 .*`WIDTH` is different"):
            load(me, 3 + me.rank, 2)

    group = world("ab")
    assert group.run(load, 2, 1) == [[1, 1]] * 2
    group.run(refused)


def test_each_node_goes_by_its_own_files(world, job):
    """One relative path leads to another file in each rank, as it would on local disks."""

    def load(me, content):
        os.chdir(job.folder)
        os.makedirs(str(me.rank), exist_ok=True)
        os.chdir(str(me.rank))
        if content:
            Path("weights").write_text(content)

        def build():
            return torch.tensor(list(Path("weights").read_bytes())), uuid.uuid4().hex

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", shmd.StaleWarning)
                me.held = me.client.load(job.name, build, group=dist.group.WORLD, keep=60)
        except shmd.Mismatch as error:
            return str(error)
        return bytes(me.held[0].tolist()).decode(), me.held[1]

    group = world("abc")
    # The last node has no such file at all.
    (first,) = set(group.run(lambda me: load(me, "old" if me.rank < 2 else "")))
    assert first[0] == "old" and set(group.run(load, "")) == {first}
    for message in group.run(lambda me: load(me, "new" if me.rank == 1 else "")):
        assert "rank 1" in message and "the file 'weights' is different" in message
    (second,) = set(group.run(lambda me: load(me, "new" if me.rank != 1 else "")))
    assert second[0] == "new"
    group.run(lambda me: me.client.remove(job.name))


def test_with_no_build_a_group_spreads_the_copy_that_one_node_has(world, nodes, job):
    def load(me):
        me.loaded = me.client.load(job.name, group=dist.group.WORLD)
        return me.loaded["mark"]

    def absent(me):
        with pytest.raises(shmd.NotFound, match="no node has"):
            load(me)

    group = world("ab")
    group.run(absent)
    mark = group[1].run(job.load_alone)
    assert group.run(load) == [mark] * 2


@BACKENDS
def test_a_build_that_raises_fails_every_rank_and_the_group_goes_on(world, nodes, job, backend):
    def broken():
        raise KeyError("no such checkpoint")

    group = world("aab", backend)
    own, *others = group.run(job.error, broken)
    assert type(own) is KeyError
    for error in others:
        assert type(error) is shmd.PeerDied
        assert f"rank 0 (pid {group[0].pid} " in str(error) and "no such checkpoint" in str(error)
    job.assert_nothing_is_left(nodes)
    assert len(set(group.run(job.load))) == 1


def test_a_node_with_no_room_fails_every_rank_and_is_named(world, nodes, job):
    group = world("abss")
    for error in group.run(job.error):
        assert type(error) is shmd.OutOfMemory and error.needed > 4 * LENGTH
        assert f"in rank 2 (pid {group[2].pid} " in str(error)
    job.assert_nothing_is_left(nodes)
    assert group.run(total) == [4] * 4


def test_a_job_at_its_memory_limit_fails_every_rank_before_any_byte_moves(world, nodes, job):
    with cgroup.memory_cgroup(64 << 20) as limited, world("abc") as group:
        cgroup.enter(limited, group[1].pid)
        for error in group.run(job.error, lambda: torch.ones(20_000_000)):
            assert type(error) is shmd.OutOfMemory and "in rank 1 (pid" in str(error)
        job.assert_nothing_is_left(nodes)
        assert group.run(total) == [3] * 3 and not cgroup.oom_kills(limited)


def test_pages_come_as_the_bytes_do_and_a_late_shortage_fails_every_rank(world, nodes, job):
    def run_short(me):
        def pass_on(self, piece, theirs=transfer.Relay._pass_on):
            backing._back_chunk = refuse
            return theirs(self, piece)

        def refuse(*arguments):
            raise OSError(errno.ENOSPC, "no space")

        transfer.Relay._pass_on = pass_on

    group = world("abc")
    group[1].run(run_short)
    for error in group.run(job.error):
        assert type(error) is shmd.OutOfMemory and "in rank 1 (pid" in str(error)
    job.assert_nothing_is_left(nodes)


def test_bad_calls_fail_every_rank_and_the_group_goes_on(world, nodes, job):
    def run(me):
        def nested():
            return me.client.load("inner", dict, group=dist.group.WORLD)

        for kind, words, options in [
            (shmd.Mismatch, 'version "0" .* rank 1 .* version "1"', {"version": me.rank}),
            (shmd.InvalidRequest, "rank 1 .*keep", {"keep": "soon" if me.rank else None}),
            (shmd.InvalidRequest, "inside `build`", {"build": nested}),
            (shmd.InvalidRequest, "process group", {"group": "world"}),
        ]:
            with pytest.raises(kind, match=words):
                job.load(me, **options)
        with pytest.raises(shmd.Mismatch, match=r'"0/weights".*"1/weights"'):
            me.client.load(f"{me.rank}/weights", dict, group=dist.group.WORLD)
        with pytest.raises(shmd.Mismatch, match=r"object .* records"):
            (me.client.records if me.rank else me.client.load)("x", list, group=dist.group.WORLD)
        return job.load(me)

    assert len(set(world("ab").run(run))) == 1


def assert_the_others_name(group, victim, nodes, job):
    for index, rank in enumerate(group.ranks):
        if index != victim:
            error = rank.result(20)
            assert type(error) is shmd.PeerDied and f"rank {victim}" in str(error), error
    job.assert_nothing_is_left(nodes)


@pytest.mark.parametrize(("backend", "layout"), [("gloo", "aab"), ("shmd", "aab"), ("shmd", "aaa")])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_died_before_the_call_is_named(world, nodes, job, backend, layout, victim):
    group = world(layout, backend)
    group[victim].kill()
    for rank in group.ranks[:victim] + group.ranks[victim + 1 :]:
        rank.start(job.error)
    assert_the_others_name(group, victim, nodes, job)


@BACKENDS
@pytest.mark.parametrize("victim", [0, 2])
def test_a_death_during_the_build_does_not_wait_for_its_end(world, nodes, job, backend, victim):
    group = world("abb", backend).start(job.error, job.held_build)
    wait_for(job.builders)
    group[victim].kill()
    wait_for(group[1].has_result)
    job.go()
    assert_the_others_name(group, victim, nodes, job)


def strike_in_the_transfer(me, number):
    """This rank gets the signal when its second piece is under way."""
    theirs = transfer.Relay._pass_on

    def pass_on(self, piece):
        if piece == 0:
            return theirs(self, piece)
        del self  # or this frame, in the traceback, would hold the segment
        signal.raise_signal(number)

    transfer.Relay._pass_on = pass_on


@pytest.mark.parametrize(
    ("backend", "victim", "number"),
    [
        *(("gloo", victim, signal.SIGKILL) for victim in (0, 2, 3)),
        ("shmd", 2, signal.SIGKILL),
        ("gloo", 2, signal.SIGINT),
    ],
)
def test_a_death_in_the_transfer_leaves_no_partial_copy(world, nodes, job, backend, victim, number):
    group = world("aabc", backend, timeout=60)
    group[victim].run(strike_in_the_transfer, number)
    group.start(job.error)
    assert_the_others_name(group, victim, nodes, job)
    if number == signal.SIGINT:
        assert type(group[victim].result()) is KeyboardInterrupt


@pytest.mark.parametrize(("backend", "layout"), [("gloo", "abb"), ("shmd", "aab"), ("shmd", "aa")])
def test_a_build_may_outlast_the_groups_timeout_and_hold_the_gil(world, job, backend, layout):
    def load(me):
        def slow():
            ctypes.PyDLL(None).sleep(5)
            return job.build()

        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=4))
        mark = job.load(me, slow, group=group)
        dist.barrier()
        dist.barrier(group)
        return mark

    assert len(set(world(layout, backend).run(load))) == 1


def test_a_rank_that_never_calls_is_named_at_the_groups_timeout(world, job):
    def load(me):
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=4))
        return None if me.rank else job.error(me, group=group)

    error, _ = world("ab").run(load)
    assert type(error) is shmd.Timeout and "rank 1 was silent" in str(error)


def test_a_rank_that_stops_during_the_build_fails_the_others(world, job):
    def load(me):
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=4))
        return job.error(me, job.held_build, group=group)

    group = world("abc").start(load)
    wait_for(job.builders)
    group[2].signal(signal.SIGSTOP)
    assert isinstance(group[1].result(20), shmd.PeerDied | shmd.Timeout)
    job.go()
    error = group[0].result()
    group[2].kill()
    assert type(error) is shmd.Timeout and "rank 2 (pid" in str(error)


@pytest.mark.parametrize("how", ["timeout", "ctrl-c"])
def test_a_rank_may_stop_waiting_for_the_build_and_the_group_goes_on(world, nodes, job, how):
    group = world("abc")
    group.start(lambda me: job.error(me, job.held_build, timeout=0.1 if how == "timeout" else None))
    wait_for(job.builders)
    if how == "ctrl-c":
        group[1].signal(signal.SIGINT)
    errors = [group[1].result(), group[2].result()]
    job.go()
    errors.append(group[0].result())
    kinds = [shmd.Timeout] * 3 if how == "timeout" else [KeyboardInterrupt, *[shmd.PeerDied] * 2]
    assert [type(error) for error in errors] == kinds
    job.assert_nothing_is_left(nodes)
    assert len(set(group.run(job.load))) == 1


def test_a_process_outside_the_group_waits_for_the_groups_copy(world, nodes, job, rank):
    group = world("ab").start(job.load, job.held_build)
    wait_for(job.builders)
    outsider = rank(nodes["b"]).start(job.load_alone)
    nodes["b"].wait_for_waiters(1)
    job.go()
    assert len({*group.results(), outsider.result()}) == len(job.builders()) == 1


@pytest.mark.parametrize("outsider_lives", [True, False])
def test_the_group_waits_for_a_build_outside_it(world, nodes, job, rank, outsider_lives):
    outsider = rank(nodes["b"]).start(job.load_alone, job.held_build)
    wait_for(job.builders)
    group = world("abc")
    for error in group.run(lambda me: job.error(me, timeout=0.2)):
        assert type(error) is shmd.Timeout and "on the node of rank 1" in str(error)
    group.start(job.load)
    job.go() if outsider_lives else outsider.kill()
    assert len(set(group.results())) == 1
    assert job.builders() == sorted([outsider.pid, *([] if outsider_lives else [group[0].pid])])


def test_two_jobs_that_each_claim_a_node_first_neither_deadlock_nor_both_build(world, nodes, job):
    def load(me):
        """Each job's rank 0 has its claim before either's rank 1 asks."""
        theirs = segments.obtain

        def obtain(link, request, **options):
            if me.rank and request.create and request.name == job.name:
                segments.obtain = theirs
                wait_for(lambda: me.client.list(job.name))
                # A refusal makes one job give its claim up, so both must have seen theirs by then.
                (job.folder / f"saw-{os.getpid()}").touch()
                wait_for(lambda: len(list(job.folder.glob("saw-*"))) == 2)
            return theirs(link, request, **options)

        segments.obtain = obtain
        return job.load(me)

    jobs = [world("ab"), world("ba", "shmd")]
    marks = [mark for group in [each.start(load) for each in jobs] for mark in group.results()]
    assert len(set(marks)) == len(job.builders()) == 1
    assert job.copies(nodes) == "ab"


def test_every_rank_shows_the_transfers_progress_and_rank_0_logs_it(world, job):
    def load(me):
        def pass_on(self, piece, theirs=transfer.Relay._pass_on):
            if piece == 1:
                wait_for((job.folder / "go").exists)
            return theirs(self, piece)

        progress.DELAY_SECONDS = segments.REMINDER_SECONDS = 0
        transfer.Relay._pass_on = pass_on
        os.environ["TERM"] = "xterm"
        os.dup2(os.open(terminals[me.rank], os.O_WRONLY | os.O_NOCTTY), 2)
        return job.load(me)

    def shows(screen, words):
        seen = b""
        while words not in seen:
            assert select.select([screen], [], [], 30)[0]
            seen += os.read(screen, 4096)

    with contextlib.ExitStack() as stack:
        pairs = [os.openpty() for _ in range(3)]
        for descriptor in (each for pair in pairs for each in pair):
            stack.callback(os.close, descriptor)
        terminals = [os.ttyname(terminal) for _, terminal in pairs]
        group = world("abb").start(load)
        shows(pairs[0][0], b"has taken")
        for screen, _ in pairs:
            shows(screen, b"copied 4.0 MiB of 19.1 MiB")
        job.go()
        group.results()
