"""torch.compile around the backend, beside the same program on gloo."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shmd
from shmd_client.distributed.work import _Forward

# Each rank imports torch._dynamo and compiles, which takes as long as a framework's start.
pytestmark = pytest.mark.integration
# Older compilers know a process group by its exact type, and break the graph at any other.
KNOWS_SUBCLASSES = torch.__version__ >= (2, 13)


def every_operation(x, group, rank, later):
    """For two ranks. There is arithmetic between the calls, so that there is code to compile."""

    def done(work):
        if later:
            work.wait()

    how = {"group": group, "async_op": later}
    x = x + 1
    done(dist.all_reduce(x, **how))
    done(dist.broadcast(y := x + rank, 1, **how))
    done(dist.reduce(reduced := y + rank, 0, **how))
    done(dist.all_gather_into_tensor(whole := x.new_empty(8), y * rank, **how))
    done(dist.reduce_scatter_tensor(part := x.new_empty(4), whole + 1, **how))
    done(dist.all_gather(parts := [x * 0, x * 0], part + rank, **how))
    done(dist.all_to_all_single(swapped := x * 0, parts[rank] + 1, **how))
    done(dist.gather(swapped + 1, parts if rank == 0 else None, 0, **how))
    done(dist.scatter(mine := x * 0, parts[::-1] if rank == 0 else None, 0, **how))
    done(dist.barrier(**how))
    if rank:
        dist.recv(mine, group=group)
    else:
        dist.send(mine + 1, 1, group=group)
    theirs = x * 0
    for work in [dist.isend(mine * 2, 1 - rank, group), dist.irecv(theirs, 1 - rank, group)]:
        work.wait()
    return theirs + (0 if rank else reduced)


def through_a_future(x, group, rank):
    future = dist.all_reduce(x * 2 + rank, group=group, async_op=True).get_future()
    return future.wait()[0] + 1


def in_one_graph(x, group):
    dist.all_reduce(x := x + 1, group=group)
    dist.all_gather_into_tensor(whole := x.new_empty(8), x * dist.get_rank(group), group)
    dist.reduce_scatter_tensor(x, whole + dist.get_world_size(group), group=group)
    return x * 2


def in_a_group_of_its_own(x):
    group = dist.new_group()
    dist.all_reduce(x := x + 1, group=group)
    dist.destroy_process_group(group)
    return x * 2


def gradients(group, compiler, rank):
    torch.manual_seed(0)
    network = DistributedDataParallel(torch.nn.Linear(4, 4), process_group=group)
    for _ in range(3):
        compiler(network)(torch.full([2, 4], rank + 1.0)).sum().backward()
    return network.module.weight.grad


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_compiled_code_gives_what_gloo_gives_and_none_of_ours_is_compiled(world, layout):
    def run(me):
        from torch._dynamo import convert_frame

        def compiled(function, **options):
            return torch.compile(function, backend="aot_eager", **options)

        x, gloo, ours = (
            torch.arange(4.0) + me.rank,
            dist.new_group(backend="gloo"),
            dist.group.WORLD,
        )
        for function, *args in [
            (every_operation, me.rank, False),
            (every_operation, me.rank, True),
            (through_a_future, me.rank),
        ]:
            assert torch.equal(compiled(function)(x, ours, *args), function(x, gloo, *args))
        for group in (None, dist.new_group()):
            got = compiled(in_one_graph, fullgraph=KNOWS_SUBCLASSES)(x, group)
            assert torch.equal(got, in_one_graph(x, gloo))
        expected = gradients(gloo, lambda network: network, me.rank)
        assert torch.equal(gradients(ours, compiled, me.rank), expected)
        with pytest.raises(shmd.Mismatch):
            compiled(lambda x: dist.broadcast(x + 1, me.rank))(x)
        seen = {code() for code in convert_frame.input_codes.seen} - {None}
        assert in_one_graph.__code__ in seen
        # This only looks up a method, and torch 2.6 insists that it is written in Python.
        seen -= {_Forward.__get__.__code__}
        ours = [repr(code) for code in seen if "shmd_client" in code.co_filename]
        # Not in a new gloo group: torch 2.6 can deadlock as it frees one that has just been used.
        dist.all_reduce(total := x + 1, group=gloo)
        assert torch.equal(compiled(in_a_group_of_its_own)(x), total * 2)
        return ours

    assert world(layout, timeout=120).run(run) == [[], []]
