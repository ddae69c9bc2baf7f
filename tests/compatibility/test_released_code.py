"""Earlier releases' own code: as clients of today's daemon, and as daemons upgraded to it."""

import contextlib
import gc
import inspect
import itertools
import json
import os
import pickle
import signal
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import shmd
from tests.compatibility import RELEASES, samples
from tests.harness import training
from tests.harness.programs import ROOT
from tests.harness.release import COMMITS, ReleasedRank, check_out, importing_from
from tests.harness.waiting import wait_for

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:.*deprecated")]
MARKS = itertools.count(10)


@pytest.fixture(scope="module", params=COMMITS)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def tree(version, tmp_path_factory):
    return check_out(version, tmp_path_factory.mktemp("release"))


@pytest.fixture
def old_rank(version, tree):
    with contextlib.ExitStack() as stack:

        def start(daemon):
            rank = stack.enter_context(contextlib.closing(ReleasedRank(tree, daemon.address)))
            assert rank.run(lambda me: shmd.__version__) == version
            return rank

        yield start


def sample_names(version):
    return json.loads((RELEASES / version / "samples.json").read_text())["names"]


def make_samples(me, names):
    for name in names:
        samples.SAMPLES[name].make(me.client, f"/{name}")


def weights(value):
    return {"tensor": torch.full((3,), value), "array": np.full(3, value), "text": "plain"}


def value_of(found):
    assert found["text"] == "plain"
    (value,) = {*found["tensor"].tolist(), *found["array"].tolist()}
    return value


def hold_plain_things(me):
    """With no `keep`: only their holders keep them."""
    client = me.client
    me.tensor = client.acquire("tensor", 2, init=lambda tensor: tensor.fill_(1))
    me.queue, me.lock, me.event = client.queue("queue"), client.lock("lock"), client.event("event")
    me.counter, me.barrier = client.counter("counter"), client.barrier("barrier", 2)


def any_copy():
    """The changelog's step for what an earlier release built. Such a release takes any copy."""
    return {"check": False} if "check" in inspect.signature(shmd.Client.load).parameters else {}


def hold_objects(me):
    """The older client goes first, since it cannot read an object that today's has pickled."""
    me.object = me.client.load("object", samples.giving(weights(2.0)), readonly=False, **any_copy())
    me.records = me.client.records("records", samples.giving([weights(3.0)]), **any_copy())
    me.channel = me.client.channel("channel")


def assert_plain_things_reach(daemon, one, other):
    """`one` writes, sends and creates, and `other` must see it."""
    mark = float(next(MARKS))
    items = [{"mark": mark}, bytes(3 << 20)]

    def write(me):
        me.tensor[0] = mark
        for item in items:
            me.queue.put(item)
        me.event.clear()
        me.lock.acquire()
        return me.counter.add()

    def read(me, count):
        assert me.tensor.tolist() == [mark, 1]
        assert [me.queue.get_nowait() for _ in items] == items
        assert me.counter.add() == count + 1
        assert not me.lock.acquire(0)
        with pytest.raises(shmd.Mismatch):
            me.client.acquire("tensor", 3)

    def wait(me):
        awaited = me.client.attach(f"awaited {mark}", timeout=20).item()
        with me.lock:
            return awaited, me.event.wait(20), me.barrier.wait(20)

    def wake(me):
        me.awaited = me.client.acquire(f"awaited {mark}", 1)
        me.lock.release()
        me.event.set()
        return me.barrier.wait(20)

    other.run(read, one.run(write))
    other.start(wait)
    daemon.wait_for_waiters(1)
    place = one.run(wake)
    assert other.result() == (0, True, 1 - place)


def assert_objects_reach(old, new):
    mark = float(next(MARKS))

    def write(me):
        me.tensor[0] = me.object["tensor"][:] = me.object["array"][:] = mark
        me.shared = me.client.share(weights(0.0))
        me.channel.publish(weights(mark))
        me.queue.put(weights(mark))
        me.queue.put(me.shared)
        me.queue.put(bytes(5 << 20))
        me.built = me.client.load(f"object {mark}", samples.giving(weights(mark)))
        me.listed = me.client.records(f"records {mark}", samples.giving([weights(mark)]))
        return bytes(ForkingPickler.dumps(me.tensor))

    def read(me, sent):
        assert pickle.loads(sent).tolist() == [mark, 1]
        assert value_of(me.object) == value_of(me.channel.latest(timeout=0)[1]) == mark
        assert value_of(me.channel.current()[1]) == mark
        assert value_of(me.records[0]) == 3
        assert value_of(me.queue.get_nowait()) == mark
        shared = me.queue.get_nowait()
        assert me.queue.get_nowait() == bytes(5 << 20)
        shared["tensor"][:] = shared["array"][:] = mark
        assert (
            value_of(me.client.load(f"object {mark}", samples.giving(None), **any_copy())) == mark
        )
        assert (
            value_of(me.client.records(f"records {mark}", samples.giving([]), **any_copy())[0])
            == mark
        )

    new.run(read, old.run(write))
    assert old.run(lambda me: value_of(me.shared)) == mark


def assert_all_ends_well(daemon, version, old, new):
    assert_plain_things_reach(daemon, old, new)
    assert_plain_things_reach(daemon, new, old)
    assert_objects_reach(old, new)
    old.run(lambda me: me.lock.acquire())
    old.kill()
    with pytest.raises(shmd.PeerDied):
        new.run(lambda me: me.lock.acquire(20))
    for name in sample_names(version):
        new.run(lambda me, name: samples.SAMPLES[name].check(me.client, f"/{name}"), name)
        new.run(lambda me, name: me.client.remove(f"/{name}"), name)
    new.exit()
    if "checkpoints" in sample_names(version):  # whose steps are kept under names of their own
        assert daemon.run("rm", "--prefix", "/shmd.checkpoints").returncode == 0
    daemon.wait_until_empty()


def test_an_older_client_works_beside_a_new_one(start_daemon, rank, old_rank, version):
    daemon = start_daemon(config="[limits]\nsegments = 100")
    old, new = old_rank(daemon), rank(daemon)
    old.run(make_samples, sample_names(version))
    new.run(hold_plain_things)
    old.run(hold_plain_things)
    old.run(hold_objects)
    new.run(hold_objects)

    def pass_a_limit(me):
        with pytest.raises(shmd.InvalidRequest, match="allows one user 100"):
            [me.client.acquire(str(number), 1) for number in range(100)]

    old.run(pass_a_limit)
    old.run(lambda me: gc.collect())
    assert_all_ends_well(daemon, version, old, new)


def test_a_0_3_daemon_keeps_a_pending_step_past_its_keep(start_daemon, rank, tmp_path):
    def save(me, step):
        me.checkpoints = getattr(me, "checkpoints", None) or shmd.Checkpoints(folder, keep=0)
        me.checkpoints.save(step, {"n": step})

    def resume(me):
        (checkpoints := shmd.Checkpoints(folder, keep=0)).wait()
        return checkpoints.steps(on_disk=True)

    (tree := tmp_path / "release").mkdir()
    env = importing_from(check_out("0.3.0", tree))
    daemon = start_daemon(env=env, prefix=["env", "-C", str(tmp_path)])
    trainer, folder = rank(daemon), tmp_path / "run"
    trainer.run(save, 1)
    trainer.run(lambda me: me.checkpoints.wait())
    os.kill(writer := training.writers_of(trainer.pid)[0], signal.SIGSTOP)
    trainer.run(save, 2)
    trainer.kill()
    training.kill(writer)
    wait_for(lambda: not any(segment.holders for segment in daemon.client().list()))
    assert rank(daemon).run(resume) == [1, 2]
    daemon.wait_until_empty()


def test_a_running_daemon_is_upgraded_by_sighup(
    start_daemon, rank, old_rank, version, tree, tmp_path
):
    installed, go = tmp_path / "installed", tmp_path / "go"
    installed.symlink_to(tree)
    daemon = start_daemon(env=importing_from(installed), prefix=["env", "-C", str(tmp_path)])
    assert daemon.status().version == version
    old = old_rank(daemon)
    old.run(make_samples, sample_names(version))
    old.run(hold_plain_things)
    old.run(hold_objects)
    sent = old.run(lambda me: bytes(ForkingPickler.dumps(me.client.share(torch.ones(1)))))

    def join():
        new = rank(daemon)
        new.run(hold_plain_things)
        new.run(hold_objects)
        return new

    def wait_for_a_slow_init(me):
        def init(tensor):
            started.set()
            wait_for(go.exists, timeout=120)
            tensor.fill_(5)

        started = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            me.filling = thread.submit(me.client.acquire, "slow", 1, init=init)
            started.wait(20)
            return me.client.attach("slow").item()

    # Today's client refuses a daemon that is older than 0.3.0.
    if new := version == "0.3.0" and join():
        assert_plain_things_reach(daemon, new, old)
        assert_objects_reach(old, new)
    old.start(wait_for_a_slow_init)
    daemon.wait_for_waiters(1)

    installed.unlink()
    installed.symlink_to(ROOT)
    daemon.replace_server("reload")

    assert daemon.status().version == shmd.__version__
    go.touch()
    assert old.result() == 5
    new = new or join()
    assert new.run(lambda me: pickle.loads(sent).item()) == 1
    # The old daemon wrote no news into the channel, and the old publisher writes none.
    assert_objects_reach(old, new)
    assert new.run(lambda me: me.channel.current() is me.channel.current())
    # The keeper is still the old one, and must keep what today's server sends it.
    daemon.replace_server("kill")
    assert_all_ends_well(daemon, version, old, new)


@pytest.mark.parametrize("version", ["0.3.0"], indirect=True)
def test_an_item_that_an_older_getter_cannot_read_stays_in_the_queue(daemon, old_rank):
    def refused(me):
        with pytest.raises(shmd.Mismatch, match="format 2"):
            me.client.queue("q").get_nowait()

    old, queue = old_rank(daemon), daemon.client().queue("q")
    for item in (torch.ones(1), daemon.client().share(torch.ones(1)), bytes(5 << 20), lambda: 1):
        queue.put(item)
        old.run(refused)
        assert type(queue.get_nowait()) is type(item)


def test_an_older_jobs_cache_is_never_cut_and_gets_no_value_that_it_cannot_read(
    version, start_daemon, old_rank
):
    def read(me, keys):
        cache = me.client.cache("/cache", "1GiB")
        samples = (cache.get(k, lambda k=k: (torch.full((10_000,), k), k)) for k in keys)
        return [(int(tensor[-1]), label) for tensor, label in samples], cache.stats().hits

    if "cache" not in sample_names(version):
        pytest.skip(f"{version} has no caches")
    daemon = start_daemon("--capacity", "16MiB")
    old, new = old_rank(daemon), types.SimpleNamespace(client=daemon.client())
    right = [(key, key) for key in range(100)]
    assert old.run(read, range(80)) == (right[:80], 0)
    with pytest.raises(shmd.OutOfMemory):
        new.client.acquire("large", 12 << 20, torch.uint8)
    assert read(new, range(100)) == (right, 80)
    assert read(new, range(100)) == (right, 180)
    assert old.run(read, range(100)) == (right, 260)
