"""Where batches live, and that they go when they should."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time

import pytest
import torch
from torch.utils import data

import shmd
from tests.harness.mappings import mapping_of
from tests.harness.needs import need_program, need_root
from tests.harness.programs import run
from tests.harness.waiting import is_running, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

MIB = 1 << 20


class Numbered(data.Dataset):
    """Samples of 1.5 MiB, which is enough for a segment, each filled with its index.

    From `stuck` on, they never come.
    """

    def __init__(self, length=40, stuck=None):
        self.length, self.stuck = length, stuck

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.stuck is not None and index >= self.stuck:
            time.sleep(1000)
        return torch.full((3 * MIB // 8,), float(index)), os.getpid()


def wait_for_batches(daemon, count):
    client = daemon.client()
    wait_for(lambda: sum(s.kind == "batch" and not s.holders for s in client.list()) == count)


def assert_clean(daemon, crashes=0):
    daemon.wait_until_empty()
    wait_for(lambda: daemon.status().clients <= 1)
    assert daemon.metric("shmd_client_crashes_total") == crashes


def test_kept_batches_never_change_while_the_pages_of_others_are_reused(daemon):
    kept, files = {}, set()
    for number, (batch, _) in enumerate(shmd.DataLoader(Numbered(120), 2, num_workers=2)):
        with open("/proc/self/maps") as maps:
            files |= {line.split()[4] for line in maps if line.startswith(f"{batch.data_ptr():x}-")}
        if number % 10 == 0:
            kept[number] = batch
    assert 6 < len(files) < 30
    for number, batch in kept.items():
        assert (batch[0] == 2 * number).all() and (batch[1] == 2 * number + 1).all()
    del batch, kept
    assert_clean(daemon)


def test_a_batch_is_collated_in_place_in_one_segment(daemon):
    def collate(samples):
        batch = data.default_collate([(sample, sample + 1) for sample, _ in samples])
        return batch, [mapping_of(tensor).segment.id for tensor in batch]

    _, *rest = shmd.DataLoader(Numbered(8), 2, num_workers=1, collate_fn=collate)
    for batch, in_worker in rest:
        assert [mapping_of(tensor).segment.id for tensor in batch] == in_worker
        assert len(set(in_worker)) == 1


def test_a_collate_fn_that_asks_torch_for_shared_memory_gets_zeros_from_the_pool(daemon):
    def collate(samples):
        storage = samples[0][0]._typed_storage()._new_shared(MIB)
        out = samples[0][0].new(storage)
        return bool(out.any()), mapping_of(out) is not None, out.fill_(7)

    loader = shmd.DataLoader(Numbered(20), num_workers=1, collate_fn=collate)
    assert {(dirty, pooled) for dirty, pooled, _ in loader} == {(False, True)}


def test_a_buffer_that_the_dataset_reuses_does_not_change_earlier_batches(daemon):
    class Reuses(data.IterableDataset):
        def __iter__(self):
            buffer = torch.empty(MIB)
            return (buffer.fill_(number) for number in range(5))

    batches = list(shmd.DataLoader(Reuses(), None, num_workers=1))
    assert [batch.unique().tolist() for batch in batches] == [[0], [1], [2], [3], [4]]


def test_kept_batches_cost_no_descriptors(daemon, rank):
    def keep(me):
        multiprocessing.set_start_method("fork", force=True)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        batches = list(shmd.DataLoader(Numbered(150), num_workers=2))
        return [int(batch[0, -1]) for batch, _ in batches if mapping_of(batch)]

    assert rank().run(keep) == list(range(150))


def test_an_abandoned_epoch_leaks_nothing_even_past_another_loaders_workers(daemon):
    daemon.client().list()
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    abandoned = iter(shmd.DataLoader(Numbered(), 2, num_workers=2))
    wait_for_batches(daemon, 4)
    other = iter(shmd.DataLoader(range(9), num_workers=1))
    assert next(other) == 0
    del abandoned
    wait_for(lambda: daemon.used() < MIB)
    del other
    assert_clean(daemon)
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_persistent_workers_drop_what_an_abandoned_epoch_prefetched(daemon):
    loader = shmd.DataLoader(Numbered(), 2, num_workers=2, persistent_workers=True)
    for _ in range(5):
        assert next(iter(loader))[0][:, 0].tolist() == [0, 1]
    assert sum(1 for _ in loader) == 20
    wait_for(lambda: daemon.used() < MIB)
    del loader
    assert_clean(daemon)


def test_a_killed_worker_raises_and_leaks_nothing(daemon):
    batches = iter(shmd.DataLoader(Numbered(), 2, num_workers=2))
    pid = int(next(batches)[1][0])
    with pytest.raises(RuntimeError, match=rf"DataLoader worker \(pid.* {pid}\)"):
        os.kill(pid, signal.SIGKILL)
        list(batches)
    del batches
    gc.collect()
    assert_clean(daemon, crashes=1)


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_an_epoch_that_cannot_start_leaves_nothing(daemon):
    def indices():
        yield from range(2)
        raise KeyError("the sampler")

    children = set(multiprocessing.active_children())
    # Several times, since torch refuses a new iterator at the address of one not cleaned up.
    for _ in range(3):
        with pytest.raises(KeyError, match="the sampler"):
            iter(shmd.DataLoader(Numbered(), sampler=indices(), num_workers=2))
        gc.collect()
    unpicklable = data.Subset(Numbered(), [torch.ones(1), threading.Lock()])
    with pytest.raises(TypeError, match="cannot pickle"):
        iter(shmd.DataLoader(unpicklable, num_workers=1, multiprocessing_context="forkserver"))
    gc.collect()
    assert set(multiprocessing.active_children()) <= children
    assert_clean(daemon)


@pytest.mark.filterwarnings("ignore:the shmd daemon")
def test_losing_the_daemon_raises_and_keeps_what_has_arrived(daemon):
    loader = shmd.DataLoader(Numbered(), num_workers=1)
    batches = iter(loader)
    _, (kept, _) = next(batches), next(batches)
    daemon.kill_everything()
    daemon.start()
    with pytest.raises(shmd.NotFound):
        list(batches)
    assert len(list(loader)) == 40 and (kept == 1).all()


def test_a_worker_that_exits_raises(daemon):
    loader = shmd.DataLoader(range(4), num_workers=1, collate_fn=lambda _: os._exit(0), timeout=60)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(loader)


def start_an_epoch(me, stuck):
    multiprocessing.set_start_method("fork", force=True)
    me.loader = shmd.DataLoader(Numbered(stuck=stuck), num_workers=2, persistent_workers=True)
    me.batches = iter(me.loader)
    # The rank drops `me` before it exits, and a script's globals outlast that.
    sys.epoch = me.batches
    return [int(next(me.batches)[1]) for _ in range(2)]


@pytest.mark.parametrize("stuck", [None, 2])
@pytest.mark.parametrize("how", ["kill", "exit"])
def test_workers_end_with_the_main_process_and_that_is_not_their_crash(daemon, rank, how, stuck):
    main = rank()
    workers = main.run(start_an_epoch, stuck)
    getattr(main, how)()
    wait_for(lambda: not any(map(is_running, workers)))
    wait_for(lambda: daemon.status().clients == 0)
    assert_clean(daemon, crashes=int(how == "kill"))


def test_an_epoch_survives_a_killed_server(daemon):
    seen = []
    for batch, _ in shmd.DataLoader(Numbered(30), num_workers=2):
        seen.append(batch.unique().item())
        if len(seen) == 10:
            daemon.replace_server()
    assert seen == list(range(30))
    del batch
    daemon.wait_until_empty()


def test_a_full_pool_raises_and_the_epoch_goes_on_when_there_is_room(start_daemon, monkeypatch):
    monkeypatch.setenv("SHMD_ADDRESS", start_daemon("--capacity", "16MiB").address)
    batches, kept = iter(shmd.DataLoader(Numbered(), 2, num_workers=1, prefetch_factor=1)), []
    with pytest.raises(shmd.OutOfMemory, match="16"):
        kept.extend(batches)
    kept.clear()
    with contextlib.suppress(shmd.OutOfMemory):
        next(batches)  # asked for before there was room
    assert [batch for batch, _ in itertools.islice(batches, 3)][-1].shape == (2, 3 * MIB // 8)


PROGRAM = """
import os, sys, torch, shmd

class Pairs(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        self.seen[index] += 1
        return (*super().__getitem__(index), torch.rand(1))

if __name__ == "__main__":
    assert not os.path.exists("/dev/shm")
    dataset = Pairs(torch.rand(24, 1 << 18), torch.arange(24))
    dataset.seen = shmd.Client().acquire("seen", 24)
    noise = []
    for method in ("fork", "spawn", "forkserver"):
        torch.manual_seed(0)
        loader = shmd.DataLoader(dataset, 4, True, num_workers=2, multiprocessing_context=method)
        batches = iter(loader)
        copies = [s.nbytes >> 20 for s in shmd.Client().list() if s.kind == "dataset"]
        assert copies == ([] if method == "fork" else [24]), copies
        samples, indices, random = map(torch.cat, zip(*batches))
        assert torch.equal(samples, dataset.tensors[0][indices])
        noise.append((indices.tolist(), random.tolist()))
    assert noise[0] == noise[1] == noise[2] and not dataset.tensors[0].is_shared()
    print(dataset.seen.unique().tolist())
"""


def test_every_start_method_runs_with_no_dev_shm(daemon, tmp_path):
    need_root()
    (tmp_path / "program.py").write_text(PROGRAM)
    bare = (
        'mount -t tmpfs none /dev && mknod /dev/null c 1 3 && mknod /dev/urandom c 1 9 && exec "$@"'
    )
    unshare = [need_program("unshare"), "--mount", "sh", "-c", bare, "sh"]
    python = [sys.executable, "-W", "ignore:This DataLoader will create"]
    assert run([*unshare, *python, tmp_path / "program.py"], daemon.env) == "[3.0]\n"
    assert_clean(daemon)


def test_large_batches_run_in_a_small_dev_shm_where_torchs_do_not(daemon):
    need_root()
    program = """
import torch, shmd
dataset = torch.utils.data.TensorDataset(torch.ones(1, 1 << 20).expand(60, -1))
print([int(batch.sum()) >> 20 for batch, in shmd.DataLoader(dataset, 20, num_workers=1)])
try:
    list(torch.utils.data.DataLoader(dataset, 20, num_workers=1, timeout=20))
except RuntimeError as error:
    print(error, "torch's failed", sep="\\n")
"""
    small = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@" 2>&1'
    unshare = [need_program("unshare"), "--mount", "sh", "-c", small, "sh"]
    lines = run([*unshare, sys.executable, "-c", program], daemon.env).splitlines()
    assert (lines[0], lines[-1]) == ("[20, 20, 20]", "torch's failed")
    # In the error, or with torch 2.6 from the worker, which dies of SIGBUS.
    assert any("shared memory" in line for line in lines)


DROPPED_IN_A_FORK_HOOK = """
import os
held = []
os.register_at_fork(after_in_child=held.clear)  # runs before shmd's hooks
import shmd
held.append(iter(shmd.DataLoader(range(40), 2, num_workers=1)))
next(held[0])
if (child := os.fork()) == 0:
    os._exit(0)
os.waitpid(child, 0)
print(len(list(held[0])))
"""


def test_an_iterator_that_a_child_drops_during_the_fork_goes_on_in_the_parent(daemon):
    assert run([sys.executable, "-c", DROPPED_IN_A_FORK_HOOK], daemon.env).split() == ["19"]
