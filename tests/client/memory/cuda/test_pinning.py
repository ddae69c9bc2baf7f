import pytest
import torch

import shmd
from tests.harness.gpu import fill_slowly, in_forked_child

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
        ):
            with pytest.raises(shmd.InvalidRequest, match="on a GPU"):
                attempt()
        with pytest.raises(shmd.InvalidRequest, match="readonly"):
            me.client.acquire("y", 1, readonly=True, pin=True)
        return len(me.client.list())

    assert gpus.rank().hold("x", 1, device="cuda:0").run(refuse) == 1
