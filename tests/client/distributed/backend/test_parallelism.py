"""FSDP2, tensor parallelism and pipeline parallelism train to the weights that gloo gives."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tests.harness import training


def model():
    """Sizes that three ranks do not divide, and that two do."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 20), nn.Tanh(), nn.Linear(20, 8)) for _ in range(4)]
    return nn.Sequential(*blocks).double()


def rows():
    return torch.randn(24, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def loss_of(output, target=0):
    return (output - target).square().mean()


def train(network, backward):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        backward()
        optimizer.step()
    whole = (getattr(each, "full_tensor", each.detach)() for each in network.parameters())
    return torch.cat([each.detach().flatten() for each in whole])


def mesh_of(backend, shape, names):
    """Of groups with that backend, whatever the default group's is."""
    ranks = torch.arange(dist.get_world_size()).view(shape)
    groups = []
    for dimension in range(len(shape)):
        lines = ranks.movedim(dimension, -1).reshape(-1, shape[dimension]).tolist()
        groups.append(dist.new_subgroups_by_enumeration(lines, backend=backend)[0])
    given = groups if len(groups) > 1 else groups[0]
    return DeviceMesh.from_group(given, "cpu", ranks, mesh_dim_names=names)


def shard(network, mesh):
    from torch.distributed.fsdp import fully_shard

    for part in (*network, network):
        fully_shard(part, mesh=mesh)


def split(network, mesh):
    from torch.distributed.tensor import parallel

    for block in network:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh, plan)


def train_on(network, batch):
    return train(network, lambda: loss_of(network(batch)).backward())


def fsdp(me, backend):
    shard(network := model(), mesh_of(backend, (me.size,), ("data",)))
    return train_on(network, rows()[me.rank :: me.size])


def hybrid_fsdp(me, backend):
    shard(network := model(), mesh_of(backend, (2, 2), ("replicate", "shard")))
    return train_on(network, rows()[me.rank :: me.size])


def tensor_parallel(me, backend):
    split(network := model(), mesh_of(backend, (me.size,), ("tensor",)))
    return train_on(network, rows())


def fsdp_over_tensor_parallel(me, backend):
    mesh, network = mesh_of(backend, (2, 2), ("data", "tensor")), model()
    split(network, mesh["tensor"])
    shard(network, mesh["data"])
    return train_on(network, rows()[me.rank // 2 :: 2])


def pipeline(me, backend, kind="ScheduleGPipe", stages_each=1):
    from torch.distributed import pipelining

    group, network = dist.new_group(backend=backend), model()
    count = me.size * stages_each
    parts = [
        network[len(network) * i // count : len(network) * (i + 1) // count] for i in range(count)
    ]
    stages = [
        pipelining.PipelineStage(parts[index], index, count, torch.device("cpu"), group=group)
        for index in range(me.rank, count, me.size)
    ]
    # torch 2.6 adds up the gradients of the microbatches, and later releases average them.
    share = 1 if hasattr(stages[0], "scale_grads") else 1 / 4
    schedule = getattr(pipelining, kind)(
        stages if stages[1:] else stages[0], 4, lambda *pair: share * loss_of(*pair)
    )
    inputs = [rows()] if me.rank == 0 else []
    target = {"target": torch.zeros_like(rows())} if me.rank == me.size - 1 else {}
    train(network, lambda: schedule.step(*inputs, **target))
    for index, part in enumerate(parts):
        for weights in part.parameters():
            dist.broadcast(weights.detach(), index % me.size, group)
    return nn.utils.parameters_to_vector(network.parameters()).detach()


def one_forward_one_backward(me, backend):
    return pipeline(me, backend, "Schedule1F1B")


def interleaved_pipeline(me, backend):
    return pipeline(me, backend, "ScheduleInterleaved1F1B", 2)


WAYS = {
    "aa": [fsdp, tensor_parallel, pipeline, one_forward_one_backward, interleaved_pipeline],
    "aab": [fsdp, one_forward_one_backward],
    "aabb": [hybrid_fsdp, tensor_parallel, fsdp_over_tensor_parallel, pipeline],
}

# In torch 2.6 these drop sends that they have not waited for, and gloo then never delivers them.
STALL_ON_GLOO = (
    {"one_forward_one_backward", "interleaved_pipeline"} if torch.__version__ < (2, 7) else set()
)


@pytest.mark.integration
@pytest.mark.parametrize("layout", WAYS)
def test_each_kind_of_parallelism_gives_gloos_weights_and_those_of_one_process(world, layout):
    def with_both(me, way):
        with torch.autograd.profiler.profile() as profile:
            ours = way(me, "shmd")
        names = {event.name for event in profile.function_events}
        return (
            ours,
            ours if way.__name__ in STALL_ON_GLOO else way(me, "gloo"),
            {name for name in names if name.startswith(("shmd:", "gloo:"))},
        )

    ways = [way for way in WAYS[layout] if training.FSDP_RUNS_ON_GLOO or "fsdp" not in way.__name__]
    alone = train_on(copy.deepcopy(untrained := model()), rows())
    assert not torch.allclose(alone, nn.utils.parameters_to_vector(untrained.parameters()))
    group = world(layout, timeout=120)
    for way in ways:
        group.start(with_both, way)
        for ours, theirs, calls in [rank.result(200) for rank in group.ranks]:
            # Two ranks have only one order in which to add.
            tolerance = 0 if layout == "aa" else 1e-13
            torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance, msg=way.__name__)
            torch.testing.assert_close(ours, alone, rtol=0, atol=1e-13, msg=way.__name__)
            assert any(call.startswith("shmd:") for call in calls), (way, calls)
            if layout == "aa":
                assert all(call.startswith("shmd:") for call in calls), (way, calls)
