"""What comparing with gloo cannot show."""

import datetime
import hashlib
import threading
import uuid
import weakref

import pytest
import torch
import torch.distributed as dist

import shmd
from tests.harness.waiting import wait_for, wait_until_asleep

BRIEF = datetime.timedelta(milliseconds=50)


def noise(rank, length, dtype):
    return torch.randn(length, generator=torch.Generator().manual_seed(rank)).to(dtype)


@pytest.mark.parametrize("layout", ["aaa", "aabc"])
def test_all_ranks_get_the_same_bits_and_half_types_are_rounded_once(kept_world, layout):
    def run(me):
        digest = hashlib.sha256()
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            for length in (100, 300_001):
                dist.all_reduce(tensor := noise(me.rank, length, dtype))
                expected = sum(noise(rank, length, dtype).float() for rank in range(me.size))
                assert torch.equal(tensor, expected.to(dtype))
                digest.update(tensor.view(torch.uint8).numpy())
        return digest.digest()

    assert len(set(kept_world(layout).run(run))) == 1


@pytest.mark.parametrize("layout", ["aaa", "aab"])
def test_reductions_and_sizes_that_gloo_lacks(kept_world, layout):
    def run(me):
        dist.all_reduce(whole := torch.tensor([me.rank, -2 - me.rank**2]), dist.ReduceOp.AVG)
        assert whole.tolist() == [1, -3]
        dist.all_reduce(scaled := torch.ones(2), dist._make_nccl_premul_sum(10.0**me.rank))
        assert scaled.tolist() == [111, 111]
        sizes = [0, 400_000, 3]
        parts = [torch.empty(size) for size in sizes]
        dist.all_gather(parts, torch.full([sizes[me.rank]], me.rank + 1.0))
        assert all(part.eq(rank + 1).all() for rank, part in enumerate(parts))
        dist.reduce_scatter(mine := torch.empty(sizes[me.rank]), parts)
        assert mine.eq(3 * (me.rank + 1)).all()
        dist.reduce(kept := torch.ones(100_000), 1)
        assert kept.eq(3 if me.rank == 1 else 1).all()

    kept_world(layout).run(run)


@pytest.mark.parametrize("layout", ["aaa", "aba"])
def test_an_output_may_be_the_input_or_its_own_part_of_it(kept_world, layout):
    def run(me):
        table = torch.arange(9.0).view(3, 3, 1).expand(3, 3, 700_000)
        rows = table[me.rank].clone()
        dist.all_to_all_single(rows, rows)
        assert torch.equal(rows, table[:, me.rank])
        dist.reduce_scatter_tensor(rows[me.rank], rows)
        dist.all_gather_into_tensor(rows, rows[me.rank])
        assert torch.equal(rows, table.sum(1))

    kept_world(layout).run(run)


def test_a_tensor_that_the_ranks_share_counts_once_for_each(kept_world):
    def run(me, name):
        for length in (10, 200_000):
            tensor = me.client.acquire(f"{name}/{length}", length, init=lambda t: t.fill_(1))
            for _ in range(5):
                dist.all_reduce(tensor)
                dist.barrier()
            assert tensor.unique().tolist() == [3**5]

    kept_world("aaa").run(run, uuid.uuid4().hex)


@pytest.mark.parametrize("layout", ["aa", "aab"])
def test_working_memory_does_not_grow_with_the_tensor(world, layout):
    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

    def run(me):
        tensor = torch.ones(me.size * 2048, 30720 // me.size)[:, 1:]  # 240 MiB, with gaps
        before = peak()
        dist.all_reduce(tensor)
        dist.all_to_all_single(tensor, tensor)
        dist.broadcast(tensor, 0)
        return peak() - before, tensor[-1, -1].item()

    for growth, value in world(layout).run(run):
        assert growth < 80 << 20 and value == len(layout)


def test_an_async_call_returns_at_once_and_finishes_unattended(kept_world):
    def begin(me):
        me.tensors = [torch.full([1000], float(n)) for n in range(3)]
        me.works = [dist.all_reduce(tensor, async_op=True) for tensor in me.tensors[:2]]
        with pytest.raises(shmd.Timeout, match="still running"):
            me.works[0].wait(BRIEF)
        assert not any(work.is_completed() for work in me.works)

    def end(me):
        dist.all_reduce(me.tensors[2])
        assert all(work.is_completed() for work in me.works)
        assert me.works[1].get_future().wait()[0] is me.tensors[1]
        return [tensor[0].item() for tensor in me.tensors]

    group = kept_world("aa")
    group[0].run(begin)
    group[1].run(lambda me: [dist.all_reduce(torch.ones(1000)) for _ in range(2)])
    group[1].start(lambda me: dist.all_reduce(torch.ones(1000)))
    assert group[0].run(end) == [1, 2, 3]
    group[1].result()


def test_a_call_from_another_thread_waits_its_turn(kept_world):
    def begin(me):
        me.first, me.second = torch.ones(1), torch.ones(2)
        me.thread = threading.Thread(target=dist.all_reduce, args=[me.first])
        me.thread.start()

    def end(me):
        work = dist.all_reduce(me.second, async_op=True)
        dist.all_reduce(third := torch.ones(3))
        me.thread.join()
        return work.is_completed(), torch.cat([me.first, me.second, third]).tolist()

    group = kept_world("aa")
    group[0].run(begin)
    wait_until_asleep(group[0])
    group[0].start(end)
    group[1].run(lambda me: [dist.all_reduce(torch.full([n], float(n))) for n in (1, 2, 3)])
    assert group[0].result() == (True, [2, 3, 3, 4, 4, 4])


def test_async_calls_in_two_groups_may_cross(kept_world):
    def run(me):
        groups = [dist.new_group(), dist.new_group()][:: 1 if me.rank else -1]
        for _ in range(100):
            tensors = [torch.ones(1), torch.ones(1)]
            pairs = zip(tensors, groups, strict=True)
            for work in [dist.all_reduce(t, group=group, async_op=True) for t, group in pairs]:
                work.wait()
            assert [tensor.item() for tensor in tensors] == [2, 2]

    kept_world("aa").run(run)


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_messages_match_by_tag_and_keep_their_order(kept_world, layout):
    def run(me):
        if me.rank == 0:
            tensors = [torch.full([300_000], n) for n in range(6)]
            works = [dist.isend(tensor, 1, tag=n % 3) for n, tensor in enumerate(tensors)]
            dist.barrier()  # the sends must move while this thread is elsewhere
            return [work.wait() for work in works]
        got = []
        for tag in (2, 2, 0, 1, 0, 1):
            tensor = torch.empty(300_000, dtype=torch.int64)
            assert dist.recv(tensor, tag=tag) == 0
            got += tensor.unique().tolist()
        dist.barrier()
        return got

    assert kept_world(layout).run(run) == [[True] * 6, [2, 5, 0, 1, 3, 4]]


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_a_message_finishes_unattended_and_has_a_future(kept_world, layout):
    def run(me):
        tensor = torch.full([2, 2], me.rank + 1)[:, 0]
        work = (dist.irecv if me.rank else dist.isend)(tensor, 1 - me.rank)
        wait_for(work.is_completed)
        return work.get_future().wait()[0].tolist()

    assert kept_world(layout).run(run) == [[1, 1]] * 2


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_threads_send_and_receive_at_once(kept_world, layout):
    def run(me):
        echoed = {}

        def converse(tag):
            tensor = torch.zeros(50_000)
            for turn in range(40):
                if turn % 2 == me.rank:
                    dist.send(tensor.add_(tag), 1 - me.rank, tag=tag)
                else:
                    dist.recv(tensor, 1 - me.rank, tag=tag)
            echoed[tag] = tensor.unique().tolist()

        threads = [threading.Thread(target=converse, args=(tag,)) for tag in (1, 2, 3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return echoed

    assert kept_world(layout).run(run) == [{1: [40], 2: [80], 3: [120]}] * 2


def test_a_refused_or_abandoned_message_does_not_disturb_the_next(kept_world):
    def give_up(me):
        with pytest.raises(shmd.Timeout, match=r"recv .* waiting for rank 0 \(pid"):
            dist.irecv(torch.zeros(2), 0).wait(BRIEF)

    def run(me):
        move = dist.recv if me.rank else dist.send
        with pytest.raises(shmd.Mismatch, match=r"sends 8 bytes .* expects 12"):
            move(torch.zeros(2 + me.rank), 1 - me.rank)
        move(tensor := torch.full([2], 7.0 + me.rank), 1 - me.rank)
        return tensor.tolist()

    group = kept_world("aa")
    group[1].run(give_up)
    assert group.run(run) == [[7, 7]] * 2


def test_between_nodes_a_send_and_its_receive_must_agree(world):
    def run(me):
        move = dist.recv if me.rank else dist.send
        for expected in (torch.zeros(1), torch.zeros(3), torch.zeros(2, dtype=torch.int32)):
            with pytest.raises(shmd.Mismatch, match=f"sends 8 bytes .* expects {expected.nbytes}"):
                move(expected if me.rank else torch.ones(2), 1 - me.rank)
            assert not expected.any()
        # Each is blocked in its send, and not in the wait for its own receive.
        receive = dist.irecv(tensor := torch.zeros(2, 2)[:, 0])
        dist.send(torch.full([2], 7.0 + me.rank), 1 - me.rank)
        receive.wait()
        return tensor.tolist()

    def give_up(me):
        with pytest.raises(shmd.Timeout, match=r"recv .* waiting for rank 0 \(pid"):
            dist.irecv(torch.zeros(2), 0).wait(BRIEF)
        wait_for(lambda: not dist.group.WORLD._membership._over_gloo._pending)

    group = world("ab")
    assert group.run(run) == [[8, 8], [7, 7]]
    group[1].run(give_up)


def test_between_nodes_messages_share_threads_which_keep_no_tensor(world):
    def run(me):
        for _ in range(5):
            (dist.recv if me.rank else dist.send)(tensor := torch.ones(1), 1 - me.rank)
            wait_for(lambda: not dist.group.WORLD._membership._over_gloo._pending)
        last = weakref.ref(tensor)
        del tensor
        wait_for(lambda: last() is None)
        return [thread.name for thread in threading.enumerate()].count("shmd-p2p")

    assert world("ab").run(run) == [1, 1]


@pytest.mark.parametrize("layout", ["aabb", "abca"])
def test_between_nodes_every_window_of_a_long_tensor_lands_in_its_place(kept_world, layout):
    def run(me):
        # Five windows and a bit, so that staging buffers are used again within a call.
        places = torch.arange(4 * 1_400_001, dtype=torch.int32)
        with torch.inference_mode():  # the first call makes those buffers
            dist.all_reduce(summed := places + me.rank)
            assert torch.equal(summed, 4 * places + 6)
        dist.all_reduce(halves := (places % 61).bfloat16(), dist.ReduceOp.AVG)
        assert torch.equal(halves, (places % 61).bfloat16())
        dist.reduce_scatter_tensor(part := places.new_empty(1_400_001), places + me.rank)
        dist.all_gather_into_tensor(whole := torch.empty_like(places), part)
        assert torch.equal(whole, summed)
        dist.broadcast(whole := places * me.rank, 3)
        assert torch.equal(whole, 3 * places)
        dist.all_to_all_single(whole, places + me.rank)
        assert torch.equal(whole.view(4, -1), places.chunk(4)[me.rank] + torch.arange(4)[:, None])

    kept_world(layout).run(run)
