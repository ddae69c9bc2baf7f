"""Which GPU a tensor is on and is reached through, and what that costs in contexts."""

import functools
import itertools
import os
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import shmd
from shmd_client.spawn.child import Carried, Payload
from shmd_client.torch_glue import tensors
from shmd_protos.system import cuda_driver
from tests.harness import stand_in
from tests.harness.gpu import contexts, in_forked_child
from tests.harness.programs import run
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.cuda


def test_a_gpu_is_the_same_whatever_each_process_calls_it(gpus):
    gpus.need(2)
    first, second = (pool.name for pool in gpus.pools()[:2])
    creator = gpus.rank(CUDA_VISIBLE_DEVICES=second)
    creator.hold("x", 2, device="cuda:0", init=lambda t: t.fill_(4))
    assert [pool.used > 0 for pool in gpus.pools()[:2]] == [False, True]

    def look(me):
        assert me.client.acquire("x", 2, device=1).tolist() == [4, 4]
        with pytest.raises(shmd.Mismatch, match=f"on {second}.*on {first}"):
            me.client.acquire("x", 2, device="cuda")
        return str(me.client.attach("x").device), me.client.list()[0].device

    assert gpus.rank(CUDA_VISIBLE_DEVICES=f"{first},{second}").run(look) == ("cuda:1", "cuda:1")
    listed = creator.run(lambda me: {pool.name: pool.device for pool in me.client.pools()})
    assert (listed["cpu"], listed[first], listed[second]) == ("cpu", first, "cuda:0")

    def attach_unseen(me):
        with pytest.raises(
            shmd.DeviceUnavailable, match=f"{second}.*cannot see.*VISIBLE"
        ) as me.kept:
            me.client.attach("x")
        return me.client.list()[0].holders

    assert gpus.rank(CUDA_VISIBLE_DEVICES=first).run(attach_unseen) == [creator.pid]


def test_listing_gives_the_callers_numbers_and_leaves_it_able_to_fork(gpus):
    names = [pool.name for pool in gpus.pools()]

    def look(me):
        listed = {pool.name: pool.device for pool in me.client.pools()}
        child = in_forked_child(lambda: me.client.acquire("x", 1, device="cuda:0"))
        return [listed[name] for name in reversed(names)], child

    rank = gpus.rank(CUDA_VISIBLE_DEVICES=",".join(reversed(names)))
    assert rank.run(look) == ([f"cuda:{ordinal}" for ordinal in range(len(names))], 0)


def test_a_worker_reaches_a_peers_memory_with_a_context_only_on_its_own_gpu(gpus):
    gpus.need_peers(2)
    owner = gpus.rank().hold("x", 4, device="cuda:0")

    def work(me):
        theirs = me.client.attach("x", device="cuda:1")
        assert contexts() == []
        own = me.client.acquire("own", 4, device="cuda:1", init=lambda t: t.fill_(6))
        theirs.copy_(own)
        # Even what it creates on the other GPU is zeroed from its own.
        created = me.client.acquire("y", 4, device="cuda:0")
        assert me.client.attach("y", device="cuda:1").tolist() == [0] * len(created)
        assert me.client.attach("x").data_ptr() == theirs.data_ptr()
        return str(theirs.device), contexts(), bytes(ForkingPickler.dumps(theirs))

    device, touched, sent = gpus.rank().run(work)
    assert (device, touched) == ("cuda:1", [1])
    assert owner.run(lambda me: me.tensor.tolist()) == [6] * 4
    assert owner.run(lambda me: str(ForkingPickler.loads(sent).device)) == "cuda:1"


def test_a_tensor_takes_copies_from_another_gpus_own_memory(gpus):
    gpus.need_peers(2)

    def copy(me):
        shared = me.client.acquire("x", 4, device="cuda:0")
        other = me.client.acquire("y", 8, device="cuda:1", init=lambda t: t.fill_(2))
        shared.copy_(other.clone()[::2])
        return shared.tolist()

    assert gpus.rank().run(copy) == [2] * 4


def test_unpickling_creates_no_context(gpus):
    def send(me):
        me.tensor = me.client.acquire("x", (2, 3), torch.complex64, "cuda:0")
        things = [me.tensor, me.tensor.T.conj(), torch.nn.Parameter(me.tensor[1])]
        me.shipment = Carried()
        return bytes(ForkingPickler.dumps(things)), Payload(me.shipment).pack(things).structure()

    def receive(me, data):
        things = pickle.loads(data)
        return [(str(t.device), t.stride(), t.is_conj()) for t in things], contexts()

    views = [("cuda:0", (3, 1), False), ("cuda:0", (1, 3), True), ("cuda:0", (1,), False)]
    for data in gpus.rank().run(send):
        assert gpus.rank().run(receive, data) == (views, [])


def test_threads_that_attach_at_once_get_one_mapping(gpus):
    gpus.rank().hold("x", 4, device="cuda:0")

    def race(me):
        with ThreadPoolExecutor(8) as pool:
            tensors = list(pool.map(lambda _: me.client.attach("x"), range(8)))
        return len({tensor.data_ptr() for tensor in tensors})

    assert gpus.rank().run(race) == 1


def test_a_held_tensor_costs_no_descriptor(gpus):
    def count(me):
        me.client.acquire("first", 1, device="cuda:0")
        before = len(os.listdir("/proc/self/fd"))
        held = [me.client.acquire(str(n), 1, device="cuda:0") for n in range(20)]
        return len(held), len(os.listdir("/proc/self/fd")) - before

    held, opened = gpus.rank().run(count)
    assert opened < held / 2


def test_wrong_devices_are_refused_and_leave_nothing(gpus):
    def refuse(me):
        held = [me.client.acquire("gpu", 1, device="cuda:0"), me.client.acquire("cpu", 1)]
        for device in ("cuda:99", 256, "cuda:256"):
            with pytest.raises(shmd.DeviceUnavailable, match=r"process has no cuda:.* only cuda:0"):
                me.client.acquire("x", 1, device=device)
        with pytest.raises(shmd.Mismatch, match=r"is on cuda:0.*never copies it to cpu"):
            me.client.attach("gpu", device="cpu")
        with pytest.raises(shmd.Mismatch, match=r"is on cpu.*never copies it to cuda:0"):
            me.client.attach("cpu", device="cuda:0")
        with pytest.raises(shmd.Mismatch, match=r"on (GPU|MIG)-"):
            me.client.acquire("gpu", 1)
        return len(me.client.list()) - len(held)

    assert gpus.rank().run(refuse) == 0


def test_a_process_that_sees_no_gpu_is_told_so_and_keeps_the_cpu(gpus):
    def try_both(me):
        with pytest.raises(shmd.DeviceUnavailable, match=r"this process sees no GPU.*DEVICES=''"):
            me.client.acquire("x", 1, device="cuda:0")
        return me.client.acquire("x", 1).item()

    assert gpus.rank(CUDA_VISIBLE_DEVICES="").run(try_both) == 0


def test_a_daemon_that_a_client_starts_sees_every_gpu(gpus, no_daemon):
    names = [pool.name for pool in gpus.pools()]
    script = (
        "import shmd; c = shmd.Client(); t = c.acquire('x', 1, device='cuda:0');"
        "print(*(p.name for p in c.pools() if p.used), *(p.name for p in c.pools()))"
    )
    env = {**no_daemon.env, **gpus.env, "CUDA_VISIBLE_DEVICES": names[-1]}
    used, *seen = run([sys.executable, "-c", script], env).split()
    # It also sees any that are hidden from this test.
    assert used == names[-1] and set(seen) >= set(names) and seen.count(used) == 1


def test_a_view_may_end_where_its_storage_does_and_no_later(gpus):
    inside = [((4, 4), (1, 4), 0), ((), (), 15), ((0, 99), (99, 1), 16)]
    outside = [((17,), (1,), 0), ((16,), (1,), 1), ((2, 2), (15, 1), 0), ((), (), 16)]

    def view(me):
        over = functools.partial(tensors.tensor_over, me.tensor.untyped_storage(), torch.float32)
        for view in (*outside, ((2,), (-1,), 0)):
            with pytest.raises(ValueError, match="not within a storage of 64 bytes"):
                over(*view)
        assert not me.tensor.untyped_storage().resizable()
        return [(t.shape, t.stride(), t.storage_offset()) for t in itertools.starmap(over, inside)]

    assert gpus.rank().hold("x", 16, device="cuda:0").run(view) == inside


def test_a_cpu_build_of_torch_is_named(daemon, rank):
    def attempt(me):
        torch.version.cuda = None
        for options in ({"device": "cuda:0"}, {"pin": True}):
            with pytest.raises(shmd.DeviceUnavailable, match=r"this process has torch.*without"):
                me.client.acquire("x", 1, **options)
        return me.client.list()

    assert rank().run(attempt) == []


@pytest.mark.stand_in
def test_a_process_without_a_driver_is_told_so(daemon, rank):
    def attempt(me):
        def no_such_library(name):
            raise OSError(f"{name}: cannot open shared object file")

        cuda_driver.ctypes = type("ctypes", (), {"CDLL": no_such_library})
        torch.version.cuda = torch.version.cuda or "13.0"
        me.client.acquire("x", 1, device="cuda")

    with pytest.raises(shmd.DeviceUnavailable, match="this process finds no NVIDIA driver"):
        rank().run(attempt)


@pytest.mark.stand_in
def test_without_peer_access_only_the_home_gpu_reaches_it(gpus):
    def attempt(me):
        held = me.client.acquire("x", 1, device="cuda:0")
        with pytest.raises(shmd.DeviceUnavailable, match="cuda:1 has no peer access"):
            me.client.attach("x", device="cuda:1")
        return held.item()

    assert gpus.rank(STAND_IN_NO_PEERS="1").run(attempt) == 0


@pytest.mark.stand_in
def test_a_peer_that_the_driver_refuses_is_reported_and_the_others_work(gpus):
    def attempt(me):
        reason = "cuMemSetAccess failed in this process with CUDA_ERROR_OUT_OF_MEMORY"
        with pytest.warns(RuntimeWarning, match=f"refuses cuda:1 access.*{reason}"):
            held = me.client.acquire("x", 1, device="cuda:0")
        with pytest.raises(shmd.DeviceUnavailable, match=f"cuda:1 has no peer access.*{reason}"):
            me.client.attach("x", device="cuda:1")
        return held.item(), me.client.attach("x", device="cuda:2").item()

    gpus.env["STAND_IN_GPUS"] = "3"
    assert gpus.rank(STAND_IN_REFUSES_ACCESS="1").run(attempt) == (0, 0)


@pytest.mark.stand_in
def test_all_gpus_are_granted_access_in_one_call(gpus):
    gpus.env["STAND_IN_GPUS"] = "4"
    rank = gpus.rank().hold("x", 1, device="cuda:0")
    assert rank.run(lambda me: stand_in.library().stand_in_grant_calls()) == 1
    assert rank.run(lambda me: me.client.attach("x", device="cuda:3").item()) == 0


@pytest.mark.stand_in
def test_under_mps_a_reader_is_told_whom_a_write_would_fault(gpus):
    def attach(me):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            me.client.attach("x")
            assert not caught
            assert me.client.attach("x", readonly=True).item() == 0
        return ["faults every client" in str(warning.message) for warning in caught]

    gpus.rank().hold("x", 1, device="cuda:0")
    assert [gpus.rank(STAND_IN_MPS=mps).run(attach) for mps in "01"] == [[], [True]]


def test_a_kernel_that_overruns_a_tensor_faults_and_spares_its_neighbours(gpus):
    def overrun(me):
        held = [me.client.attach(name) for name in "abc"]
        end = min(tensor.data_ptr() + tensor.nbytes for tensor in held)
        beyond = tensors.storage_at(end, 4, 0, owner=None)
        with pytest.raises(RuntimeError, match="illegal memory access"):
            tensors.tensor_over(beyond, torch.uint8, (4,), (1,), 0).fill_(9)
            torch.cuda.synchronize()

    owner = gpus.rank()
    for name in "abc":
        owner.hold(name, 2 << 20, torch.uint8, "cuda:0", keep=60)
    gpus.rank().run(overrun)
    assert not owner.run(lambda me: any(me.client.attach(name).any() for name in "abc"))


@pytest.mark.parametrize("allocator", ["native", "cudaMallocAsync"])
def test_record_stream_works_with_either_of_torchs_allocators(gpus, allocator):
    script = """
import shmd, torch
shared = shmd.Client().acquire("x", 4, device="cuda")
for tensor in (shared, shared[1:], torch.nn.Parameter(shared), shared.clone()):
    tensor.record_stream(torch.cuda.Stream())
print(torch.cuda.get_allocator_backend())
"""
    env = {**gpus.program_env, "PYTORCH_CUDA_ALLOC_CONF": f"backend:{allocator}"}
    assert run([sys.executable, "-c", script], env) == f"{allocator}\n"


@pytest.mark.stand_in
def test_a_mapping_that_fails_halfway_leaves_nothing(gpus):
    def attempt(me):
        with pytest.raises(shmd.OutOfMemory, match="cuMemSetAccess failed in this") as me.error:
            me.client.acquire("x", 1, device="cuda:0")
        return stand_in.library().stand_in_outstanding()

    assert gpus.rank(STAND_IN_REFUSES_ACCESS="0").run(attempt) == 0
    gpus.daemon.wait_until_empty()
    wait_for(lambda: gpus.measured().device_used == 0)


def test_plain_cuda_is_torchs_current_device(gpus):
    gpus.need(2)
    rank = gpus.rank()
    rank.run(lambda me: torch.cuda.set_device(1))
    rank.hold("x", 1, device="cuda")
    assert rank.run(lambda me: (str(me.tensor.device), contexts())) == ("cuda:1", [1])


@pytest.mark.stand_in
def test_a_slow_driver_holds_up_neither_other_threads_nor_a_fork(gpus):
    gpus.rank().hold("x", 1, device="cuda:0")
    rank = gpus.rank()

    def begin(me):
        me.attached = ThreadPoolExecutor(1).submit(me.client.attach, "x")

    with gpus.stalling("cuMemImportFromShareableHandle") as reached:
        rank.run(begin)
        reached()
        assert rank.run(lambda me: me.client.acquire("cpu", 1).item()) == 0
        assert rank.run(lambda me: in_forked_child(int)) == 0
    assert rank.run(lambda me: me.attached.result().item()) == 0
