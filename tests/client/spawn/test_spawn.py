import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import shmd
from tests.harness.waiting import is_running, wait_for


@pytest.fixture
def daemon(daemon, monkeypatch):
    monkeypatch.setenv("SHMD_ADDRESS", daemon.address)
    return daemon


def test_ranks_share_memory_a_namespace_and_a_group_with_the_caller(daemon, monkeypatch, capfd):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    client = shmd.Client()
    captured, passed, named = (client.acquire(name, 2) for name in ("captured", "passed", "named"))
    by_torch, ordinary = torch.zeros(2).share_memory_(), torch.zeros(4)
    queue = multiprocessing.get_context("spawn").SimpleQueue()

    class Report:
        def __init__(self, total, made):
            self.total, self.made = total, made

    def work(rank, passed, by_torch, ordinary, view, queue):
        for tensor in (captured, passed, shmd.Client().attach("named", timeout=0), by_torch, view):
            tensor[rank] = rank + 1
        assert ordinary[2 + rank] == rank + 1 and not ordinary.is_shared()
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        queue.put(int(os.environ["LOCAL_RANK"]))
        return Report(total, shmd.Client().acquire(f"made-{rank}", 1).fill_(rank))

    method = Report.__init__
    reports = shmd.spawn(work, (passed, by_torch, ordinary, ordinary[2:], queue), 2, backend="gloo")

    assert [t.tolist() for t in (captured, passed, named, by_torch)] == [[1, 2]] * 4
    assert not ordinary.any() and not ordinary.is_shared()
    assert {queue.get(), queue.get()} == {0, 1}
    assert [(type(r), r.total.item(), r.made.item()) for r in reports] == [
        (Report, 3, 0),
        (Report, 3, 1),
    ]
    assert Report.__init__ is method
    assert reports[1].made.data_ptr() == client.attach("made-1", timeout=0).data_ptr()
    assert capfd.readouterr().err == ""
    captured = passed = named = reports = None
    daemon.wait_until_empty()
    assert daemon.metric("shmd_client_crashes_total") == 0


def test_a_rank_has_the_shmd_backend_and_can_use_shared_objects_and_a_loader(daemon, monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    client = shmd.Client()
    counter, records = client.counter("n"), client.records("numbers", lambda: range(8))

    def work(rank):
        for batch in shmd.DataLoader(records, 4, num_workers=1):
            counter.add(int(batch.sum()))
        dist.barrier()
        if rank:
            sys.exit(0)
        return dist.get_backend(), counter.value

    assert shmd.spawn(work, nprocs=2) == [("shmd", 56), None]
    assert daemon.metric("shmd_client_crashes_total") == 0


def test_the_rank_that_raised_is_blamed_and_the_others_are_stopped(daemon):
    pids = shmd.Client().acquire("pids", 3, torch.int64)

    def work(rank):
        pids[rank] = os.getpid()
        dist.barrier()
        if rank == 1:
            try:
                raise KeyError("no such layer")
            except KeyError as error:
                error.__notes__ = ["while loading"]
                raise
            finally:
                dist.destroy_process_group()
        dist.recv(torch.zeros(1), 1) if rank == 0 else time.sleep(100)

    with pytest.raises(shmd.RankFailed, match=r"^rank 1 \(pid \d+\) raised KeyError") as caught:
        shmd.spawn(work, nprocs=3, backend="gloo")
    error = caught.value
    assert 'raise KeyError("no such layer")' in str(error)
    assert error.__cause__.args == ("no such layer",)
    assert (error.rank, error.pid) == (1, pids[1]) and isinstance(error, shmd.PeerDied)
    assert pickle.loads(pickle.dumps(error)).rank == 1
    assert not any(map(is_running, pids.tolist()))


def test_a_rank_that_dies_before_it_has_its_arguments_leaks_nothing(daemon):
    class Fatal:
        def __reduce__(self):
            return signal.raise_signal, (signal.SIGKILL,)

    with pytest.raises(shmd.RankFailed, match=r"rank 0 .* was killed by SIGKILL") as caught:
        shmd.spawn(print, (Fatal(), shmd.Client().acquire("x", 1)), backend=None)
    assert caught.value.exitcode == -signal.SIGKILL
    del caught
    gc.collect()
    daemon.wait_until_empty()


def test_a_dtype_that_has_no_typed_storage_goes_both_ways(daemon):
    class Tokens(torch.Tensor):
        pass

    shared = shmd.Client().acquire("tokens", 2, torch.uint16)
    ordinary = torch.tensor([1, 2], dtype=torch.uint16)
    weight = torch.nn.Parameter(torch.ones(2).to(torch.float8_e4m3fn))
    sent = (shared, ordinary, ordinary.as_subclass(Tokens), weight)
    (got,) = shmd.spawn(lambda rank: sent, backend=None)
    assert [(type(t), t.dtype, t.tolist()) for t in got] == [
        (type(t), t.dtype, t.tolist()) for t in sent
    ]
    assert got[0].data_ptr() == shared.data_ptr()


def test_a_result_that_cannot_be_pickled_is_that_ranks_failure():
    with pytest.raises(shmd.RankFailed, match=r"cannot pickle '_thread\.lock'"):
        shmd.spawn(lambda rank: threading.Lock(), backend=None)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ranks_end_with_a_caller_that_has_no_file_and_no_main_guard(daemon, number):
    program = """
import os, time, shmd
x = shmd.Client().acquire("x", 1)
def work(rank):
    print(os.getpid() + int(x))
    time.sleep(100)
try:
    shmd.spawn(work, backend=None)
except KeyboardInterrupt:
    print("interrupted")
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with contextlib.ExitStack() as stack:
        caller = subprocess.Popen([sys.executable, "-"], text=True, start_new_session=True, **pipes)
        stack.enter_context(caller)
        stack.callback(caller.kill)
        caller.stdin.write(program)
        caller.stdin.close()
        pid = int(caller.stdout.readline())
        (os.killpg if number == signal.SIGINT else os.kill)(caller.pid, number)
        wait_for(lambda: not is_running(pid))
        assert caller.stdout.read() == ("interrupted\n" if number == signal.SIGINT else "")
        assert caller.stderr.read() == ""
    daemon.wait_until_empty()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": 3}, "fn is a function"),
        ({"args": torch.zeros(2)}, r"args is a tuple, such as \(x,\)"),
        ({"args": (threading.Lock(),)}, "must be picklable.*lock"),
        ({"nprocs": 0}, "nprocs"),
        ({"nprocs": 1.5}, "nprocs"),
        ({"backend": ""}, "backend"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    descriptors = len(os.listdir("/proc/self/fd"))
    with pytest.raises(shmd.InvalidRequest, match=message):
        shmd.spawn(**{"fn": print, **options})
    assert len(os.listdir("/proc/self/fd")) <= descriptors
