"""What torch builds on a process group."""

import copy
import ctypes
import operator

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import shmd
from tests.harness import programs
from tests.harness.needs import need_root


def model():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 300), torch.nn.Tanh(), torch.nn.Linear(300, 300)]
    return torch.nn.Sequential(*layers).double()


def trained(network, rows):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        network(rows).square().mean().backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach()


def paths(call):
    """The backends that a call went through, as the profiler saw it."""
    with torch.autograd.profiler.profile() as profile:
        call()
    return {event.name.partition(":")[0] for event in profile.function_events} & {"shmd", "gloo"}


def test_under_torchrun_the_backend_needs_no_import_and_no_daemon(no_daemon, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import sys, torch, torch.distributed as dist\n"
        "assert 'shmd_client.distributed.group' not in sys.modules\n"
        "for again in (False, True, True):\n"
        "    if again:\n"
        "        dist.destroy_process_group()  # the launcher's store lives on\n"
        "    dist.init_process_group('shmd')\n"
        "    dist.all_reduce(total := torch.ones(1))\n"
        "assert 'torch._dynamo' not in sys.modules\n"
        "sys.stdout.write(f'{dist.get_backend()} {total.item()}\\n')\n"
        "dist.all_reduce(total, async_op=True).get_future()  # and exits without waiting\n"
    )
    assert programs.run(programs.torchrun(script), no_daemon.env) == "shmd 2.0\n" * 2
    assert no_daemon.keeper_pid()


@pytest.mark.parametrize("layout", ["aa", "aab"])
def test_ddp_trains_to_the_weights_of_one_process(kept_world, layout):
    rows = torch.randn(12, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(1))

    def train(me):
        network = DistributedDataParallel(model(), bucket_cap_mb=0.01)
        return trained(network, rows[me.rank :: me.size])

    first, *others = kept_world(layout).run(train)
    assert all(torch.equal(first, other) for other in others)
    torch.testing.assert_close(first, trained(model(), rows))


def test_ddp_joins_uneven_inputs_and_averages_over_the_ranks_that_remain(kept_world):
    def train(me):
        alone, rows = model(), torch.ones(1, 8).double()
        network = DistributedDataParallel(copy.deepcopy(alone))
        alone(rows).sum().backward()
        with network.join(divide_by_initial_world_size=False):
            for _ in range(2 + 2 * me.rank):
                network.zero_grad()
                network(rows).sum().backward()
                for own, mean in zip(alone.parameters(), network.parameters(), strict=True):
                    assert torch.equal(mean.grad, own.grad)

    kept_world("aa").run(train)


def test_ddp_raises_peer_died_from_backward(world):
    def prepare(me):
        me.network = DistributedDataParallel(model())
        me.loss = me.network(torch.ones(1, 8).double()).sum()

    group = world("aa")
    group.run(prepare)
    group[0].start(lambda me: me.loss.backward())
    group[1].kill()
    with pytest.raises(shmd.PeerDied, match=f"rank 1 .pid {group[1].pid}"):
        group[0].result()


def test_a_hook_may_wait_for_a_collective_inside_a_callback(kept_world):
    def twice(state, bucket):
        def again(future):
            (tensor,) = future.value()
            return dist.all_reduce(tensor, async_op=True).get_future().wait()[0]

        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(again)

    def train(me):
        alone, rows = model(), torch.ones(1, 8).double()
        network = DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=0.01)
        network.register_comm_hook(None, twice)
        for _ in range(10):
            for each in (alone, network):
                each.zero_grad()
                each(rows).sum().backward()
        for own, summed in zip(alone.parameters(), network.parameters(), strict=True):
            assert torch.equal(summed.grad, 4 * own.grad)

    kept_world("aa").run(train)


@pytest.mark.parametrize("layout", ["aaaa", "aabb"])
def test_a_device_mesh_reduces_along_each_dimension(kept_world, layout):
    def along_both(me):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("down", "across"))
        mine = torch.tensor([10**me.rank])
        return [functional.all_reduce(mine, "sum", mesh[n]).item() for n in ("down", "across")]

    assert kept_world(layout).run(along_both) == [[101, 11], [1010, 11], [101, 1100], [1010, 1100]]


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_a_functional_collectives_result_may_meet_a_plain_tensor(kept_world, layout):
    def run(me):
        def tensor():
            total = functional.all_reduce(torch.arange(4.0), "sum", dist.group.WORLD)
            return (total + 1 if me.rank else total).view(2, 2)[:, 0]

        dist.all_reduce(summed := tensor())
        dist.broadcast(copied := tensor(), 0)
        (dist.send if me.rank else dist.recv)(sent := tensor(), 1 - me.rank)
        dist.all_gather(gathered := [tensor(), tensor()], tensor())
        dist.group.WORLD.allreduce(tensors=[named := tensor()]).wait()
        return [each.tolist() for each in (summed, copied, sent, *gathered, named)]

    expected = [[1, 9], [0, 4], [1, 5], [0, 4], [1, 5], [1, 9]]
    assert kept_world(layout).run(run) == [expected] * 2


def test_subgroups_number_their_own_ranks(kept_world):
    def run(me):
        group, tensor = dist.new_group([0, 2]), torch.tensor([me.rank])
        if me.rank != 1:
            dist.broadcast(tensor, src=2, group=group)
        return tensor.item()

    assert kept_world("aaa").run(run) == [2, 1, 2]


@pytest.mark.parametrize("layout", ["aaa", "aab"])
def test_objects_travel(kept_world, layout):
    def run(me):
        mine = {"rank": me.rank, "text": "x" * 1000 * me.rank}
        dist.all_gather_object(everyone := [None] * 3, mine)
        dist.gather_object(mine, gathered := [None] * 3 if me.rank == 1 else None, dst=1)
        dist.scatter_object_list(back := [None], gathered, src=1)
        dist.broadcast_object_list(last := [mine], src=2)
        if me.rank == 0:
            dist.send_object_list([everyone], dst=2)
        if me.rank == 2:
            dist.recv_object_list(sent := [None], src=0)
            assert sent == [everyone]
        assert back == [mine] and last == everyone[2:]
        return [(item["rank"], len(item["text"])) for item in everyone]

    assert kept_world(layout).run(run) == [[(0, 0), (1, 1000), (2, 2000)]] * 3


def test_each_operation_takes_the_documented_path(kept_world):
    def run(me):
        group, one, two = dist.group.WORLD, torch.ones(2), torch.ones(4)
        root = [one.clone(), one.clone()] if me.rank == 0 else None
        network = DistributedDataParallel(model())
        broadcast = operator.attrgetter("ops.c10d.broadcast_")(torch)
        calls = {
            "dispatcher": lambda: broadcast([one], group.boxed(), 0, 0, False, -1)[1].wait(),
            "all_reduce": lambda: dist.all_reduce(one),
            "all_reduce_coalesced": lambda: dist.all_reduce_coalesced([one, two]),
            "reduce": lambda: dist.reduce(one, 0),
            "broadcast": lambda: dist.broadcast(one, 0),
            "all_gather": lambda: dist.all_gather(list(two.chunk(2)), one),
            "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(two, one),
            "gather": lambda: dist.gather(one, root),
            "scatter": lambda: dist.scatter(one, root),
            "reduce_scatter": lambda: dist.reduce_scatter(one, list(two.chunk(2))),
            "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(one, two),
            "all_to_all": lambda: dist.all_to_all(list(two.chunk(2)), [one, one]),
            "all_to_all_single": lambda: dist.all_to_all_single(two.clone(), two),
            "barrier": dist.barrier,
            "send": lambda: dist.recv(one) if me.rank else dist.send(one, 1),
            "short all_reduce": lambda: group.allreduce(one, op=dist.ReduceOp.MAX).wait(),
            "short barrier": lambda: group.barrier().wait(),
            "ddp setup": lambda: DistributedDataParallel(model()),
            "ddp step": lambda: trained(network, torch.ones(8).double()),
            "sparse": lambda: dist.all_reduce(one.to_sparse()),
            "functional all_reduce": lambda: functional.all_reduce(one, "sum", group) + 0,
            "functional broadcast": lambda: functional.broadcast(one, 0, group) + 0,
            "functional all_gather": lambda: functional.all_gather_tensor(one, 0, group) + 0,
            "functional reduce_scatter": lambda: (
                functional.reduce_scatter_tensor(two, "sum", 0, group) + 0
            ),
            "functional all_to_all": lambda: (
                functional.all_to_all_single(two, None, None, group) + 0
            ),
        }
        taken = {name: paths(call) for name, call in calls.items()}
        assert all(taken.values()), taken
        return {name for name in taken if "gloo" in taken[name]}

    assert kept_world("aa").run(run) == [{"sparse", "dispatcher"}] * 2


def test_a_group_for_the_cpu_alone_still_has_the_other_backends(world):
    def on_meta(group):
        try:
            dist.all_reduce(torch.empty(3, device="meta"), group=group)
        except NotImplementedError as error:
            return str(error)

    def run(me):
        dist.all_reduce(sparse := torch.eye(2).to_sparse())
        # Older releases of torch have no kernel for it, whatever the backend.
        outcomes = [on_meta(group) for group in (None, dist.new_group(backend="gloo"))]
        assert outcomes[0] == outcomes[1]
        return sparse.to_dense().tolist()

    assert world("aa", backend="cpu:shmd").run(run) == [[[2, 0], [0, 2]]] * 2


def test_nccl_is_registered_for_cuda_in_a_process_that_has_started_it(world):
    """gloo stands in for NCCL, so this shows the wiring and no more."""

    def run(me):
        made = []

        def nccl(store, rank, size, options):
            made.append(dist.ProcessGroupGloo(store, rank, size))
            return made[0]

        nccl.Options = type("Options", (), {})
        dist.ProcessGroupNCCL, dist.is_nccl_available = nccl, lambda: True
        torch.cuda.is_available = torch.cuda.is_initialized = lambda: True
        group = dist.new_group(backend="cpu:shmd,cuda:nccl")
        for each in (group, group.fallbacks.group):
            assert each._get_backend(torch.device("cuda")) is made[0]
            assert each._get_backend(torch.device("cpu")) is not made[0]

    world("a").run(run)


def test_ranks_need_no_network(daemon, rank, tmp_path):
    def run(me, index):
        assert ctypes.CDLL(None).unshare(0x40000000) == 0  # CLONE_NEWNET
        dist.init_process_group("shmd", f"file://{tmp_path}/store", world_size=2, rank=index)
        mesh = init_device_mesh("cpu", (2,))
        weights = trained(DistributedDataParallel(model()), torch.full([8], index).double())
        return weights.sum().item(), functional.all_reduce(torch.ones(1), "sum", mesh).item()

    need_root()
    first, second = [each.result() for each in [rank().start(run, index) for index in (0, 1)]]
    assert first == second and first[1] == 2
