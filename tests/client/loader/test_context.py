"""`loader_context` gives torch's own loader the transport, with any way of starting workers."""

import copy
import dataclasses
import gc
import json
import multiprocessing
import pickle
import sys
from multiprocessing.pool import ThreadPool

import pytest
import torch
from torch.utils import data

import shmd
from tests.harness.programs import run
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

# Two rows make a batch that is large enough for a segment.
ROWS = torch.arange(8.0)[:, None].expand(-1, 1 << 18)
EPOCH = [([0, 1], 0), ([2, 3], 0), ([4, 5], 0), ([6, 7], 0)]


def loader_with(context, **options):
    return data.DataLoader(ROWS, 2, num_workers=2, multiprocessing_context=context, **options)


def epoch(batches):
    """Which rows each batch has, and how much of it is outside the pool."""
    return [(batch[:, 0].tolist(), shmd.private_bytes(batch)) for batch in batches]


def test_loaders_that_share_a_context_run_side_by_side(daemon):
    context = shmd.loader_context()
    one, other = loader_with(context), loader_with(context, persistent_workers=True)
    for _ in range(2):
        assert list(map(epoch, zip(*zip(one, one, other, strict=True), strict=True))) == [EPOCH] * 3
    del other
    daemon.wait_until_empty()
    assert daemon.metric("shmd_client_crashes_total") == 0


def test_threads_share_a_context(client, rank):
    def epochs(me):
        context = shmd.loader_context("fork")
        # Not an executor: a process that is forked from one of its threads exits with an error.
        with ThreadPool(3) as pool:
            return pool.map(lambda _: epoch(loader_with(context, timeout=60)), range(6))

    # Not in this process: once another test has used filelock, it lets no two threads fork at once.
    assert rank(client).run(epochs) == [EPOCH] * 6


def test_an_iterator_that_is_kept_after_its_epoch_holds_nothing(daemon):
    batches = iter(loader_with(shmd.loader_context()))
    assert epoch(batches) == EPOCH
    daemon.wait_until_empty()
    assert list(batches) == []


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("method", [None, "fork", multiprocessing.get_context("fork")])
def test_a_copy_of_a_loader_in_use_works_as_the_original(some_daemon, clone, method):
    context = shmd.loader_context(method)
    ours = shmd.DataLoader(ROWS, 2, num_workers=1, multiprocessing_context=method)
    running = iter(loader := loader_with(context))
    assert epoch(clone(loader)) == epoch(clone(ours)) == epoch(running) == EPOCH
    assert clone(context).get_start_method() == context.get_start_method()


def test_a_context_can_be_logged_with_a_runs_settings():
    default = shmd.loader_context("spawn")
    if sys.version_info < (3, 11):  # whose dataclasses take no dict as a default, hashable or not
        default = dataclasses.field(default_factory=lambda: shmd.loader_context("spawn"))

    @dataclasses.dataclass
    class Settings:
        context: object = default

    assert json.dumps(vars(Settings())) == '{"context": {"start_method": "spawn"}}'
    assert dataclasses.asdict(Settings()) == vars(copy.deepcopy(Settings()))
    assert repr(Settings().context) == "shmd.loader_context('spawn')"
    assert Settings().context != shmd.loader_context("fork")


def test_the_default_start_method_is_the_one_when_workers_start(rank):
    def methods(me):
        multiprocessing.set_start_method(None, force=True)
        context = shmd.loader_context()
        loader = shmd.DataLoader(range(1), None, num_workers=1)
        unset = context.get_start_method(allow_none=True)
        multiprocessing.set_start_method("fork")
        loader.collate_fn = lambda _: type(multiprocessing.current_process()).__name__
        return unset, context.get_start_method(), list(loader)

    assert rank().run(methods) == (None, "fork", ["ForkProcess"])


@pytest.mark.parametrize("method", ["Fork", "", 2, multiprocessing, ["fork"]])
def test_a_bad_start_method_is_refused_with_the_choices(method):
    with pytest.raises(shmd.InvalidRequest, match=r"'spawn'.*a multiprocessing context or None"):
        shmd.loader_context(method)


def test_a_context_says_that_it_is_only_for_loaders():
    context = shmd.loader_context()
    for use in (lambda: context.Process(target=print), lambda: context.Queue().put(1)):
        with pytest.raises(shmd.InvalidRequest, match="only loaders"):
            use()


def test_shmds_loader_checks_and_follows_its_arguments_as_torchs_does(some_daemon):
    with pytest.raises(ValueError, match="valid start method"):
        shmd.DataLoader(ROWS, num_workers=1, multiprocessing_context="thread")
    with pytest.raises(ValueError, match="num_workers > 0"):
        shmd.DataLoader(ROWS, multiprocessing_context="fork")
    loader = shmd.DataLoader(ROWS, 2)
    assert loader.multiprocessing_context is None
    loader.num_workers, loader.prefetch_factor = 1, 2
    assert epoch(loader) == EPOCH
    rebuilt = shmd.DataLoader(ROWS, multiprocessing_context=loader.multiprocessing_context)
    assert rebuilt.multiprocessing_context is None
    loader.multiprocessing_context = "spawn"
    assert loader.multiprocessing_context.get_start_method() == "spawn"
    loader.multiprocessing_context = context = shmd.loader_context("forkserver")
    assert loader.multiprocessing_context is context


def test_workers_of_an_iterator_that_was_only_half_made_end_without_a_crash(daemon, monkeypatch):
    # torch's clean-up trips over such an iterator, and pytest's hook would keep it alive.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)

    class Fails(data.Sampler):
        calls = 0

        def __iter__(self):
            # torch asks once before it starts the workers, and once after.
            self.calls += 1
            if self.calls == 2:
                wait_for(lambda: daemon.status().clients >= 3)
                raise KeyError("the sampler")
            return iter(())

    def start(_):
        shmd.Client().list()

    with pytest.raises(KeyError):
        iter(shmd.DataLoader(ROWS, batch_sampler=Fails(), num_workers=2, worker_init_fn=start))
    gc.collect()
    daemon.wait_until_empty()
    assert daemon.metric("shmd_client_crashes_total") == 0


UNDER_LOKY = """
import collections, dataclasses, threading
import joblib, shmd, torch
from joblib.externals.loky.backend import get_context, reduction

Sample = collections.namedtuple("Sample", "row scale")

@dataclasses.dataclass
class Key:
    index: int

class Guarded:
    def __init__(self):
        self.lock = threading.Lock()

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.scale, self.guarded = torch.ones(4, 1 << 18), 1, Guarded()
        self.seen = shmd.Client().share(torch.zeros(4), readonly=False)
        self.read = lambda index: Sample(self.rows[index] * index, self.scale)

    def __getitem__(self, key):
        assert shmd.private_bytes(self.rows) == 0
        self.seen[key.index] += 1
        return self.read(key.index)

def double(_):
    torch.utils.data.get_worker_info().dataset.scale = 2

def epoch(context):
    reduction.register(Guarded, lambda _: (Guarded, ()))
    rows = Rows()
    options = {"sampler": list(map(Key, range(4))), "num_workers": 1, "worker_init_fn": double}
    batches = list(shmd.DataLoader(rows, 2, multiprocessing_context=context, **options))
    assert {type(batch) for batch in batches} == {Sample} and rows.seen.tolist() == [1] * 4
    return [(b.row[:, 0].tolist(), b.scale.tolist(), shmd.private_bytes(b.row)) for b in batches]

# No main guard: loky's workers do not run this file.
print(epoch(get_context("loky")))
# In joblib's workers, loky is the default.
print(*joblib.Parallel(2)([joblib.delayed(epoch)(None)]))
"""


@pytest.mark.integration
def test_lokys_way_of_starting_and_pickling_is_kept_and_tensors_are_still_shared(daemon, tmp_path):
    (script := tmp_path / "program.py").write_text(UNDER_LOKY)
    expected = "[([0.0, 1.0], [2, 2], 0), ([2.0, 3.0], [2, 2], 0)]\n"
    assert run([sys.executable, script], daemon.env) == 2 * expected
    daemon.wait_until_empty()


WITH_DILL = """
import threading, loky, shmd
loky.set_loky_pickler("dill")
context = loky.backend.get_context("loky")
options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": context}
print(*(lock.locked() for lock in shmd.DataLoader([threading.Lock()], **options)))
"""


@pytest.mark.integration
def test_a_pickler_that_was_chosen_for_loky_takes_what_only_it_can(daemon, tmp_path):
    (script := tmp_path / "program.py").write_text(WITH_DILL)
    assert run([sys.executable, script], {**daemon.env, "LOKY_PICKLER": "dill"}) == "False\n"


WITH_ITS_OWN_PICKLER = """
import io, multiprocessing.context, threading
from multiprocessing import popen_spawn_posix, reduction
import shmd, torch

class Popen(popen_spawn_posix.Popen):
    def _launch(self, process):
        def dump(obj, file):
            pickler = reduction.ForkingPickler(file)
            pickler.dispatch_table[type(threading.Lock())] = lambda _: (str, ("a lock",))
            pickler.dump(obj)

        reduction.dump = dump
        super()._launch(process)

class Process(multiprocessing.context.SpawnProcess):
    _Popen = staticmethod(Popen)

class Context(multiprocessing.context.SpawnContext):
    Process = Process

def collate(samples):
    return samples, type(multiprocessing.current_process()).__name__, torch.ones(1 << 20)

if __name__ == "__main__":
    options = {"collate_fn": collate, "multiprocessing_context": shmd.loader_context(Context())}
    for *rest, large in torch.utils.data.DataLoader([threading.Lock()], num_workers=1, **options):
        print(*rest, shmd.private_bytes(large))
"""


def test_any_other_context_starts_the_workers_and_pickles_the_dataset(daemon, tmp_path):
    (script := tmp_path / "program.py").write_text(WITH_ITS_OWN_PICKLER)
    assert run([sys.executable, script], daemon.env) == "['a lock'] Process 0\n"
    daemon.wait_until_empty()
