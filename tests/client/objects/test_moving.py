"""The first `load` frees its original as it copies, and never what the caller can still reach."""

import gc
import io
import weakref

import numpy as np
import pytest
import torch

import shmd
from shmd_client.memory import copying
from tests.harness.borrowers import Temporary, values_in
from tests.harness.cgroup import enter, memory_cgroup, oom_kills
from tests.harness.memory import memory_of

MIB = 1 << 20
SIZE = 64 * MIB


def counting(nbytes):
    return torch.arange(nbytes // 4, dtype=torch.int32)


def in_a_cycle():
    model = torch.nn.ParameterList(torch.ones(16_000) for _ in range(SIZE // 64_000))
    model.owner = [model]
    return model


def from_a_file():
    torch.save(counting(SIZE), file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


BUILDS = {
    "one tensor": lambda: counting(SIZE),
    "one array": lambda: np.arange(SIZE // 8).reshape(8, -1),
    "views of one tensor": lambda: counting(SIZE).chunk(7),
    "small tensors in a cycle": in_a_cycle,
    "tensors from NumPy": lambda: [torch.from_numpy(np.full(MIB // 8, n)) for n in range(64)],
    "torch.load": from_a_file,
}


def bytes_in(obj):
    parts = [obj] if hasattr(obj, "shape") else obj
    return b"".join(np.asarray(torch.as_tensor(part).detach()).tobytes() for part in parts)


def test_the_first_load_peaks_near_one_copy(rank):
    def peak_of(me, build):
        def in_use():
            return sum(map(memory_of().get, ("Anonymous", "Pss_Shmem")))

        def copy(*arguments):
            real(*arguments)
            seen.append(in_use())

        me.client.load("warm", lambda: [torch.nn.Linear(1, 1), counting(16 * MIB)])
        real, copying.copy, seen, before = copying.copy, copy, [], in_use()
        assert bytes_in(me.client.load("x", build)) == bytes_in(build())
        return (max(seen) - before) / SIZE

    for name, build in BUILDS.items():
        process = rank()
        assert 0.9 < process.run(peak_of, build) <= 1.25, name
        process.exit()


@pytest.mark.parametrize("wasteful", [False, True])
def test_only_a_build_that_leaves_garbage_is_followed_by_a_collection(rank, wasteful):
    def load(me):
        def build():
            if wasteful:
                in_a_cycle()
            return counting(SIZE)

        me.client.load("warm", lambda: [torch.nn.Linear(1, 1), counting(16 * MIB)])
        gc.disable()
        before, collections = memory_of()["Anonymous"], gc.get_stats()[2]["collections"]
        me.loaded = me.client.load("x", build)
        return memory_of()["Anonymous"] - before, gc.get_stats()[2]["collections"] - collections

    assert (found := rank().run(load))[0] < SIZE / 4
    assert bool(found[1]) == wasteful


def test_a_cgroup_needs_room_for_one_copy_unless_the_caller_keeps_the_original(rank):
    def load(me, keeps):
        kept = []

        def build():
            kept.append(torch.ones(64 * MIB))
            return kept[0] if keeps else kept.pop()

        try:
            return me.client.load("x", build).numpy().min()
        except shmd.OutOfMemory:
            return "refused", kept[0].numpy().min()

    with memory_cgroup(330 * MIB) as cgroup:
        enter(cgroup, (process := rank()).pid)
        try:
            assert process.run(load, True) == ("refused", 1)
            assert process.run(load, False) == 1
            assert oom_kills(cgroup) == 0
        finally:
            process.kill()


# From a tensor: what goes into the object, and what the caller keeps.
HOLDS = {
    "itself": lambda tensor: (tensor, tensor),
    "a view": lambda tensor: (tensor, tensor[:]),
    "its storage": lambda tensor: (tensor, tensor.untyped_storage()),
    "a NumPy alias": lambda tensor: (tensor, tensor.numpy()),
    "a DLPack alias": lambda tensor: (tensor, np.from_dlpack(tensor)),
    "the tensor under it": lambda tensor: (tensor.numpy(), tensor),
    "the array under it": lambda tensor: (torch.from_numpy(a := tensor.numpy().copy()), a),
    "an array's view": lambda tensor: (a := tensor.numpy().copy(), a[:]),
    "an array's base": lambda tensor: ((a := tensor.numpy().copy())[:], a),
    "an array's buffer": lambda tensor: (a := tensor.numpy().copy(), a.data),
}


@pytest.mark.parametrize("interrupted", [False, True])
def test_whatever_the_caller_holds_stays_whole(daemon, monkeypatch, interrupted):
    held = {}

    def build():
        parts = [counting(8 * MIB)]
        for name, hold in HOLDS.items():
            part, held[name] = hold(counting(2 * MIB))
            parts.append(part)
        return [*parts, counting(8 * MIB)]

    def copy(moves, report, real=copying.copy):
        real(moves, report)
        if interrupted and next(steps) == 6:
            raise KeyboardInterrupt

    steps, client = iter(range(99)), daemon.client()
    monkeypatch.setattr(copying, "copy", copy)
    if interrupted:
        with pytest.raises(KeyboardInterrupt):
            client.load("x", build)
        daemon.wait_until_empty()
    else:
        assert all(
            bytes_in(part) == bytes_in(counting(part.nbytes)) for part in client.load("x", build)
        )
    held["its storage"] = counting(0).set_(held["its storage"])
    for name, part in held.items():
        assert np.array_equal(part, counting(2 * MIB)), name


class Releasing:
    """Its array borrows by address what a finalizer spoils."""

    def __init__(self):
        self.array = np.ctypeslib.as_array(np.ctypeslib.as_ctypes(block := np.full(99, 7)))
        weakref.finalize(self, block.fill, 0)


def test_borrowed_bytes_outlive_the_copy(client):
    def build():
        rows = torch.ao.nn.quantized.Embedding(9000, 16)
        ones = torch.quantize_per_channel(
            torch.ones(9000, 16), torch.ones(9000), torch.zeros(9000), 0, torch.quint8
        )
        rows.set_weight(ones)
        return counting(16 * MIB), rows, Releasing(), [Temporary(3, f) for f in ("array", "tensor")]

    _, rows, releasing, parts = client.load("x", build)
    assert values_in([rows(torch.arange(9000)), releasing.array, *parts]) == [[1], [7], [3], [3]]


class Guard:
    def __init__(self, array):
        self.array = array

    def __del__(self):
        self.array.fill(0)


class Recycled:
    """Its buffer is wiped for the next user when it ends."""

    def __init__(self, how):
        block = np.ones(MIB)
        self.array = block[:]
        if how == "hidden guard":
            self.guards = [Guard(block)]
        elif how == "callback":
            Recycled.watch = weakref.ref(self, lambda _: block.fill(0))
        else:
            weakref.finalize(self.array if how == "view" else self, block.fill, 0)

    def __getstate__(self):
        return {"array": self.array}


def test_what_wipes_its_array_at_its_end_outlives_the_copy(client):
    ways = "hidden guard", "callback", "view", "finalizer"
    parts = client.load("x", lambda: [Recycled(how) for how in ways])
    assert [part.array.min() for part in parts] == [1] * 4
