"""The native way from torch's call to the shared memory, and where it must stand aside."""

import datetime
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import shmd
from tests.harness.waiting import wait_for, wait_until_asleep

pytestmark = pytest.mark.skipif(
    not hasattr(dist.AllreduceOptions, "asyncOp"), reason="this torch does not say if a call blocks"
)

CALLS = {
    "all_reduce": lambda part, whole, **how: dist.all_reduce(part, dist.ReduceOp.MAX, **how),
    "broadcast": lambda part, whole, **how: dist.broadcast(part, 1, **how),
    "all_gather": lambda part, whole, **how: dist.all_gather_into_tensor(whole, part, **how),
    "reduce_scatter": lambda part, whole, **how: dist.reduce_scatter_tensor(part, whole, **how),
}


def runs_python(call, *args):
    """Whether the call reached the group's methods."""
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        call(*args)
    finally:
        sys.setprofile(None)
    return any(file.endswith("shmd_client/distributed/group.py") for file in files)


def test_ranks_that_take_different_ways_get_the_same_result(world):
    def run(me):
        for dtype in (torch.float32, torch.int64, torch.bool):
            for name, call in CALLS.items():
                results = []
                for strided in ([], [0], [1], [0, 1]):
                    part = torch.zeros(6, dtype=dtype)[:: 2 if me.rank in strided else 1][:3]
                    part.copy_(torch.arange(3) * (2 * me.rank - 1) + 1)
                    whole = (torch.arange(6) + me.rank).to(dtype)
                    assert runs_python(call, part, whole) == (me.rank in strided), name
                    results.append((part.tolist(), whole.tolist()))
                assert results == results[-1:] * 4, name
        assert "torch._dynamo" not in sys.modules

    world("aa").run(run)


def test_a_tensor_that_is_not_just_its_bytes_is_refused_as_ever(world):
    def run(me):
        freed = torch.ones(1000)[500:]
        freed.untyped_storage().resize_(0)
        negated = torch.tensor([1j]).conj().imag
        for call in CALLS.values():
            for words, part in {"freed": freed, "resolve_neg": negated}.items():
                with pytest.raises(shmd.InvalidRequest, match=words):
                    call(part, torch.ones(2 * len(part)))

    world("aa")[0].run(run)


@pytest.mark.parametrize("name", CALLS)
def test_a_wait_ends_in_the_error_that_names_the_call(world, name):
    def call(me):
        CALLS[name](torch.ones(1), torch.ones(2))

    def impatient(me):
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=0.1))
        call(me)

    def is_waiting(me):
        local = dist.group.WORLD._membership.parts()[0]
        wait_for(lambda: local.operation == name)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    group = world("aa")
    with pytest.raises(shmd.Timeout, match=rf"^{name} reached .* for rank 1 \(pid"):
        group[0].run(impatient)
    with pytest.raises(shmd.Timeout, match="has to be destroyed"):
        group[0].run(call)

    group = world("aa")
    with pytest.raises(KeyboardInterrupt):
        group[0].run(lambda me: [threading.Thread(target=is_waiting, args=[me]).start(), call(me)])
    with pytest.raises(shmd.PeerDied, match="KeyboardInterrupt"):
        group[1].run(lambda me: [call(me), call(me)])

    group = world("aa")
    wait_until_asleep(group[0].start(call))
    group[1].kill()
    with pytest.raises(shmd.PeerDied, match=rf"^{name} cannot finish: rank 1 \(pid"):
        group[0].result()


def test_a_calls_own_timeout_counts(world):
    def run(me):
        options = dist.AllreduceOptions()
        options.asyncOp, options.timeout = False, datetime.timedelta(seconds=0.1)
        dist.group.WORLD.allreduce([torch.ones(1)], options)

    with pytest.raises(shmd.Timeout, match=r"timeout of 0\.1 s"):
        world("aa")[0].run(run)


def test_a_call_from_another_thread_waits_its_turn(world):
    def begin(me):
        me.first, me.second = torch.ones(1), torch.ones(2)
        me.thread = threading.Thread(target=dist.all_reduce, args=[me.first])
        me.thread.start()
        wait_for(lambda: dist.group.WORLD._membership.parts()[0].operation == "all_reduce")
        me.work = dist.all_reduce(me.second, async_op=True)

    def end(me):
        dist.all_reduce(third := torch.ones(3))
        me.thread.join()
        return me.work.is_completed(), torch.cat([me.first, me.second, third]).tolist()

    group = world("aa")
    group[0].run(begin)
    wait_until_asleep(group[0].start(end))
    group[1].run(lambda me: [dist.all_reduce(torch.full([n], float(n))) for n in (1, 2, 3)])
    assert group[0].result() == (True, [2, 3, 3, 4, 4, 4])
