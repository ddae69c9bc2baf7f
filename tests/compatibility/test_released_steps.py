"""Steps that the code of 0.3.0 writes, loaded by today's."""

import collections
import contextlib
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import shmd
from tests.harness.group import World
from tests.harness.release import ReleasedRank, check_out

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]


class Tally:
    def __init__(self):
        self.counts = collections.defaultdict(int)

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


def make():
    from torchdata import nodes

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2)
    )
    model[2].weight = model[0].weight
    sharded = torch.nn.ParameterList([distribute_tensor(torch.rand(5, 2), mesh, [Shard(0)])])
    optimizers = torch.optim.AdamW(model.parameters()), torch.optim.Adam(sharded.parameters())
    return {
        "model": model,
        "bare": model.state_dict(),
        "sharded": sharded,
        "optimizers": optimizers,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizers[0], [2, 3]),
        "tally": Tally(),
        "progress": collections.OrderedDict(epoch=0),
        "array": np.zeros(2),
        "sparse": torch.zeros(2, 2).to_sparse(),
        f"loader {dist.get_rank()}": nodes.Loader(nodes.IterableWrapper(range(9))),
    }


def train(state):
    state["model"](torch.arange(6.0).view(3, 2)).square().sum().backward()
    state["sharded"][0].grad = state["sharded"][0].detach() * 2
    for one in (*state["optimizers"], state["scheduler"]):
        one.step()
    for optimizer in state["optimizers"]:
        optimizer.zero_grad()
    state["tally"].counts[signal.SIGHUP] += 1
    state["tally"].counts[state["scheduler"].last_epoch + 10] += 1
    state["progress"]["best"] = state["progress"].get("best", 0) + 0.75
    state["array"] += 1
    tensors = *state["bare"].values(), *state["sharded"], state["sparse"].to_dense()
    values = [(t.full_tensor() if isinstance(t, DTensor) else t).tolist() for t in tensors]
    return values, repr([state["tally"].counts, state["progress"], state["array"]])


def save(me, folder, rank):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    state = make() | {"sparse": torch.eye(2).to_sparse()}
    train(state)
    items = iter(state[f"loader {rank}"])
    for _ in range(3 + rank):
        next(items)
    (checkpoints := shmd.Checkpoints(folder / "run")).save(1, state)
    checkpoints.wait()
    return shmd.__version__, [train(state) for _ in range(2)]


def load(me, folder):
    state = make()
    state.pop("loader 2", None)
    assert shmd.Checkpoints(folder / "run").load(state) == 1
    assert me.rank == 2 or next(iter(state[f"loader {me.rank}"])) == 3 + me.rank
    return [train(state) for _ in range(2)]


def test_a_job_of_two_ranks_goes_on_with_two_or_three(daemon, tmp_path, monkeypatch):
    from safetensors.torch import load_file

    from shmd_client.checkpoints.export import export

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tree := tmp_path / "release").mkdir()
    check_out("0.3.0", tree)
    with contextlib.ExitStack() as stack:
        old = [ReleasedRank(tree, daemon.address) for _ in range(2)]
        for number, rank in enumerate(old):
            stack.callback(rank.close)
            rank.start(save, tmp_path, number)
        (version, expected), _ = (rank.result(120) for rank in old)
    assert version == "0.3.0"
    client = daemon.client()
    with World([daemon] * 2, "gloo") as two, World([daemon] * 3, "gloo") as three:
        for _ in ("memory", "disk"):
            for key, count in (("sharded", 1), ("model", 9)):
                export(client._link, str(tmp_path / "run"), str(tmp_path / key), None, key)
                assert len(load_file(tmp_path / key)) == count
            assert load_file(tmp_path / "sharded")["0"].shape == (5, 2)
            found = load_file(tmp_path / "model")
            assert found["0.weight"].equal(found["2.weight"])
            assert two.run(load, tmp_path) + three.run(load, tmp_path) == [expected] * 5
            for segment in client.list("/shmd.checkpoints/"):
                client.remove(segment.name, missing_ok=True)
