import contextlib
import ctypes
import mmap
import signal

import numpy as np
import pytest
import torch

import shmd
from shmd_client.memory.cuda import devices, pending, pinning
from shmd_client.pickling import placing, spans
from shmd_client.process import libc
from tests.harness import stand_in
from tests.harness.gpu import contexts, fill_slowly, in_forked_child

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("size", [0, 5, (4 << 20) + 5])
def test_a_mapping_is_pinned_whole_and_once(gpus, size):
    def pin(me):
        plain = me.client.attach("x")
        assert not size or not plain.is_pinned()
        me.tensor = me.client.attach("x", pin=True)
        assert me.client.acquire("x", size, torch.uint8, pin=True).data_ptr() == plain.data_ptr()
        whole = torch.empty(0, dtype=torch.uint8).set_(plain.untyped_storage())
        return whole.is_pinned(), whole[-1:].is_pinned()

    owner = gpus.rank().hold("x", size, torch.uint8)
    other = gpus.rank()
    other.hold("warm", 1, device="cuda:0")
    assert other.run(pin) == (True, True)
    other.kill()
    owner.kill()
    gpus.daemon.wait_until_empty()


def test_a_copy_from_the_gpu_ends_before_the_pages_are_unpinned(gpus):
    def copy(me):
        pending._RELEASE_SECONDS = 60  # other tests may be slowing the GPU
        fill_slowly(me.client.acquire("x", 4, torch.uint8, pin=True), 7)
        return me.client.list("x")[0].holders

    reader = gpus.rank().hold("x", 4, torch.uint8)
    assert gpus.rank().run(copy) == [reader.pid]
    assert reader.run(lambda me: me.tensor.tolist()) == [7] * 4


def test_a_forked_child_shares_a_pinned_tensor_and_can_drop_it(gpus):
    def fork(me):
        def child():
            me.tensor.numpy()[:] = 3
            del me.tensor

        return in_forked_child(child), me.tensor.tolist(), me.tensor.is_pinned()

    assert gpus.rank().hold("x", 2, pin=True).run(fork) == (0, [3, 3], True)


def test_what_cannot_be_pinned_is_refused(gpus):
    def refuse(me):
        for attempt in (
            lambda: me.client.acquire("y", 1, device="cuda:0", pin=True),
            lambda: me.client.attach("x", pin=True),
            lambda: me.client.load("y", list, device="cuda:0", pin=True),
        ):
            with pytest.raises(shmd.InvalidRequest, match="on a GPU"):
                attempt()
        with pytest.raises(shmd.InvalidRequest, match="readonly"):
            me.client.acquire("y", 1, readonly=True, pin=True)
        return len(me.client.list())

    assert gpus.rank().hold("x", 1, device="cuda:0").run(refuse) == 1


def offloaded():
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.BatchNorm1d(1024))
    torch.nn.init.constant_(model[0].weight, 3)
    model.table = np.arange(4)
    return model


def load_pinned(me, **options):
    me.model = me.client.load("m", offloaded, pin=True, **options)
    me.weight = me.model[0].weight.detach()
    return me.weight.is_pinned(), shmd.private_bytes(me.model[0])


@pytest.mark.parametrize("readonly", [True, False])
def test_a_pinned_load_is_one_copy_that_each_gpu_copies_from(gpus, readonly):
    def upload(me, index):
        torch.cuda.set_device(index)
        found = load_pinned(me, readonly=readonly)
        return *found, me.weight.to("cuda", non_blocking=True).unique().item(), contexts()

    indexes = [rank % len(gpus.pools()) for rank in range(2)]
    ranks = [gpus.rank().start(upload, index) for index in indexes]
    assert [rank.result() for rank in ranks] == [(True, 0, 3, [index]) for index in indexes]
    assert 4 << 20 < gpus.daemon.used() < 5 << 20
    # A writer shows that the pinned pages are the shared ones, for the CPU and for the GPU.
    writable = gpus.daemon.client().load("m", offloaded, readonly=False)
    writable[0].weight.detach().fill_(4)
    del writable
    for rank in ranks:
        assert rank.run(lambda me: {me.weight.to(on).min().item() for on in ("cpu", 0)}) == {4}
        rank.exit()
    gpus.daemon.wait_until_empty()


def test_a_pinned_load_protects_its_weights_and_leaves_other_loads_as_they_were(gpus):
    def use(me):
        plain = me.client.load("m", offloaded)
        plain[0].weight.detach().zero_()
        assert load_pinned(me) == (True, 0)
        me.model.train()(torch.ones(2, 1024))  # which writes BatchNorm's statistics
        assert me.model[1].running_mean.is_pinned()
        with pytest.raises(ValueError, match="read-only"):
            me.model.table[0] = 9
        later = me.client.load("m", offloaded)[0].weight.detach().zero_()
        status = in_forked_child(lambda: ctypes.memset(me.weight.data_ptr(), 0, 4))
        return status, later.is_pinned(), me.weight.min().item()

    assert gpus.rank().run(use) == (-signal.SIGSEGV, False, 3)


@pytest.mark.stand_in
@pytest.mark.parametrize("supported", [True, False])
def test_no_gpu_can_write_a_pinned_load_where_the_driver_can_see_to_that(gpus, supported):
    def download(me):
        assert load_pinned(me) == (True, 0)
        if supported:
            with pytest.raises(RuntimeError, match="CUDA error"):
                me.weight.copy_(torch.zeros_like(me.weight, device="cuda"))
        return me.weight.min().item()

    assert gpus.rank(STAND_IN_LACKS_ATTRIBUTE="0" if supported else "113").run(download) == 3


@pytest.mark.stand_in
def test_a_load_that_cannot_be_pinned_says_so_and_leaves_nothing(gpus):
    def attempt(me):
        with pytest.raises(shmd.OutOfMemory, match=r"cannot page-lock 4.0 MiB") as me.error:
            load_pinned(me)
        return me.client.list(), stand_in.library().stand_in_outstanding()

    assert gpus.rank(STAND_IN_PINNABLE_MIB="2").run(attempt) == ([], 0)


@pytest.mark.stand_in
def test_a_terabyte_is_pinned_in_pieces_and_all_of_it_or_none(gpus):
    def pin(me):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | libc.MAP_NORESERVE
        me.memory = mmap.mmap(-1, 1 << 40, flags)
        address = ctypes.addressof(ctypes.c_char.from_buffer(me.memory))
        with devices.context_on_one_of(devices.driver().gpus), contextlib.suppress(MemoryError):
            pinning.register_range(address, 1 << 40)
        last = (ctypes.c_char * 1).from_address(address + (1 << 40) - 1)
        pinned = torch.frombuffer(last, dtype=torch.uint8).is_pinned()
        return pinned, stand_in.library().stand_in_outstanding()

    assert gpus.rank().run(pin) == (True, 3)
    assert gpus.rank(STAND_IN_PINNABLE_MIB=str(600 << 10)).run(pin) == (False, 0)


def test_no_array_of_an_object_spans_two_pinned_pieces():
    size = 100 << 30
    members = [spans.Span("cpu", n * size, (n + 1) * size, 1, None) for n in range(12)]
    offsets = [part.offset for part in placing.Arrangement(spans.regions_of(members), 64).regions]
    assert offsets[:5] == [mmap.PAGESIZE + n * size for n in range(5)]
    assert all(at // pinning.PIECE == (at + size - 1) // pinning.PIECE for at in offsets)
